"""From settings to the points of a sweep. Every value is checked here, before any work."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, cast

from tokattn.attention import kernels, pattern
from tokattn.attention.pattern import Pattern
from tokattn.errors import Unsupported, UserError, require_choice, require_count
from tokattn.experiments.runner.experiment import Request, Settings
from tokattn.measure.point import Point
from tokattn.model import source as sources
from tokattn.model.source import Source
from tokattn.theory.costs import MAX_CONTEXT

SHAPE_AXES = ("d_model", "kv_heads", "position")
# Those that change the weights come first, so that neighbouring points share them.
WEIGHT_AXES = ("seed", *SHAPE_AXES, "dtype", "attention")
AXES = (*WEIGHT_AXES, "window", "cache_dtype", "decoding", "batch", "context", "kernel")
MAX_POINTS = 10_000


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


def make_point(source: Source, values: Mapping[str, Any], platform: str) -> Point:
    """`values` has the axes that a model's config does not. The columns name what will really run."""
    config, variants = source.config, cast(Pattern, source.config.attention)
    try:
        chosen = (variant.kernel(config, values["context"], platform) for variant in variants)
        kernel = "+".join(dict.fromkeys(filter(None, chosen))) or "own"
    except Unsupported:
        kernel = config.kernel  # its row will say why
    if kernel != "own" and "+" not in kernel:
        source = source.changed(kernel=kernel)
    name = values["attention"]
    axes = {
        "context": values["context"],
        "kernel": kernel,
        "attention": pattern.label(variants) if name == "native" else name,
        "window": pattern.window(variants),
        **{axis: getattr(config, axis) for axis in (*SHAPE_AXES, "dtype")},
        "cache_dtype": "+".join(dict.fromkeys(variant.stored_dtype(config) for variant in variants)),
        **{axis: values[axis] for axis in ("batch", "decoding", "seed")},
    }
    return Point(axes, source, *(values[axis] for axis in ("context", "batch", "decoding", "seed")))


class Axes:
    def __init__(self, request: Request, settings: Any) -> None:
        self._request, self._settings = request, settings
        self.base = base_model(settings.model)
        if unknown := settings.sweep.keys() - set(AXES):
            raise UserError(f"sweep.{min(unknown)} is not an axis: choose from {', '.join(AXES)}")
        self.values = {axis: self._values(axis) for axis in AXES}
        self._patterns = {name: self._pattern(name) for name in self.values["attention"]}
        for key in request.overridden:
            group, _, rest = key.partition(".")
            if group == "attention_settings" and rest.split(".")[0] not in map(self._label, self._patterns):
                raise UserError(f"{key} names a variant that is not in this run")

    def _pins(self, axis: str) -> list[str]:
        names = {axis, f"model.{axis}", f"attention.{axis}"}
        if axis == "attention":  # tuning a variant chooses it
            names |= {key for key in self._request.overridden if key.startswith("attention.")}
        return sorted(names & self._request.overridden)

    def is_chosen(self, axis: str) -> bool:
        """Whether the user set this axis, rather than the experiment."""
        return bool(self._pins(axis)) or f"sweep.{axis}" in self._request.overridden

    def _values(self, axis: str) -> list[Any]:
        listed, pins = self._settings.sweep[axis], self._pins(axis)
        if pins and f"sweep.{axis}" in self._request.overridden:
            raise UserError(f"{pins[0]} and sweep.{axis} both set {axis}: give one of them")
        # `d_model` scales a model whose own width `model.d_model` has set, so those two can stand together.
        if axis in pins and len(pins) > 1 and axis not in ("attention", "d_model"):
            raise UserError(f"{pins[0]} and {pins[1]} both set {axis}: give one of them")
        if pins == ["model.kv_heads"]:  # or it would grow with the width
            return [self.base.config.kv_heads]
        fixed_by_weights = self.base.location and axis in SHAPE_AXES and not self.is_chosen(axis)
        if fixed_by_weights or (pins and axis not in pins):  # the model or the variant holds the value
            return [None]
        if pins or listed is None:
            return [None if axis == "attention" else getattr(self._settings, axis)]
        values = listed if isinstance(listed, list) else [listed]
        if not values or any(isinstance(value, list | dict) for value in values):
            raise UserError(f"sweep.{axis}={listed} must be a flat list with at least one value")
        return list(dict.fromkeys(values))

    def _pattern(self, name: Any) -> Pattern:
        request = self._request
        named = self._settings.attention if name is None else request.variants.get(name, str(name))
        if name is None and named and not named.keys() & {"layers", "_target_"}:
            raise UserError(f"attention.{min(named)} needs one chosen variant: add attention=NAME")
        variants = pattern.resolve(named, request.config_folders) or cast(Pattern, self.base.config.attention)
        tuned = self._settings.attention_settings.get(self._label(name), {})
        if not isinstance(tuned, dict):
            raise UserError(
                "attention_settings takes a variant and a setting: attention_settings.latent.kv_rank=64"
            )
        # An experiment's defaults give way to the user's own: an override, or the settings of an object.
        own = not isinstance(request.variants.get(name, ""), str)
        kept = {
            key: value
            for key, value in tuned.items()
            if f"attention_settings.{self._label(name)}.{key}" in request.overridden
            or not (own or f"attention.{key}" in request.overridden)
        }
        return pattern.configure(variants, kept)

    def _label(self, name: Any) -> str:
        return name or self._request.choices.get("attention", "native")

    def _source(self, values: dict[str, Any]) -> Source:
        variants = self._patterns[values["attention"]]
        if values["window"] is not None and pattern.has_setting(variants, "window"):
            variants = pattern.configure(variants, {"window": values["window"]})
        changes = {axis: values[axis] for axis in SHAPE_AXES if values[axis] is not None}
        source = self.base
        if "d_model" in changes and not source.location:
            # KV heads that are about to be set anyway must not stand in the way of a width.
            narrow = source.changed(kv_heads=source.config.heads) if "kv_heads" in changes else source
            source = Source(narrow.config.with_width(changes.pop("d_model")))
        run_time = {axis: values[axis] for axis in ("dtype", "cache_dtype", "kernel")}
        if self._settings.mesh.sequence > 1 and values["kernel"] == "auto":
            run_time["kernel"] = kernels.for_ring("auto")
        return source.changed(**changes, **run_time, attention=variants)

    def _point(self, values: dict[str, Any], platform: str) -> Point:
        require_count(context=values["context"], batch=values["batch"])
        require_count(0, seed=values["seed"])
        require_choice("decoding", values["decoding"], ("cached", "naive"))
        if values["context"] * values["batch"] > 64 * MAX_CONTEXT or values["context"] > MAX_CONTEXT:
            raise UserError(
                f"context may be at most {MAX_CONTEXT:,}, and context × batch {64 * MAX_CONTEXT:,}"
            )
        return make_point(
            self._source(values), values | {"attention": self._label(values["attention"])}, platform
        )

    def _combinations(self, defaults: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
        lists = [
            defaults.get(axis, values) if values == [None] else values for axis, values in self.values.items()
        ]
        for count, values in enumerate(itertools.product(*lists)):
            if count == MAX_POINTS:
                raise UserError(f"the sweep has more than {MAX_POINTS:,} points: split it over several runs")
            yield dict(zip(AXES, values, strict=True))

    def points(self, platform: str, defaults: Mapping[str, list[Any]]) -> list[Point]:
        """The product of the axes. `defaults` fills in those that nothing set."""
        points = [self._point(values, platform) for values in list(self._combinations(defaults))]
        if self.is_chosen("window") and all(point.axes["window"] is None for point in points):
            raise UserError("window is set, but no attention here has one: add attention=sliding")
        if self.is_chosen("kernel") and all(point.axes["kernel"] == "own" for point in points):
            raise UserError(f"kernel is set, but attention {points[0].axes['attention']} brings its own")
        # A window means nothing to full attention, and `auto` may be a kernel that is also listed.
        return list({tuple(point.axes.values()): point for point in points}.values())

    def download(self) -> None:
        self.base = dataclasses.replace(self.base, location=self.base.downloaded().location)
