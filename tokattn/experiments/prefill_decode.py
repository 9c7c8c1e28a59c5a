"""Why output costs more than input: a prompt shares each read of the weights, and a new token cannot."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tokattn.devices.device import Device
from tokattn.errors import UserError
from tokattn.measure import capacity, compile_only
from tokattn.measure.bench import Bench
from tokattn.measure.inference import inference
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.quantities import Row
from tokattn.report import compiled, figures, summary
from tokattn.report.content import Chart, Report
from tokattn.report.serving import LIST_PRICE_RATIO
from tokattn.runner import axes, sweep
from tokattn.runner.experiment import CompileOnly, Plan
from tokattn.runner.request import Request
from tokattn.theory import costs
from tokattn.units import human

if TYPE_CHECKING:
    import pandas as pd

LARGEST_BATCH = 2**20  # past this, the weights are a rounding error beside the caches
HEADERS = {
    "prefill_s": "first token",
    "prefill_predicted_s": "predicted",
    "decode_per_token_s": "each later token",
    "decode_per_token_predicted_s": "predicted",
    "output_to_input_ratio": "output to input",
    "prefill_compute_share": "prefill: of peak compute",
    "decode_bandwidth_share": "decode: of peak bandwidth",
    "million_input_tokens_usd": "1M input tokens",
    "million_output_tokens_usd": "1M output tokens",
}
WORK = {
    "prefill_flops": "prefill work",
    "prefill_traffic_bytes": "prefill traffic",
    "decode_flops": "decode work",
    "decode_traffic_bytes": "decode traffic",
}


@dataclass
class PrefillDecodeSettings(sweep.SweepSettings):
    hourly_price_usd: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.hourly_price_usd < float("inf"):
            raise UserError(f"hourly_price_usd={self.hourly_price_usd} must be above 0")


def compute_bound_batch(point: ModelPoint, flops_per_byte: float) -> int | None:
    """The smallest batch at which a cached step's FLOPs take longer than its bytes. None if there is none."""

    def waits_for_memory(batch: int) -> bool:
        step = (point.config, point.context - 1, point.context, batch)
        flops, traffic = costs.forward_flops(*step), costs.forward_bytes(*step)
        return not (flops and traffic) or flops.total < flops_per_byte * traffic

    last = costs.largest(waits_for_memory, LARGEST_BATCH)
    return last + 1 if last < LARGEST_BATCH else None


def points(request: Request, device: Device) -> Plan:
    contexts = [64, 256] if device.platform == "cpu" else [256, 1024]
    plan = sweep.plan(request, device, axes.base_model(request.settings.model), context=contexts)
    return sweep.with_inputs(plan, request.settings.hourly_price_usd)


def measure(point: ModelPoint, bench: Bench) -> Iterator[Row]:
    row = yield from inference(point, bench, attention=False)
    input_s, output_s = row["prefill"].seconds / point.context, row["decode_per_token"].seconds
    hourly_price_usd, flops_per_byte = point.inputs, row["ceiling_flops_per_s"] / row["ceiling_bytes_per_s"]
    million_usd_per_s = 1e6 / point.batch * hourly_price_usd / 3600
    yield {
        "output_to_input_ratio": output_s / input_s,
        "million_input_tokens_usd": input_s * million_usd_per_s,
        "million_output_tokens_usd": output_s * million_usd_per_s,
        "compute_bound_batch": compute_bound_batch(point, flops_per_byte) if point.cached else None,
    }


def report(table: "pd.DataFrame", description: Row) -> Report:
    price = human("_usd", description["settings"]["hourly_price_usd"])
    timed = table.dropna(subset="output_to_input_ratio")
    parts = summary.series(timed, "batch") if len(timed) else []
    charts = [chart(timed, parts)] if parts else []
    if parts and "prefill_predicted_s" in table:
        charts.append(predicted_chart(parts))
    return Report(
        [
            *(summary.named(label, " ".join(findings(part))) for label, part in parts),
            *roofline_agreement(timed),
            *summary.caveats(table),
        ],
        [summary.table_of("prefill_decode", f"Time, and cost at {price} an hour", table, HEADERS)],
        charts,
    )


def findings(part: "pd.DataFrame") -> Iterator[str]:
    ends = part.sort_values("batch").iloc[[0, -1]].drop_duplicates("batch")
    ratios = " and ".join(
        f"{human('_ratio', row.output_to_input_ratio)} at batch {row.batch}" for row in ends.itertuples()
    )
    yield f"an output token costs an input token's time {ratios}; price lists say {LIST_PRICE_RATIO}×."
    if (cached := part[part.decoding == "cached"].dropna(subset="decode_flops")).empty:
        return
    # Each row has its own measure of the ceilings, so take the middle answer.
    turning = cached.compute_bound_batch.fillna(np.inf).quantile(0.5, interpolation="lower")
    if np.isinf(turning):
        yield "Decoding never turns compute-bound: every sequence brings its own cache to read."
    else:
        yield f"By the roofline, decoding turns compute-bound at batch {turning:,.0f}."


def roofline_agreement(timed: "pd.DataFrame") -> Iterator[str]:
    for name, phase in [("prefill", "Prefill"), ("decode_per_token", "Decoding")]:
        if f"{name}_roofline_s" in timed:
            ratios = timed[f"{name}_s"] / timed[f"{name}_roofline_s"]
            yield f"{phase} takes {ratios.min():.2f} to {ratios.max():.2f} times the roofline's time."


def predicted_chart(parts: figures.Series) -> Chart:
    figure, axes = figures.panels(2)
    for ax, name, title in zip(
        axes, ("prefill", "decode_per_token"), ("Prefill", "Decode, one token"), strict=True
    ):
        figures.scaling(ax, parts, "batch", title, f"{name}_s", dashed=f"{name}_predicted_s")
    figures.legend(figure, [label for label, _ in parts], measured="measured", promised="predicted")
    return Chart("predicted", "Measured times, and those that the hardware's constants predict.", figure)


def chart(timed: "pd.DataFrame", parts: figures.Series) -> Chart:
    figure, (ratio, roof) = figures.panels(2)
    ratio.axhline(LIST_PRICE_RATIO, color=figures.INK, linewidth=0.9, linestyle="--")
    ratio.annotate(
        "price lists", (0.02, LIST_PRICE_RATIO), xycoords=ratio.get_yaxis_transform(), va="bottom", size=8
    )
    figures.scaling(ratio, parts, "batch", "Output token over input token, in time", "output_to_input_ratio")
    for index, (_, part) in enumerate(parts):
        for phase, seconds, look in [
            ("prefill", "prefill_s", figures.RING),
            ("decode", "decode_per_token_s", figures.DOT),
        ]:
            flops = part[f"{phase}_flops"]
            roof.plot(
                flops / part[f"{phase}_traffic_bytes"], flops / part[seconds], **figures.style(index), **look
            )
    intensity = np.geomspace(0.25, max(roof.get_xlim()[1], 100), 200)
    for _, part in timed.groupby("dtype"):
        limit = np.minimum(part.ceiling_flops_per_s.max(), intensity * part.ceiling_bytes_per_s.max())
        roof.plot(intensity, limit, color=figures.INK, **figures.BAND)
    roof.set_title("Roofline of the measured ceilings", fontsize=10, loc="left")
    roof.set_xlabel("FLOPs for each byte moved", fontsize=9)
    figures.format_axis(roof, "x", "")
    figures.format_axis(roof, "y", "_flops_per_s")
    figures.legend(
        figure, [label for label, _ in parts], predicted="ceiling", compiled="prefill", measured="decode"
    )
    return Chart("prefill_decode", "Batching moves decoding to the right, towards prefill.", figure)


EXPERIMENT = sweep.Sweep(
    points=points,
    measure=measure,
    extra=capacity.measure,
    report=report,
    compile_only=CompileOnly(
        compile_only.whole_model, lambda table, description: compiled.report(table, "batch", WORK)
    ),
    settings=PrefillDecodeSettings,
    columns=(*(name for name in HEADERS if "_predicted_" not in name), "compute_bound_batch", "decode_flops"),
    unused=("mesh",),
    public_settings=(*sweep.PUBLIC_SETTINGS, "hourly_price_usd"),
)
