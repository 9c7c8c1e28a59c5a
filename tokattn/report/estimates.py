"""The report of an estimate: what fits, and how long a static batch takes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tokattn.measure.quantities import Row
from tokattn.report import figures, serving, summary
from tokattn.report.content import Chart, Report
from tokattn.report.serving import FORMATS
from tokattn.theory.costs import MAX_CONTEXT, SERVING_CHUNK
from tokattn.theory.times.passes import PARTS
from tokattn.units import human, human_bytes, human_seconds, is_missing

if TYPE_CHECKING:
    import pandas as pd

DASHED = {f"{name}_roofline_s": f"{name}_predicted_s" for name in ("prefill", "decode_per_token")}
POINT: dict[str, Any] = {"linestyle": "", "markersize": 4, "alpha": 0.5}
PREDICTED = {
    **serving.ranged("prefill_predicted_s", "prefill"),
    **serving.ranged("decode_per_token_predicted_s", "decode a token"),
}
SPLIT = {f"decode_{part}_s": part for part in PARTS}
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
ON_EACH = ("serving_bytes", "peak_predicted_bytes")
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


def report(table: "pd.DataFrame", description: Row) -> Report:
    parts, first = summary.series(table, "context"), table.iloc[0]
    subject, notes = serving.subject(first), list(dict.fromkeys(note for row in table.notes for note in row))
    notes += [*limit(table), *summary.variant_settings(description["notes"].get("variants", []))]
    if table.concurrency.notna().any():
        return serving.report(table, notes)
    predicted = [
        summary.table_of("predicted", f"Predicted times of {subject}", table, FORMATS | PREDICTED),
        summary.table_of("split", f"A decode step's predicted time, in {subject}", table, FORMATS | SPLIT),
    ]
    memory = MEMORY | ({name: f"{MEMORY[name]}, on each" for name in ON_EACH} if first.tensor > 1 else {})
    return Report(
        findings=[
            *(summary.named(label, " ".join(findings(part))) for label, part in parts),
            *beyond_jax_memory(table),
            *notes,
            "The least times are the hardware's roofline: a floor, which a real run exceeds.",
        ],
        tables=[
            summary.table_of("memory", f"Memory of {subject}, by formula", table, FORMATS | memory),
            summary.table_of("time", f"Least times of {subject}, by formula", table, FORMATS | TIME),
            *(predicted if table.prefill_predicted_s.notna().any() else ()),
            *serving.prices(table, subject),
        ],
        charts=[chart(parts, subject, first.device_memory_bytes)],
    )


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
    yield from served(row)
    if not is_missing(row.prefill_roofline_s):
        yield (
            f"Prefill takes at least {human_seconds(row.prefill_roofline_s)} ({row.prefill_bound}-bound), "
            f"and a decode step {human_seconds(row.decode_per_token_roofline_s)} ({row.decode_bound}-bound)."
        )
    if not is_missing(row.prefill_predicted_s):
        prefill, step = (
            human_seconds(one) for one in (row.prefill_predicted_s, row.decode_per_token_predicted_s)
        )
        yield f"They are predicted to take {prefill} and {step}."
    if row.longest_context_tokens > 0:
        longest = length(row, row.longest_context_tokens)
        yield f"Prefilled in one pass, the longest context that fits is {longest}."


def served(row: Any) -> Iterator[str]:
    memory = human_bytes(row.device_memory_bytes)
    if row.weights_bytes > row.tensor * row.device_memory_bytes:
        memory = human_bytes(row.tensor * row.device_memory_bytes)
        yield f"The weights alone exceed {memory}, so these figures suppose a device with enough memory."
    elif not is_missing(row.serving_bytes):
        verb, longest = "can" if row.serves else "cannot", length(row, row.longest_served_context_tokens)
        yield (
            f"With prompts prefilled in chunks of {SERVING_CHUNK:,}, it {verb} serve that: a device needs "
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
        whole: "On each device, when served"
        if whole == "serving_bytes"
        else "Whole model, at prefill's peak",
        "prefill_roofline_s": "Prefill",
        "decode_per_token_roofline_s": "Decode, one token",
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
        figures.scaling(ax, parts, "context", title, predicted=column, dashed=DASHED.get(column))
    figure.suptitle(figures.literal(subject), fontsize=11)
    figures.legend(
        figure, [label for label, _ in parts], predicted="formula; for times, the floor", promised="predicted"
    )
    return Chart("estimate", f"{subject}, by formula. Nothing here was measured.", figure)
