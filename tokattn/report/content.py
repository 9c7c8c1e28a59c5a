"""What an experiment hands over to be shown."""

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import quote

from tokattn.units import human

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

NUMBER = re.compile(r"([-$]|n\^)?\d|$")  # how one starts that has already been put into words


@dataclass
class Table:
    name: str  # of its files
    title: str
    frame: "pd.DataFrame"
    headers: dict[str, str]  # the columns to show, and their headings
    link: str | None = None  # a column of paths from the run's folder

    def _shown(self) -> list[str]:
        return [name for name in self.headers if name in self.frame and self.frame[name].notna().any()]

    def worded(self) -> list[bool]:
        """For each column of `cells`, whether it holds words, which are set flush left, or numbers."""
        return [
            any(isinstance(value, str) and not NUMBER.match(value) for value in self.frame[name])
            for name in self._shown()
        ]

    def target(self, column: int, cell: str) -> str:
        """Where one of the `cells` links to, if anywhere. Quoted, a path cannot be taken for a scheme."""
        return quote(cell) if self.link and self._shown()[column] == self.link else ""

    def cells(self) -> tuple[list[str], list[list[str]]]:
        """Headings and rows in human units, without the columns that are empty throughout."""
        shown = self._shown()
        rows = self.frame[shown].astype(object).itertuples(index=False)
        cells = [[human(name, value) for name, value in zip(shown, row, strict=True)] for row in rows]
        return [self.headers[name] for name in shown], cells


@dataclass
class Chart:
    name: str  # of its files
    caption: str
    figure: "Figure"
    private: bool = False  # shows users' text, so it never goes to W&B


@dataclass
class Report:
    findings: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    fits: "pd.DataFrame | None" = None  # columns: quantity, series, exponent, low, high, start, stop
    files: dict[str, str] = field(default_factory=dict)  # more to write into the folder, by path
    extra_html: str = ""  # from an autoescaping template; goes into the page as it is
