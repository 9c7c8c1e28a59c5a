"""One look for every figure: the formula is a pale band, the compiler a ring, and the device a dot."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tokattn.units import human

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
INK = "#444444"  # of guides and keys, which belong to no series
MARKERS = "osD^vP"
BAND: dict[str, Any] = {"linewidth": 5, "alpha": 0.22, "solid_capstyle": "round", "zorder": 1}
LONE: dict[str, Any] = {"marker": "_", "markersize": 18, "markeredgewidth": 5}  # a band of one point
RING: dict[str, Any] = {"linestyle": "", "markersize": 9, "markerfacecolor": "none", "markeredgewidth": 0.9}
DOT: dict[str, Any] = {"markersize": 4, "linewidth": 1, "zorder": 3}
DASHED: dict[str, Any] = {"linewidth": 1, "linestyle": (0, (3, 2)), "zorder": 2}
PUBLISHED: dict[str, Any] = {"linestyle": "", "marker": "x", "color": "#000000", "zorder": 4}
AXIS_TITLES = {"context": "context (tokens)", "batch": "batch size", "d_model": "model width"}

Series = Sequence[tuple[str, "pd.DataFrame"]]


def style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def literal(text: str) -> str:
    """Matplotlib would read what lies between two dollar signs as mathematics."""
    return text.replace("$", r"\$")


def series(table: "pd.DataFrame", by: Sequence[str]) -> Series:
    """The rows split by those of the columns that vary, each part with a label."""
    varying = [name for name in by if table[name].nunique(dropna=False) > 1]
    # A column whose values follow from the others' adds nothing to a label.
    for name in reversed(varying[1:]):
        others = [other for other in varying if other != name]
        if len(table.drop_duplicates(others)) == len(table.drop_duplicates(varying)):
            varying = others
    if not varying:
        return [("", table)]

    def words(values: tuple[Any, ...]) -> Iterator[str]:
        for name, value in zip(varying, values, strict=True):
            if text := human(name, value):
                named = isinstance(value, str) and name != "cache_dtype"
                yield text if named else f"{name.removesuffix('_dtype')} {text}"

    return [
        (", ".join(words(values)), part) for values, part in table.groupby(varying, dropna=False, sort=False)
    ]


def panels(count: int, columns: int = 3) -> tuple["Figure", list["Axes"]]:
    from matplotlib.figure import Figure

    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(max(5.6, 3.9 * columns), 3.3 * rows + 0.4), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.25, linewidth=0.6)
        ax.tick_params(labelsize=8.5)
    return figure, axes


def format_axis(ax: "Axes", which: str, column: str, log: bool = True) -> None:
    """Ticks in the column's unit. Call it after plotting."""
    from matplotlib import ticker

    axis = ax.xaxis if which == "x" else ax.yaxis
    if log and ax.has_data() and 0 < axis.get_minpos() < math.inf:
        (ax.set_xscale if which == "x" else ax.set_yscale)("log")
        low, high = axis.get_view_interval()
        if which == "y" and high < 1.02 * low:  # or a rounding error would fill the panel
            low, high = ax.set_ylim(low / 2, high * 2)
        steps = [1] if high > 100 * low else [1, 2, 5] if high > 10 * low else None
        axis.set_major_locator(ticker.LogLocator(subs=steps) if steps else ticker.MaxNLocator(5))
        axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(lambda value, _: literal(human(column, value)))


def scaling(
    ax: "Axes",
    parts: Series,
    x: str,
    title: str,
    measured: str | None = None,
    *,
    predicted: str | None = None,
    compiled: str | None = None,
    log: bool = True,
    dashed: str | None = None,
) -> None:
    """A quantity against `x`, log-log. A time has its interval as error bars."""
    for index, (_, part) in enumerate(parts):
        part, look = part.sort_values(x), style(index)
        if predicted in part:
            lone = LONE if part[predicted].count() == 1 else {}
            ax.plot(part[x], part[predicted].astype(float), color=look["color"], **BAND, **lone)
        if dashed in part:
            lone = {"marker": "x"} if part[dashed].count() == 1 else {}
            ax.plot(part[x], part[dashed].astype(float), color=look["color"], **DASHED, **lone)
        if compiled in part:
            ax.plot(part[x], part[compiled].astype(float), **look, **RING)
        if measured and measured in part:
            known = part.dropna(subset=measured)
            ax.plot(known[x], known[measured].astype(float), **look, **DOT)
            low, high = (f"{measured.removesuffix('_s')}_{end}_s" for end in ("low", "high"))
            if low in known:
                ax.vlines(known[x], known[low], known[high], color=look["color"], linewidth=1)
    ax.set_title(literal(title), fontsize=10, loc="left")
    ax.set_xlabel(AXIS_TITLES.get(x, x), fontsize=9)
    format_axis(ax, "x", x)
    format_axis(ax, "y", measured or predicted or compiled or "", log)
    if not log:
        ax.set_ylim(bottom=0)
    tick_at(ax, [value for _, part in parts for value in part[x]])


def tick_at(ax: "Axes", values: Iterable[float]) -> None:
    ticks = sorted(set(values))
    if len(ticks) == 1 and ticks[0] > 0:
        ax.set_xlim(ticks[0] / 2, ticks[0] * 2)
    ax.set_xticks(ticks[:: math.ceil(len(ticks) / 6) or 1])


def legend(figure: "Figure", labels: Sequence[str], **marks: str) -> None:
    """Names the series, and the marks: `predicted`, `compiled`, `measured`, `published` or `promised`."""
    from matplotlib.lines import Line2D

    looks = {"predicted": BAND, "compiled": RING | {"marker": "o"}, "measured": DOT | {"marker": "o"}}
    looks |= {"published": PUBLISHED, "promised": DASHED}
    entries = [(label, style(index) | DOT) for index, label in enumerate(labels) if label]
    entries += [(label, looks[mark] | {"color": INK}) for mark, label in marks.items()]
    if entries:
        handles = [Line2D([], [], **look) for _, look in entries]
        place_legend(figure, handles, [literal(text) for text, _ in entries])


def place_legend(figure: "Figure", handles: Sequence[Any], texts: Sequence[str]) -> None:
    """Under the panels, in as many columns as the figure's width holds."""
    fit = int(figure.get_figwidth() / (0.6 + 0.07 * max(map(len, texts))))
    figure.legend(handles, texts, loc="outside lower center", ncols=max(fit, 1), frameon=False, fontsize=9)
