"""Cost against width. Matrices grow as d² and attention as d, so a wider model is quadratic only later."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tokattn.devices.device import Device
from tokattn.errors import Failure, UserError
from tokattn.measure import capacity, compile_only, layer_split
from tokattn.measure.bench import Bench
from tokattn.measure.inference import inference
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.quantities import Row
from tokattn.report import compiled, figures, summary
from tokattn.report.content import Chart, Report
from tokattn.runner import axes, sweep
from tokattn.runner.experiment import CompileOnly, Plan
from tokattn.runner.request import Request
from tokattn.units import human, roughly

if TYPE_CHECKING:
    import pandas as pd

WHOLE = {
    "params": "parameters",
    "kv_measured_bytes": "KV cache",
    "peak_compiled_bytes": "peak compiled",
    "peak_measured_bytes": "peak measured",
    "prefill_s": "prefill",
    "decode_per_token_s": "decode a token",
}
SPLIT = {"attention_s": "attention", "projections_s": "projections", "mlp_s": "MLP"}
TAKEOVER = {
    "takeover_predicted_tokens": "takes over, by FLOPs",
    "takeover_measured_tokens": "takes over, timed",
}
WORK = {"params": "parameters", "takeover_predicted_tokens": "attention takes over, by FLOPs"}


def points(request: Request, device: Device) -> Plan:
    base = axes.base_model(request.settings.model)
    if base.location:
        raise UserError("loaded weights have one width: name the model's config.json, or use a preset")
    return sweep.plan(request, device, base)


def measure(point: ModelPoint, bench: Bench) -> Iterator[Row]:
    yield from inference(point, bench, attention=False)
    if bench.first:
        yield layer_split.attention_size(point, bench)
    if split := layer_split.attention_times(point, bench):
        split |= layer_split.matrix_times(point, bench)
    yield split
    if bench.first:
        predicted = layer_split.predicted_takeover(point)
        yield {"takeover_predicted_tokens": predicted}
        if predicted and "projections" in split:
            yield {"takeover_measured_tokens": timed_takeover(point, bench, predicted)}


def compile_for_target(point: ModelPoint, bench: Bench) -> Iterator[Row]:
    yield from compile_only.whole_model(point, bench)
    yield {"takeover_predicted_tokens": layer_split.predicted_takeover(point)}


def timed_takeover(point: ModelPoint, bench: Bench, predicted: int) -> int | None:
    """The search is slow, so points share it. Of the position schemes only ALiBi changes what it times."""
    position = "alibi" if point.config.position == "alibi" else "none"
    same = (point.axes["attention"], repr(dataclasses.replace(point.config, position=position)), point.batch)
    try:
        return bench.once(("takeover", same), lambda: layer_split.measured_takeover(point, bench, predicted))
    except Failure:  # it lies at a length that does not fit, which is no fault of this row
        return None


def report(table: "pd.DataFrame", description: Row) -> Report:
    parts = summary.series(
        table, "d_model", "kv_heads" if summary.kv_heads_follow_width(table) else "d_model"
    )
    exponents = summary.fits(parts, ["params", "kv_measured_bytes", "prefill_s", *SPLIT], x="d_model")
    return Report(
        [*findings(table, parts), *summary.caveats(table)],
        [
            summary.table_of("width", "The whole model", table, WHOLE),
            summary.table_of(
                "layer",
                "One layer, and the context at which attention takes over",
                table,
                SPLIT | TAKEOVER,
            ),
            *summary.fits_table(exponents),
        ],
        [width_chart(parts), layer_chart(parts)],
        exponents,
    )


def findings(table: "pd.DataFrame", parts: figures.Series) -> Iterator[str]:
    for label, part in parts:
        names = {
            "params": "parameters",
            "prefill_s": "prefill time",
            "mlp_s": "the MLP's",
            "attention_s": "attention's",
        }
        timed = part.dropna(subset="mlp_s")
        laws = {name: law for column, name in names.items() if (law := summary.fit(timed, column, "d_model"))}
        if laws:
            growth = ", ".join(
                f"{name} d^{law.exponent:z.2f} ± {law.margin:.2f}" for name, law in laws.items()
            )
            first = next(iter(laws.values()))
            yield summary.named(label, f"over widths {first.start:,}–{first.stop:,}, growth is: {growth}.")
        known = part.dropna(subset=list(TAKEOVER)).sort_values("d_model")
        ends = [
            f"at width {row.d_model:,} from {human('', row.takeover_predicted_tokens)} tokens by FLOPs and "
            f"about {roughly(row.takeover_measured_tokens)} by the clock"
            for row in known.iloc[[0, -1] if len(known) else []].drop_duplicates("d_model").itertuples()
        ]
        if ends:
            yield summary.named(label, f"attention outweighs the rest of a layer {'; '.join(ends)}.")
    times = table.pivot_table("prefill_s", ["d_model", "context", "batch"], "position").dropna()
    if {"rope", "sinusoidal"} <= set(times):
        ratios = times.rope / times.sinusoidal
        yield f"Prefill with RoPE takes {ratios.min():.2f} to {ratios.max():.2f} times sinusoidal's time."


def width_chart(parts: figures.Series) -> Chart:
    figure, axes = figures.panels(4, columns=2)
    peak = {"predicted": "peak_predicted_bytes", "compiled": "peak_compiled_bytes"}
    figures.scaling(axes[0], parts, "d_model", "Parameters", "params")
    figures.scaling(axes[1], parts, "d_model", "Peak memory", "peak_measured_bytes", **peak, log=True)
    for ax, name, title in [
        (axes[2], "prefill", "Prefill"),
        (axes[3], "decode_per_token", "Decode, one token"),
    ]:
        figures.scaling(ax, parts, "d_model", title, f"{name}_s", predicted=f"{name}_roofline_s")
    figures.legend(
        figure, [label for label, _ in parts], predicted="formula", compiled="compiled", measured="measured"
    )
    return Chart("width", "Cost against width, with head size and MLP ratio fixed.", figure)


def layer_chart(parts: figures.Series) -> Chart:
    label, part = parts[-1]
    figure, (split, takeover) = figures.panels(2)
    stages = [(name, part.assign(stage_s=part[column])) for column, name in SPLIT.items()]
    figures.scaling(split, stages, "d_model", f"One layer at {part.context.iloc[0]:,} tokens", "stage_s")
    columns = {"measured": "takeover_measured_tokens", "predicted": "takeover_predicted_tokens"}
    figures.scaling(
        takeover, [("", part)], "d_model", "Context at which attention takes over", **columns, log=True
    )
    for line in takeover.lines:  # blue is attention, in the panel beside it
        line.set_color(figures.INK)
    figures.legend(figure, list(SPLIT.values()), predicted="by FLOPs", measured="timed")
    return Chart("layer", summary.named(label, "each part of a layer, timed by itself."), figure)


EXPERIMENT = sweep.Sweep(
    points=points,
    measure=measure,
    extra=capacity.measure,
    report=report,
    compile_only=CompileOnly(
        compile_for_target, lambda table, description: compiled.report(table, "d_model", WORK)
    ),
    columns=(*WHOLE, *SPLIT, *TAKEOVER),
    unused=("mesh",),
)
