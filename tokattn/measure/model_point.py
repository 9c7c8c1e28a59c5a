"""One point of a sweep over a model."""

from dataclasses import dataclass, field, replace
from typing import Self, cast

from tokattn.attention.pattern import Pattern, require_fit_for
from tokattn.attention.variant import Core, Variant
from tokattn.errors import Unsupported
from tokattn.measure.bench import Bench
from tokattn.measure.distributed import MeshSettings
from tokattn.measure.point import Point
from tokattn.measure.quantities import Row
from tokattn.model import inspection
from tokattn.model.source import Source
from tokattn.theory.chip import CPU, Chip
from tokattn.theory.config import ModelConfig
from tokattn.theory.hardware import Hardware


def kernel_label(config: ModelConfig, context: int, chip: Chip) -> str:
    """The kernels that a prompt's layers will really run on, joined with "+"; `own` if none uses one."""
    try:
        chosen = [variant.kernel(own, context, chip) for variant, own in config.mixers]
    except Unsupported:
        return config.kernel  # its row will say why
    return "+".join(dict.fromkeys(filter(None, chosen))) or "own"


@dataclass(frozen=True, kw_only=True)
class ModelPoint(Point):
    source: Source
    context: int
    chip: Chip = CPU
    batch: int = 1
    decoding: str = "cached"
    seed: int = 0
    new_tokens: int = 16  # decode steps in each timed sample
    target: str | None = None  # the GPU that it is only compiled for
    training: bool = False
    profile: bool = False
    mesh: MeshSettings = field(default_factory=MeshSettings)
    hardware: Hardware | None = None  # whose constants predict its times
    label: str = ""  # a folder's name, made of the axes that vary in its run
    refusal: str | None = None  # how its kernel failed the check on this device

    @property
    def config(self) -> ModelConfig:
        return self.source.config

    @property
    def pattern(self) -> Pattern:
        return cast(Pattern, self.config.attention)

    @property
    def layer(self) -> tuple[Variant, ModelConfig]:
        """The layer that "attention alone" means. Where layers differ, the one with the largest cache."""
        return max(self.config.mixers, key=lambda layer: layer[0].cache_bytes(layer[1], 2**40) or 0)

    def core(self) -> Core | None:
        variant, config = self.layer
        return variant.core(config, self.batch, self.context)

    @property
    def cached(self) -> bool:
        return self.decoding == "cached"

    @property
    def columns(self) -> Row:
        if self.target:
            return self.axes | {"model": self.config.name, "target": self.target}
        weights = "checkpoint" if self.source.location else "random"
        return self.axes | {"model": self.config.name, "weights": weights}

    @property
    def model_key(self) -> str:
        """Tells models apart within a run. A user's variants may print alike, but not share a label."""
        return repr((self.axes["attention"], self.config))

    @property
    def resolved(self) -> str:
        kernel = self.axes["kernel"]  # what `auto` came to, where that is one kernel
        is_one = kernel != "own" and "+" not in kernel
        return repr((self.axes, self.config.changed(kernel=kernel) if is_one else self.config))

    @property
    def cohort(self) -> tuple[int, int]:
        return self.context, self.batch

    def ready(self, bench: Bench) -> Self:
        """With users' variants as they are now, so that no cache serves an earlier run's."""
        if self.refusal:
            raise Unsupported(self.refusal)
        if not self.cached:
            require_fit_for("decoding without a cache", self.pattern)
        config = bench.keep(("pinned", self.model_key), lambda: inspection.pinned(self.config))
        return replace(self, source=Source(config, self.source.location))

    @property
    def shape_key(self) -> tuple[str, int, int, str]:
        """The same for points that run the same programs."""
        return self.model_key, self.context, self.batch, self.decoding
