"""Any model's costs on a datasheet's accelerator, by the formulas that the sweeps check. Nothing runs."""

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokattn.devices.device import Device
from tokattn.measure.bench import Bench
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.point import Point
from tokattn.measure.quantities import Row
from tokattn.model.estimating import estimate_config, with_format
from tokattn.model.source import Source
from tokattn.report import figures, summary
from tokattn.report.content import Chart, Report
from tokattn.runner import axes, checks
from tokattn.runner.executors import Executor
from tokattn.runner.experiment import Experiment, Plan
from tokattn.runner.request import Request
from tokattn.theory import weights
from tokattn.theory.costs import MAX_CONTEXT, SERVING_CHUNK
from tokattn.theory.hardware import Hardware
from tokattn.units import human, human_bytes, human_seconds, is_missing

if TYPE_CHECKING:
    import pandas as pd

NO_EFFECT = (*axes.NOT_OFFERED, "model.rope_theta", "model.rope_scaling", "model.norm_eps")
# Named as in the sweeps, which have measured columns beside them.
RENAMED = {"kv_bytes": "kv_predicted_bytes", "peak_bytes": "peak_predicted_bytes"}
POINT: dict[str, Any] = {"linestyle": "", "markersize": 4, "alpha": 0.5}
AXES, KEYS = (*axes.AXES, "weight_format"), (*axes.KEYS, "weight_format")
FORMATS = {"weight_format": "weights in", "cache_dtype": "cache in"}
MEMORY = {
    "weights_bytes": "weights",
    "kv_predicted_bytes": "KV cache",
    "serving_bytes": "to serve",
    "serves": "can serve",
    "largest_served_batch": "largest batch",
    "peak_predicted_bytes": "one-pass peak",
    "fits": "one pass fits",
    "past_model_limit": "past the model's limit",
}
TIME = {
    "prefill_flops": "prefill work",
    "prefill_traffic_bytes": "prefill traffic",
    "prefill_roofline_s": "prefill",
    "prefill_bound": "bound by",
    "decode_flops": "decode work",
    "decode_traffic_bytes": "decode traffic",
    "decode_per_token_roofline_s": "decode a token",
    "decode_bound": "bound by",
}


@dataclass
class EstimateSettings(axes.AxisSettings):
    hardware: dict[str, Any]
    weight_format: str | None


def points(request: Request, device: Device) -> Plan:
    hardware = Hardware.of(request.settings.hardware)
    base = Source(axes.base_model(request.settings.model).config)  # no weights are read, so they fix no shape
    defaults: axes.Values = {"context": contexts(base.config.max_context), "dtype": [hardware.usual_dtype]}
    values = axes.values_of(request, base, AXES)
    shapes = axes.product(request, base, values, defaults, hardware.chip)
    return Plan(
        [
            point
            for shape in shapes
            for point in in_formats(shape, values["weight_format"], values["dtype"] != [None])
        ]
    )


def in_formats(point: ModelPoint, formats: Sequence[str | None], has_dtype: bool) -> Iterator[ModelPoint]:
    """Each is named by what is really stored. The checkpoint's own says so, if another has its name."""
    configs = {asked: with_format(point.config, asked, has_dtype) for asked in formats}
    for config in configs.values():
        label = weights.label(config)
        if config.runtime.weight_format == "native" and label in formats:
            label += " (native)"
        yield dataclasses.replace(point, source=Source(config), axes=point.axes | {"weight_format": label})


def estimated(request: Request, plan: Plan, executor: Executor) -> Plan:
    """The rows cost nothing to make, and a digest of them notices an edited config.json."""
    hardware, plan = Hardware.of(request.settings.hardware), checks.inspected(request, plan, executor)

    def with_row(point: ModelPoint) -> Point:
        cost = dataclasses.asdict(estimate_config(point.config, hardware, point.context, point.batch))
        return Point(
            axes=point.axes, inputs={RENAMED.get(name, name): cost[name] for name in cost} | point.axes
        )

    costed, variants = list(map(with_row, plan.points)), list(plan.resolved["variants"])
    digest = hashlib.sha256(repr([point.inputs for point in costed]).encode()).hexdigest()[:12]
    return Plan(costed, plan.resolved | {"estimates": digest}, notes=lambda: {"variants": variants})


def measure(point: Point, bench: Bench) -> Iterator[Row]:
    yield point.inputs


def derived(table: "pd.DataFrame") -> "pd.DataFrame":
    """Rows that name no format counted every weight in their dtype."""
    return table.assign(weight_format=table.weight_format.astype(object).fillna(table["dtype"]))


def report(table: "pd.DataFrame", description: Row) -> Report:
    parts, first = summary.series(table, "context"), table.iloc[0]
    subject = f"{first.model} on one {first.hardware}"
    return Report(
        findings=[
            *(summary.named(label, " ".join(findings(part))) for label, part in parts),
            *dict.fromkeys(note for notes in table.notes for note in notes),
            *beyond_jax_memory(table),
            *limit(table),
            *summary.variant_settings(description["notes"].get("variants", [])),
            "Times are the roofline of the datasheet: a floor, which a real run exceeds.",
        ],
        tables=[
            summary.table_of("memory", f"Memory of {subject}, by formula", table, FORMATS | MEMORY),
            summary.table_of("time", f"Least times of {subject}, by formula", table, FORMATS | TIME),
        ],
        charts=[chart(parts, subject, first.device_memory_bytes)],
    )


def contexts(model_limit: int | None) -> list[int]:
    longest = min(model_limit or 2**15, MAX_CONTEXT)
    return [2**power for power in range(7, 24, 2) if 2**power < longest] + [longest]


def findings(part: "pd.DataFrame") -> Iterator[str]:
    """What one series shows, at its longest context."""
    row = part.sort_values("context").iloc[-1]
    if is_missing(row.params):
        yield "the variant declares no parameter count, so what follows from it is empty."
        return
    total, active = (human("params", count) for count in (row.params, row.active_params))
    yield f"the model's {total} parameters take {human_bytes(row.weights_bytes)} in {row.weight_format}."
    if row.active_params < row.params:
        yield f"A token uses {active} of them."
    if not is_missing(row.kv_predicted_bytes):
        yield (
            f"At {row.context:,} tokens and batch {row.batch:,} the {row.cache_dtype} cache takes "
            f"{human_bytes(row.kv_predicted_bytes)}."
        )
    yield from serving(row)
    if not is_missing(row.prefill_roofline_s):
        yield (
            f"Prefill takes at least {human_seconds(row.prefill_roofline_s)} ({row.prefill_bound}-bound), "
            f"and a decode step {human_seconds(row.decode_per_token_roofline_s)} ({row.decode_bound}-bound)."
        )
    if not is_missing(row.longest_context_tokens) and row.weights_bytes <= row.device_memory_bytes:
        longest = length(row, row.longest_context_tokens)
        yield f"Prefilled in one pass, the longest context that fits is {longest}."


def serving(row: Any) -> Iterator[str]:
    memory = human_bytes(row.device_memory_bytes)
    if row.weights_bytes > row.device_memory_bytes:
        yield f"The weights alone exceed {memory}, so these figures suppose a device with enough memory."
    elif not is_missing(row.serving_bytes):
        verb, longest = "can" if row.serves else "cannot", length(row, row.longest_served_context_tokens)
        yield (
            f"With prompts prefilled in chunks of {SERVING_CHUNK:,}, the device {verb} serve that: it takes "
            f"{human_bytes(row.serving_bytes)} of {memory}. The longest it can serve is {longest}."
        )


def length(row: Any, tokens: float) -> str:
    text = f"{'at least ' if tokens == MAX_CONTEXT else ''}{tokens:,.0f} tokens"
    if tokens > row.model_limit_tokens:
        text += f", past the model's limit of {row.model_limit_tokens:,.0f}"
    return text


def beyond_jax_memory(table: "pd.DataFrame") -> Iterator[str]:
    fitting = table[table.peak_predicted_bytes <= table.device_memory_bytes]
    beyond = fitting[fitting.peak_predicted_bytes > fitting.jax_memory_bytes]
    if len(beyond):
        usable = human_bytes(beyond.jax_memory_bytes.iloc[0])
        yield (
            f"In {len(beyond)} of {len(table)} rows the one-pass peak fits the device but not the {usable} "
            "that JAX may use by default, which XLA_CLIENT_MEM_FRACTION raises on a GPU."
        )


def limit(table: "pd.DataFrame") -> Iterator[str]:
    if beyond := int(table.past_model_limit.sum()):
        tokens = table.model_limit_tokens.iloc[0]
        yield f"{beyond} of {len(table)} rows are past the model's own limit of {tokens:,} tokens."


def chart(parts: figures.Series, subject: str, memory_bytes: float) -> Chart:
    whole = (
        "serving_bytes"
        if any(part.serving_bytes.notna().any() for _, part in parts)
        else "peak_predicted_bytes"
    )
    titles = {
        "kv_predicted_bytes": "KV cache",
        whole: "Whole model, when served" if whole == "serving_bytes" else "Whole model, at prefill's peak",
        "prefill_roofline_s": "Prefill, at least",
        "decode_per_token_roofline_s": "Decode, one token, at least",
    }
    if not any(part.prefill_roofline_s.notna().any() for _, part in parts):
        titles = {column: title for column, title in titles.items() if column in MEMORY}
    figure, axes = figures.panels(len(titles), columns=2)
    axes[1].axhline(memory_bytes, color=figures.INK, linewidth=0.8, linestyle="--")
    place: dict[str, Any] = {
        "xycoords": ("axes fraction", "data"),
        "xytext": (4, -3),
        "textcoords": "offset points",
    }
    axes[1].annotate("device memory", (0, memory_bytes), **place, va="top", fontsize=8.5)
    for ax, (column, title) in zip(axes, titles.items(), strict=True):
        for index, (_, part) in enumerate(parts):  # bands alone are hard to tell apart
            ax.plot(part.context, part[column].astype(float), **figures.style(index), **POINT)
        figures.scaling(ax, parts, "context", title, predicted=column)
    figure.suptitle(figures.literal(subject), fontsize=11)
    figures.legend(figure, [label for label, _ in parts], predicted="formula")
    return Chart("estimate", f"{subject}, by formula. Nothing here was measured.", figure)


EXPERIMENT = Experiment(
    points=points,
    check=estimated,
    measure=measure,
    report=report,
    settings=EstimateSettings,
    unused=NO_EFFECT,
    derived=derived,
    keys=KEYS,
    columns=("params", "active_params", *MEMORY, *TIME, "jax_memory_bytes", "weight_format"),
    public_settings=("sweep",),
    public_columns=(*KEYS, "prefill_bound", "decode_bound"),
)
