"""The context sweep across attention variants, set against full attention, with a picture of each mask."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tokattn.attention import picture
from tokattn.devices.device import Device
from tokattn.experiments import context_sweep
from tokattn.measure import compile_only
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.quantities import Interval, Row
from tokattn.report import compiled, figures, summary
from tokattn.report.content import Chart, Report, Table
from tokattn.runner import axes, sweep
from tokattn.runner.experiment import CompileOnly, Plan
from tokattn.runner.request import Request
from tokattn.units import is_missing

if TYPE_CHECKING:
    import pandas as pd

PICTURED_TOKENS = 4096
COMPARED = {
    "attention_s": "attention alone",
    "prefill_s": "prefill",
    "decode_per_token_s": "decode",
    "kv_measured_bytes": "cache",
    "attention_flops": "attention FLOPs",
}
WORK = {"attention_flops": "attention FLOPs", "decode_traffic_bytes": "a decode step's traffic"}


def points(request: Request, device: Device) -> Plan:
    base = axes.base_model(request.settings.model)
    plan = sweep.plan(request, device, base, context=sweep.default_contexts(base.config, device)[-4:])
    return dataclasses.replace(plan, notes=functools.partial(pictures, plan.points))


def pictures(planned: Sequence[ModelPoint]) -> Row:
    length = min(max(point.context for point in planned), PICTURED_TOKENS)
    masks = {repr(one.rule): one.rule for point in planned for one in point.pattern if one.rule}
    levels = {name: np.ceil(255 * picture.density(mask, length)) for name, mask in masks.items()}
    return {
        "mask_tokens": length,
        "masks": {name: pixels.astype(np.uint8).tobytes().hex() for name, pixels in levels.items()},
    }


def report(table: "pd.DataFrame", description: Row) -> Report:
    report = context_sweep.report(table, description)
    report.findings = [
        *findings(table),
        *mixed_kernels(table),
        *summary.variant_settings(description["settings"]["variants"]),
        *summary.kv_agreement(table),
        *summary.caveats(table),
    ]
    report.tables[:0] = against_full_table(table)
    report.charts += mask_charts(description["notes"])
    return report


def compiled_report(table: "pd.DataFrame", description: Row) -> Report:
    report = compiled.report(table, more=WORK)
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
    return [Chart("masks", "The keys that each query sees.", figure)]


def full_beside(table: "pd.DataFrame", row: "pd.Series") -> "pd.Series | None":
    """The row of full attention that differs in nothing else: by the same kernel, or else by the fastest."""
    full = summary.partners(
        table[table.attention == "full"], row, "attention", "window", "kernel", "cache_dtype"
    )
    full = full.dropna(subset="prefill_s")
    if row.kernel != "own" and row.decoding != "naive":  # a layer of its own may keep a dtype of its own
        full = full[full.cache_dtype == row.cache_dtype]
    full = full.assign(narrowed=full.cache_dtype != row["dtype"], other=full.kernel != row.kernel)
    full = full.assign(shared=-full.kv_heads)  # a variant without KV heads is set against the most of them
    return (
        full.sort_values(["narrowed", "shared", "position", "other", "prefill_s"]).iloc[0]
        if len(full)
        else None
    )


def longest(part: "pd.DataFrame") -> "pd.DataFrame":
    """A series' longest row that was timed, if there is one."""
    return part.dropna(subset="prefill_s").sort_values("context").tail(1)


def against_full_table(table: "pd.DataFrame") -> list[Table]:
    import pandas as pd

    rows = [
        {**row, **{f"{column}_ratio": found.middle for column, found in ratios(row, full).items()}}
        for _, part in summary.series(table, "context")
        for _, row in longest(part).iterrows()
        if (full := full_beside(table, row)) is not None
    ]
    if len(rows) < 2:
        return []
    headers = {f"{column}_ratio": name for column, name in COMPARED.items()}
    return [summary.table_of("against_full", "Against full attention", pd.DataFrame(rows), headers)]


def findings(table: "pd.DataFrame") -> Iterator[str]:
    for label, part in summary.series(table, "context"):
        for _, row in longest(part).iterrows():
            law, full = summary.fit(part, "attention_s"), full_beside(table, row)
            sentences = [f"attention's time grows as {law}."] if law else []
            if full is not None and row.attention != "full":
                has_choice = is_missing(row.kv_heads) and table.kv_heads.nunique() > 1
                base = f"full attention with {full.kv_heads:.0f} KV heads" if has_choice else "full attention"
                sentences.append(f"Against {base} at {row.context:,} tokens: {', '.join(shares(row, full))}.")
            if sentences:
                yield summary.named(label, " ".join(sentences))


def ratios(row: "pd.Series", full: "pd.Series") -> dict[str, Interval]:
    return {column: found for column in COMPARED if (found := summary.ratio(column, row, full))}


def shares(row: "pd.Series", full: "pd.Series") -> Iterator[str]:
    for column, found in ratios(row, full).items():
        unclear = found.low < 1 < found.high
        yield f"{COMPARED[column]} {found.middle:.2g}×" + (" (within the spread)" if unclear else "")


EXPERIMENT = dataclasses.replace(
    context_sweep.EXPERIMENT,
    points=points,
    report=report,
    compile_only=CompileOnly(compile_only.whole_model, compiled_report),
)
