"""Runs or reuses the experiments that the claims need, and sets our figures beside the published ones."""

import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokattn.claims.claim import Claim
from tokattn.claims.readings import READINGS, NotMeasurable, Reading, require_public
from tokattn.devices.device import Device
from tokattn.errors import Unreachable, UserError, require_choice
from tokattn.measure.bench import Bench
from tokattn.measure.point import Point
from tokattn.measure.quantities import Row
from tokattn.report.content import Report, Table
from tokattn.runner import record
from tokattn.runner.experiment import Experiment, Plan
from tokattn.runner.launch import run_experiment
from tokattn.runner.overrides import quoted
from tokattn.runner.request import Request, Settings, as_list
from tokattn.runner.results import Results, read_results
from tokattn.tokens.corpus import corpus_files
from tokattn.tokens.text import digest
from tokattn.units import human, is_missing

if TYPE_CHECKING:
    import pandas as pd

STATED = ("claim", "source", "published", "unit", "test", "tolerance")
OURS = ("ours", "ours_low", "ours_high")
VERDICTS = {
    "holds": "hold",
    "differs": "differ",
    "inconclusive": "are inconclusive",
    "not_measurable": "could not be measured",
}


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
        if key in rows:
            rows = rows[rows[key] == wanted]
        if rows.empty or (key not in rows and settings.get(key) != wanted):
            raise NotMeasurable(f"{results.description['experiment']} has no row with {key} {wanted}")
    return READINGS[claim.reading](rows, results.description, *claim.columns)


def stored_runs(folder: str) -> list[Results]:
    """A run's folder, or the runs inside an earlier report."""
    results = read_results(folder)
    if results.experiment is not EXPERIMENT:
        return [results]
    return [read_results(path.parent) for path in sorted(results.folder.glob(f"*/{record.RUN}"))]


@dataclass(frozen=True)
class Evidence:
    """Where the claims' rows come from: the folders that were given, and runs that are made as needed."""

    request: Request
    experiments: dict[str, str]  # by the name of the run
    corpus: dict[str, Path]
    stored: list[Results]
    made: dict[str, Results | Exception] = dataclasses.field(default_factory=dict)


def points(request: Request, device: Device) -> Plan:
    settings = request.settings
    wanted = as_list(settings.only) if settings.only else []
    for name in (*wanted, *filter(None, (claim.run for claim in settings.claims.values()))):
        require_choice("run", name, settings.runs)
    claims = {name: claim for name, claim in settings.claims.items() if not wanted or claim.run in wanted}
    corpus = corpus_files(settings.corpus) if settings.corpus else {}
    given = {folder: stored_runs(folder) for folder in as_list(settings.folders)}
    experiments = {name: run.partition(" ")[0] for name, run in settings.runs.items()}
    evidence = Evidence(
        request, experiments, corpus, [results for runs in given.values() for results in runs]
    )
    needed = {experiments[claim.run] for claim in claims.values() if claim.run}
    for folder, runs in given.items():
        if not needed & {results.description["experiment"] for results in runs}:
            raise UserError(f"no claim here needs {folder}: name folders of {', '.join(sorted(needed))}")
    used = {run for claim in claims.values() for run in (claim.run, claim.against.get("run"))}
    if idle := [name for name in settings.runs if name not in used and is_set(evidence, name)]:
        raise UserError(f"corpus or runs.{idle[0]} is set, but only= leaves {idle[0]} out: drop either")
    files = [results.folder / record.RESULTS for results in evidence.stored if results.rows]
    each = [Point(axes={"name": name}, inputs=(claim, evidence)) for name, claim in claims.items()]
    return Plan(each, {"contents": [digest(path) for path in (*files, *corpus.values())]})


def is_set(evidence: Evidence, name: str) -> bool:
    """Whether the user has said how this run is to be made."""
    on_corpus = evidence.experiments[name] == "tokenizers" and bool(evidence.corpus)
    return on_corpus or bool(evidence.request.set_by_user(f"runs.{name}"))


def make(evidence: Evidence, name: str) -> Results:
    own = [f"hydra.run.dir={quoted(str(evidence.request.folder / name))}", "wandb.mode=disabled"]
    if evidence.experiments[name] == "tokenizers":
        require_public(map(digest, evidence.corpus.values()))
        own.append(f"corpus={quoted(evidence.request.settings.corpus)}")
    if name not in evidence.made:
        try:
            evidence.made[name] = run_experiment(
                evidence.experiments[name], evidence.request.settings.runs[name].split()[1:] + own
            )
        except Unreachable as error:
            evidence.made[name] = NotMeasurable(str(error))
        except UserError as error:
            evidence.made[name] = error
    if isinstance(made := evidence.made[name], Exception):
        raise made
    return made


def find(evidence: Evidence, claim: Claim) -> tuple[Reading, Results]:
    """From the first given folder that can settle it, or else from a run of its own."""
    if claim.run is None:
        raise NotMeasurable(claim.remark)
    for results in [] if is_set(evidence, claim.run) else evidence.stored:
        if results.description["experiment"] == evidence.experiments[claim.run]:
            try:
                return read(claim, results), results
            except NotMeasurable:
                continue
    results = make(evidence, claim.run)
    try:
        return read(claim, results), results
    except NotMeasurable as error:
        if results.failed:
            raise UserError(f"{claim.run} failed: {error}") from error
        raise


def measured(evidence: Evidence, claim: Claim) -> Row:
    (ours, basis, interval), results = find(evidence, claim)
    if claim.against:
        (base, its_basis, _), _ = find(evidence, dataclasses.replace(claim, **claim.against))
        if not base or its_basis != basis:
            raise NotMeasurable(f"{ours:g} of {basis} cannot be set against {base:g} of {its_basis}")
        basis = f"{human(claim.columns[0], ours)} against {human(claim.columns[0], base)}"
        ours, interval = ours / base, None
    return {
        "ours": float(ours),
        **dict(zip(("ours_low", "ours_high"), map(float, interval or ()), strict=False)),
        "basis": "; ".join(filter(None, [basis, claim.remark])),
        "figure": claim.figure and os.path.relpath(results.folder / claim.figure, evidence.request.folder),
        "device": results.description["environment"].get("device"),
    }


def measure(point: Point, bench: Bench) -> Iterator[Row]:
    claim, evidence = point.inputs
    row = {key: getattr(claim, key) for key in STATED}
    try:
        row |= measured(evidence, claim)
    except NotMeasurable as error:
        row |= {"status": "skipped", "reason": str(error)}
    except UserError as error:
        row |= {"status": "error", "reason": str(error)}
    yield row | {"verdict": claim.verdict(*map(row.get, OURS))}


def report(table: "pd.DataFrame", description: Row) -> Report:
    frame = table.assign(
        **{column: list(map(shown, table[column], table.unit)) for column in ("published", "ours")},
        interval=list(map(interval_of, table.itertuples())),
        tolerance=list(map(rule, table.itertuples())),
        source=table.source.str.split(",").str[0],
    )
    counts = [f"{(table.verdict == name).sum()} {words}" for name, words in VERDICTS.items()]
    verdicts = ("claim", "source", "published", "ours", "interval", "tolerance", "verdict", "figure")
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


def interval_of(row: Any) -> str:
    ends = dict.fromkeys(shown(end, row.unit) for end in (row.ours_low, row.ours_high) if not is_missing(end))
    return " to ".join(ends) if len(ends) > 1 else ""


def rule(row: Any) -> str:
    if row.test == "near":
        return f"± {human(f'_{row.unit}', row.tolerance)}"
    sign = 1 if row.test == "over" else -1
    return f"{row.test} {shown(row.published + sign * row.tolerance, row.unit)}"


EXPERIMENT = Experiment(
    points=points,
    measure=measure,
    report=report,
    settings=ClaimsSettings,
    keys=("name",),
    columns=(*STATED, *OURS, "verdict", "figure", "basis", "device"),
    public_columns=("unit", "test", "verdict"),
)
