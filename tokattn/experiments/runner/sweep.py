"""An experiment that measures a model on a device, a point at a time."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import operator
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, cast

from tokattn.attention import kernels, pattern
from tokattn.attention.variant import Variant
from tokattn.errors import UserError, require_count
from tokattn.experiments.runner.axes import AXES, Axes, AxisSettings
from tokattn.experiments.runner.experiment import Experiment, Request
from tokattn.measure import device as devices
from tokattn.measure import timing, worker
from tokattn.measure.distributed import MeshSettings
from tokattn.measure.point import Conditions, Point, Row
from tokattn.report.record import key_of
from tokattn.theory import costs

if TYPE_CHECKING:
    import pandas as pd

# Settings that only `inference` reads, and those that only something timed does.
INFERENCE_ONLY = ("training", "profile", "mesh")
TIMED_ONLY = ("decoding", "new_tokens", "timing", *INFERENCE_ONLY)
# Default lengths stop where one prefill would take a few seconds.
DEFAULT_PREFILL_FLOPS = {"cpu": 6e11, "gpu": 4e15, "tpu": 1e15}
FEWEST_DEFAULT_CONTEXTS = 3


@dataclass
class Limits:
    timeout_s: float
    memory_bytes: float | None
    isolate: bool | None

    def __post_init__(self) -> None:
        if not 0 < self.timeout_s <= 1e6 or (self.memory_bytes is not None and not self.memory_bytes > 0):
            raise UserError("limits.timeout_s (at most 1e6) and limits.memory_bytes must be above 0")


@dataclass
class SweepSettings(AxisSettings):
    position: str | None
    decoding: str
    seed: int
    training: bool
    profile: bool
    mesh: MeshSettings
    new_tokens: int
    timing: timing.Budget
    limits: Limits


def _once(function: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    yield function(*arguments)


class Sweep(Experiment):
    Settings: ClassVar[type[Any]] = SweepSettings
    keys: ClassVar[tuple[str, ...]] = (
        "context",
        "kernel",
        *(a for a in AXES if a not in ("context", "kernel")),
    )
    public_settings: ClassVar[tuple[str, ...]] = ("sweep", "training", "mesh", "new_tokens", "timing")
    public_columns: ClassVar[tuple[str, ...]] = (
        *AXES,
        "decode_kernel",
        "peak_method",
        "weights",
        "isolation",
        "mlp",
        "norm",
    )
    without: ClassVar[tuple[str, ...]] = ()  # settings that mean nothing here, and so are refused
    needs_weights: ClassVar[bool] = True

    @staticmethod
    def measure(point: Point, conditions: Conditions) -> Iterator[Row]:
        """Runs on the device. Yields columns as they become known, so a failure keeps the earlier ones."""
        raise NotImplementedError

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        without = {*self.without, *(() if self.revises else ("timing.rounds", "timing.drift"))}
        for key in request.overridden:
            if {key, key.removeprefix("sweep.").split(".")[0]} & without:
                raise UserError(f"{key} has no effect on {request.name}: leave it out")
        require_count(new_tokens=self.settings.new_tokens)
        self.axes = Axes(request, self.settings)
        if self.axes.base.config.unimplemented and self.needs_weights:
            from tokattn.model.transformer import require_runnable  # Flax is slow to import

            require_runnable(self.axes.base.config)
        self._worker: worker.Worker | None = None
        self.points = self.plan("cpu")  # to check the settings; planned again once the device is known
        if self.needs_weights:
            self.axes.download()
            self.axes.base.weight_files()

    def contexts(self, platform: str) -> list[int]:
        """The lengths to use where the user gave none."""
        config = self.axes.base.config
        powers = range(7, 14) if platform == "cpu" else range(10, 18)
        lengths = [2**power for power in powers if 2**power <= (config.position_limit or 2**power)]
        work = {n: costs.forward_flops(config, 0, n) for n in lengths}
        quick = [
            n for n, flops in work.items() if not flops or flops.total <= DEFAULT_PREFILL_FLOPS[platform]
        ]
        return lengths[: max(len(quick), FEWEST_DEFAULT_CONTEXTS)] or [config.position_limit or 1]

    def defaults(self, platform: str) -> dict[str, list[Any]]:
        return {"context": self.contexts(platform), "dtype": ["float32" if platform == "cpu" else "bfloat16"]}

    def plan(self, platform: str) -> list[Point]:
        return self.axes.points(platform, self.defaults(platform))

    def variants(self) -> list[Variant]:
        return list(
            dict.fromkeys(cast(Variant, one) for point in self.points for one in point.config.attention)
        )

    def identity(self) -> Row:
        files = self.axes.base.weight_files() if self.needs_weights else []
        settings = super().identity()
        if "timing" in self.without:
            del settings["timing"]
        return settings | {
            "sweep": self.axes.values,
            "model": self.public_config()["model"] | {"name": self.axes.base.config.name},
            "weights": {path.name: [path.stat().st_size, path.stat().st_mtime_ns] for path in files},
            "variants": {repr(variant): _source_digest(variant) for variant in self.variants()},
        }

    def public_config(self) -> Row:
        model = dataclasses.asdict(dataclasses.replace(self.axes.base.config, attention=(None,)))  # type: ignore[arg-type]
        hidden = ("attention", "dtype", "cache_dtype", "kernel", "name")
        config = super().public_config() | {"sweep": self.axes.values}
        return config | {"model": {key: value for key, value in model.items() if key not in hidden}}

    def prepare(self) -> Row:
        limits = self.settings.limits
        if limits.isolate or (limits.isolate is None and not worker.holds_accelerator()):
            self._worker = worker.Worker(self.folder / "worker.log")
        self.device = self.ask(devices.describe)
        memory_bytes = int(limits.memory_bytes or self.device.memory_bytes)
        self.device = dataclasses.replace(self.device, memory_bytes=memory_bytes)
        self.points = self.plan(self.device.platform)
        self._check_before_timing()
        return {
            "device": self.device.kind,
            "platform": self.device.platform,
            "matmul_precision": self.device.matmul_precision,
            "xla_flags": os.environ.get("XLA_FLAGS", ""),
        }

    def _check_before_timing(self) -> None:
        """Users' variants, and fused kernels, which no test has run on this very device."""
        own = [variant for variant in self.variants() if not pattern.is_built_in(variant)]
        fused = {
            (point.config, point.variant)
            for point in self.points
            if point.config.kernel != "auto"
            and kernels.get(point.config.kernel).preferred_on == self.device.platform
            and (problem := point.variant.problem(point.config, point.context))
            and not kernels.get(point.config.kernel).refusal(problem)
        }
        if own or fused:
            from tokattn.model import conformance  # Flax is slow to import

            for variant in own:
                self.ask(conformance.check, variant)
            for config, variant in fused:
                self.ask(conformance.check_kernel, config, variant)

    def _run(self, job: worker.Job, timeout_s: float) -> Iterator[Any]:
        if self._worker is None:
            yield from worker.attempt(job)
            return
        yield from self._worker.run(job, timeout_s)

    def ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a function where the device is, for something that the whole run needs."""
        try:
            (answer,) = self._run(
                functools.partial(_once, function, *arguments), max(600, self.settings.limits.timeout_s)
            )
        except worker.Failure as failure:
            raise UserError(f"the run cannot start: {failure.reason}") from failure
        return answer

    def count(self) -> int:
        return len(self.points)

    def job(self, point: Point, conditions: Conditions) -> worker.Job:
        return functools.partial(self.measure, point, conditions)

    def rows(self, done: set[tuple[Any, ...]]) -> Iterator[Row | list[Row]]:
        return (self.row(point) for point in self.points if key_of(point.axes, self.keys) not in done)

    def row(self, point: Point, round_: int = 0, probes: bool = False) -> Row:
        return functools.reduce(operator.or_, self.attempt(point, round_, probes), self.blank_row(point))

    def label(self, point: Point) -> str:
        """A folder name made of the axes that vary. Empty if there is only one point."""
        varying = [axis for axis in point.axes if len({other.axes[axis] for other in self.points}) > 1]
        name = ",".join(f"{axis}={point.axes[axis]}" for axis in varying if point.axes[axis] is not None)
        return re.sub(r"[^\w=,+-]", "_", name)

    def blank_row(self, point: Point) -> Row:
        return point.axes | {
            "status": "ok",
            "reason": None,
            "model": point.config.name,
            "weights": "checkpoint" if point.source.location else "random",
            "isolation": "worker" if self._worker else "in_process",
            "device_memory_bytes": self.device.memory_bytes,
        }

    def attempt(self, point: Point, round_: int = 0, probes: bool = False) -> Iterator[Row]:
        """What the point's job yields and then, if it fails, its status and reason."""
        settings, first = self.settings, round_ == 0
        traces = self.folder / "traces" / self.label(point) if settings.profile and first else None
        budget = settings.timing.of_round(round_) if self.revises else settings.timing
        conditions = Conditions(
            self.device, budget, settings.new_tokens, settings.training, settings.mesh, traces, first, probes
        )
        if self.device.peak_method == "allocator" and first:
            self.release()  # an allocator's high-water mark falls only with its process
        try:
            yield from self._run(self.job(point, conditions), settings.limits.timeout_s)
        except worker.Failure as failure:
            yield {"status": failure.status, "reason": failure.reason}

    def release(self) -> None:
        """Frees the weights and programs that earlier points left on the device."""
        if self._worker:
            self._worker.stop()
        else:
            from tokattn.measure import stages

            stages.release()

    def close(self) -> None:
        self.release()

    @classmethod
    def derived(cls, table: "pd.DataFrame") -> "pd.DataFrame":
        rows = table.to_dict("records")
        return table.assign(noisy=list(map(timing.noisy, rows))) if any(map(timing.names, rows)) else table


class Stepwise(Sweep):
    """A sweep whose job yields whole rows, several to a point."""

    def parts(self, point: Point) -> list[Row]:
        """The columns that tell the point's rows apart, in the order in which its job yields them."""
        raise NotImplementedError

    def count(self) -> int:
        return sum(len(self.parts(point)) for point in self.points)

    def rows(self, done: set[tuple[Any, ...]]) -> Iterator[Row]:
        for point in self.points:
            parts = self.parts(point)
            if any(key_of(point.axes | part, self.keys) not in done for part in parts):
                for index, columns in enumerate(self.attempt(point)):
                    # A failure stands in for the first row that it kept from being made.
                    waiting = (p for p in parts[index:] if key_of(point.axes | p, self.keys) not in done)
                    part = next(waiting, parts[-1]) if "status" in columns else parts[index]
                    yield self.blank_row(point) | part | columns


def _source_digest(variant: Variant) -> str | None:
    """Notices that a user has edited their variant since the folder's rows were measured."""
    if not pattern.is_built_in(variant):
        # Its whole file, where its layer and helpers are; but a notebook or script holds much else.
        module = inspect.getmodule(variant.definition)
        code = variant.definition if module is None or module.__name__ == "__main__" else module
        with contextlib.suppress(OSError, TypeError):
            return hashlib.sha256(inspect.getsource(code).encode()).hexdigest()[:12]
    return None
