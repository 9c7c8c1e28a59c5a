"""Each variant set against full attention: by how much it is cheaper, and from what length."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tokattn.measure.quantities import Interval, Row
from tokattn.report import figures, summary
from tokattn.report.content import Chart, Table
from tokattn.units import is_missing

if TYPE_CHECKING:
    import pandas as pd

COMPARED = {
    "attention_s": "attention alone",
    "prefill_s": "prefill",
    "decode_per_token_s": "decode",
    "kv_measured_bytes": "cache",
    "attention_flops": "attention FLOPs",
}
STAGES = {"prefill": "prefill_s", "decode": "decode_per_token_s"}
BREAK_EVEN_TITLE = "The length from which each beats full attention"


def swept_cache_dtype(table: "pd.DataFrame", row: "pd.Series") -> str | None:
    """The row's value on that axis, if its variant follows it. A recurrent state adds its own float32."""
    alike = table[(table.attention == row.attention) & (table["dtype"] == row["dtype"])]
    if alike.cache_dtype.nunique() < 2:
        return None
    return next((name for name in row.cache_dtype.split("+") if name not in ("float32", "custom")), "float32")


def full_beside(table: "pd.DataFrame", row: "pd.Series") -> "pd.Series | None":
    """The row of full attention that differs in nothing else: by the same kernel, or else by the fastest."""
    full = summary.partners(
        table[table.attention == "full"], row, "attention", "window", "kernel", "cache_dtype"
    )
    full = full.dropna(subset="prefill_s")
    if row.decoding != "naive" and (dtype := swept_cache_dtype(table, row)):
        full = full[full.cache_dtype == dtype]
    full = full.assign(narrowed=full.cache_dtype != row["dtype"], other=full.kernel != row.kernel)
    full = full.assign(shared=-full.kv_heads)  # a variant without KV heads is set against the most of them
    return (
        full.sort_values(["narrowed", "shared", "position", "other", "prefill_s"]).iloc[0]
        if len(full)
        else None
    )


def longest(part: "pd.DataFrame") -> "pd.DataFrame":
    """A series' longest row that was timed, if there is one."""
    return part.dropna(subset="prefill_s").sort_values("context").tail(1)


def ratio_table(table: "pd.DataFrame") -> list[Table]:
    import pandas as pd

    rows = [
        {**row, **{f"{column}_ratio": found.middle for column, found in ratios(row, full).items()}}
        for _, part in summary.series(table, "context")
        for _, row in longest(part).iterrows()
        if (full := full_beside(table, row)) is not None
    ]
    if len(rows) < 2:
        return []
    headers = {f"{column}_ratio": name for column, name in COMPARED.items()}
    return [summary.table_of("against_full", "Against full attention", pd.DataFrame(rows), headers)]


def findings(table: "pd.DataFrame") -> Iterator[str]:
    for label, part in summary.series(table, "context"):
        for _, row in longest(part).iterrows():
            law, full = summary.fit(part, "attention_s"), full_beside(table, row)
            sentences = [f"attention's time grows as {law}."] if law else []
            if full is not None and row.attention != "full":
                has_choice = is_missing(row.kv_heads) and table.kv_heads.nunique() > 1
                base = f"full attention with {full.kv_heads:.0f} KV heads" if has_choice else "full attention"
                sentences.append(f"Against {base} at {row.context:,} tokens: {', '.join(shares(row, full))}.")
            if sentences:
                yield summary.named(label, " ".join(sentences))


def ratios(row: "pd.Series", full: "pd.Series") -> dict[str, Interval]:
    return {column: found for column in COMPARED if (found := summary.ratio(column, row, full))}


def shares(row: "pd.Series", full: "pd.Series") -> Iterator[str]:
    for column, found in ratios(row, full).items():
        unclear = found.low < 1 < found.high
        yield f"{COMPARED[column]} {found.middle:.2g}×" + (" (within the spread)" if unclear else "")


def over_context(table: "pd.DataFrame", part: "pd.DataFrame", column: str) -> dict[int, Interval]:
    """A series' ratio to full attention, at each length that has one."""
    beside = ((row, full_beside(table, row)) for _, row in part.sort_values("context").iterrows())
    found = {row.context: summary.ratio(column, row, full) for row, full in beside if full is not None}
    return {context: ratio for context, ratio in found.items() if ratio}


def faster_from(ratios: dict[int, Interval]) -> str | None:
    """The shortest length that was run from which it is always faster, by more than its error bars."""
    if not ratios:
        return None
    lengths = list(ratios)
    no_faster = [length for length in lengths if ratios[length].high >= 1]
    if not no_faster:
        return f"{lengths[0]:,} or less"
    if no_faster[-1] == lengths[-1]:
        return f"not by {lengths[-1]:,}"
    return f"{lengths[lengths.index(no_faster[-1]) + 1]:,}"


def promised_from(table: "pd.DataFrame", row: "pd.Series", stage: str) -> str | None:
    # The formula took one count of KV heads for full attention, which need not be that of the row beside it.
    is_ambiguous = is_missing(row.kv_heads) and table.kv_heads.nunique() > 1
    if is_ambiguous or is_missing(row.get("flops_searched_tokens")) or is_missing(row.get(f"{stage}_flops")):
        return None
    length = row[f"{stage}_fewer_flops_tokens"]
    return f"not by {row.flops_searched_tokens:,.0f}" if is_missing(length) else f"{length:,.0f}"


def _others(table: "pd.DataFrame") -> Iterator[tuple[int, str, "pd.DataFrame"]]:
    """Each series but full attention's, with its place among all of them."""
    for index, (label, part) in enumerate(summary.series(table, "context")):
        if part.attention.iloc[0] != "full":
            yield index, label or part.attention.iloc[0], part


def break_even_table(table: "pd.DataFrame") -> list[Table]:
    import pandas as pd

    rows = []
    for _, label, part in _others(table):
        row: Row = {}
        for stage, column in STAGES.items():
            timed = over_context(table, part, column) if column in table else {}
            row[f"{stage}_timed"] = faster_from(timed)
            row[f"{stage}_promised"] = promised_from(table, part.sort_values("context").iloc[-1], stage)
        rows += [row | {"series": label}] if any(row.values()) else []
    headers = {"series": "attention"}
    for stage in STAGES:
        headers |= {f"{stage}_timed": f"{stage}, measured", f"{stage}_promised": f"{stage}, by FLOPs"}
    return [Table("break_even", BREAK_EVEN_TITLE, pd.DataFrame(rows), headers)] if rows else []


def ratio_chart(table: "pd.DataFrame") -> list[Chart]:
    figure, axes = figures.panels(len(STAGES))
    labels = [""] * len(summary.series(table, "context"))
    for ax, (stage, column) in zip(axes, STAGES.items(), strict=True):
        for index, label, part in _others(table):
            timed, flops = (over_context(table, part, one) for one in (column, f"{stage}_flops"))
            if timed:
                labels[index], look = label, figures.style(index)
                middle, low, high = zip(*timed.values(), strict=True)
                ax.plot(list(timed), middle, **look, **figures.DOT)
                ax.vlines(list(timed), low, high, color=look["color"], linewidth=1)
                ax.plot(
                    list(flops), [one.middle for one in flops.values()], color=look["color"], **figures.DASHED
                )
        ax.axhline(1, color=figures.INK, linewidth=0.8)
        ax.set_title(f"{stage.capitalize()}, over full attention's", fontsize=10, loc="left")
        ax.set_xlabel(figures.AXIS_TITLES["context"], fontsize=9)
        figures.format_axis(ax, "x", "context")
        figures.format_axis(ax, "y", "time_ratio")
        figures.tick_at(ax, table.context)
    if not any(labels):
        return []
    figures.legend(figure, labels, measured="time", promised="FLOPs")
    return [
        Chart(
            "against_full",
            "The whole model's time and FLOPs. Below 1×, a variant beats full attention.",
            figure,
        )
    ]
