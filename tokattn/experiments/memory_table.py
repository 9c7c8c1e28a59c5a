"""The table in Hugging Face's "Optimizing LLMs for speed and memory", checked three ways."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokattn.devices.device import Device
from tokattn.errors import Failure
from tokattn.measure import compile_only, predictions
from tokattn.measure.bench import Bench
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.quantities import Row
from tokattn.measure.stages import AttentionAlone
from tokattn.report import compiled, figures, summary
from tokattn.report.content import Chart, Report
from tokattn.runner import axes, sweep
from tokattn.runner.experiment import CompileOnly, Plan
from tokattn.runner.request import Request
from tokattn.units import human, human_bytes, rounded

if TYPE_CHECKING:
    import pandas as pd

# As printed: "50MB", "19GB" and "almost 1TB", for one layer of 40 heads in bfloat16.
PUBLISHED_BYTES = {1_000: 50 * 10**6, 16_000: 19 * 10**9, 100_000: 10**12}
SQUARE = ("naive", "xla")  # the kernels that hold every score
ROUNDING = 0.25  # "almost 1 TB" is a fair rounding of anything this close
MEASURED_FLOPS = {"cpu": 5e11, "gpu": 5e14, "tpu": 2e14}
HEADERS = {
    "published_bytes": "published",
    "scores_predicted_bytes": "scores, formula",
    "binary": "in binary units",
    "attention_predicted_bytes": "all buffers, formula",
    "attention_compiled_bytes": "compiled",
    "attention_measured_bytes": "measured",
}


@dataclass
class MemoryTableSettings(sweep.SweepSettings):
    max_measured_flops: float | None


def published_bytes(point: ModelPoint) -> int | None:
    config = point.config
    same_case = (config.heads, config.item_bytes, point.batch) == (40, 2, 1) and config.kernel in SQUARE
    return PUBLISHED_BYTES.get(point.context) if same_case else None


def points(request: Request, device: Device) -> Plan:
    base = axes.base_model(request.settings.model)
    plan = sweep.plan(request, device, base, timed=False, needs_weights=False, dtype=[device.chip.half_dtype])
    limit = request.settings.max_measured_flops
    return sweep.with_inputs(plan, MEASURED_FLOPS[device.platform] if limit is None else limit)


def formulas(point: ModelPoint) -> Row:
    row = predictions.attention_columns(point)
    return row | {"published_bytes": published_bytes(point), "heads": point.config.heads}


def compile_for_target(point: ModelPoint, bench: Bench) -> Iterator[Row]:
    yield formulas(point) | {"auto_kernel": compile_only.auto_kernel(point)}
    alone = AttentionAlone(point, bench)
    yield alone.columns | (compile_only.fits(bench, alone.program) if alone.program else {})


def measure(point: ModelPoint, bench: Bench) -> Iterator[Row]:
    row, most_flops = formulas(point), point.inputs
    yield row
    alone = AttentionAlone(point, bench)
    yield alone.columns
    bench.require_room(alone.peak_bytes)
    if (flops := row["attention_flops"] or 0) > most_flops:
        raise Failure("skipped", f"it fits, but {human('_flops', flops)} is over max_measured_flops")
    yield alone.size()


def report(table: "pd.DataFrame", description: Row) -> Report:
    if (table.status != "unsupported").any():  # a kernel that cannot run has no size to show
        table = table[table.status != "unsupported"]
    shown = table.assign(binary=table.scores_predicted_bytes.map(binary_units, na_action="ignore"))
    title = "One layer's attention (1 GB is 10^9 bytes)" + (
        f", {compiled.label(table)}" if "target" in table else ""
    )
    return Report(
        findings=[*against_published(table), *against_compiler(table)],
        tables=[summary.table_of("memory_table", title, shown, HEADERS | compiled.fits_header(table))],
        charts=[chart(table)],
    )


def binary_units(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{rounded(count / 1024**power)} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def against_published(table: "pd.DataFrame") -> Iterator[str]:
    for row in (
        table.dropna(subset=["published_bytes", "scores_predicted_bytes"])
        .drop_duplicates("context")
        .itertuples()
    ):
        published, formula = row.published_bytes, row.scores_predicted_bytes
        in_gib = formula / 2**30
        if round(in_gib) * 10**9 == published and round(formula / 10**9) * 10**9 != published:
            verdict = (
                f"agrees only if read as GiB: the formula gives {human_bytes(formula)}, {in_gib:.2f} GiB"
            )
        elif abs(published / formula - 1) <= ROUNDING:
            verdict = f"is a rounding of the formula's {human_bytes(formula)}"
        else:
            verdict = f"disagrees with its own formula, which gives {human_bytes(formula)}"
        yield f"At {row.context:,} tokens the published {human_bytes(published)} {verdict}."


def against_compiler(table: "pd.DataFrame") -> Iterator[str]:
    known = table.dropna(subset=["scores_predicted_bytes", "attention_compiled_bytes"])
    for label, part in summary.series(known, "context") if len(known) else ():
        row = part.sort_values("context").iloc[-1]
        text = f"at {row.context:,} tokens the compiler reserves {human_bytes(row.attention_compiled_bytes)}"
        if row.kernel in SQUARE:
            wider = (
                ""
                if row["dtype"] == "float32"
                else f"softmax runs in float32, twice {row['dtype']}'s size, and "
            )
            ratio = row.attention_compiled_bytes / row.scores_predicted_bytes
            text += f", {ratio:.1f}× the formula. The formula counts one buffer of scores, but {wider}"
            text += "the scores and their softmax can be two buffers."
        elif not row.scores_predicted_bytes:
            text += ": its scores never leave the chip."
        else:
            text += ": it holds no more than one block of scores at a time."
        yield summary.named(label, text)


def chart(table: "pd.DataFrame") -> Chart:
    figure, (ax,) = figures.panels(1)
    parts = summary.series(table, "context")
    published = table.dropna(subset="published_bytes")
    ax.plot(published.context, published.published_bytes, **figures.PUBLISHED)
    columns = {"predicted": "scores_predicted_bytes", "compiled": "attention_compiled_bytes"}
    figures.scaling(
        ax, parts, "context", "One layer's attention", "attention_measured_bytes", **columns, log=True
    )
    marks = {"published": "published"} if len(published) else {}
    ways = (
        {"compiled": compiled.label(table)}
        if "target" in table
        else {"compiled": "compiled", "measured": "measured"}
    )
    figures.legend(figure, [label for label, _ in parts], predicted="scores", **ways, **marks)
    return Chart(
        "memory_table", "The band counts scores alone. The marks add the output and any copies.", figure
    )


EXPERIMENT = sweep.Sweep(
    points=points,
    measure=measure,
    report=report,
    compile_only=CompileOnly(compile_for_target, report),
    settings=MemoryTableSettings,
    columns=tuple(name for name in HEADERS if name != "binary"),
    unused=("cache_dtype", *sweep.TIMED_ONLY),
)
