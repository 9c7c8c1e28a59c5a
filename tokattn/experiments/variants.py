"""The context sweep across attention variants, set against full attention, with a picture of each mask."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tokattn.attention import picture
from tokattn.devices.device import Device
from tokattn.experiments import context_sweep
from tokattn.measure import break_even, compile_only
from tokattn.measure.bench import Bench
from tokattn.measure.inference import inference
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.quantities import Row
from tokattn.report import against_full, compiled, figures, summary
from tokattn.report.content import Chart, Report
from tokattn.runner import axes, sweep
from tokattn.runner.experiment import CompileOnly, Plan
from tokattn.runner.request import Request

if TYPE_CHECKING:
    import pandas as pd

PICTURED_TOKENS = 4096
WORK = {"attention_flops": "attention FLOPs", "decode_traffic_bytes": "a decode step's traffic"}


def points(request: Request, device: Device) -> Plan:
    base = axes.base_model(request.settings.model)
    plan = sweep.plan(request, device, base, context=sweep.default_contexts(base.config, device)[-4:])
    return dataclasses.replace(plan, notes=functools.partial(pictures, plan.points))


def measure(point: ModelPoint, bench: Bench) -> Iterator[Row]:
    yield break_even.columns(point, bench)
    yield from inference(point, bench)


def compiled_measure(point: ModelPoint, bench: Bench) -> Iterator[Row]:
    yield break_even.columns(point, bench)
    yield from compile_only.whole_model(point, bench)


def pictures(planned: Sequence[ModelPoint]) -> Row:
    length = min(max(point.context for point in planned), PICTURED_TOKENS)
    masks = {
        repr(one.mask_rule): one.mask_rule for point in planned for one in point.pattern if one.mask_rule
    }
    levels = {name: np.ceil(255 * picture.density(mask, length)) for name, mask in masks.items()}
    return {
        "mask_tokens": length,
        "masks": {name: pixels.astype(np.uint8).tobytes().hex() for name, pixels in levels.items()},
    }


def report(table: "pd.DataFrame", description: Row) -> Report:
    report = context_sweep.report(table, description)
    report.findings = [
        *against_full.findings(table),
        *mixed_kernels(table),
        *summary.variant_settings(description["settings"]["variants"]),
        *summary.kv_agreement(table),
        *summary.caveats(table),
    ]
    report.tables[:0] = [*against_full.break_even_table(table), *against_full.ratio_table(table)]
    report.charts[:0] = against_full.ratio_chart(table)
    report.charts += mask_charts(description["notes"])
    return report


def compiled_report(table: "pd.DataFrame", description: Row) -> Report:
    report = compiled.report(table, more=WORK)
    report.tables += against_full.break_even_table(table)
    report.findings += [*mixed_kernels(table), *summary.variant_settings(description["settings"]["variants"])]
    report.charts += mask_charts(description["notes"])
    return report


def mixed_kernels(table: "pd.DataFrame") -> Iterator[str]:
    ran = table[(table.status == "ok") & (table.kernel != "own")]
    if ran.groupby("attention").kernel.agg(frozenset).nunique() > 1:
        yield "The variants are on different kernels, which differ too: kernel=blockwise puts them on one."


def mask_charts(notes: Row) -> list[Chart]:
    if not (masks := notes["masks"]):
        return []
    figure, axes = figures.panels(len(masks), columns=4)
    figure.set_figheight(1.1 * figure.get_figheight())  # square panels crowd their titles
    for ax, (name, levels) in zip(axes, masks.items(), strict=True):
        pixels = np.frombuffer(bytes.fromhex(levels), np.uint8) / 255
        picture.draw(ax, pixels.reshape(round(pixels.size**0.5), -1), notes["mask_tokens"], name)
    return [Chart("masks", "The keys that each query sees, for the variants that have a mask.", figure)]


EXPERIMENT = dataclasses.replace(
    context_sweep.EXPERIMENT,
    points=points,
    measure=measure,
    report=report,
    compile_only=CompileOnly(compiled_measure, compiled_report),
)
