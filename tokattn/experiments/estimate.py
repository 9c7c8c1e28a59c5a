"""Any model's costs on a datasheet's accelerator, by the formulas that the sweeps check. Nothing runs."""

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokattn.devices.device import Device
from tokattn.errors import UserError
from tokattn.measure.bench import Bench
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.point import Point
from tokattn.measure.quantities import Row
from tokattn.model.estimating import deployment, estimate_config, with_format
from tokattn.model.source import Source
from tokattn.report.estimates import MEMORY, PREDICTED, TIME, report
from tokattn.report.serving import PRICES
from tokattn.runner import axes, checks
from tokattn.runner.executors import Executor
from tokattn.runner.experiment import Experiment, Plan
from tokattn.runner.request import Request
from tokattn.theory import weights
from tokattn.theory.costs import MAX_CONTEXT
from tokattn.theory.hardware import Hardware
from tokattn.theory.node import Node

if TYPE_CHECKING:
    import pandas as pd

NO_EFFECT = (*axes.NOT_OFFERED, "model.rope_theta", "model.rope_scaling", "model.norm_eps")
# Named as in the sweeps, which have measured columns beside them.
RENAMED = {"kv_bytes": "kv_predicted_bytes", "peak_bytes": "peak_predicted_bytes"}


AXES, KEYS = (*axes.AXES, "weight_format", "concurrency"), (*axes.KEYS, "weight_format", "concurrency")


@dataclass
class NodeSettings:
    tensor: int
    expert: int


@dataclass
class EstimateSettings(axes.AxisSettings):
    hardware: dict[str, Any]
    weight_format: str | None
    mesh: NodeSettings
    concurrency: int | None
    new_tokens: int | None
    hourly_price_usd: float


def points(request: Request, device: Device) -> Plan:
    hardware = Hardware.of(request.settings.hardware)
    base = Source(axes.base_model(request.settings.model).config)  # no weights are read, so they fix no shape
    defaults: axes.Values = {"context": contexts(base.config.max_context), "dtype": [hardware.usual_dtype]}
    values = axes.values_of(request, base, AXES)
    shapes = axes.product(request, base, values, defaults, hardware.chip)
    settings, has_dtype = request.settings, values["dtype"] != [None]
    node = Node(settings.mesh.tensor, settings.mesh.expert)
    uses = [
        deployment(node, one, settings.new_tokens, settings.hourly_price_usd) for one in values["concurrency"]
    ]
    if len({use.concurrency is None for use in uses}) > 1:
        raise UserError("sweep.concurrency cannot hold null: estimate the static batch in a run of its own")
    if len(shapes) * len(uses) * len(values["weight_format"]) > axes.MAX_POINTS:
        raise UserError(f"the sweep has more than {axes.MAX_POINTS:,} points: split it over several runs")
    return Plan(
        [
            dataclasses.replace(point, inputs=use, axes=point.axes | {"concurrency": use.concurrency})
            for shape in shapes
            for point in in_formats(shape, values["weight_format"], has_dtype)
            for use in uses
        ]
    )


def in_formats(point: ModelPoint, formats: Sequence[str | None], has_dtype: bool) -> Iterator[ModelPoint]:
    """Each is named by what is really stored. The checkpoint's own says so, if another has its name."""
    configs = {asked: with_format(point.config, asked, has_dtype) for asked in formats}
    for config in configs.values():
        label = weights.label(config)
        if config.runtime.weight_format == "native" and label in formats:
            label += " (native)"
        yield dataclasses.replace(point, source=Source(config), axes=point.axes | {"weight_format": label})


def estimated(request: Request, plan: Plan, executor: Executor) -> Plan:
    """The rows cost nothing to make, and a digest of them notices an edited config.json."""
    hardware, plan = Hardware.of(request.settings.hardware), checks.inspected(request, plan, executor)

    def with_row(point: ModelPoint) -> Point:
        cost = dataclasses.asdict(
            estimate_config(point.config, hardware, point.context, point.batch, point.inputs)
        )
        return Point(
            axes=point.axes, inputs={RENAMED.get(name, name): cost[name] for name in cost} | point.axes
        )

    costed, variants = list(map(with_row, plan.points)), list(plan.resolved["variants"])
    digest = hashlib.sha256(repr([point.inputs for point in costed]).encode()).hexdigest()[:12]
    return Plan(costed, plan.resolved | {"estimates": digest}, notes=lambda: {"variants": variants})


def measure(point: Point, bench: Bench) -> Iterator[Row]:
    yield point.inputs


def derived(table: "pd.DataFrame") -> "pd.DataFrame":
    """Rows that name no format counted every weight in their dtype, on one device."""
    formats = table.weight_format.astype(object).fillna(table["dtype"])
    return table.assign(weight_format=formats, tensor=table.tensor.fillna(1).astype(int))


def contexts(model_limit: int | None) -> list[int]:
    longest = min(model_limit or 2**15, MAX_CONTEXT)
    return [2**power for power in range(7, 24, 2) if 2**power < longest] + [longest]


EXPERIMENT = Experiment(
    points=points,
    check=estimated,
    measure=measure,
    report=report,
    settings=EstimateSettings,
    unused=NO_EFFECT,
    derived=derived,
    keys=KEYS,
    columns=(
        "params",
        "active_params",
        *MEMORY,
        *TIME,
        *PREDICTED,
        *PRICES,
        "jax_memory_bytes",
        "weight_format",
        "tensor",
        "concurrency",
    ),
    public_settings=("sweep", "mesh", "new_tokens", "hourly_price_usd"),
    public_columns=(*KEYS, "prefill_bound", "decode_bound"),
)
