"""Describes the device that is attached to this process."""

import contextlib
import platform
import re
from pathlib import Path

import jax
import psutil

from tokattn.devices import cores, memory
from tokattn.devices.device import Device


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
        return Device(device.platform, device.device_kind, free, None, None, memory.method(), precision)
    name = next(iter(re.findall(r"model name\s*: (.*)", _read("/proc/cpuinfo"))), platform.machine())
    cache = _read("/sys/devices/system/cpu/cpu0/cache/index3/size").removesuffix("K")
    return Device(
        device.platform,
        f"{name}, {cores.count()} cores",
        _free_host_bytes(),
        1024 * int(cache) if cache.isdigit() else None,
        cores.threads(),
        memory.method(),
        precision,
    )


def holds_accelerator() -> bool:
    """Whether this process has already claimed a GPU or TPU, which a worker then could not."""
    from jax._src import xla_bridge  # asking through the public API would itself claim the device

    return xla_bridge.backends_are_initialized() and jax.default_backend() != "cpu"
