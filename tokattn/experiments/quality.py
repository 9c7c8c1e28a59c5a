"""What a cheaper variant forgets: each is trained on the same budget, and set against its cost."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import numpy as np

from tokattn.attention.variant import Variant
from tokattn.devices.device import Device
from tokattn.measure import capacity, predictions, stages
from tokattn.measure.bench import Bench
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.quantities import Row
from tokattn.measure.training import trainer
from tokattn.model.data import Recall
from tokattn.model.recipe import Recipe
from tokattn.model.training import HELD_OUT_SEED, score
from tokattn.report import figures, summary
from tokattn.report.content import Chart, Report, Table
from tokattn.runner import sweep, trained
from tokattn.runner.experiment import Plan
from tokattn.runner.request import Request
from tokattn.theory.config import ModelConfig
from tokattn.units import human_bytes, is_missing

if TYPE_CHECKING:
    import pandas as pd

DISTANCE_BINS = 16
COSTS = {"kv_measured_bytes": "cache", "decode_per_token_s": "decode a token"}
RECALL = {
    "recall_share": "recall",
    "within_reach_share": "within reach",
    "beyond_reach_share": "beyond reach",
}


def reach(config: ModelConfig) -> int | None:
    """How far back a stack of plain windows can carry a fact: each layer moves it by its window less one."""
    masks = [rule.mask for spec in config.layer_specs if (rule := cast(Variant, spec.mixer).mask_rule)]
    windows = [mask.keep.last for mask in masks if mask.keep and not mask.keep.first]
    return sum(windows) - len(windows) if len(windows) == config.layers else None


def points(request: Request, device: Device) -> Plan:
    return trained.plan(request, device, timed=True)


def recall(point: ModelPoint, bench: Bench, task: Recall, recipe: Recipe) -> Row:
    run = trainer(point, bench, task, recipe)
    run.train_to(recipe.steps)
    random = np.random.default_rng(HELD_OUT_SEED)
    tests = [task.with_distances(random, point.batch, point.context) for _ in range(recipe.eval_batches)]
    hits = np.concatenate([score(run.state.weights, batch)[1][:, -task.keys :] for batch, _ in tests])
    distances = np.concatenate([distances for _, distances in tests])

    def share(chosen: np.ndarray) -> float | None:
        return float(hits[chosen].mean()) if chosen.any() else None

    bins = distances * DISTANCE_BINS // point.context
    row: Row = {
        "recall_share": float(hits.mean()),
        "chance_share": 1 / task.values,
        "recall_by_distance_share": [share(bins == index) for index in range(DISTANCE_BINS)],
    }
    if (limit := reach(point.config)) is not None:
        row |= {"reach_tokens": limit, "within_reach_share": share(distances <= limit)}
        row["beyond_reach_share"] = share(distances > limit)
    return row


def measure(point: ModelPoint, bench: Bench) -> Iterator[Row]:
    if bench.first:
        yield predictions.model_columns(point)
        yield recall(point, bench, Recall(), point.inputs.recipe)
    # Costs depend on the weights' shapes alone, so the trained ones need not be kept for later rounds.
    model, prefill = stages.weights(point, bench), stages.Prefill(point, bench)
    if bench.first:
        yield prefill.size(model)[0]
    yield {"decode_per_token": stages.Decode(point, bench).time(model, prefill.bind(model)())}


def report(table: "pd.DataFrame", description: Row) -> Report:
    import pandas as pd

    scored = table.dropna(subset="recall_share")
    if scored.empty:
        return Report()
    parts = summary.series(scored, "seed")
    means = pd.DataFrame([over_seeds(label or part.attention.iloc[0], part) for label, part in parts])
    headers = {"variant": "variant", "params": "parameters", **COSTS, "recall_share": "recall"}
    headers |= {"lowest_share": "lowest seed", "highest_share": "highest seed", **RECALL}
    title = f"Means over {scored.seed.nunique()} seeds; chance is {scored.chance_share.iloc[0]:.1%}"
    return Report(
        [
            *findings(means),
            *summary.variant_settings(description["settings"].get("variants", ())),
            *summary.caveats(table),
        ],
        [Table("quality", title, means, headers)],
        [chart(means, parts)],
    )


def over_seeds(label: str, part: "pd.DataFrame") -> Row:
    ends = {"lowest_share": part.recall_share.min(), "highest_share": part.recall_share.max()}
    return {"variant": label, **part[["params", "reach_tokens", *COSTS, *RECALL]].mean(), **ends}


def pareto_front(means: "pd.DataFrame", cost: str) -> "pd.DataFrame":
    """Those that recall more than everything cheaper, by more than a stray answer or two."""
    ordered = means.sort_values([cost, "recall_share"], ascending=[True, False])
    return ordered[ordered.recall_share > ordered.recall_share.cummax().shift(fill_value=-1) + 0.001]


def findings(means: "pd.DataFrame") -> Iterator[str]:
    for row in means.sort_values("recall_share", ascending=False).itertuples():
        text = f"{row.variant} recalls {row.recall_share:.1%} from {human_bytes(row.kv_measured_bytes)}"
        if not is_missing(row.beyond_reach_share):
            text += (
                f": {row.within_reach_share:.1%} of facts within its reach of {row.reach_tokens:.0f} tokens, "
                f"and {row.beyond_reach_share:.1%} beyond"
            )
        yield text + "."
    for cost, name in [("kv_measured_bytes", "cache"), ("decode_per_token_s", "decode time")]:
        yield f"The Pareto front of recall against {name}: {', '.join(pareto_front(means, cost).variant)}."


def chart(means: "pd.DataFrame", parts: figures.Series) -> Chart:
    figure, axes = figures.panels(3)
    for ax, (cost, name) in zip(axes, COSTS.items(), strict=False):
        front = pareto_front(means, cost)
        ax.step(front[cost], front.recall_share, where="post", color=figures.INK, **figures.BAND)
        for index, row in means.iterrows():
            look = figures.style(index)
            ax.vlines(row[cost], row.lowest_share, row.highest_share, color=look["color"], linewidth=1)
            ax.plot(row[cost], row.recall_share, **look, markersize=6)
        ax.set_xlabel(name, fontsize=9)
        ax.set_xlim(0, 1.1 * means[cost].max())
        ax.locator_params(axis="x", nbins=5)
        figures.format_axis(ax, "x", cost, log=False)
    for index, (_, part) in enumerate(parts):
        centres = (np.arange(DISTANCE_BINS) + 0.5) * part.context.iloc[0] / DISTANCE_BINS
        shares = np.array(part.recall_by_distance_share.tolist(), float).mean(0)
        axes[2].plot(centres, shares, **figures.style(index), **figures.DOT)
    axes[2].set_xlabel("tokens from the fact to the question", fontsize=9)
    for ax in axes:
        ax.set_ylim(0, 1.04)
        figures.format_axis(ax, "y", "_share", log=False)
    axes[0].set_ylabel("recall", fontsize=9)
    figures.legend(figure, list(means.variant), predicted="Pareto front")
    return Chart("quality", "Recall against cost, and against distance. Bars span the seeds.", figure)


EXPERIMENT = sweep.Sweep(
    points=points,
    measure=measure,
    extra=capacity.measure,
    report=report,
    settings=trained.TrainedSettings,
    columns=(*RECALL, *COSTS, "reach_tokens"),
    unused=("data", "tokenizer", "cache_dtype", *sweep.INFERENCE_ONLY, "train.eval_every"),
    public_settings=trained.PUBLIC_SETTINGS,
)
