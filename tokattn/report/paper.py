"""A run's figures and tables, cut to the size of a page."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tokattn.errors import UserError, first_line, require_choice
from tokattn.report import figures, tables
from tokattn.report.content import Chart, Report, Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TYPE_SCALE = 0.8  # tick labels come out at 7 points, and titles at 8


def _find[Named: (Chart, Table)](kind: str, name: str, items: Sequence[Named]) -> Named:
    by_name = {item.name: item for item in items}
    require_choice(kind, name, by_name)
    return by_name[name]


def save_figure(
    report: Report, name: str, path: str | Path, width_in: float = 5.5, height_in: float | None = None
) -> None:
    """Lays a figure out again, to be shown `width_in` inches wide. Its type does not shrink with it."""
    import matplotlib

    figure = copy.deepcopy(_find("figure", name, report.charts).figure)
    if height_in is None:  # a little taller than in proportion, since the labels keep their room
        height_in = 0.9 * width_in * figure.get_figheight() / figure.get_figwidth() + 0.5
    if not 1 <= min(width_in, height_in) <= max(width_in, height_in) <= 50:
        raise UserError(f"width_in={width_in} and height_in={height_in:.3g} must be 1 to 50 inches")
    figure.set_size_inches(width_in / TYPE_SCALE, height_in / TYPE_SCALE)
    legends, figure.legends = figure.legends, []
    for legend in legends:
        figures.place_legend(figure, legend.legend_handles, [text.get_text() for text in legend.texts])
    figure.draw_without_rendering()
    for ax in figure.axes:
        _thin_ticks(ax)
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # journals refuse the default Type 3 fonts
        figure.savefig(path, dpi=300, bbox_inches="tight", pad_inches=0.02)  # a long label is not cut off


def _thin_ticks(ax: "Axes") -> None:
    """Leaves out numbers along the x axis until they no longer touch."""
    low, high = sorted(ax.get_xlim())
    ticks = zip(ax.get_xticks(), ax.get_xticklabels(), strict=False)  # a shared axis has no labels
    shown = [(tick, label) for tick, label in ticks if low <= tick <= high]
    if not all(label.get_text()[:1].isdigit() for _, label in shown):
        return  # a name cannot be read off its neighbours
    for step in range(1, len(shown)):
        boxes = [label.get_window_extent().padded(2) for _, label in shown[::step]]
        if not any(left.overlaps(right) for left, right in itertools.pairwise(boxes)):
            ax.set_xticks([tick for tick, _ in shown[::step]], [one.get_text() for _, one in shown[::step]])
            return


def save_table(
    report: Report, name: str, path: str | Path, columns: Mapping[str, str] | None = None, rows: str = ""
) -> None:
    """Writes a table as LaTeX. `columns` maps columns to headings; `rows` is a `DataFrame.query`."""
    table = _find("table", name, report.tables)
    try:
        frame = table.frame.query(rows) if rows else table.frame
    except (NameError, SyntaxError, TypeError, ValueError, KeyError) as error:
        raise UserError(f"rows={rows!r} is not a query like 'context > 512': {first_line(error)}") from error
    if frame.empty:
        raise UserError(f"no row of {name} has {rows}: loosen it")
    for column in columns or ():
        require_choice("column", column, list(frame.dropna(axis=1, how="all")))
    Path(path).write_text(
        tables.latex(Table(name, table.title, frame, dict(columns or table.headers))), "utf-8"
    )
