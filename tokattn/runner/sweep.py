"""An experiment that measures a model on a device: its settings, its points and its executor."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokattn.devices import cores, local
from tokattn.devices.device import Device
from tokattn.errors import UserError, require_count
from tokattn.measure.distributed import MeshSettings
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.quantities import Row
from tokattn.measure.timing import Budget
from tokattn.model.source import RUNTIME_SETTINGS, Source
from tokattn.model.transformer import require_runnable
from tokattn.runner import axes, checks, targets
from tokattn.runner.executors import Executor
from tokattn.runner.experiment import Experiment, Plan
from tokattn.runner.hosts import Hosts, ProcessSettings
from tokattn.runner.in_process import InProcess, Limits
from tokattn.runner.request import Request
from tokattn.runner.worker import Worker
from tokattn.theory import costs
from tokattn.theory.chip import HOPPER
from tokattn.theory.config import ModelConfig
from tokattn.theory.hardware import Hardware

# Settings that only `inference` reads, and those that only something timed does.
INFERENCE_ONLY = ("training", "profile", "mesh", "hardware")
TIMED_ONLY = ("decoding", "new_tokens", "timing", *INFERENCE_ONLY)
PUBLIC_SETTINGS = ("sweep", "training", "mesh", "new_tokens", "timing")
PUBLIC_COLUMNS = (
    *axes.AXES,
    "decode_kernel",
    "auto_kernel",
    "peak_method",
    "weights",
    "isolation",
    "mlp",
    "norm",
)
# Default lengths stop where one prefill would take a few seconds.
DEFAULT_PREFILL_FLOPS = {"cpu": 6e11, "gpu": 5e14, "hopper": 4e15, "tpu": 1e15}
FEWEST_DEFAULT_CONTEXTS = 3
# Of a target's hardware, what its rows can depend on.
COMPILED_FOR = ("name", "memory_bytes", "bytes_per_s", "flops_per_s", "gpu", "jax_memory_share")
PROGRAMS_VERSION = 3  # raised when costs change, so that no folder resumes into a mix of old rows and new


@dataclass
class SweepSettings(axes.AxisSettings):
    position: str | None
    decoding: str
    seed: int
    target: Any
    training: bool
    profile: bool
    mesh: MeshSettings
    new_tokens: int
    timing: Budget
    limits: Limits
    hardware: dict[str, Any] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        require_count(new_tokens=self.new_tokens)


@dataclass
class HostsSettings(SweepSettings):
    processes: ProcessSettings = field(default_factory=ProcessSettings)


def default_contexts(config: ModelConfig, device: Device, most_flops: float | None = None) -> list[int]:
    """Powers of two that suit the device and the model."""
    powers = range(7, 14) if device.platform == "cpu" else range(10, 18)
    lengths = [2**power for power in powers if 2**power <= (config.position_limit or 2**power)]
    work = {n: costs.forward_flops(config, 0, n) for n in lengths}
    kind = "hopper" if device.chip.is_at_least(HOPPER) else device.platform
    most = most_flops or DEFAULT_PREFILL_FLOPS[kind]
    quick = [n for n, flops in work.items() if not flops or flops.total <= most]
    return lengths[: max(len(quick), FEWEST_DEFAULT_CONTEXTS)] or [config.position_limit or 1]


def _shape(config: ModelConfig) -> Row:
    shape = {key: value for key, value in config.description.items() if key not in RUNTIME_SETTINGS}
    if quantization := config.caveats.quantization:
        shape["quantization"] = quantization.method
    return json.loads(json.dumps(shape, default=vars))


def _predicting(request: Request, device: Device, points: Sequence[ModelPoint]) -> Hardware | None:
    """The hardware whose predictions stand beside the measured times, if they can be compared."""
    settings = request.settings
    if settings.hardware is None:
        return None
    hardware, wanted = Hardware.of(settings.hardware), settings.timing.threads
    if hardware.chip.platform != device.platform:
        raise UserError(
            f"hardware {hardware.name} is not a {device.platform.upper()}, as this device is: "
            "run +experiment=calibrate here, and use the file that it writes"
        )
    if lacking := {point.config.dtype for point in points} - hardware.flops_per_s.keys():
        dtype = min(lacking)
        raise UserError(f"hardware {hardware.name} has no rate for {dtype}: calibrate with dtype={dtype}")
    threads = cores.count() if wanted == "all" else wanted
    if hardware.threads not in (None, threads) and request.set_by_user("timing.threads"):
        raise UserError(
            f"the hardware was calibrated with timing.threads={hardware.threads}: "
            f"leave out timing.threads={wanted}, or calibrate with it"
        )
    if settings.mesh.devices > 1:
        raise UserError("a sweep's times are predicted for one device: leave out hardware or mesh")
    return hardware


def plan(
    request: Request,
    device: Device,
    base: Source,
    *,
    timed: bool = True,
    needs_weights: bool = True,
    **defaults: Sequence[Any],
) -> Plan:
    """The product of the axes over a model. `defaults` are the values of the axes that nothing has set."""
    settings, stated = request.settings, axes.values_of(request, base)
    usual: dict[str, Sequence[Any]] = {
        "context": default_contexts(base.config, device),
        "dtype": [device.chip.usual_dtype],
    }
    if device.platform != "cpu" and settings.timing.threads not in (None, "all"):
        raise UserError(f"timing.threads has no effect on a {device.platform.upper()}: leave it out")
    if needs_weights:
        require_runnable(base.config)
    points = axes.product(request, base, stated, usual | defaults, device.chip, settings.mesh.sequence > 1)
    if settings.target:  # shapes are enough to compile
        timed = needs_weights = False
    predicting = _predicting(request, device, points)
    timing = settings.timing
    if predicting and predicting.threads:
        threads = "all" if predicting.threads == cores.count() else predicting.threads
        timing = dataclasses.replace(timing, threads=threads)
    base = base.downloaded() if needs_weights else base  # last, so that a bad setting costs no download

    def finished(point: ModelPoint) -> ModelPoint:
        shared = {name: getattr(settings, name) for name in ("new_tokens", "target", *INFERENCE_ONLY)}
        shared["hardware"] = predicting
        return dataclasses.replace(point, source=Source(point.config, base.location), **shared)

    resolved = {
        "programs_version": PROGRAMS_VERSION,
        "sweep": stated,
        "model": _shape(base.config) | {"name": base.config.name},
        "weights": axes.file_facts(base) if needs_weights else {},
        "timing": vars(timing) if timed else None,
    }
    if hardware := targets.hardware_of(request):
        resolved["target_hardware"] = {
            key: value for key, value in dataclasses.asdict(hardware).items() if key in COMPILED_FOR
        }
        resolved["target_memory_bytes"] = settings.limits.memory_bytes  # it decides each row's `fits`
    if isinstance(settings, HostsSettings):
        resolved["processes"] = settings.processes.count
    public = {"sweep": stated, "model": _shape(base.config)}
    budget = timing if timed else Budget()
    return Plan(list(map(finished, points)), resolved, timing=budget, public_config=public)


def with_inputs(planned: Plan, inputs: Any, **changes: Any) -> Plan:
    """The same plan, with something more that each point's measurement needs."""
    points = [dataclasses.replace(point, inputs=inputs) for point in planned.points]
    return dataclasses.replace(planned, points=points, **changes)


def executor_for(request: Request, plan: Plan) -> Executor:
    settings, wanted = request.settings, plan.timing.threads
    limits, processes = settings.limits, getattr(settings, "processes", ProcessSettings())
    devices = getattr(settings, "mesh", MeshSettings()).devices
    if processes.count > 1 and (
        settings.profile or limits.isolate or request.set_by_user("limits.timeout_s")
    ):
        raise UserError("profile, limits.isolate and limits.timeout_s are for one process: drop them")
    if wanted not in (None, "all") and wanted > cores.count():
        raise UserError(f"timing.threads={wanted} is more than the {cores.count()} cores here: use all")
    hardware = targets.hardware_of(request)
    isolate = not local.holds_accelerator() if limits.isolate is None else limits.isolate
    if (isolate or hardware) and processes.count == 1:
        # Virtual devices each need a thread, and what is not timed may as well be quick.
        usual = 1 if plan.resolved["timing"] and devices == 1 else cores.count()
        threads = cores.count() if wanted == "all" else wanted or usual
        variants = {id(variant): variant for point in plan.points for variant in point.pattern}
        own = [variant for variant in variants.values() if not variant.is_built_in]
        return Worker(request.folder, limits, threads, own, hardware)
    if wanted not in (None, "all"):
        raise UserError("timing.threads needs a worker process, which this run has not: leave it out")
    if limits.isolate is False and request.set_by_user("limits.timeout_s"):
        raise UserError("limits.timeout_s needs a worker process to stop: drop it, or limits.isolate=false")
    return Hosts(processes, devices, limits) if processes.count > 1 else InProcess(limits)


@dataclass(frozen=True, kw_only=True)
class Sweep(Experiment):
    """An `Experiment` with the defaults of one whose points are `ModelPoint`s."""

    settings: type[Any] = SweepSettings
    keys: tuple[str, ...] = axes.KEYS
    public_settings: tuple[str, ...] = PUBLIC_SETTINGS
    public_columns: tuple[str, ...] = PUBLIC_COLUMNS
    executor: Callable[[Request, Plan], Executor] = executor_for
    check: Callable[[Request, Plan, Executor], Plan] = checks.checked
