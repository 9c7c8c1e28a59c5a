"""Runs or reuses the experiments that the claims need, and sets our figures beside the published ones."""

import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokattn.errors import Unreachable, UserError, require_choice
from tokattn.experiments.claims.claim import Claim
from tokattn.experiments.claims.readings import READINGS, NotMeasurable, Reading, require_public
from tokattn.experiments.runner.experiment import Experiment, Request, Settings, as_list
from tokattn.experiments.runner.launch import run_experiment
from tokattn.experiments.runner.overrides import quoted
from tokattn.experiments.runner.results import Results, read_results
from tokattn.report import record
from tokattn.report.content import Report, Table
from tokattn.report.record import Row
from tokattn.tokens.corpus import corpus_files
from tokattn.tokens.text import digest
from tokattn.units import human

if TYPE_CHECKING:
    import pandas as pd

STATED = ("claim", "source", "published", "unit", "test", "tolerance")
VERDICTS = {"holds": "hold", "differs": "differ", "not_measurable": "could not be measured"}


@dataclass
class ClaimsSettings(Settings):
    corpus: str | None
    folders: Any
    only: Any
    runs: dict[str, str]
    claims: dict[str, Claim]


def read(claim: Claim, results: Results) -> Reading:
    rows, settings = results.table, results.description["settings"]
    for key, wanted in claim.where.items():
        rows = rows[rows[key] == wanted] if key in rows else rows[: len(rows) * (settings.get(key) == wanted)]
        if rows.empty:
            raise NotMeasurable(f"{results.description['experiment']} has no row with {key} {wanted}")
    found = READINGS[claim.reading](rows, results.description, *claim.columns)
    if abs(found.ours - claim.published) < found.margin and claim.verdict(found.ours) == "differs":
        raise NotMeasurable(f"too noisy to tell ({found.basis}): raise timing.rounds")
    return found


def stored_runs(folder: str) -> list[Results]:
    """A run's folder, or the runs inside an earlier report."""
    results = read_results(folder)
    if results.experiment is not Claims:
        return [results]
    return [read_results(path.parent) for path in sorted(results.folder.glob(f"*/{record.RUN}"))]


class Claims(Experiment):
    Settings = ClaimsSettings
    keys = ("name",)
    columns = (*STATED, "ours", "verdict", "figure", "basis", "device")
    public_columns = ("unit", "test", "verdict")

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        settings = self.settings
        wanted = as_list(settings.only) if settings.only else []
        for name in (*wanted, *filter(None, (claim.run for claim in settings.claims.values()))):
            require_choice("run", name, settings.runs)
        self.claims = {name: c for name, c in settings.claims.items() if not wanted or c.run in wanted}
        self.corpus = corpus_files(settings.corpus) if settings.corpus else {}
        given = {folder: stored_runs(folder) for folder in as_list(settings.folders)}
        self.stored = [results for runs in given.values() for results in runs]
        self.experiments = {name: run.partition(" ")[0] for name, run in settings.runs.items()}
        needed = {self.experiments[claim.run] for claim in self.claims.values() if claim.run}
        for folder, runs in given.items():
            if not needed & {results.description["experiment"] for results in runs}:
                raise UserError(f"no claim here needs {folder}: name folders of {', '.join(sorted(needed))}")
        used = {run for claim in self.claims.values() for run in (claim.run, claim.against.get("run"))}
        if idle := [name for name in settings.runs if name not in used and self._is_set(name)]:
            raise UserError(f"corpus or runs.{idle[0]} is set, but only= leaves {idle[0]} out: drop either")
        self._made: dict[str, Results | Exception] = {}

    def identity(self) -> Row:
        files = [results.folder / record.RESULTS for results in self.stored if results.rows]
        return super().identity() | {"contents": [digest(path) for path in (*files, *self.corpus.values())]}

    def count(self) -> int:
        return len(self.claims)

    def _is_set(self, name: str) -> bool:
        """Whether the user has said how this run is to be made."""
        on_corpus = self.experiments[name] == "tokenizers" and bool(self.corpus)
        return on_corpus or f"runs.{name}" in self.request.overridden

    def _make(self, name: str) -> Results:
        own = [f"hydra.run.dir={quoted(str(self.folder / name))}", "wandb.mode=disabled"]
        if self.experiments[name] == "tokenizers":
            require_public(map(digest, self.corpus.values()))
            own.append(f"corpus={quoted(self.settings.corpus)}")
        if name not in self._made:
            try:
                self._made[name] = run_experiment(
                    self.experiments[name], self.settings.runs[name].split()[1:] + own
                )
            except Unreachable as error:
                self._made[name] = NotMeasurable(str(error))
            except UserError as error:
                self._made[name] = error
        if isinstance(made := self._made[name], Exception):
            raise made
        return made

    def _find(self, claim: Claim) -> tuple[Reading, Results]:
        """From the first given folder that can settle it, or else from a run of its own."""
        if claim.run is None:
            raise NotMeasurable(claim.remark)
        for results in [] if self._is_set(claim.run) else self.stored:
            if results.description["experiment"] == self.experiments[claim.run]:
                try:
                    return read(claim, results), results
                except NotMeasurable:
                    continue
        results = self._make(claim.run)
        try:
            return read(claim, results), results
        except NotMeasurable as error:
            if results.failed:
                raise UserError(f"{claim.run} failed: {error}") from error
            raise

    def _measured(self, claim: Claim) -> Row:
        (ours, basis, _), results = self._find(claim)
        if claim.against:
            (base, its_basis, _), _ = self._find(dataclasses.replace(claim, **claim.against))
            if not base or its_basis != basis:
                raise NotMeasurable(f"{ours:g} of {basis} cannot be set against {base:g} of {its_basis}")
            basis = f"{human(claim.columns[0], ours)} against {human(claim.columns[0], base)}"
            ours /= base
        return {
            "ours": float(ours),
            "basis": "; ".join(filter(None, [basis, claim.remark])),
            "figure": claim.figure and os.path.relpath(results.folder / claim.figure, self.folder),
            "device": results.description["environment"].get("device"),
        }

    def rows(self, done: set[tuple[Any, ...]]) -> Iterator[Row]:
        for name, claim in self.claims.items():
            if (name,) in done:
                continue
            row = {"name": name} | {key: getattr(claim, key) for key in STATED}
            try:
                row |= self._measured(claim)
            except NotMeasurable as error:
                row |= {"status": "skipped", "reason": str(error)}
            except UserError as error:
                row |= {"status": "error", "reason": str(error)}
            yield row | {"verdict": claim.verdict(row.get("ours"))}

    @classmethod
    def report(cls, table: "pd.DataFrame", description: Row) -> Report:
        frame = table.assign(
            **{column: list(map(shown, table[column], table.unit)) for column in ("published", "ours")},
            tolerance=list(map(rule, table.itertuples())),
            source=table.source.str.split(",").str[0],
        )
        counts = [f"{(table.verdict == name).sum()} {words}" for name, words in VERDICTS.items()]
        verdicts = ("claim", "source", "published", "ours", "tolerance", "verdict", "figure")
        return Report(
            [
                f"Of {len(table)} claims, {', '.join(counts[:-1])} and {counts[-1]}.",
                *(f"Measured on {device}." for device in table.device.dropna().unique()),
            ],
            [
                Table("claims", "Published claims", frame, {name: name for name in verdicts}, link="figure"),
                Table(
                    "basis",
                    "What our figures are of",
                    table.dropna(subset="basis"),
                    {name: name for name in ("claim", "basis", "source")},
                ),
            ],
        )


def shown(number: float, unit: str) -> str:
    text = human(f"_{unit}", round(number, 9))  # or float64's rounding would be shown as a finding
    return f"n^{text}" if text and unit == "exponent" else text


def rule(row: Any) -> str:
    if row.test == "near":
        return f"± {human(f'_{row.unit}', row.tolerance)}"
    sign = 1 if row.test == "over" else -1
    return f"{row.test} {shown(row.published + sign * row.tolerance, row.unit)}"
