"""Tables for the terminal, spreadsheets and papers. In each, text stays text."""

import itertools
import json
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rich.box
import rich.table
from rich.text import Text

from tokattn.report.content import Table
from tokattn.units import is_missing

if TYPE_CHECKING:
    import pandas as pd

TERMINAL_ROWS = 60
CSV_ROWS = 10_000  # turned into text at a time
LONG_TEXT = 40  # characters, beyond which LaTeX wraps a column
LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a row it would be read as an option of \\
    "*": "{*}",
    "×": r"$\times$",
    "±": r"$\pm$",
    "µ": r"$\mu$",
    "␣": r"\textvisiblespace{}",
    "‹": r"$\langle$",
    "›": r"$\rangle$",
    "↵": r"$\hookleftarrow$",
    "⇥": r"$\mapsto$",
    "–": "--",
    "\n": " ",
}


def plain(text: str) -> Text:
    """Text for the terminal, with no markup or control codes left in it."""
    return Text(re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text))


def for_terminal(table: Table) -> rich.table.Table:
    headers, rows = table.cells()
    more = f"and {len(rows) - TERMINAL_ROWS:,} more rows in {table.name}.md" if rows[TERMINAL_ROWS:] else None
    shown = rich.table.Table(
        title=plain(table.title), title_justify="left", caption=more, box=rich.box.SIMPLE_HEAD
    )
    shown.collapse_padding, shown.pad_edge, shown.show_edge = True, False, False
    for index, (header, worded) in enumerate(zip(headers, table.worded(), strict=True)):
        # Headings wrap and numbers do not: a number cut short would be a wrong one.
        width = max(
            Text(part).cell_len for part in [*header.split(), *(row[index] for row in rows[:TERMINAL_ROWS])]
        )
        shown.add_column(
            plain(header), justify="left" if worded else "right", width=min(width, 44), overflow="fold"
        )
    for row in rows[:TERMINAL_ROWS]:
        shown.add_row(*map(plain, row))
    return shown


def markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*|<>\[\]&$~]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.splitlines()))

    def linked(column: int, cell: str) -> str:
        return f"[{escaped(cell)}]({target})" if (target := table.target(column, cell)) else escaped(cell)

    headers, rows = table.cells()
    rules = ["---" if worded else "--:" for worded in table.worded()]
    lines = [list(map(escaped, headers)), rules, *(list(map(linked, itertools.count(), row)) for row in rows)]
    return f"{escaped(table.title)}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def latex(table: Table) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"^-(?=\d)", "$-$", text.translate(str.maketrans(LATEX)))

    def line(cells: Iterable[str]) -> str:
        return " & ".join(map(escaped, cells)) + r" \\"

    headers, rows = table.cells()
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    kinds = [
        "p{16em}" if width > LONG_TEXT else "l" if worded else "r"
        for width, worded in zip(widths, table.worded(), strict=True)
    ]
    # Headings take several lines, or they would make most tables wider than a page.
    wrapped = [
        textwrap.wrap(header, max(width, 7), break_long_words=False, break_on_hyphens=False)[::-1]
        for header, width in zip(headers, widths, strict=True)
    ]
    head = [*itertools.zip_longest(*wrapped, fillvalue="")][::-1]
    body = [r"\toprule", *map(line, head), r"\midrule", *map(line, rows), r"\bottomrule"]
    script = ", and LuaLaTeX with a font for its text" if re.search("[^\0-\u017f]", "".join(body)) else ""
    start = [
        f"% {' '.join(table.title.split())}. Needs booktabs{script}.",
        r"{\setlength{\tabcolsep}{4pt}%",
        rf"\begin{{tabular}}{{@{{}}{''.join(kinds)}@{{}}}}",
    ]
    return "\n".join([*start, *body, r"\end{tabular}}", ""])


def write_csv(frame: "pd.DataFrame", path: Path) -> None:
    def cell(value: Any) -> Any:
        if isinstance(value, list | dict):
            return json.dumps(value)
        if isinstance(value, str):  # a spreadsheet would run it as a formula
            return "'" + value if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
        if is_missing(value):
            return ""
        return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)

    with path.open("w", encoding="utf-8", newline="") as file:
        for start in range(0, max(len(frame), 1), CSV_ROWS):
            part = frame.iloc[start : start + CSV_ROWS]
            part.astype(object).map(cell).to_csv(file, index=False, header=not start)
