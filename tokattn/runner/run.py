"""The one runner: it plans, resumes, measures, records, logs and reports every experiment."""

import contextlib
import dataclasses
import datetime
from collections.abc import Iterator
from typing import Any

from omegaconf import OmegaConf
from rich import progress
from rich.console import Console

from tokattn.devices.device import ANY_CPU
from tokattn.measure.quantities import Row, key_of
from tokattn.report.outputs import Outputs
from tokattn.report.tracking import Tracker
from tokattn.runner import environment, identity, record
from tokattn.runner.executors import Executor, ask
from tokattn.runner.experiment import Experiment, Plan
from tokattn.runner.record import Record
from tokattn.runner.request import Request
from tokattn.runner.results import Results
from tokattn.runner.rounds import Rounds

TERMINAL = Console(stderr=True)  # one for all, so that the bar of a run within a run goes under its own


def run(experiment: Experiment, request: Request) -> Results | None:
    """Gives None in a process that follows another."""
    experiment = experiment.under(request.target)
    plan = experiment.points(request, ANY_CPU)  # bad settings are refused before any work
    executor: Any = experiment.executor(request, plan)
    if executor.follows:
        with contextlib.closing(executor):
            rounds = _prepare(experiment, request, plan, executor)
            executor.follow(lambda index, round_: list(rounds.turn(index, round_)))
        return None
    with record.claim(request.folder) as stored, contextlib.closing(executor):
        rounds = _prepare(experiment, request, plan, executor)
        description = _describe(request, rounds, stored)
        return _measure(request, rounds, stored, description)


def _prepare(experiment: Experiment, request: Request, plan: Plan, executor: Executor) -> Rounds:
    device = executor.start()
    if device.platform != ANY_CPU.platform:
        plan = experiment.points(request, device)
    plan = experiment.check(request, plan, executor)
    identity.require_agreement(experiment, request, plan, executor)
    return Rounds(experiment, plan, executor, device, request.folder)


def _describe(request: Request, rounds: Rounds, stored: Record) -> Row:
    plan, on_device = rounds.plan, rounds.executor.isolation is not None
    description = {
        "experiment": request.name,
        "about": request.settings.about,
        "started": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        "commit": environment.commit(),
        "keys": rounds.experiment.keys,
        "environment": identity.environment_of(rounds.device if on_device else None, plan),
        "settings": identity.settings_of(request, plan),
        "digest": identity.digest_of(rounds.experiment, plan),
    }
    if stored.rows:
        identity.require_same(stored, description, plan)
    else:
        stored.describe(description | {"notes": ask(rounds.executor, "describing the run", plan.notes)})
        Outputs(request.folder).write("config.yaml", OmegaConf.to_yaml(request.config).encode())
    return record.read_description(request.folder)


def _new_rows(name: str, rounds: Rounds, stored: Record) -> Iterator[Row]:
    """Records lines as they come, and yields each row once no round of it is to follow."""
    columns = (
        "{task.description}",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    # One redraw a second: the bar shares the processor with what is being timed.
    bar = progress.Progress(
        *columns, console=TERMINAL, refresh_per_second=1, transient=True, disable=not TERMINAL.is_terminal
    )
    commit = environment.commit()
    with bar, stored.appending():
        task = bar.add_task(name, total=rounds.steps_left())
        for line in rounds.rows():
            row = stored.append(line | {"commit": commit})
            rounds.latest[key_of(row, rounds.experiment.keys)] = row
            is_final = not rounds.next_round(row) or bool(row.get("reason"))
            bar.advance(task, rounds.plan.timing.rounds + 1 - row.get("rounds", 1) if is_final else 1)
            if is_final:
                yield row


def _tracker(request: Request, rounds: Rounds, description: Row) -> Tracker:
    experiment, plan, settings = rounds.experiment, rounds.plan, dataclasses.asdict(request.settings)
    public = {key: settings[key] for key in experiment.public_settings} | plan.public_config
    labels = (*experiment.public_columns, *plan.public_columns)
    return Tracker(request.settings.wandb, request.folder, description, public, labels)


def _measure(request: Request, rounds: Rounds, stored: Record, description: Row) -> Results:
    experiment, tracker = rounds.experiment, _tracker(request, rounds, description)
    rounds.latest.update(record.latest(stored.rows, experiment.keys))
    failed = True
    try:
        for row in rounds.latest.values():  # each W&B run holds the whole sweep, also after a resume
            if rounds.next_round(row) is None:
                tracker.step(row)
        for row in _new_rows(request.name, rounds, stored):
            tracker.step(row)
        rounds.executor.close()
        stored.drop_earlier_rounds(experiment.keys)
        results = Results(request.folder, description, list(rounds.latest.values()), experiment)
        results.draw(request.folder)
        shareable = results.report.fits is not None or any(not one.private for one in results.report.charts)
        tracker.summarise(results.table, experiment.report if shareable else None)
        failed = results.failed
        return results
    finally:
        tracker.finish(failed)
