"""Result folders side by side, as ratios to the first. Nothing is measured."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tokattn.errors import UserError
from tokattn.experiments.runner.experiment import Experiment, Request, Settings, as_list
from tokattn.experiments.runner.results import read_results
from tokattn.report import figures, record
from tokattn.report.content import Chart, Report, Table
from tokattn.report.record import Row
from tokattn.units import human, is_missing

if TYPE_CHECKING:
    import pandas as pd

MAIN_QUANTITIES = ("attention_s", "prefill_s", "decode_per_token_s", "train_step_s")
MAIN_LOSSES = ("held_out_loss_nats",)
MAIN_SIZES = ("attention_compiled_bytes", "peak_measured_bytes", "kv_measured_bytes")


@dataclass
class CompareSettings(Settings):
    folders: Any
    quantities: Any


class Compare(Experiment):
    Settings = CompareSettings
    keys = ("quantity", "point", "folder")
    columns = ("value", "baseline", "to_baseline_ratio", "low_ratio", "high_ratio")
    public_columns = ("quantity",)

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        paths = list(
            dict.fromkeys(Path(name).expanduser().resolve() for name in as_list(self.settings.folders))
        )
        if not paths:
            raise UserError("compare needs folders=[FIRST,SECOND], or one folder to redraw")
        if self.folder.resolve() in paths:
            raise UserError(f"{self.folder} is being compared: set another hydra.run.dir")
        root = Path(os.path.commonpath([path.parent for path in paths]))
        self.runs = {str(path.relative_to(root)): read_results(path) for path in paths}
        if empty := [name for name, run in self.runs.items() if not run.rows]:
            raise UserError(f"{empty[0]} holds no rows yet")
        tables = [run.table for run in self.runs.values()]
        self.quantities = self._quantities(tables)
        # Axes that vary inside a folder say which rows belong together. The rest is what is being compared.
        keys = dict.fromkeys(key for run in self.runs.values() for key in run.description["keys"])
        varying = [key for key in keys if any(key in t and t[key].nunique(dropna=False) > 1 for t in tables)]
        self.matched = [key for key in keys if key in varying or key == "context"]
        if lacking := [key for key in self.matched if any(key not in table for table in tables)]:
            raise UserError(f"the folders' rows cannot be paired: only some have the column {lacking[0]}")
        points = [set(self._by_point(table)) for table in tables]
        if alone := [name for name, own in zip(self.runs, points, strict=True) if not own & points[0]]:
            raise UserError(f"{alone[0]} shares no point with the first folder, by {', '.join(self.matched)}")

    def _quantities(self, tables: list["pd.DataFrame"]) -> list[str]:
        numeric = [set(table.select_dtypes("number").dropna(axis=1, how="all")) for table in tables]
        shared = sorted(set.intersection(*numeric))
        main = [name for name in (*MAIN_QUANTITIES, *MAIN_SIZES, *MAIN_LOSSES) if name in shared]
        wanted = main if self.settings.quantities is None else as_list(self.settings.quantities)
        if set(wanted) - set(shared) or (not wanted and len(tables) > 1):
            raise UserError(f"set quantities=[...] to columns that every folder has: {', '.join(shared)}")
        return wanted

    def _by_point(self, table: "pd.DataFrame") -> dict[str, Row]:
        def label(row: Row) -> str:
            return ", ".join(f"{key} {exact(row[key])}" for key in self.matched if not is_missing(row[key]))

        return {label(row): row for row in table.to_dict("records")}

    def identity(self) -> Row:
        digests = {
            name: hashlib.sha256(json.dumps(run.rows).encode()).hexdigest() for name, run in self.runs.items()
        }
        return super().identity() | {"contents": digests}

    def notes(self) -> Row:
        """What tells the folders apart."""
        facts = {}
        for name, run in self.runs.items():
            table, machine = run.table, run.description["environment"]
            fixed = [
                key for key in ("model", *run.description["keys"]) if key in table and key not in self.matched
            ]
            # Axes and the model's name are read from the rows, which say what really ran.
            stored = run.description["settings"]
            settings = {key: value for key, value in stored.items() if key not in table}
            stated = flattened(
                machine
                | settings
                | {"sweep": {}}
                | {key: stored.get(key) or {} for key in ("model", "attention")}
            )
            facts[name] = {key: human(key, table[key].iloc[0]) for key in fixed} | stated
            facts[name]["commit"] = run.description["commit"]
        return {"folders": facts}

    def rows(self, done: set[tuple[Any, ...]]) -> Iterator[Row]:
        (first, run), *others = self.runs.items()
        if not others:
            with record.claim(run.folder):
                run.draw(run.folder)
            yield {"quantity": "rows_redrawn", "point": "all", "folder": first, "value": len(run.table)}
        baseline = self._by_point(run.table)
        for name, other in others:
            for point, row in self._by_point(other.table).items():
                for quantity in self.quantities:
                    place = {"quantity": quantity, "point": point, "folder": name}
                    yield place | ratio(quantity, row, baseline.get(point, {}))

    @classmethod
    def report(cls, table: "pd.DataFrame", description: Row) -> Report:
        import pandas as pd

        facts = pd.DataFrame.from_dict(description["notes"]["folders"], orient="index").rename_axis("folder")
        if len(facts) == 1:
            return Report(
                [f"Redrew the tables, figures and report.html in {facts.index[0]}, from its record."]
            )
        differing = ["folder", *(name for name in facts if facts[name].nunique(dropna=False) > 1)]
        paired = table.dropna(subset="to_baseline_ratio")
        readable = {name: list(map(human, paired.quantity, paired[name])) for name in ("value", "baseline")}
        headers = {name: name for name in (*cls.keys, "value", "baseline")}
        headers |= {"to_baseline_ratio": "ratio", "low_ratio": "from", "high_ratio": "to"}
        return Report(
            list(findings(paired, facts.index[0])),
            [
                Table("folders", "The folders", facts.reset_index(), {name: name for name in differing}),
                Table("compare", f"Ratios to {facts.index[0]}", paired.assign(**readable), headers),
            ],
            [chart(paired, facts.index[0])] if len(paired) else [],
        )


def flattened(nested: Row, prefix: str = "") -> Row:
    flat: Row = {}
    for key, value in nested.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: str(value)}
    return flat


def exact(value: Any) -> str:
    return f"{value:,.12g}" if isinstance(value, int | float) else str(value)


def ratio(quantity: str, row: Row, baseline: Row) -> Row:
    """The range sets the low end of one side's interval against the high end of the other's."""
    value, base = row.get(quantity), baseline.get(quantity)
    if is_missing(value) or is_missing(base) or not base:
        return {"status": "skipped", "reason": "not in both folders"}
    columns = {"value": value, "baseline": base, "to_baseline_ratio": float(value or 0) / base}
    low, high = (f"{quantity.removesuffix('_s')}_{end}_s" for end in ("low", "high"))
    if low in row and low in baseline:
        columns |= {"low_ratio": row[low] / baseline[high], "high_ratio": row[high] / baseline[low]}
    return columns


def findings(paired: "pd.DataFrame", baseline: str) -> Iterator[str]:
    for (folder, quantity), part in paired.groupby(["folder", "quantity"], sort=False):
        ratios = part.to_baseline_ratio
        text = f"{quantity} in {folder} is {ratios.median():.2f}× that in {baseline} at the median point"
        unclear = int(((part.low_ratio <= 1) & (part.high_ratio >= 1)).sum())
        noise = f"; at {unclear} of {len(part)} the difference is within the spread" if unclear else ""
        yield f"{text} ({ratios.min():.2f} to {ratios.max():.2f}){noise}."


def chart(paired: "pd.DataFrame", baseline: str) -> Chart:
    points, folders = list(paired.point.unique()), list(paired.folder.unique())
    figure, axes = figures.panels(paired.quantity.nunique())
    figure.set_figheight(figure.get_figheight() * min(max(1, len(points) / 14), 5))
    for index, (ax, (quantity, part)) in enumerate(
        zip(axes, paired.groupby("quantity", sort=False), strict=True)
    ):
        ax.axvline(1, color=figures.INK, linewidth=0.9)
        for place, folder in enumerate(folders):
            own, look = part[part.folder == folder], figures.style(place)
            height = (
                np.array([points.index(point) for point in own.point])
                + 0.5 * (place + 0.5) / len(folders)
                - 0.25
            )
            ax.plot(own.to_baseline_ratio, height, **look, linestyle="", markersize=4)
            ax.hlines(height, own.low_ratio, own.high_ratio, color=look["color"], linewidth=1)
        ax.set_yticks(
            range(len(points)), [figures.literal(point) if index % 3 == 0 else "" for point in points]
        )
        ax.set_ylim(len(points) - 0.5, -0.5)
        ax.set_title(figures.literal(quantity), fontsize=10, loc="left")
        figures.format_axis(ax, "x", "_ratio")
    figures.legend(figure, folders)
    return Chart(
        "compare",
        f"Ratios to {baseline}. Bars show how far the timings' spread could move them.",
        figure,
        private=True,
    )
