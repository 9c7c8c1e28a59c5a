"""What the device is, and the best that it was seen to do."""

import contextlib
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import psutil
from jaxtyping import Array, Float

from tokattn.devices import memory
from tokattn.measure.timing import Budget, time_calls


@dataclass(frozen=True)
class Device:
    platform: str
    kind: str
    memory_bytes: int  # free for a point to use
    cache_bytes: int | None  # the processor's largest cache
    peak_method: str | None
    matmul_precision: str


@dataclass(frozen=True)
class Ceilings:
    flops_per_s: float
    bytes_per_s: float


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text().strip()
    return ""


def _free_host_bytes() -> int:
    free = psutil.virtual_memory().available
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        if (limit := _read(path)).isdigit():  # a container's limit is invisible to the figure above
            free = min(free, int(limit) - 2 * psutil.Process().memory_info().rss)
    return free


def describe() -> Device:
    device, precision = jax.local_devices()[0], jax.config.jax_default_matmul_precision or "default"
    if stats := device.memory_stats():
        free = stats["bytes_limit"] - stats["bytes_in_use"]
        return Device(device.platform, device.device_kind, free, None, memory.method(), precision)
    name = next(iter(re.findall(r"model name\s*: (.*)", _read("/proc/cpuinfo"))), platform.machine())
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cache = _read("/sys/devices/system/cpu/cpu0/cache/index3/size").removesuffix("K")
    cache_bytes = 1024 * int(cache) if cache.isdigit() else None
    kind = f"{name}, {cores} cores"
    return Device(device.platform, kind, _free_host_bytes(), cache_bytes, memory.method(), precision)


@jax.jit
def _matmul(a: Float[Array, "N N"], b: Float[Array, "N N"]) -> Float[Array, "N N"]:
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


@jax.jit
def _row_sums(x: Float[Array, "R C"]) -> Float[Array, "R"]:
    return x.sum(1)


def measure_ceilings(device: Device, dtype: str, room_bytes: int) -> Ceilings:
    """The best rate of a large square matmul in `dtype`, and of a sum over far more than any cache holds."""
    on_cpu, budget = device.platform == "cpu", Budget(repeats=10, seconds=0)
    side = 1024 if on_cpu else 8192
    # Random, because a GPU multiplies constants on less power and so at a higher clock.
    square = jax.random.normal(jax.random.key(0), (side, side), dtype)
    flops_per_s = 2 * side**3 / min(time_calls(lambda: _matmul(square, square), budget))
    size = max(2**28, 8 * (device.cache_bytes or 0), 0 if on_cpu else min(2**32, room_bytes // 2))
    rows = jnp.ones((size // 2**15, 2**13), jnp.float32)
    return Ceilings(flops_per_s, rows.nbytes / min(time_calls(lambda: _row_sums(rows), budget)))
