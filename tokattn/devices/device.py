"""A device as a plain value, so that a run can be planned without touching one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    platform: str  # cpu, gpu or tpu
    kind: str
    memory_bytes: int  # free for a point to use
    cache_bytes: int | None = None  # a processor's largest cache
    threads: int | None = None  # that run one program on a CPU
    peak_method: str | None = None
    matmul_precision: str = "default"


# What settings are checked for, before the real device is known.
ANY_CPU = Device("cpu", "any", memory_bytes=0)
