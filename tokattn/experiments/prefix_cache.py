"""Time to first token and FLOPs when a prompt's start is already cached, and what voids the cache."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tokattn.devices.device import Device
from tokattn.errors import UserError, require_choice
from tokattn.measure import prefix_reuse
from tokattn.measure.bench import Bench
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.prefix_reuse import CacheSettings, SecondRequest
from tokattn.measure.quantities import Row
from tokattn.prompt_cache.engine import PrefixCache
from tokattn.report import figures, summary
from tokattn.report.content import Chart, Report
from tokattn.runner import axes, sweep
from tokattn.runner.experiment import Plan
from tokattn.runner.request import Request
from tokattn.units import human

if TYPE_CHECKING:
    import pandas as pd

CONTEXT, TIMESTAMP_TOKENS = 2048, 8
# Where one token changes. The prompt's first quarter stands for tools, and its second for a system prompt.
EDITS = {"changed_tool": 1 / 8, "changed_system": 3 / 8, "changed_message": 7 / 8}
SHARED, ONE_TOKEN = "shared", "one_token"
RESULTS = {
    "prompt_tokens": "prompt",
    "cache_read_tokens": "read",
    "cache_write_tokens": "written",
    "first_token_s": "first token",
    "uncached_s": "without the cache",
    "time_share": "time",
    "flops_share": "FLOPs",
    "price_share": "list price",
    "logit_difference": "largest logit change",
}
FUSED_NOTE = "{} takes only whole prompts, so the tokens after a hit ran on a slower kernel: see hit_kernel."
MARKS = {"predicted": "FLOPs, by formula", "measured": "time to first token", "published": "list price"}


@dataclass
class PrefixCacheSettings(sweep.SweepSettings):
    shares: list[float]
    scenarios: list[str]
    read_price_ratio: float
    cache: CacheSettings


def scenarios(length: int, cache: CacheSettings) -> dict[str, SecondRequest]:
    edits = {name: int(share * length) for name, share in EDITS.items()}
    return {
        "timestamp_first": SecondRequest(length, range(TIMESTAMP_TOKENS)),
        "timestamp_last": SecondRequest(length, range(length - TIMESTAMP_TOKENS, length)),
        **{name: SecondRequest(length, range(at, at + 1)) for name, at in edits.items()},
        # Both were written as long ago, but a hit in between has renewed the first.
        "renewed": SecondRequest(length, earlier_s=(1.5 * cache.ttl_s, 0.75 * cache.ttl_s)),
        "expired": SecondRequest(length, earlier_s=(1.5 * cache.ttl_s,)),
        "under_minimum": SecondRequest(min(length, cache.min_tokens - 1)),
    }


def require_valid(settings: PrefixCacheSettings) -> None:
    if not math.isfinite(settings.cache.ttl_s):
        raise UserError("cache.ttl_s must be finite, or nothing could expire")
    for name in settings.scenarios:
        require_choice("scenario", name, [*scenarios(CONTEXT, settings.cache), ONE_TOKEN])
    if not all(0 <= share <= 1 for share in (*settings.shares, settings.read_price_ratio)):
        raise UserError("shares and read_price_ratio must be 0 to 1: write 95% as 0.95")
    if "under_minimum" in settings.scenarios and settings.cache.min_tokens < 2:
        raise UserError("no prompt is under cache.min_tokens: raise it, or drop under_minimum from scenarios")
    if not (settings.shares or settings.scenarios):
        raise UserError("shares and scenarios are both empty: list something to measure")
    PrefixCache(**dataclasses.asdict(settings.cache))


def points(request: Request, device: Device) -> Plan:
    settings, base = request.settings, axes.base_model(request.settings.model)
    require_valid(settings)
    plan = sweep.plan(request, device, base, context=[min(CONTEXT, base.config.position_limit or CONTEXT)])
    cases = [*((SHARED, share) for share in settings.shares), *((name, None) for name in settings.scenarios)]
    inputs = (settings.cache, settings.read_price_ratio)
    each = [
        dataclasses.replace(point, axes=point.axes | {"scenario": name, "shared_share": share}, inputs=inputs)
        for point in plan.points
        for name, share in dict.fromkeys(cases)
    ]
    return dataclasses.replace(plan, points=each)


def measure(point: ModelPoint, bench: Bench) -> Iterator[Row]:
    name, length, (cache, read_price) = point.axes["scenario"], point.context, point.inputs
    if name == ONE_TOKEN:
        return prefix_reuse.movement(point, bench)
    if name == SHARED:
        second = SecondRequest(length, range(round(point.axes["shared_share"] * length), length))
    else:
        second = scenarios(length, cache)[name]
    return prefix_reuse.first_token(point, bench, second, cache, read_price)


def report(table: "pd.DataFrame", description: Row) -> Report:
    timed = table.dropna(subset="first_token_s")
    shared, others = timed[timed.scenario == SHARED], timed[timed.scenario != SHARED]
    maps = summary.series(table[table.scenario == ONE_TOKEN])
    maps = [(label, part) for label, part in maps if (part.status == "ok").any()]
    price = description["settings"]["read_price_ratio"]
    report = Report()
    for label, part in summary.series(timed):
        if text := " ".join(savings(part, price)):
            report.findings.append(summary.named(label, text))
    report.findings += [summary.named(label, spread(part.iloc[0])) for label, part in maps]
    if len(timed):
        report.findings += [
            f"With and without the cache, logits differ by at most {timed.logit_difference.max():.2g}.",
            *summary.caveats(timed),
        ]
    if "hit_kernel" in timed:
        changed = timed[timed.hit_kernel.notna() & (timed.hit_kernel != timed.kernel)]
        fused = changed[changed.kernel.isin(["cudnn", "splash"])].kernel.unique()
        report.findings += [FUSED_NOTE.format(kernel) for kernel in fused]
    if len(shared):
        title, headers = "By the share of the prompt that was sent before", {"shared_share": "shared"}
        report.tables.append(summary.table_of("shares", title, shared, headers | RESULTS))
        report.charts.append(shares_chart(summary.series(shared), price))
    if len(others):
        title, headers = "What keeps the cache, and what voids it", {"scenario": "scenario"}
        report.tables.append(summary.table_of("scenarios", title, others, headers | RESULTS))
        report.charts.append(scenarios_chart(summary.series(others)))
    if maps:
        report.charts.append(movement_chart(maps))
    return report


def savings(part: "pd.DataFrame", price: float) -> Iterator[str]:
    """What one series shows."""
    shared = part[part.scenario == SHARED].sort_values("shared_share")
    for row in shared[shared.cache_read_tokens > 0].tail(2).itertuples():
        yield (
            f"With {row.cache_read_tokens:,.0f} of {row.prompt_tokens:,.0f} tokens cached, the first token "
            f"comes {human('_ratio', 1 / row.time_share)} as fast: {human('_share', row.time_share)} of the "
            f"time, where a list price of {price:g} asks {human('_share', row.price_share)}."
        )
    for row in shared[shared.shared_share == 0].itertuples():
        yield f"A miss, which writes the cache, takes {row.time_share:.1%} of the time without one."
    read = part.set_index("scenario").cache_read_tokens
    if {"timestamp_first", "timestamp_last"} <= set(read.index):
        yield (
            f"A timestamp at the start leaves {read['timestamp_first']:,.0f} tokens to read, "
            f"and one at the end {read['timestamp_last']:,.0f}."
        )


def spread(row: "pd.Series") -> str:
    moved = (np.array(row.k_moved_shares) > 0) | (np.array(row.v_moved_shares) > 0)
    at = int(row.changed_position)
    earlier, later = moved[:, :at], moved[:, at + 1 :]
    return (
        f"one changed token moves the K or V of {earlier.sum()} earlier tokens. Of later ones it moves "
        f"{later[0].sum()} in the first layer, and {later[1:].sum():,} of {later[1:].size:,} in those above."
    )


def shares_chart(parts: figures.Series, price: float) -> Chart:
    figure, (ax,) = figures.panels(1)
    for index, (_, part) in enumerate(parts):
        part, look = part.sort_values("shared_share"), figures.style(index)
        ax.plot(part.shared_share, part.flops_share, color=look["color"], **figures.BAND)
        ax.plot(part.shared_share, part.time_share, **look, **figures.DOT)
        ends = (part[f"first_token_{end}_s"] / part.uncached_s for end in ("low", "high"))
        ax.vlines(part.shared_share, *ends, color=look["color"], linewidth=1)
        ax.plot(part.shared_share, part.price_share, **figures.PUBLISHED)
    ax.set_title("Cost, as a share of no cache", fontsize=10, loc="left")
    ax.set_xlabel("share of the prompt sent before", fontsize=9)
    ax.set_ylim(bottom=0)
    for which in "xy":
        figures.format_axis(ax, which, "_share", log=False)
    figures.legend(figure, [label for label, _ in parts], **MARKS)
    caption = (
        f"The list price charges {price:g} for a token that is read and 1 for any other, with no write fee."
    )
    return Chart("shares", caption, figure)


def scenarios_chart(parts: figures.Series) -> Chart:
    figure, axes = figures.panels(len(parts))
    for index, (ax, (label, part)) in enumerate(zip(axes, parts, strict=True)):
        bars = ax.barh(
            part.scenario.str.replace("_", " "), part.time_share, color=figures.style(index)["color"]
        )
        ax.bar_label(bars, [f"{read:,.0f} read" for read in part.cache_read_tokens], fontsize=8.5, padding=3)
        ax.set_title(figures.literal(label or "Time to first token"), fontsize=10, loc="left")
        ax.set_xlabel("share of the time without a cache", fontsize=9)
        ax.margins(x=0.2)
        ax.invert_yaxis()
        figures.format_axis(ax, "x", "_share", log=False)
    return Chart("scenarios", "A second request after a first, with the tokens that it read.", figure)


def movement_chart(parts: figures.Series) -> Chart:
    from matplotlib.colors import LogNorm

    figure, axes = figures.panels(2 * len(parts), columns=2)
    panels = [(label, part.iloc[0], name) for label, part in parts for name in "kv"]
    for ax, (label, row, name) in zip(axes, panels, strict=True):
        moved = np.ma.masked_equal(row[f"{name}_moved_shares"], 0)
        image = ax.imshow(
            moved, norm=LogNorm(1e-3, 1), origin="lower", aspect="auto", interpolation="nearest"
        )
        ax.set_title(figures.literal(summary.named(label, name.upper())), fontsize=10, loc="left")
        ax.set_xlabel(f"position (token {row.changed_position:.0f} changed)", fontsize=9)
        ax.set_ylabel("layer", fontsize=9)
        ax.locator_params(axis="y", integer=True)
        ax.grid(False)
    figure.colorbar(image, ax=axes, extend="both", label="change, as a share of the vector's length")
    return Chart(
        "movement", "How far K and V move when one early token changes. White is not at all.", figure
    )


EXPERIMENT = sweep.Sweep(
    points=points,
    measure=measure,
    report=report,
    settings=PrefixCacheSettings,
    keys=("scenario", "shared_share", *axes.KEYS),
    columns=(*RESULTS, "prefill_flops", "uncached_flops"),
    unused=("batch", "decoding", "new_tokens", *sweep.INFERENCE_ONLY),
    public_settings=("sweep", "timing", "shares", "scenarios", "read_price_ratio", "cache"),
    public_columns=("scenario", *sweep.PUBLIC_COLUMNS),
)
