"""Naive decoding against cached: single steps at exact lengths, and totals summed from them."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from tokattn.devices.device import Device
from tokattn.measure import capacity, compile_only, predictions, programs, stages
from tokattn.measure.bench import Bench
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.quantities import Row
from tokattn.model.generation import generate
from tokattn.model.transformer import reconfigured
from tokattn.report import compiled, figures, summary
from tokattn.report.content import Chart, Report
from tokattn.runner import axes, sweep
from tokattn.runner.experiment import CompileOnly, Plan
from tokattn.runner.request import Request
from tokattn.theory import costs
from tokattn.units import human

if TYPE_CHECKING:
    import pandas as pd

COMPARED_TOKENS = 4
HEADERS = {
    "decode_per_token_s": "one step",
    "decode_flops": "its FLOPs",
    "summed_s": "all steps, summed",
    "summed_flops": "their FLOPs",
    "speedup_ratio": "speed-up of a step",
    "speedup_low_ratio": "from",
    "speedup_high_ratio": "to",
    "same_tokens": "same tokens",
}
WORK = {"decode_flops": "one step's FLOPs", "summed_flops": "all steps' FLOPs, from the shortest context"}


def points(request: Request, device: Device) -> Plan:
    base = axes.base_model(request.settings.model)
    # Each naive step is a whole prefill.
    plan = sweep.plan(request, device, base, context=sweep.default_contexts(base.config, device)[:6])
    return sweep.with_inputs(plan, min(point.context for point in plan.points))


def total_work(point: ModelPoint) -> Row:
    total = costs.summed_flops(point.config, point.inputs, point.context, point.batch, point.cached)
    return {"summed_flops": total}


def compile_for_target(point: ModelPoint, bench: Bench) -> Iterator[Row]:
    yield total_work(point)
    yield from compile_only.whole_model(point, bench)


def measure(point: ModelPoint, bench: Bench) -> Iterator[Row]:
    if bench.first:
        yield predictions.model_columns(point) | total_work(point)
    prefill, decoding = stages.Prefill(point, bench), stages.Decode(point, bench)
    yield decoding.columns
    bench.require_room(max(prefill.program.peak_bytes, decoding.program.peak_bytes))
    model = stages.weights(point, bench)
    yield {"decode_per_token": decoding.time(model, prefill.bind(model)())}
    # The naive row speaks for a cache in the model's dtype, and any other cache for itself.
    if bench.first and (not point.cached or point.config.stored_dtype != point.config.dtype):
        new = min(COMPARED_TOKENS, point.context)
        prompt = programs.prompt(point)[0][:, : point.context - new + 1]
        steps = functools.partial(
            generate, tokens=prompt, max_new_tokens=new, stop_tokens=[], return_logits=True
        )
        unrounded = reconfigured(model, model.config.changed(cache_dtype=None))  # as in the naive rows
        cached, naive = steps(model), steps(unrounded, cached=False)
        # A random model can repeat one token whatever it attends to, so the logits are compared too.
        difference = float(abs(cached[1] - naive[1]).max())
        yield {"same_tokens": bool((cached[0] == naive[0]).all()), "difference_logits": difference}


def derived(table: "pd.DataFrame") -> "pd.DataFrame":
    timed = table.dropna(subset="decode_per_token_s")
    for _, part in summary.series(timed, "context") if len(timed) else ():
        part = part.sort_values("context")
        if part.context.iloc[0] == table.context.min():  # where every total starts
            steps = part.decode_per_token_s.to_numpy(float)
            table.loc[part.index, "summed_s"] = summed(part.context.to_numpy(), steps)
    for index, row in timed[timed.decoding == "cached"].iterrows():
        for _, naive in summary.partners(timed[timed.decoding == "naive"], row, "decoding").iterrows():
            table.loc[index, "speedup_ratio"] = naive.decode_per_token_s / row.decode_per_token_s
            if found := summary.ratio("decode_per_token_s", naive, row):
                table.loc[index, ["speedup_low_ratio", "speedup_high_ratio"]] = found.low, found.high
    return table


def report(table: "pd.DataFrame", description: Row) -> Report:
    parts = summary.series(table, "context")
    exponents = summary.fits(
        parts, ["decode_attention_flops", "decode_flops", "decode_per_token_s", "summed_s"]
    )
    start = f"{table.context.min():,}"
    title = f"Totals are for writing from {start} tokens up to the context, summed from single steps"
    figure, axes = figures.panels(3)
    figures.scaling(axes[0], parts, "context", "One step", "decode_per_token_s")
    figures.scaling(axes[1], parts, "context", "FLOPs of one step", predicted="decode_flops")
    figures.scaling(axes[2], parts, "context", f"All steps from {start} tokens, summed", "summed_s")
    figures.legend(figure, [label for label, _ in parts], predicted="formula", measured="measured")
    caption = "Steps are timed at exact lengths. Their total time is interpolated, and is not itself timed."
    return Report(
        [*findings(table, parts), *summary.caveats(table)],
        [summary.table_of("decoding", title, table, HEADERS), *summary.fits_table(exponents)],
        [Chart("decoding", caption, figure)],
        exponents,
    )


def summed(lengths: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The time of every step from the shortest length to each, with a power law between measured ones."""
    every = np.arange(lengths[0], lengths[-1] + 1)
    return np.exp(np.interp(np.log(every), np.log(lengths), np.log(steps))).cumsum()[lengths - lengths[0]]


def findings(table: "pd.DataFrame", parts: figures.Series) -> Iterator[str]:
    for label, part in parts:
        if time := summary.fit(part, "decode_per_token_s"):
            work = summary.fit(part, "decode_attention_flops")
            attention = f", and its attention FLOPs as n^{work.exponent:z.2f}" if work else ""
            yield summary.named(label, f"a step's time grows as {time}{attention}.")
        if len(paired := part.dropna(subset="speedup_ratio").sort_values("context")):
            ends = paired.iloc[[0, -1]].drop_duplicates("context").itertuples()
            gains = " and ".join(f"{human('_ratio', row.speedup_ratio)} at {row.context:,}" for row in ends)
            yield summary.named(label, f"a step is faster than a naive one by {gains} tokens.")
    if len(compared := table.dropna(subset="same_tokens")):
        yield (
            f"Both chose the same tokens at {int(compared.same_tokens.sum())} of {len(compared)} points, "
            f"with logits at most {compared.difference_logits.max():.1e} apart."
        )


EXPERIMENT = sweep.Sweep(
    points=points,
    measure=measure,
    extra=capacity.measure,
    derived=derived,
    report=report,
    compile_only=CompileOnly(
        compile_for_target, lambda table, description: compiled.report(table, more=WORK)
    ),
    columns=(*HEADERS, "decode_attention_flops", "difference_logits"),
    unused=sweep.INFERENCE_ONLY,
)
