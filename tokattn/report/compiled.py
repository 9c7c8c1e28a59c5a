"""The report of a sweep that was compiled for a `target`, and not run."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from tokattn.report import figures, summary
from tokattn.report.content import Chart, Report
from tokattn.units import human, human_bytes, is_missing

if TYPE_CHECKING:
    import pandas as pd

MEMORY = {
    "attention_predicted_bytes": "attention formula",
    "attention_compiled_bytes": "attention compiled",
    "peak_predicted_bytes": "peak formula",
    "peak_compiled_bytes": "peak compiled",
    "decode_compiled_bytes": "decode compiled",
    "train_compiled_bytes": "training compiled",
    "kv_compiled_bytes": "KV cache",
    "fits": "fits",
}
COLUMNS = (*MEMORY, "kv_predicted_bytes", "auto_kernel", "longest_context_tokens")
PANELS = {"attention": "Attention, one layer", "peak": "Whole model, at its peak", "kv": "KV cache"}
COMPARED_FROM_BYTES = 100e6  # below it, a library's fixed workspace can outweigh what a formula counts


def disclaimer(table: "pd.DataFrame") -> str:
    first = table.iloc[0]
    share = "" if is_missing(first.get("jax_memory_share")) else f", JAX's {first.jax_memory_share:.0%} of it"
    return (
        f"Compiled for target={first.target}, and not run: no time or memory was measured, so those columns "
        f"are empty. A point fits if the compiler's peak is within {human_bytes(first.device_memory_bytes)}"
        f"{share}. The real GPU would autotune its matmuls, which can change their workspace."
    )


def report(table: "pd.DataFrame", x: str = "context", more: Mapping[str, str] | None = None) -> Report:
    """Memory against the axis `x`, with `more` columns in a table of their own."""
    table = table.assign(**{column: None for column in COLUMNS if column not in table})
    follows = ("kv_heads",) if x == "d_model" and summary.kv_heads_follow_width(table) else ()
    parts = summary.series(table, x, *follows)
    said = [summary.named(label, text) for label, part in parts if (text := " ".join(findings(part, x)))]
    tables = [summary.table_of("memory", "Memory, compiled only", table, MEMORY)]
    if more:
        tables.append(summary.table_of("work", "By formula", table, more))
    tables += summary.mesh_table(table)
    exponents = summary.fits(parts, ["attention_compiled_bytes", "kv_compiled_bytes"], x)
    return Report(
        [*said, *auto_kernels(table), *formula_agreement(table), *summary.caveats(table)],
        [*tables, *summary.fits_table(exponents)],
        [chart(parts, x)] if table.peak_compiled_bytes.notna().any() else [],
        exponents,
    )


def findings(part: "pd.DataFrame", x: str) -> Iterator[str]:
    known = part.dropna(subset="fits").sort_values(x)
    if known.empty:
        return
    last = known.iloc[-1]
    where = f"{last.context:,} tokens" if x == "context" else f"{figures.AXIS_TITLES[x]} {last[x]:,}"
    peak = human_bytes(last.peak_compiled_bytes) + (" on each device" if "devices" in known else "")
    yield f"at {where} prefill peaks at {peak}, and the point {'fits' if last.fits else 'does not fit'}."
    if x != "context":
        return
    if law := summary.fit(known, "attention_compiled_bytes"):
        yield f"Attention's compiled memory grows {summary.growth(law)}."
    if not is_missing(longest := known.longest_context_tokens.max()):
        longest = max([longest, *known.context[known.fits.eq(True)]])  # the search may stop 4% short
        yield f"The longest context that fits is {longest:,.0f} tokens." if longest else "No context fits."


def auto_kernels(table: "pd.DataFrame") -> Iterator[str]:
    known = table[table.auto_kernel.notna() & (table.auto_kernel != "own")]
    groups = known.groupby("auto_kernel", sort=False)
    taken = [f"{kernel} for {', '.join(part.attention.unique())}" for kernel, part in groups]
    if taken:
        yield f"On this GPU, kernel=auto takes {'; '.join(taken)}."


def formula_agreement(table: "pd.DataFrame") -> Iterator[str]:
    errors = []
    for name in ("attention", "peak"):
        formula, compiled = (table[f"{name}_{way}_bytes"].astype(float) for way in ("predicted", "compiled"))
        errors += (formula / compiled - 1)[compiled > COMPARED_FROM_BYTES].dropna().abs().tolist()
    if errors:
        floor = human_bytes(COMPARED_FROM_BYTES)
        yield f"Above {floor}, the formulas are at most {human('_share', max(errors))} from the compiler."


def chart(parts: figures.Series, x: str) -> Chart:
    figure, axes = figures.panels(len(PANELS))
    for ax, (name, title) in zip(axes, PANELS.items(), strict=True):
        columns = {"predicted": f"{name}_predicted_bytes", "compiled": f"{name}_compiled_bytes"}
        figures.scaling(ax, parts, x, title, **columns, log=True)
    figures.legend(figure, [label for label, _ in parts], predicted="formula", compiled="compiled, not run")
    return Chart("memory", "Memory by formula and by the compiler. Nothing was measured.", figure)
