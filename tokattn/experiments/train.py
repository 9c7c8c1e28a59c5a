"""Training, with a row and a checkpoint at each evaluation."""

import functools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tokattn.errors import UserError
from tokattn.experiments.runner import summary
from tokattn.experiments.runner.sweep import TIMED_ONLY
from tokattn.experiments.runner.trained import Trained
from tokattn.measure.point import Conditions, Point, Row
from tokattn.measure.worker import Job
from tokattn.model import trained_config
from tokattn.model.data import Data
from tokattn.model.recipe import Recipe
from tokattn.report import figures, record
from tokattn.report.content import Chart, Report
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


def train(
    point: Point, conditions: Conditions, data: Data, recipe: Recipe, folder: Path, tokenizer: str | None
) -> Iterator[Row]:
    from tokattn.measure.training import trainer
    from tokattn.model import checkpoints
    from tokattn.model.training import schedule

    run = trainer(point, conditions, data, recipe)
    history: list[Row] = []
    if saved := trained_config.latest(folder):
        run.state, history = checkpoints.restore(saved, run.state)
        run.steps_done = history[-1]["step"]
    else:
        try:
            trained_config.write(folder, point.config, load_tokenizer(tokenizer) if tokenizer else None)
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


class Train(Trained):
    keys = (*Trained.keys, "step")
    columns = tuple(HEADERS)
    without = ("cache_dtype", *TIMED_ONLY)

    def parts(self, point: Point) -> list[Row]:
        return [{"step": step} for step in self.settings.train.eval_steps]

    def prepare(self) -> Row:
        # Rows are what ties a folder to its settings, so checkpoints without any could be another run's.
        saved = any(path.name.isdigit() for path in self.folder.glob("checkpoints/**/[0-9]*"))
        if saved and not record.read_rows(self.folder):
            raise UserError(f"{self.folder} holds checkpoints of no recorded run: set another hydra.run.dir")
        return super().prepare()

    def job(self, point: Point, conditions: Conditions) -> Job:
        return functools.partial(
            train,
            point,
            conditions,
            self.data,
            self.settings.train,
            self.folder / "checkpoints" / self.label(point),
            None if self.settings.data == "recall" else self.tokenizer or "bytes",
        )

    @classmethod
    def report(cls, table: "pd.DataFrame", description: Row) -> Report:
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
