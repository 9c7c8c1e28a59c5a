"""Training, with a row and a checkpoint at each evaluation."""

import dataclasses
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from tokattn.devices.device import Device
from tokattn.errors import UserError
from tokattn.measure.bench import Bench
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.quantities import Row
from tokattn.measure.training import trainer
from tokattn.model import checkpoints, trained_config
from tokattn.model.data import Text
from tokattn.model.training import schedule
from tokattn.report import figures, summary
from tokattn.report.content import Chart, Report
from tokattn.runner import axes, record, sweep, trained
from tokattn.runner.experiment import Plan
from tokattn.runner.request import Request
from tokattn.tokens.tokenizer import load_tokenizer

if TYPE_CHECKING:
    import pandas as pd

HEADERS = {
    "step": "step",
    "train_loss_nats": "training loss",
    "held_out_loss_nats": "held-out loss",
    "held_out_correct_share": "held-out accuracy",
    "trained_tokens": "tokens",
    "elapsed_s": "time",
}


def points(request: Request, device: Device) -> Plan:
    # Rows are what ties a folder to its settings, so checkpoints without any could be another run's.
    folder = request.folder
    saved = any(path.name.isdigit() for path in folder.glob("checkpoints/**/[0-9]*"))
    if saved and not record.read_rows(folder):
        raise UserError(f"{folder} holds checkpoints of no recorded run: set another hydra.run.dir")
    record.require_absent(folder, "checkpoints")
    plan, steps = (
        trained.plan(request, device),
        [{"step": step} for step in request.settings.train.eval_steps],
    )
    return dataclasses.replace(
        plan, points=[dataclasses.replace(point, parts=steps) for point in plan.points]
    )


def measure(point: ModelPoint, bench: Bench) -> Iterator[Row]:
    course, recipe, folder = point.inputs, point.inputs.recipe, bench.folder / "checkpoints" / point.label
    tokenizer = load_tokenizer(course.tokenizer or "bytes") if isinstance(course.data, Text) else None
    run = trainer(point, bench, course.data, recipe)
    history: list[Row] = []
    if saved := trained_config.latest(folder):
        run.state, history = checkpoints.restore(saved, run.state)
        run.steps_done = history[-1]["step"]
    else:
        try:
            trained_config.write(folder, point.config, tokenizer)
        except OSError as error:
            raise record.explain(error, folder) from error
    yield from history  # rows that were saved here may not have reached the record
    for step in recipe.eval_steps[len(history) :]:
        start = time.perf_counter()
        loss = run.train_to(step)
        elapsed = time.perf_counter() - start + (history[-1]["elapsed_s"] if history else 0)
        losses, hits = run.held_out(point.context)
        history.append(
            {
                "step": step,
                "train_loss_nats": loss,
                "held_out_loss_nats": float(np.nanmean(losses)),
                "held_out_correct_share": float(np.nanmean(hits)),
                "learning_rate": float(schedule(recipe)(step)),
                "trained_tokens": step * point.batch * point.context,
                "elapsed_s": elapsed,
            }
        )
        if step:
            checkpoints.save(folder, step, run.state, history)
        yield history[-1]


def report(table: "pd.DataFrame", description: Row) -> Report:
    scored = table.dropna(subset="held_out_loss_nats")
    if scored.empty:
        return Report()
    parts = summary.series(scored)
    figure, (ax,) = figures.panels(1)
    findings = []
    for index, (label, part) in enumerate(parts):
        look = figures.style(index)
        ax.plot(part.step, part.train_loss_nats, color=look["color"], **figures.BAND)
        ax.plot(part.step, part.held_out_loss_nats, **look, **figures.DOT)
        first, last = part.iloc[0], part.iloc[-1]
        text = (
            f"in {last.step:,} steps the held-out loss went from {first.held_out_loss_nats:.3f} to "
            f"{last.held_out_loss_nats:.3f} nats, with {last.held_out_correct_share:.1%} of tokens right."
        )
        findings.append(summary.named(label, text))
    ax.set(xlabel="step", ylabel="loss (nats)")
    figures.legend(figure, [label for label, _ in parts], predicted="training", measured="held out")
    chart = Chart("loss", "The training loss is the mean since the evaluation before.", figure)
    return Report(findings, [summary.table_of("train", "Training", scored, HEADERS)], [chart])


EXPERIMENT = sweep.Sweep(
    points=points,
    measure=measure,
    report=report,
    settings=trained.TrainedSettings,
    keys=(*axes.KEYS, "step"),
    columns=tuple(HEADERS),
    unused=("cache_dtype", *sweep.TIMED_ONLY),
    public_settings=trained.PUBLIC_SETTINGS,
)
