"""What must be settled about a sweep's points by running their variants, and so is asked of the executor."""

import dataclasses
from collections.abc import Sequence

from tokattn.attention import kernels, pattern
from tokattn.attention.variant import Variant
from tokattn.devices import platform
from tokattn.errors import Unsupported, UserError
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.quantities import Row
from tokattn.model import inspection
from tokattn.runner import axes
from tokattn.runner.executors import Executor, ask
from tokattn.runner.experiment import Plan
from tokattn.runner.request import Request
from tokattn.theory.config import ModelConfig


def _conforms(variant: Variant) -> None:
    from tokattn.model import conformance  # `estimate`, which runs nothing, is spared Flax's import

    conformance.check(variant)


def _kernel_conforms(config: ModelConfig, variant: Variant, context: int) -> None:
    """A fused kernel is tried on its own platform, since no test has run on this very device."""
    from tokattn.model import conformance

    kernel, problem = kernels.get(config.kernel), variant.problem(config, context)
    if kernel.preferred_on == platform.current() and problem and not kernel.refusal(problem):
        conformance.check_kernel(config, variant)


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
        if pattern.is_built_in(variant):
            digests[name] = None
        else:
            digest = ask(
                executor, f"tracing {variant.name}", inspection.fingerprint, variant, point.config, longest
            )
            digests[name if digests.get(name, digest) == digest else f"{label}: {name}"] = digest
    points = _as_applied(request, plan.points, executor)
    return dataclasses.replace(plan, points=points, resolved=plan.resolved | {"variants": digests})


def checked(request: Request, plan: Plan, executor: Executor) -> Plan:
    """The same, once users' variants and fused kernels have passed their checks on the device."""
    variants = {(point.axes["attention"], repr(one)): one for point in plan.points for one in point.pattern}
    for variant in variants.values():
        if not pattern.is_built_in(variant):
            ask(executor, f"the check of {variant.name}", _conforms, variant)
    named = [point for point in plan.points if point.config.kernel != "auto"]
    fused = {point.model_key: point for point in named if kernels.get(point.config.kernel).preferred_on}
    for point in fused.values():
        purpose = f"the check of kernel {point.config.kernel}"
        ask(executor, purpose, _kernel_conforms, point.config, point.variant, point.context)
    return inspected(request, plan, executor)
