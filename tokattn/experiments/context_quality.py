"""How quality falls with length: loss past the trained context, and recall of a planted fact."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tokattn.attention import pattern
from tokattn.devices.device import Device
from tokattn.errors import UserError, require_count
from tokattn.measure import planted_fact, stages
from tokattn.measure.bench import Bench
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.quantities import Row
from tokattn.measure.training import trainer
from tokattn.model.data import Text
from tokattn.model.source import Source
from tokattn.model.transformer import require_positions
from tokattn.report import figures, summary
from tokattn.report.content import Chart, Report, Table
from tokattn.runner import axes, checkpoint, sweep, trained
from tokattn.runner.experiment import Plan
from tokattn.runner.request import Request
from tokattn.tokens.tokenizer import load_tokenizer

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
class ContextQualitySettings(trained.TrainedSettings):
    test_factor: int
    checkpoint: str | None
    fact: Fact


def bin_ends(context: int, factor: int) -> list[int]:
    ends = np.arange(1, BINS_IN_CONTEXT * factor + 1) * context // BINS_IN_CONTEXT
    return sorted(set(ends.tolist()) - {0})


def points(request: Request, device: Device) -> Plan:
    require_count(test_factor=request.settings.test_factor)
    plan = trained.plan(request, device)
    losses = [loss_point(point, request.settings.test_factor) for point in plan.points]
    source, why_not = checkpoint.fetch(request.settings.checkpoint, request)
    if source is None and (idle := request.set_by_user("fact")):
        raise UserError(f"{idle[0]} needs a checkpoint: {why_not}")
    facts = fact_points(request, device, source) if source else ()
    return dataclasses.replace(plan, points=[*losses, *facts], notes=lambda: {"no_checkpoint": why_not})


def loss_point(point: ModelPoint, factor: int) -> ModelPoint:
    if not isinstance(point.inputs.data, Text):
        raise UserError("loss by position needs text: set data to python-docs or a text file")
    point.inputs.data.require_context(point.context * factor)
    parts = [{"up_to_tokens": end} for end in bin_ends(point.context, factor)]
    return dataclasses.replace(point, axes=point.axes | {"test": "loss"}, parts=parts)


def fact_points(request: Request, device: Device, source: Source) -> Iterator[ModelPoint]:
    fact = request.settings.fact
    parts = [{"depth_share": depth} for depth in dict.fromkeys(fact.depth)]
    for name in dict.fromkeys(fact.attention):
        variants = pattern.resolve(request.variants.get(name, name), request.config_folders)
        if pattern.has_setting(variants, "window"):
            variants = pattern.configure(variants, {"window": fact.window})
        for context in dict.fromkeys(fact.context):
            values = {"attention": name, "context": context, "batch": 1, "decoding": "cached", "seed": 0}
            point = axes.make_point(source.changed(attention=variants), values, device.chip)
            inputs = (request.settings.checkpoint, fact.trials)
            yield dataclasses.replace(point, axes=point.axes | {"test": "fact"}, parts=parts, inputs=inputs)


def measure(point: ModelPoint, bench: Bench) -> Iterator[Row]:
    return loss_by_position(point, bench) if point.axes["test"] == "loss" else recall_by_depth(point, bench)


def loss_by_position(point: ModelPoint, bench: Bench) -> Iterator[Row]:
    course, ends = point.inputs, [part["up_to_tokens"] for part in point.parts or ()]
    require_positions(point.config, ends[-1])
    run = trainer(point, bench, course.data, course.recipe)
    run.train_to(course.recipe.steps)
    losses = run.held_out(ends[-1])[0]
    for start, end in zip([0, *ends], ends, strict=False):
        yield {"loss_nats": float(losses[:, start:end].mean()), "past_trained_length": end > point.context}


def recall_by_depth(point: ModelPoint, bench: Bench) -> Iterator[Row]:
    name, trials = point.inputs
    model, tokenizer = stages.weights(point, bench), load_tokenizer(name)
    for part in point.parts or ():
        found = planted_fact.recall(model, tokenizer, point.context, part["depth_share"], trials, point.seed)
        yield {**found, "model_limit_tokens": point.config.max_context}


def report(table: "pd.DataFrame", description: Row) -> Report:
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
        curve, length = part.groupby("up_to_tokens").loss_nats.mean(), part.context.iloc[0]
        ax.plot(curve.index, curve, **figures.style(index), **figures.DOT)
        ax.axvline(length, color=figures.INK, linewidth=0.9, linestyle="--")
        # The first positions have little to go on, so they would flatter any later ones.
        inside, past = (
            curve[(curve.index > length / 2) & (curve.index <= length)],
            curve[curve.index > length],
        )
        rows.append({"series": label or None, "inside_nats": inside.mean(), "past_nats": past.mean()})
        text = f"the loss is {inside.mean():.2f} nats in the second half of the trained {length:,} tokens"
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


EXPERIMENT = sweep.Sweep(
    points=points,
    measure=measure,
    report=report,
    settings=ContextQualitySettings,
    keys=(*axes.KEYS, "test", "up_to_tokens", "depth_share"),
    columns=("loss_nats", "recall_share"),
    unused=("cache_dtype", *sweep.TIMED_ONLY, "train.eval_every"),
    public_settings=trained.PUBLIC_SETTINGS,
    public_columns=(*sweep.PUBLIC_COLUMNS, "test"),
)
