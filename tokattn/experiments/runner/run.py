"""The one runner: it checks, resumes, records, logs and reports every experiment."""

import contextlib
import datetime
from collections.abc import Iterator

from hydra.utils import get_object
from omegaconf import OmegaConf
from rich import progress
from rich.console import Console

from tokattn.experiments.runner import environment
from tokattn.experiments.runner.experiment import Experiment, Request
from tokattn.experiments.runner.results import Results
from tokattn.report import record
from tokattn.report.record import Record, Row, key_of
from tokattn.report.tracking import Tracker

_console = Console(stderr=True)  # shared, so that the bar of a run within a run goes under its own


def run(request: Request) -> Results | None:
    experiment: Experiment = get_object(request.config["_target_"])(request)
    if experiment.follows:
        experiment.follow()
        return None
    with record.claim(request.folder) as stored, contextlib.closing(experiment):
        _describe(experiment, stored)
        return _measure(experiment, stored)


def _describe(experiment: Experiment, stored: Record) -> None:
    request, settings = experiment.request, experiment.identity()
    stored.require_same(settings=settings)
    machine = experiment.prepare() | {"versions": environment.versions()}
    stored.require_same(environment=machine)
    if not stored.rows:
        stored.describe(
            {
                "experiment": request.name,
                "about": experiment.settings.about,
                "started": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
                "commit": environment.commit(),
                "keys": experiment.keys,
                "environment": machine,
                "settings": settings,
                "notes": experiment.notes(),
            }
        )
        OmegaConf.save(request.config, request.folder / "config.yaml")


def _new_rows(experiment: Experiment, stored: Record) -> Iterator[Row]:
    """Records rows as they come, and yields each in its final form."""
    done = {key_of(row, experiment.keys) for row in stored.rows if experiment.is_done(row)}
    columns = (
        "{task.description}",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    # One redraw a second: the bar shares the processor with what is being timed.
    bar = progress.Progress(
        *columns, console=_console, refresh_per_second=1, transient=True, disable=not _console.is_terminal
    )
    commit = environment.commit()
    with bar, stored.appending():
        task = bar.add_task(experiment.request.name, total=experiment.count(), completed=len(done))
        for row in experiment.rows(done):
            if isinstance(row, list):
                yield from stored.replace_last([{**final, "commit": commit} for final in row])
            elif key_of(row, experiment.keys) not in done:
                row = stored.append({"status": "ok", **row, "commit": commit})
                bar.advance(task)
                if not experiment.revises:
                    yield row


def _measure(experiment: Experiment, stored: Record) -> Results:
    request, description = experiment.request, record.read_description(stored.folder)
    config, labels = experiment.public_config(), experiment.public_columns
    tracker = Tracker(experiment.settings.wandb, request.folder, description, config, labels)
    failed = True
    try:
        for row in stored.rows:  # each W&B run holds the whole sweep, also after a resume
            if experiment.is_done(row):
                tracker.step(row)
        for row in _new_rows(experiment, stored):
            tracker.step(row)
        experiment.close()
        results = Results(request.folder, description, stored.rows, type(experiment))
        results.draw(request.folder)
        has_public_chart = any(not chart.private for chart in results.report.charts)
        shareable = has_public_chart or results.report.fits is not None
        tracker.summarise(results.table, experiment.report if shareable else None)
        failed = results.failed
        return results
    finally:
        tracker.finish(failed)
