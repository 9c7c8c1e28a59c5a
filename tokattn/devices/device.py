"""A device as a plain value, so that a run can be planned without touching one."""

from dataclasses import dataclass

from tokattn.theory.chip import CPU, Chip
from tokattn.theory.hardware import Hardware

DEFAULT_GPU_SHARE = 0.75  # of its memory, which JAX takes unless it is told otherwise


@dataclass(frozen=True)
class Device:
    chip: Chip
    kind: str
    memory_bytes: int  # free for a point to use
    jax_memory_share: float | None = None  # of a GPU's memory; `memory_bytes` is what is free of that share
    cache_bytes: int | None = None  # a processor's largest cache
    threads: int | None = None  # that run one program on a CPU
    peak_method: str | None = None
    matmul_precision: str = "default"
    target: Hardware | None = None  # for a GPU that is not here: programs are compiled for it, and never run

    @property
    def platform(self) -> str:
        return self.chip.platform


# What settings are checked for, before the real device is known.
ANY_CPU = Device(CPU, "any", memory_bytes=0)
