"""How far memory really rises during one call."""

import gc
import math
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from tokattn.devices import heap

NOISE_FLOOR_BYTES = 8_000_000  # resident memory misses, or invents, a few megabytes
SETTLE_S = 0.05
_RESET_PEAK = Path("/proc/self/clear_refs")


def method() -> str | None:
    """`allocator` on an accelerator, `resident` in a CPU worker under Linux, and else None."""
    if jax.local_devices()[0].memory_stats():
        return "allocator"
    resettable = os.access(_RESET_PEAK, os.W_OK) and heap.can_trim()
    trimmable = heap.ONE_ARENA.items() <= os.environ.items()
    alone = jax.sharding.get_abstract_mesh().size <= 1  # virtual devices share one process
    return "resident" if resettable and trimmable and alone and jax.default_backend() == "cpu" else None


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _levels(how: str) -> tuple[int, int]:
    """Bytes in use now, and the high-water mark."""
    if how == "resident":
        return _resident("VmRSS"), _resident("VmHWM")
    stats = jax.local_devices()[0].memory_stats()
    return stats["bytes_in_use"], stats["peak_bytes_in_use"]


def _settle(how: str) -> None:
    """A call's scratch is freed after its result is ready, so the last call's may still be on its way out."""
    before = math.inf
    while (level := _levels(how)[0]) < before:
        before = level
        time.sleep(SETTLE_S)


def rise(call: Callable[[], Any]) -> tuple[Any, int | None]:
    """The call's result, and its peak over the level before it: None if too small or hidden to be seen."""
    if (how := method()) is None:
        return jax.block_until_ready(call()), None
    collecting = gc.isenabled()
    gc.disable()  # older garbage, freed during the call, would hide part of the rise
    try:
        _settle(how)
        if how == "resident":
            # Freed pages that the C library kept would be reused unseen, so hand them back first.
            heap.trim()
            _RESET_PEAK.write_text("5")
        level, old_peak = _levels(how)
        result = jax.block_until_ready(call())
        _, peak = _levels(how)
    finally:
        if collecting:
            gc.enable()
    seen = peak > old_peak and (how == "allocator" or peak - level >= NOISE_FLOOR_BYTES)
    return result, peak - level if seen else None


def buffer_bytes(tree: Any) -> int:
    """What one device holds of these arrays."""
    return sum(leaf.addressable_data(0).on_device_size_in_bytes() for leaf in jax.tree.leaves(tree))
