"""Times a few probe models on this device, and fits the constants from which other times are predicted."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import yaml

from tokattn.devices.device import Device
from tokattn.errors import UserError
from tokattn.measure import ceilings, probes, programs, stages
from tokattn.measure.bench import Bench
from tokattn.measure.calibration import Timed, calibrate
from tokattn.measure.kernel_fit import mean_error
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.quantities import Row
from tokattn.measure.timing import Budget
from tokattn.model.source import Source
from tokattn.report import figures, summary
from tokattn.report.content import Chart, Report, Table
from tokattn.runner import sweep
from tokattn.runner.experiment import Experiment, Plan
from tokattn.runner.in_process import Limits
from tokattn.runner.request import Request, Settings
from tokattn.theory.hardware import Hardware
from tokattn.theory.times.passes import Pass

if TYPE_CHECKING:
    import pandas as pd

FILE = "hardware/calibrated.yaml"
FEWEST_ROWS = 20
KEYS = ("probe", "batch", "context")
HEADERS = {
    **{key: key for key in KEYS},
    "prefill_s": "prefill",
    "prefill_held_out_s": "predicted",
    "decode_per_token_s": "decode a token",
    "decode_per_token_held_out_s": "predicted",
}


@dataclass
class CalibrateSettings(Settings):
    dtype: str | None
    scale: float | None
    timing: Budget
    limits: Limits

    def __post_init__(self) -> None:
        if self.scale is not None and not 0 < self.scale <= 16:
            raise UserError(f"scale={self.scale} must be above 0 and at most 16")


def points(request: Request, device: Device) -> Plan:
    settings = request.settings
    scale = settings.scale or (1 if device.platform == "cpu" else 4)
    dtype = settings.dtype or device.chip.usual_dtype
    configs = {name: probes.model(name, scale, dtype) for name in probes.SHAPES}
    planned = [
        ModelPoint(
            axes={"probe": name, "batch": batch, "context": context}
            | {"kernel": "auto", "attention": probes.ATTENTION.get(name, "full")},
            source=Source(config),
            chip=device.chip,
            batch=batch,
            context=context,
        )
        for name, config in configs.items()
        for batch, context in probes.loads(name, scale)
    ]
    resolved = {"scale": scale, "dtype": dtype, "timing": vars(settings.timing)}
    return Plan(planned, resolved | {"programs_version": sweep.PROGRAMS_VERSION}, timing=settings.timing)


def measure(point: ModelPoint, bench: Bench) -> Iterator[Row]:
    prefill, decoding = stages.Prefill(point, bench), stages.Decode(point, bench)
    bench.require_room(max(prefill.program.peak_bytes, decoding.program.peak_bytes))
    model = stages.weights(point, bench)
    timing, prefilled = prefill.time(model)
    yield {"prefill": timing, "decode_per_token": decoding.time(model, prefilled)}
    limits = ceilings.measure(bench, point.config.dtype, None, prefill.program.peak_bytes)
    yield {
        "decode_steps": programs.decode_steps(point),
        "ceiling_flops_per_s": limits.flops_per_s,
        "ceiling_bytes_per_s": limits.bytes_per_s,
        "device_memory_bytes": round(bench.device.memory_bytes / (bench.device.jax_memory_share or 1)),
    }


def timed_passes(table: "pd.DataFrame", settings: Row) -> Iterator[Timed]:
    """Each row's prefill, and then its decode step."""
    for row in table.itertuples():
        config = probes.model(row.probe, settings["scale"], settings["dtype"])
        yield Timed(config, Pass(0, row.context, row.batch), row.prefill_s)
        yield Timed(config, Pass(row.context - 1, row.context, row.batch), row.decode_per_token_s)


def datasheet(table: "pd.DataFrame", description: Row) -> Row:
    machine = description["environment"]
    return {
        **({"threads": int(table.threads.max())} if machine["platform"] == "cpu" else {}),
        "name": f"{machine['device']} ({machine['platform'].upper()})",
        "memory_bytes": int(table.device_memory_bytes.max()),
        "bytes_per_s": float(f"{table.ceiling_bytes_per_s.max():.3g}"),
        "flops_per_s": {description["settings"]["dtype"]: float(f"{table.ceiling_flops_per_s.max():.3g}")},
    }


def report(table: "pd.DataFrame", description: Row) -> Report:
    rows = table[table.status == "ok"].sort_values(list(KEYS))
    if len(rows) < FEWEST_ROWS:
        return Report(
            [f"Only {len(rows)} probes ran, and a fit needs {FEWEST_ROWS}: resume, or lower scale."]
        )
    stated, timed = datasheet(rows, description), list(timed_passes(rows, description["settings"]))
    found = calibrate(Hardware.of(stated), timed)
    rows["prefill_held_out_s"], rows["decode_per_token_held_out_s"] = found.held_out_s.reshape(-1, 2).T
    known = rows.dropna(subset="prefill_held_out_s")
    prefill, decode = (
        mean_error(known[f"{name}_held_out_s"], known[f"{name}_s"])
        for name in ("prefill", "decode_per_token")
    )
    heading = (
        "# Written by +experiment=calibrate. Its rates are the best that were measured, not a datasheet's.\n"
    )
    return Report(
        [
            f"With its own model left out of the fit, a dense probe's prefill is predicted {prefill:.0%} off "
            f"on average, and its decode step {decode:.0%}.",
            f"The constants are in {FILE}, for this dtype. To use them in estimate or a "
            "sweep, add hardware=calibrated, and --config-dir with this folder.",
            *summary.caveats(table),
        ],
        [Table("calibrate", "The probes: measured, and predicted from the others", rows, HEADERS)],
        [chart(known)],
        files={FILE: heading + yaml.safe_dump(stated, sort_keys=False) + found.timing.as_yaml()},
    )


def chart(rows: "pd.DataFrame") -> Chart:
    figure, axes = figures.panels(2)
    parts = figures.series(rows, ["probe"])
    for ax, name, title in zip(
        axes, ("prefill", "decode_per_token"), ("Prefill", "Decode, one token"), strict=True
    ):
        for index, (_, part) in enumerate(parts):
            ax.plot(
                part[f"{name}_held_out_s"],
                part[f"{name}_s"],
                linestyle="",
                markersize=4,
                **figures.style(index),
            )
        ends = np.quantile(rows[f"{name}_s"], [0, 1])
        ax.plot(ends, ends, color=figures.INK, linewidth=0.8)
        ax.set_title(title, fontsize=10, loc="left")
        ax.set_xlabel("predicted, with its model left out", fontsize=9)
        ax.set_ylabel("measured", fontsize=9)
        figures.format_axis(ax, "x", "_s")
        figures.format_axis(ax, "y", "_s")
    figures.legend(figure, [label for label, _ in parts])
    return Chart("calibrate", "On the line, a prediction is right.", figure)


EXPERIMENT = Experiment(
    points=points,
    measure=measure,
    report=report,
    settings=CalibrateSettings,
    keys=KEYS,
    executor=sweep.executor_for,
    public_settings=("dtype", "scale", "timing"),
    public_columns=("probe",),
)
