"""What must be settled about a sweep's points by running their variants, and so is asked of the executor."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokattn.attention import kernels
from tokattn.attention.variant import Variant
from tokattn.errors import Failure, Unsupported, UserError
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.quantities import Row
from tokattn.model import inspection
from tokattn.runner import axes, targets
from tokattn.runner.executors import Executor, ask, call
from tokattn.runner.experiment import Plan
from tokattn.runner.request import Request
from tokattn.theory.config import ModelConfig
from tokattn.theory.hardware import Hardware


class KernelTrial(NamedTuple):
    config: ModelConfig  # with one variant, and the kernel named
    gradients: bool


def _conforms(variant: Variant) -> None:
    from tokattn.model import conformance  # `estimate`, which runs nothing, is spared Flax's import

    conformance.check(variant)


def _kernel_conforms(trial: KernelTrial, hardware: Hardware | None) -> None:
    from tokattn.measure import kernel_check

    if hardware:
        kernel_check.compiles(trial.config, hardware)
    else:
        kernel_check.agrees(trial.config, trial.gradients)


def _fused_trials(point: ModelPoint, trains: bool) -> Iterator[KernelTrial]:
    for variant, own in point.config.mixers:
        with contextlib.suppress(Unsupported):  # its row will say why
            name = variant.kernel(own, point.context, point.chip)
            if name and kernels.get(name).preferred_on:
                config = own.changed(kernel=name, attention=(variant,), cache_dtype=None)
                yield KernelTrial(config, trains or point.training)


def _with_kernels_checked(request: Request, plan: Plan, executor: Executor) -> Plan:
    """A fused kernel is tried first, since no test has run on this very device. A failure costs its rows."""
    hardware, trains = targets.hardware_of(request), hasattr(request.settings, "train")
    failures: dict[str, str | None] = {}

    def failure(trial: KernelTrial) -> str | None:
        if (key := repr(trial)) not in failures:
            try:
                failures[key] = call(executor, _kernel_conforms, trial, hardware)
            except Failure as error:
                failed = f"kernel {trial.config.kernel} failed its check, so use blockwise: {error.reason}"
                failures[key] = error.reason if error.status == "unsupported" else failed
        return failures[key]

    def judged(point: ModelPoint) -> ModelPoint:
        reasons = filter(None, map(failure, _fused_trials(point, trains)))
        return dataclasses.replace(point, refusal=next(reasons, None))

    return dataclasses.replace(plan, points=list(map(judged, plan.points)))


def _applied(config: ModelConfig, builds: bool) -> Row:
    """Nothing for a model that refuses its settings. Its row keeps them, beside the reason."""
    try:
        found = dataclasses.asdict(inspection.applied(config))
        asked = {"kv_heads": config.kv_heads, "position": config.position, "cache_dtype": config.stored_dtype}
        if builds and found != asked:
            from tokattn.model.transformer import abstract_model

            abstract_model(inspection.pinned(config))
    except Unsupported:
        return {}
    return found


def _each_applied(configs: Sequence[ModelConfig], builds: bool) -> list[Row]:
    return [_applied(config, builds) for config in configs]


def _require_effect(axis: str, asked: Sequence[ModelPoint], applied: Sequence[ModelPoint]) -> None:
    values = {str(point.axes[axis]) for point in asked}
    used = {value for point in applied for value in str(point.axes[axis]).split("+")}
    if values != {"none"} and not values & used:  # having no positions asks nothing of a layer
        subject = f"attention {asked[0].axes['attention']}"
        subject = "decoding=naive" if axis == "cache_dtype" and not asked[0].cached else subject
        raise UserError(f"{axis} has no effect on {subject}: leave it out")


def _as_applied(request: Request, points: Sequence[ModelPoint], executor: Executor) -> list[ModelPoint]:
    """Empties the axes that a point's layers do not use, and refuses one that was set for nothing."""
    configs = {point.model_key: point.config for point in points}
    found = ask(
        executor, "tracing the layers", _each_applied, list(configs.values()), executor.isolation is not None
    )
    applied = dict(zip(configs, found, strict=True))
    named = []
    for point in points:
        columns, source = point.axes | applied[point.model_key], point.source
        if not point.cached:
            columns, source = columns | {"cache_dtype": None}, source.changed(cache_dtype=None)
        named.append(dataclasses.replace(point, axes=columns, source=source))
    for axis in ("kv_heads", "position", "cache_dtype"):
        settings = request.settings
        has_value = settings.sweep.get(axis) or getattr(settings, axis, None) or settings.model.get(axis)
        if has_value and axes.is_set(request, axis):
            _require_effect(axis, points, named)
    return axes.distinct(named)


def inspected(request: Request, plan: Plan, executor: Executor) -> Plan:
    """The plan with its points named by what is really applied, and digests of the user's variants."""
    digests: dict[str, str | None] = {}
    longest = max(point.context for point in plan.points)
    variants = {
        (point.axes["attention"], repr(one)): (one, point) for point in plan.points for one in point.pattern
    }
    for (label, name), (variant, point) in variants.items():
        if variant.is_built_in:
            digests[name] = None
        else:
            digest = ask(
                executor, f"tracing {variant.name}", inspection.fingerprint, variant, point.config, longest
            )
            digests[name if digests.get(name, digest) == digest else f"{label}: {name}"] = digest
    points = _as_applied(request, plan.points, executor)
    return dataclasses.replace(plan, points=points, resolved=plan.resolved | {"variants": digests})


def checked(request: Request, plan: Plan, executor: Executor) -> Plan:
    """The same, once users' variants and fused kernels have had their checks on the device."""
    variants = {(point.axes["attention"], repr(one)): one for point in plan.points for one in point.pattern}
    for variant in variants.values():
        if not variant.is_built_in:
            ask(executor, f"the check of {variant.name}", _conforms, variant)
    return inspected(request, _with_kernels_checked(request, plan, executor), executor)
