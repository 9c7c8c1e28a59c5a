"""One point of a sweep, and what it is measured under."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from tokattn.attention.variant import Variant
from tokattn.measure.device import Device
from tokattn.measure.distributed import MeshSettings
from tokattn.measure.timing import Budget
from tokattn.measure.worker import Failure
from tokattn.model.source import Source
from tokattn.report.record import Row
from tokattn.theory.config import ModelConfig
from tokattn.units import human_bytes


@dataclass(frozen=True)
class Point:
    axes: Row  # its columns in the results
    source: Source
    context: int
    batch: int
    decoding: str
    seed: int

    @property
    def config(self) -> ModelConfig:
        return self.source.config

    @property
    def variant(self) -> Variant:
        """The layer that "attention alone" means. Where layers differ, the one with the largest cache."""
        layers = self.config.attention
        return cast(Variant, max(layers, key=lambda variant: variant.cache_bytes(self.config, 2**40) or 0))


@dataclass(frozen=True)
class Conditions:
    device: Device
    budget: Budget
    new_tokens: int
    training: bool = False
    mesh: MeshSettings = field(default_factory=MeshSettings)
    traces: Path | None = None  # where to save a profile
    first: bool = True  # later rounds only time
    probes: bool = False  # whether to try the device's ceilings too

    def require_room(self, needed_bytes: int) -> None:
        if needed_bytes > self.device.memory_bytes:
            free = human_bytes(self.device.memory_bytes)
            raise Failure("skipped", f"needs {human_bytes(needed_bytes)}, and the device has {free} free")
