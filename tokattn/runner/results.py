"""A run's rows, and the report that is drawn from them."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from tokattn.measure import quantities
from tokattn.report import compiled, files, tables
from tokattn.report.content import Report, Table
from tokattn.report.outputs import Outputs
from tokattn.runner import catalogue, record
from tokattn.runner.experiment import Experiment

if TYPE_CHECKING:
    import pandas as pd


@dataclass(repr=False)
class Results:
    folder: Path
    description: dict[str, Any]  # the contents of run.json
    rows: list[quantities.Row]  # the last line of each
    experiment: Experiment | None  # None for one that is not part of tokattn

    def __repr__(self) -> str:
        return f"<{self.description['experiment']}: {len(self.table)} rows in {self.folder}>"

    @functools.cached_property
    def table(self) -> "pd.DataFrame":
        experiment = self.experiment
        table = record.as_table(self.rows, self.description["keys"], experiment.columns if experiment else ())
        if any(column.endswith("_samples_s") for column in table):
            table["noisy"] = list(map(quantities.noisy, self.rows))
        return experiment.derived(table) if experiment and experiment.derived else table

    @functools.cached_property
    def report(self) -> Report:
        report = self.experiment.report(self.table, self.description) if self.experiment else Report()
        if "target" in self.table:
            report.findings.insert(0, compiled.disclaimer(self.table))
        if len(unfinished := self.table[self.table.status != "ok"]):
            keys = self.description["keys"]
            shown = [key for key in keys if key == keys[0] or self.table[key].nunique(dropna=False) > 1]
            headers = {name: name for name in (*shown, "status", "reason")}
            report.tables.append(Table("not_measured", "Not measured", unfinished, headers))
        return report

    @property
    def failed(self) -> bool:
        return bool((self.table.status == "error").any())

    def draw(self, folder: Path) -> None:
        outputs = Outputs(folder)
        with outputs.writing("results.csv") as path:
            tables.write_csv(self.table, path)
        if (self.table.status == "ok").all():  # a resume may have mended those rows
            outputs.remove("not_measured.md", "not_measured.tex")
        files.write(outputs, self.report, self.description)

    def show(self, console: Console) -> None:
        for table in self.report.tables:
            console.print("", tables.for_terminal(table), crop=False)
        console.print()
        for finding in self.report.findings:
            console.print(tables.plain(f"• {finding}"))
        console.print(tables.plain(f"Report: {self.folder / 'report.html'}"), soft_wrap=True, style="bold")

    def _repr_html_(self) -> str:
        images = {chart.name: files.png(chart) for chart in self.report.charts}
        return files.page(self.report, self.description, images, whole_page=False)


def read_results(folder: str | Path) -> Results:
    """Opens a run's folder, finished or not."""
    path = Path(folder).expanduser()
    description = record.read_description(path)
    rows = record.latest(record.read_rows(path), description["keys"])
    # A folder may come from anywhere, so only tokattn's own experiments are imported on its word.
    settings = description["settings"]
    experiment = catalogue.built_in(settings.get("_target_"))
    return Results(
        path, description, list(rows.values()), experiment and experiment.under(settings.get("target"))
    )
