"""How quality falls with length: loss past the trained context, and recall of a planted fact."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tokattn.attention import pattern
from tokattn.errors import UserError, require_count
from tokattn.experiments.runner import checkpoint, summary
from tokattn.experiments.runner.axes import make_point
from tokattn.experiments.runner.sweep import TIMED_ONLY
from tokattn.experiments.runner.trained import Trained, TrainedSettings
from tokattn.measure.point import Conditions, Point, Row
from tokattn.measure.worker import Job
from tokattn.model.data import Data, Text
from tokattn.model.recipe import Recipe
from tokattn.model.source import Source
from tokattn.report import figures
from tokattn.report.content import Chart, Report, Table

if TYPE_CHECKING:
    import pandas as pd

BINS_IN_CONTEXT = 8


@dataclass
class Fact:
    attention: list[str]
    window: int
    context: list[int]
    depth: list[float]
    trials: int

    def __post_init__(self) -> None:
        require_count(**{"fact.trials": self.trials, "fact.context": min(self.context, default=0)})
        if not (self.attention and self.depth and all(0 <= depth <= 1 for depth in self.depth)):
            raise UserError("fact.attention and fact.depth need values, and each depth lies from 0 to 1")


@dataclass
class ContextQualitySettings(TrainedSettings):
    test_factor: int
    checkpoint: str | None
    fact: Fact


def bin_ends(context: int, factor: int) -> list[int]:
    ends = np.arange(1, BINS_IN_CONTEXT * factor + 1) * context // BINS_IN_CONTEXT
    return sorted(set(ends.tolist()) - {0})


def loss_by_position(
    point: Point, conditions: Conditions, data: Data, recipe: Recipe, factor: int
) -> Iterator[Row]:
    from tokattn.measure.training import trainer
    from tokattn.model.transformer import require_positions

    require_positions(point.config, point.context * factor)
    run = trainer(point, conditions, data, recipe)
    run.train_to(recipe.steps)
    losses, ends = run.held_out(point.context * factor)[0], bin_ends(point.context, factor)
    for start, end in zip([0, *ends], ends, strict=False):
        yield {"loss_nats": float(losses[:, start:end].mean()), "past_trained_length": end > point.context}


def recall_by_depth(point: Point, checkpoint_name: str, fact: Fact) -> Iterator[Row]:
    from tokattn.measure import planted_fact, stages
    from tokattn.tokens.tokenizer import load_tokenizer

    model, tokenizer = stages.weights(point), load_tokenizer(checkpoint_name)
    for depth in dict.fromkeys(fact.depth):
        found = planted_fact.recall(model, tokenizer, point.context, depth, fact.trials, point.seed)
        yield {**found, "model_limit_tokens": point.config.max_context}


class ContextQuality(Trained):
    Settings = ContextQualitySettings
    keys = (*Trained.keys, "test", "up_to_tokens", "depth_share")
    columns = ("loss_nats", "recall_share")
    public_columns = (*Trained.public_columns, "test")
    without = ("cache_dtype", *TIMED_ONLY, "train.eval_every")

    @functools.cached_property
    def fetched(self) -> tuple[Source | None, str | None]:
        return checkpoint.fetch(self.settings.checkpoint, self.request)

    def plan(self, platform: str) -> list[Point]:
        require_count(test_factor=self.settings.test_factor)
        if not isinstance(self.data, Text):
            raise UserError("loss by position needs text: set data to python-docs or a text file")
        points = super().plan(platform)
        for point in points:
            self.data.require_context(point.context * self.settings.test_factor)
            point.axes["test"] = "loss"
        fact, source = self.settings.fact, self.fetched[0]
        if source is None:
            if unused := [key for key in self.request.overridden if key.startswith("fact.")]:
                raise UserError(f"{min(unused)} needs a checkpoint: {self.fetched[1]}")
            return points
        for name in dict.fromkeys(fact.attention):
            variants = pattern.resolve(self.request.variants.get(name, name), self.request.config_folders)
            if pattern.has_setting(variants, "window"):
                variants = pattern.configure(variants, {"window": fact.window})
            for context in dict.fromkeys(fact.context):
                values = {"attention": name, "context": context, "batch": 1, "decoding": "cached", "seed": 0}
                point = make_point(source.changed(attention=variants), values, platform)
                point.axes["test"] = "fact"
                points.append(point)
        return points

    def notes(self) -> Row:
        return {"no_checkpoint": self.fetched[1]}

    def parts(self, point: Point) -> list[Row]:
        if point.axes["test"] == "fact":
            return [{"depth_share": depth} for depth in dict.fromkeys(self.settings.fact.depth)]
        return [{"up_to_tokens": end} for end in bin_ends(point.context, self.settings.test_factor)]

    def job(self, point: Point, conditions: Conditions) -> Job:
        settings = self.settings
        if point.axes["test"] == "fact":
            return functools.partial(recall_by_depth, point, settings.checkpoint, settings.fact)
        return functools.partial(
            loss_by_position, point, conditions, self.data, settings.train, settings.test_factor
        )

    @classmethod
    def report(cls, table: "pd.DataFrame", description: Row) -> Report:
        report = Report()
        if len(losses := table.dropna(subset="loss_nats")):
            add_losses(report, losses)
        if len(recalls := table.dropna(subset="recall_share")):
            add_recalls(report, recalls)
        elif reason := description["notes"]["no_checkpoint"]:
            report.findings.append(f"Recall of a planted fact was not measured: {reason}")
        return report


def add_losses(report: Report, losses: "pd.DataFrame") -> None:
    import pandas as pd

    parts = summary.series(losses, "seed")
    figure, (ax,) = figures.panels(1)
    rows = []
    for index, (label, part) in enumerate(parts):
        curve, trained = part.groupby("up_to_tokens").loss_nats.mean(), part.context.iloc[0]
        ax.plot(curve.index, curve, **figures.style(index), **figures.DOT)
        ax.axvline(trained, color=figures.INK, linewidth=0.9, linestyle="--")
        # The first positions have little to go on, so they would flatter any later ones.
        inside, past = (
            curve[(curve.index > trained / 2) & (curve.index <= trained)],
            curve[curve.index > trained],
        )
        rows.append({"series": label or None, "inside_nats": inside.mean(), "past_nats": past.mean()})
        text = f"the loss is {inside.mean():.2f} nats in the second half of the trained {trained:,} tokens"
        text += f", and {past.mean():.2f} from there to {curve.index.max():,.0f}." if len(past) else "."
        report.findings.append(summary.named(label, text))
    ax.set(xlabel="position (tokens)", ylabel="held-out loss (nats)")
    figures.legend(figure, [label for label, _ in parts])
    headers = {
        "series": "positions",
        "inside_nats": "second half of the trained length",
        "past_nats": "past it",
    }
    report.tables.append(Table("loss_by_position", "Held-out loss (nats)", pd.DataFrame(rows), headers))
    report.charts.append(Chart("loss_by_position", "The dashed line is the trained length.", figure))


def add_recalls(report: Report, recalls: "pd.DataFrame") -> None:
    model, trials = recalls.model.iloc[0], recalls.trials.iloc[0]
    figure, axes = figures.panels(recalls.attention.nunique())
    for ax, (name, part) in zip(axes, recalls.groupby("attention", sort=False), strict=True):
        grid = part.pivot_table("recall_share", "depth_share", "context")
        ax.imshow(grid, cmap="Blues", vmin=0, vmax=1.6, aspect="auto")
        for (row, column), share in np.ndenumerate(grid.to_numpy()):
            ax.text(column, row, "" if np.isnan(share) else f"{share:.0%}", ha="center", va="center")
        ax.set_xticks(range(grid.shape[1]), [f"{context:,}" for context in grid.columns])
        ax.set_yticks(range(grid.shape[0]), [f"{depth:.0%}" for depth in grid.index])
        ax.set(xlabel="context (tokens)", ylabel="depth of the fact")
        ax.set_title(figures.literal(name), fontsize=10, loc="left")
        ax.grid(False)
        overflowing = part.context > part.window
        groups = (
            {"": part}
            if not overflowing.any()
            else {
                " while the prompt fits in the window": part[~overflowing],
                " of longer prompts' facts that are inside it": part[
                    overflowing & (part.distance_tokens <= part.window)
                ],
                " of those outside it": part[overflowing & (part.distance_tokens > part.window)],
            }
        )
        shares = [f"{group.recall_share.mean():.0%}{case}" for case, group in groups.items() if len(group)]
        report.findings.append(f"With {name} attention, {model} recalls {', '.join(shares)}.")
    headers = {"attention": "attention", "window": "window", "context": "context", "depth_share": "depth"}
    headers |= {"distance_tokens": "distance", "recall_share": "recall"}
    report.tables.append(Table("planted_fact", f"{model}, {trials:.0f} trials each", recalls, headers))
    report.charts.append(
        Chart("planted_fact", f"How often {model} repeats a planted five-digit code.", figure)
    )
