"""The report of a comparison between runs: findings by series, a table and a figure of ratios."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tokattn.measure.quantities import Row
from tokattn.report import comparison, figures
from tokattn.report.content import Chart, Report, Table
from tokattn.units import human, is_missing

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

UNCLEAR = "unclear"
CLEAR = ("faster", "slower")
RATIOS = {"to_baseline_ratio": "ratio", "low_ratio": "from", "high_ratio": "to"}
LONGEST_TABLE_LABEL = 20
PANEL_COLUMNS = 3
MOST_TICKS = 70


def report(table: "pd.DataFrame", description: Row) -> Report:
    import pandas as pd

    notes = description["notes"]
    facts = notes["folders"]
    first = next(iter(facts))
    if len(facts) == 1:
        return Report([f"Redrew the tables, figures and report.html in {first}, from its record."])
    labels = notes.get("labels", {folder: folder for folder in facts})  # release 0.1 stored none
    baseline = labels[first]
    table = table.assign(label=table.folder.map(labels), verdict=list(map(verdict, table.itertuples())))
    paired, formats = table.dropna(subset="to_baseline_ratio"), notes.get("formats", {})
    table["formats"] = table.folder.map(formats)
    titled = f"{baseline}: {formats[first]}" if formats.get(first) else baseline

    folders = pd.DataFrame([row | {"folder": folder} for folder, row in facts.items()])
    differing = ["folder", *comparison.differing(facts.values())]
    if len({one.get("model") for one in facts.values()}) == len(facts) and formats.get(first):
        differing = [name for name in differing if not name.startswith("model.")]  # their names say it all
    if len({one.get("hardware") for one in facts.values()}) == len(facts):
        differing = [name for name in differing if not name.startswith("hardware.")]
    return Report(
        [*findings(paired, baseline), *gaps(table), *caveats(paired, notes, baseline)],
        [
            Table("folders", "The folders", folders, {name: name for name in differing}),
            ratio_table(table.dropna(subset=["value", "baseline"]), titled),
        ],
        [chart(paired, baseline)] if len(paired) else [],
    )


def verdict(row: Any) -> str | None:
    """Separate runs were not timed in turns, so only bars that do not overlap show a difference."""
    if is_missing(row.low_ratio):
        return None
    if row.low_ratio > 1:
        return "slower"
    return "faster" if row.high_ratio < 1 else UNCLEAR


def times(value: float) -> str:
    """A ratio, with the digits that it takes not to read as exactly 0 or 1."""
    gap = round(min(abs(value), abs(value - 1)), 12)
    digits = -math.floor(math.log10(gap)) if 0 < gap < 0.01 else 2
    return f"{value:,.{digits}f}×"


def span(ratios: "pd.Series") -> str:
    return " to ".join(dict.fromkeys([times(ratios.min()), times(ratios.max())]))


def readable(quantity: str, value: float) -> str:
    return f"{value:.3f}" if quantity.endswith("_nats") else human(quantity, value)


def against(quantity: str, row: Any) -> str:
    return f"{readable(quantity, row.value)} against {readable(quantity, row.baseline)}"


def furthest(quantity: str, part: "pd.DataFrame") -> str:
    """The values where the ratio is furthest from 1, in either direction."""
    ratios = part.to_baseline_ratio
    row = part.loc[ratios.combine(1 / ratios, max).idxmax()]
    if len(part) == 1:
        return against(quantity, row)
    return f"{'most at' if ratios.nunique() > 1 else 'as at'} {row.point}: {against(quantity, row)}"


def by_series(rows: "pd.DataFrame") -> figures.Series:
    """Where only the context is swept there is one series, and it has no name."""
    return list(rows.groupby(rows.series.astype("string").fillna(""), sort=False))


def findings(paired: "pd.DataFrame", baseline: str) -> Iterator[str]:
    """A sentence for each series. Those that did not change at all share one."""
    for (label, quantity), rows in paired.groupby(["label", "quantity"], sort=False):
        subject, unchanged = f"{quantity} in {label}", {}
        for series, part in by_series(rows):
            if part.verdict.notna().any():
                yield sentence(series, f"{subject}, against {baseline}, is {time_change(quantity, part)}")
            elif (part.to_baseline_ratio == 1).all():
                unchanged[series] = len(part)
            else:
                yield sentence(series, f"{subject} is {plain_change(quantity, part, baseline)}")
        if unchanged:
            where = f"{sum(unchanged.values())} of {len(rows)} paired points"
            yield sentence("; ".join(unchanged), f"{subject} is the same as in {baseline}, at {where}")


def sentence(series: str, text: str) -> str:
    return f"{series}: {text}." if series else f"{text}."


def time_change(quantity: str, part: "pd.DataFrame") -> str:
    clauses = []
    for word, own in part.groupby(part.verdict.fillna("without error bars"), sort=False):
        where = f"at {len(own)} of {len(part)} points"
        if word in CLEAR:
            clauses.append(f"{word} {where} ({span(own.to_baseline_ratio)}; {furthest(quantity, own)})")
        elif word == UNCLEAR:  # wide bars must not read as "no change"
            allowed = f"{times(own.low_ratio.min())} to {times(own.high_ratio.max())}"
            clauses.append(f"within the error bars {where} (they allow {allowed})")
        else:
            clauses.append(f"{word} {where}")
    return ", and ".join(clauses)


def plain_change(quantity: str, part: "pd.DataFrame", baseline: str) -> str:
    text = f"{span(part.to_baseline_ratio)} that in {baseline}"
    if part.seed.nunique() == len(part) > 1:
        means = part[["value", "baseline"]].mean()
        text += f" (the means of {len(part)} seeds: {against(quantity, means)})"
    else:
        text += f" ({furthest(quantity, part)})"
    if quantity.endswith("_s") and not (
        quantity.endswith(("_roofline_s", "_predicted_s")) or part.is_predicted.any()
    ):
        text += ", but it has no error bars, so that may be noise"
    return text


def gaps(table: "pd.DataFrame") -> Iterator[str]:
    """Counts the points that the findings leave out."""
    for label, rows in table.groupby("label", sort=False):
        for reason, part in rows[rows.status != "ok"].groupby("reason", sort=False):
            names = part.quantity.unique()
            which = f" for {', '.join(names)}" if len(names) < rows.quantity.nunique() else ""
            count = f"{part.point.nunique()} of {rows.point.nunique()} points"
            yield f"In {label}, there is no ratio{which} at {count}: {reason}."


def caveats(paired: "pd.DataFrame", notes: Row, baseline: str) -> Iterator[str]:
    if unlabelled := [name for name in notes.get("circumstances", []) if f"{name}=" not in baseline]:
        yield f"The runs also differ in {', '.join(unlabelled)}: see the table of folders."
    if len({one and one.rpartition(" in ")[2] for one in notes.get("formats", {}).values()}) > 1:
        yield f"The formats differ: {'; '.join(filter(None, notes['formats'].values()))}."
    for name in notes.get("unserved", ()):
        yield f"The hardware cannot serve {notes['labels'][name]} at every point: it lacks the memory."
    if paired.is_predicted.any():
        yield "Estimates are not measurements. Each run's own report has the ranges of its predictions."
    if once := int((paired.rounds == 1).sum()):
        yield f"{once} ratios rest on a time from one round, whose error bars leave out the machine's drift."
    other_data = {"data", "tokenizer"} & set(comparison.differing(notes["folders"].values()))
    if other_data and paired.quantity.str.endswith("_nats").any():
        yield "The losses are on different data or tokens, so they do not say which model is better."


def ratio_table(rows: "pd.DataFrame", baseline: str) -> Table:
    values = {name: list(map(readable, rows.quantity, rows[name])) for name in ("value", "baseline")}
    ratios = {name: rows[name].map(times, na_action="ignore") for name in RATIOS}
    headers = {
        name: name for name in ("quantity", "point", "folder", "label", "formats", "value", "baseline")
    }
    # A long label would make the numbers wrap, and the table of folders says the same.
    if rows.label.equals(rows.folder) or any(len(label) > LONGEST_TABLE_LABEL for label in rows.label):
        del headers["label"]
    headers |= RATIOS | {"verdict": "verdict"}
    return Table("compare", f"Ratios to {baseline}", rows.assign(**values, **ratios), headers)


def chart(paired: "pd.DataFrame", baseline: str) -> Chart:
    points = list(dict.fromkeys(point for _, part in by_series(paired) for point in part.point))
    heights = {point: index for index, point in enumerate(points)}
    labels = list(paired.label.unique())
    figure, axes = figures.panels(paired.quantity.nunique(), PANEL_COLUMNS)
    figure.set_figheight(figure.get_figheight() * min(max(1, len(points) / 14), 5))
    figure.set_figwidth(figure.get_figwidth() + 0.05 * max(map(len, points)))
    named = points[:: math.ceil(len(points) / MOST_TICKS)]
    for index, (quantity, part) in enumerate(paired.groupby("quantity", sort=False)):
        ax = axes[index]
        draw_ratios(ax, part, heights, labels)
        ax.set_yticks([heights[point] for point in named], map(figures.literal, named))
        ax.tick_params(labelleft=index % PANEL_COLUMNS == 0)
        ax.set_ylim(len(points) - 0.5, -0.5)
        ax.set_title(figures.literal(quantity), fontsize=10, loc="left")
    figure.suptitle(figures.literal(textwrap.fill(f"Ratios to {baseline}", 80)), fontsize=11)
    figures.legend(figure, [textwrap.fill(label, 70) for label in labels])
    caption = f"Ratios to {baseline}."
    if paired.verdict.notna().any():
        caption += " A bar spans what the two times' error bars allow. A hollow mark's bar includes 1."
    return Chart("compare", caption, figure, private=True)


def draw_ratios(ax: "Axes", rows: "pd.DataFrame", heights: Mapping[str, int], labels: Sequence[str]) -> None:
    ax.axvline(1, color=figures.INK, linewidth=0.9)
    for index, label in enumerate(labels):
        own, look = rows[rows.label == label], figures.style(index)
        shift = 0.5 * (index + 0.5) / len(labels) - 0.25  # so that runs do not cover each other
        y = own.point.map(heights) + shift
        faces = ["white" if word == UNCLEAR else look["color"] for word in own.verdict]
        ax.hlines(y, own.low_ratio, own.high_ratio, color=look["color"], linewidth=1)
        ax.scatter(own.to_baseline_ratio, y, s=22, **look, facecolors=faces, zorder=3)
    # At least a tenth either side of 1, or rounding would fill the panel. A log axis would drop a 0.
    ax.update_datalim([(0.9, 0), (1.1, 0)])
    figures.format_axis(ax, "x", "_ratio", log=bool((rows.to_baseline_ratio > 0).all()))
    mark_one(ax)


def mark_one(ax: "Axes") -> None:
    """Gives 1× a tick, and drops the ticks whose text would touch it."""
    left, right = ax.get_xlim()

    def share_of_width(value: float) -> float:
        return (ax.transScale + ax.transLimits).transform((value, 0))[0]

    ticks = [tick for tick in ax.get_xticks() if left <= tick <= right]
    clear = [tick for tick in ticks if abs(share_of_width(tick) - share_of_width(1)) > 0.1]
    ax.set_xticks(sorted([1, *clear]))
