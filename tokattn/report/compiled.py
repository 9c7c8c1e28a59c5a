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
}
COLUMNS = (*MEMORY, "fits", "kv_predicted_bytes", "auto_kernel", "longest_context_tokens")
PANELS = {"attention": "Attention, one layer", "peak": "Whole model, at its peak", "kv": "KV cache"}
COMPARED_FROM_BYTES = 100e6  # below it, a library's fixed workspace can outweigh what a formula counts


def disclaimer(table: "pd.DataFrame") -> str:
    first = table.iloc[0]
    share = "" if is_missing(first.get("jax_memory_share")) else f", JAX's {first.jax_memory_share:.0%} of it"
    return (
        f"Programs for target={first.target} are compiled, and not run, so times and measured sizes "
        f"are empty. A point fits if the compiler's peak is within {human_bytes(first.device_memory_bytes)}"
        f"{share}. The real GPU would autotune its matmuls, which can change their workspace."
    )


def label(table: "pd.DataFrame") -> str:
    """For a title or a legend, since a table or a figure may be printed by itself."""
    return f"compiled for {table.target.iloc[0]}, not run"


def fits_header(table: "pd.DataFrame") -> dict[str, str]:
    return {"fits": f"fits in {human_bytes(table.device_memory_bytes.iloc[0])}"} if "fits" in table else {}


def report(table: "pd.DataFrame", x: str = "context", more: Mapping[str, str] | None = None) -> Report:
    """Memory against the axis `x`, with `more` columns in a table of their own."""
    if not (table.status == "ok").any():
        return Report(["No point compiled."])
    table = table[table.status == "ok"].assign(**{column: None for column in COLUMNS if column not in table})
    follows = ("kv_heads",) if x == "d_model" and summary.kv_heads_follow_width(table) else ()
    parts = summary.series(table, x, *follows)
    said = [summary.named(name, text) for name, part in parts if (text := " ".join(findings(part, x)))]
    title = f"Memory of each device, {label(table)}" if "devices" in table else f"Memory, {label(table)}"
    whole = {"kv_compiled_bytes": "KV cache, all devices"} if "devices" in table else {}
    tables = [summary.table_of("memory", title, table, MEMORY | whole | fits_header(table))]
    if more:
        tables.append(summary.table_of("work", "By formula", table, more))
    tables += summary.mesh_table(table)
    exponents = summary.fits(parts, ["attention_compiled_bytes", "kv_compiled_bytes"], x)
    return Report(
        [*said, *auto_kernels(table), *formula_agreement(table), *summary.caveats(table)],
        [*tables, *summary.fits_table(exponents)],
        [chart(table, parts, x)],
        exponents,
    )


def findings(part: "pd.DataFrame", x: str) -> Iterator[str]:
    known = part.dropna(subset="fits").sort_values(x)
    if known.empty:
        return
    last = known.iloc[-1]
    where = f"{last.context:,} tokens" if x == "context" else f"{figures.AXIS_TITLES[x]} {last[x]:,}"
    peaks = f"prefill peaks at {human_bytes(last.peak_compiled_bytes)}"
    if last.decode_compiled_bytes > last.peak_compiled_bytes:
        peaks += f", decoding at {human_bytes(last.decode_compiled_bytes)}"
    if trains := not is_missing(last.train_compiled_bytes):
        peaks += f", a training step at {human_bytes(last.train_compiled_bytes)}"
    each = " on each device" if "devices" in known else ""
    yield f"at {where} {peaks}{each}, and the point {'fits' if last.fits else 'does not fit'}."
    if x != "context":
        return
    if law := summary.fit(known, "attention_compiled_bytes"):
        yield f"Attention's compiled memory grows {summary.growth(law)}."
    if not is_missing(longest := known.longest_context_tokens.max()):
        longest = max([longest, *known.context[known.fits.eq(True)]])  # the search may stop 4% short
        subject = "Without training, the" if trains else "The"
        yield (
            f"{subject} longest context that fits is {longest:,.0f} tokens."
            if longest
            else "No context fits."
        )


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


def chart(table: "pd.DataFrame", parts: figures.Series, x: str) -> Chart:
    titles = {name: title for name, title in PANELS.items() if table[f"{name}_compiled_bytes"].gt(0).any()}
    if "devices" in table:
        titles["peak"] = "One device, at its peak"
    figure, axes = figures.panels(len(titles))
    for ax, (name, title) in zip(axes, titles.items(), strict=True):
        columns = {"predicted": f"{name}_predicted_bytes", "compiled": f"{name}_compiled_bytes"}
        figures.scaling(ax, parts, x, title, **columns, log=True)
    figures.legend(figure, [name for name, _ in parts], predicted="formula", compiled=label(table))
    return Chart("memory", "Memory by formula and by the compiler. Nothing was measured.", figure)
