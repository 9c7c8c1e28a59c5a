"""From settings to the points of a sweep. Every value is checked here, before any work."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, cast

from tokattn.attention import kernels, pattern
from tokattn.attention.pattern import Pattern
from tokattn.errors import UserError, require_choice, require_count, require_seed
from tokattn.measure.model_point import ModelPoint, kernel_label
from tokattn.measure.quantities import Row
from tokattn.model import source as sources
from tokattn.model.source import Source
from tokattn.runner.request import Request, Settings
from tokattn.theory.chip import Chip
from tokattn.theory.costs import MAX_CONTEXT

SHAPE_AXES = ("d_model", "kv_heads", "position")
# Those that change the weights come first, so that neighbouring points share them.
WEIGHT_AXES = ("seed", *SHAPE_AXES, "dtype", "attention")
AXES = (*WEIGHT_AXES, "window", "cache_dtype", "decoding", "batch", "context", "kernel")
KEYS = ("context", "kernel", *(axis for axis in AXES if axis not in ("context", "kernel")))
NOT_OFFERED = {"position": None, "decoding": "cached", "seed": 0}  # by an experiment that only uses formulas
MAX_POINTS = 10_000
Values = Mapping[str, Sequence[Any]]


@dataclasses.dataclass
class AxisSettings(Settings):
    """The axes that change what a model costs by formula."""

    model: dict[str, Any]
    attention: dict[str, Any]
    attention_settings: dict[str, Any]
    sweep: dict[str, Any]
    context: int | None
    batch: int
    d_model: int | None
    kv_heads: int | None
    window: int | None
    kernel: str
    dtype: str | None
    cache_dtype: str | None


def base_model(settings: Mapping[str, Any]) -> Source:
    fields = dict(settings)
    if run_time := [key for key in fields if key in sources.RUNTIME_SETTINGS and key != "name"]:
        raise UserError(f"model.{run_time[0]} is not a setting: write {run_time[0]}={fields[run_time[0]]}")
    if "source" not in fields:
        return Source(sources.build_config(fields))
    if (source := fields.pop("source")) is None:
        raise UserError("model=hub needs model.source: a hub id, a folder or a config.json")
    if "vocab_size" in fields and "name" in fields:
        raise UserError("model.source needs model=hub")
    return sources.find(str(source), **fields)


def file_facts(source: Source) -> Row:
    """Enough to notice that weights have changed, without reading them."""
    return {path.name: [path.stat().st_size, path.stat().st_mtime_ns] for path in source.weight_files()}


def is_set(request: Request, axis: str) -> bool:
    """Whether the user asked for values of this axis."""
    return bool(request.set_by_user(axis, f"sweep.{axis}", f"model.{axis}"))


def values_of(request: Request, base: Source, axes: Sequence[str] = AXES) -> dict[str, list[Any]]:
    """Each axis's values. None stands for the model's own, or for whatever suits the device."""
    settings = request.settings
    if unknown := settings.sweep.keys() - set(axes):
        raise UserError(f"sweep.{min(unknown)} is not an axis: choose from {', '.join(axes)}")

    def values(axis: str) -> list[Any]:
        listed = settings.sweep.get(axis)
        if base.location and axis in SHAPE_AXES and not is_set(request, axis):  # the weights have fixed it
            return [None]
        if listed is None:
            return [None if axis == "attention" else getattr(settings, axis, NOT_OFFERED.get(axis))]
        items = listed if isinstance(listed, list) else [listed]
        if not items or any(isinstance(item, list | dict) for item in items):
            raise UserError(f"sweep.{axis}={listed} must be a flat list with at least one value")
        return list(dict.fromkeys(items))

    return {axis: values(axis) for axis in axes}


def _label(request: Request, name: Any) -> str:
    return name or request.choices.get("attention", "native")


def _patterns(request: Request, base: Source, names: Sequence[Any]) -> dict[Any, Pattern]:
    """The variants under each name, with what `attention.KEY` says to all that have such a setting."""
    attention = request.settings.attention
    shared = {} if attention.keys() & {"layers", "_target_"} else attention
    patterns = {}
    for name in names:
        named = request.variants.get(name, str(name)) if name is not None else {} if shared else attention
        patterns[name] = pattern.resolve(named, request.config_folders) or cast(
            Pattern, base.config.attention
        )
    for key, value in shared.items():
        having = [name for name in names if pattern.has_setting(patterns[name], key)]
        if not having and request.set_by_user(f"attention.{key}"):
            raise UserError(f"attention.{key} is set, but no attention here has it: add attention=NAME")
        patterns |= {name: pattern.configure(patterns[name], {key: value}) for name in having}
    labels = [_label(request, name) for name in names]
    for key in request.set_by_user("attention_settings"):
        if len(parts := key.split(".")) < 3:
            raise UserError(f"{key} needs a variant and a setting: attention_settings.latent.kv_rank=64")
        if parts[1] not in labels:
            raise UserError(f"{key} names a variant that is not in this run")
    return patterns


def _source(request: Request, base: Source, variants: Pattern, values: Row) -> Source:
    if values["window"] is not None and pattern.has_setting(variants, "window"):
        variants = pattern.configure(variants, {"window": values["window"]})
    variants = pattern.configure(variants, request.settings.attention_settings.get(values["attention"], {}))
    changes = {axis: values[axis] for axis in SHAPE_AXES if values[axis] is not None}
    if "d_model" in changes and not base.location:
        # KV heads that are about to be set anyway must not stand in the way of a width.
        narrow = base.changed(kv_heads=base.config.heads) if "kv_heads" in changes else base
        base = Source(narrow.config.with_width(changes.pop("d_model")))
    run_time = {axis: values[axis] for axis in ("dtype", "cache_dtype", "kernel")}
    return base.changed(**changes, **run_time, attention=variants)


def make_point(source: Source, values: Mapping[str, Any], chip: Chip) -> ModelPoint:
    """`values` has the axes that a model's config does not.

    The axis `kernel` names the one that a prompt will run on. The config keeps `auto`, for each call.
    """
    config, variants = source.config, cast(Pattern, source.config.attention)
    own = {axis: values[axis] for axis in ("context", "batch", "decoding", "seed")}
    axes = {
        "context": values["context"],
        "kernel": kernel_label(config, values["context"], chip),
        "attention": values["attention"],
        "window": pattern.window(variants),
        **{axis: getattr(config, axis) for axis in (*SHAPE_AXES, "dtype")},
        "cache_dtype": config.stored_dtype,
    }
    return ModelPoint(axes=axes | own, source=source, chip=chip, **own)


def _require_valid(values: Row) -> None:
    require_count(context=values["context"], batch=values["batch"])
    require_seed(values["seed"])
    require_choice("decoding", values["decoding"], ("cached", "naive"))
    if values["context"] * values["batch"] > 64 * MAX_CONTEXT or values["context"] > MAX_CONTEXT:
        raise UserError(f"context may be at most {MAX_CONTEXT:,}, and context × batch {64 * MAX_CONTEXT:,}")


def _with_native_named(points: list[ModelPoint]) -> list[ModelPoint]:
    """`native` goes by its variants' name, unless other variants in the run already do."""
    listed: dict[str, set[str]] = {}
    for point in points:
        listed.setdefault(point.axes["attention"], set()).add(repr(point.pattern))
    own = listed.get("native", set())

    def named(point: ModelPoint) -> ModelPoint:
        name = pattern.label(point.pattern)
        if point.axes["attention"] != "native" or listed.get(name, own) != own:
            return point
        return dataclasses.replace(point, axes=point.axes | {"attention": name})

    return list(map(named, points))


def distinct(points: Sequence[ModelPoint]) -> list[ModelPoint]:
    """A window means nothing to full attention, and `auto` may be a kernel that is also listed."""
    first: dict[tuple[Any, ...], ModelPoint] = {}
    for point in points:
        first.setdefault(tuple(point.axes.values()), point)
    return list(first.values())


def _labelled(points: list[ModelPoint]) -> list[ModelPoint]:
    varying = [axis for axis in points[0].axes if len({point.axes[axis] for point in points}) > 1]

    def label(point: ModelPoint) -> str:
        name = ",".join(f"{axis}={point.axes[axis]}" for axis in varying if point.axes[axis] is not None)
        return re.sub(r"[^\w=,+-]", "_", name)

    return [dataclasses.replace(point, label=label(point)) for point in points]


def product(
    request: Request, base: Source, stated: Values, defaults: Values, chip: Chip, ring: bool = False
) -> list[ModelPoint]:
    """A point for each combination of the values. `defaults` serve the axes that nothing has set.

    On a `ring`, `auto` is the one kernel that has that form.
    """
    values = {axis: defaults.get(axis, some) if some == [None] else some for axis, some in stated.items()}
    combinations = list(itertools.islice(itertools.product(*(values[axis] for axis in AXES)), MAX_POINTS + 1))
    if len(combinations) > MAX_POINTS:
        raise UserError(f"the sweep has more than {MAX_POINTS:,} points: split it over several runs")
    patterns, points = _patterns(request, base, values["attention"]), []
    for combination in combinations:
        one = dict(zip(AXES, combination, strict=True))
        _require_valid(one)
        variants = patterns[one["attention"]]
        one["attention"] = _label(request, one["attention"])
        if ring and one["kernel"] == "auto":
            one["kernel"] = kernels.for_ring("auto")
        points.append(make_point(_source(request, base, variants, one), one, chip))
    has_window = any(point.axes["window"] is not None for point in points)
    if is_set(request, "window") and values["window"] != [None] and not has_window:
        raise UserError("window is set, but no attention here has one: add attention=sliding")
    if is_set(request, "kernel") and all(point.axes["kernel"] == "own" for point in points):
        raise UserError(f"kernel is set, but attention {points[0].axes['attention']} brings its own")
    return _labelled(distinct(_with_native_named(points)))
