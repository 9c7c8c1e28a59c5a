"""Describes the device that is attached to this process."""

import contextlib
import os
import platform
import re
from pathlib import Path

import jax
import psutil

from tokattn.devices import cores, memory
from tokattn.devices.device import DEFAULT_GPU_SHARE, Device
from tokattn.devices.platform import attached

GPU_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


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


def _gpu_share() -> float:
    stated = (os.environ.get(name) for name in GPU_SHARE_VARIABLES)
    return float(next(filter(None, stated), DEFAULT_GPU_SHARE))


def describe() -> Device:
    device, precision = jax.local_devices()[0], jax.config.jax_default_matmul_precision or "default"
    if stats := device.memory_stats():
        free = stats["bytes_limit"] - stats["bytes_in_use"]
        share = _gpu_share() if device.platform == "gpu" else None
        return Device(
            attached(),
            device.device_kind,
            free,
            share,
            peak_method=memory.method(),
            matmul_precision=precision,
        )
    name = next(iter(re.findall(r"model name\s*: (.*)", _read("/proc/cpuinfo"))), platform.machine())
    cache = _read("/sys/devices/system/cpu/cpu0/cache/index3/size").removesuffix("K")
    return Device(
        attached(),
        f"{name}, {cores.count()} cores",
        _free_host_bytes(),
        cache_bytes=1024 * int(cache) if cache.isdigit() else None,
        threads=cores.threads(),
        peak_method=memory.method(),
        matmul_precision=precision,
    )


def holds_accelerator() -> bool:
    """Whether this process has already claimed a GPU or TPU, which a worker then could not."""
    from jax._src import xla_bridge  # asking through the public API would itself claim the device

    return xla_bridge.backends_are_initialized() and jax.default_backend() != "cpu"
