"""What a program and a formula need to know of the device that they are for."""

import functools
import importlib.metadata
from dataclasses import dataclass

AMPERE, HOPPER = 80, 90


@dataclass(frozen=True)
class Chip:
    platform: str  # cpu, gpu or tpu
    capability: int | None = None  # an NVIDIA GPU's compute capability, as 10 * major + minor

    def is_at_least(self, capability: int) -> bool:
        return self.capability is not None and self.capability >= capability

    @property
    def is_before_ampere(self) -> bool:
        """Such a GPU, a T4 for one, has no bfloat16 units, so XLA computes that dtype in float32."""
        return self.capability is not None and self.capability < AMPERE

    @property
    def half_dtype(self) -> str:
        return "float16" if self.is_before_ampere else "bfloat16"

    @property
    def usual_dtype(self) -> str:
        return "float32" if self.platform == "cpu" else self.half_dtype


CPU = Chip("cpu")


@functools.cache
def widens(chip: Chip, dtype: str) -> bool:
    """Whether XLA works on float32 copies of whole 16-bit arrays, as it does on a CPU in JAX 0.10."""
    return chip == CPU and dtype != "float32" and importlib.metadata.version("jaxlib").startswith("0.10.")
