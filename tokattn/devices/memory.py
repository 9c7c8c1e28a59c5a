"""How far memory really rises during one call."""

import contextlib
import gc
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tokattn.devices import heap
from tokattn.errors import is_out_of_memory

NOISE_FLOOR_BYTES = 8_000_000  # resident memory misses, or invents, a few megabytes
SETTLE_S = 0.05
BALLAST_PIECE_BYTES = 2**26  # small enough to fill the pool's holes, and to leave its largest block for last
FULLEST = 0.9  # of an accelerator's memory, under ballast. The rest allows for fragmentation
HIGH_MARK = 0.25  # of that memory
TRUSTED = 0.9  # of the compiler's figure, in choosing how much ballast to try first
_RESET_PEAK = Path("/proc/self/clear_refs")

Stats = dict[str, int]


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


def _stats() -> Stats:
    return jax.local_devices()[0].memory_stats()


def is_mark_high() -> bool:
    """Whether ballast up to the allocator's high-water mark would be slow to copy, or leave little room."""
    stats = _stats()
    return stats["peak_bytes_in_use"] > HIGH_MARK * stats["bytes_limit"]


def _settle(level: Callable[[], int]) -> None:
    """A call's scratch is freed after its result is ready, so the last call's may still be on its way out."""
    before = math.inf
    while (now := level()) < before:
        before = now
        time.sleep(SETTLE_S)


def _settled_stats() -> Stats:
    _settle(lambda: _stats()["bytes_in_use"])
    return _stats()


def _resident_rise(call: Callable[[], Any]) -> tuple[Any, int | None]:
    _settle(lambda: _resident("VmRSS"))
    # Freed pages that the C library kept would be reused unseen, so hand them back first.
    heap.trim()
    _RESET_PEAK.write_text("5")
    level, old_peak = _resident("VmRSS"), _resident("VmHWM")
    result = jax.block_until_ready(call())
    peak = _resident("VmHWM")
    seen = peak > old_peak and peak - level >= NOISE_FLOOR_BYTES
    return result, peak - level if seen else None


def _reserved(before: Stats, after: Stats) -> int | None:
    """A TPU keeps scratch apart from buffers, in one reservation as large as any loaded program needs.

    So it is this call's only if this call enlarged it. A GPU reserves nothing.
    """
    if not after.get("peak_bytes_reserved"):
        return 0
    for key in ("peak_bytes_reserved", "bytes_reserved"):
        if after[key] > before[key]:
            return after[key]
    return None


def _allocated(before: Stats, after: Stats) -> int | None:
    """The most that buffers rose, if they passed the old high-water mark."""
    passed = after["peak_bytes_in_use"] > before["peak_bytes_in_use"]
    return after["peak_bytes_in_use"] - before["bytes_in_use"] if passed else None


@contextlib.contextmanager
def _ballast(size: int) -> Iterator[None]:
    """Holds this many bytes. They are copied from the host, since compiling a fill could move the mark."""
    zeros = np.zeros(BALLAST_PIECE_BYTES, np.uint8)
    with contextlib.ExitStack() as held:
        for start in range(0, size, len(zeros)):
            piece = jax.device_put(zeros[: size - start], jax.local_devices()[0])
            held.callback(piece.delete)
            jax.block_until_ready(piece)
        yield


def _allocated_under_ballast(call: Callable[[], Any], least: int, most: int) -> int | None:
    """Repeats the call from where a rise of over `least` passes the mark, if there is room for `most`."""
    stats = _settled_stats()
    level = max(stats["bytes_in_use"], stats["peak_bytes_in_use"] - least)
    if level + most + stats.get("bytes_reserved", 0) > FULLEST * stats["bytes_limit"]:
        return None
    with _ballast(level - stats["bytes_in_use"]):
        before = _settled_stats()
        jax.block_until_ready(call())
        return _allocated(before, _stats())


def _allocator_rise(call: Callable[[], Any], compiled_bytes: int | None) -> tuple[Any, int | None]:
    """JAX cannot reset the mark, which autotuning, loading or an earlier point may have left too high."""
    before = _settled_stats()
    result = jax.block_until_ready(call())  # without ballast, so that whatever fits gives its result
    after = _stats()
    if (reserved := _reserved(before, after)) is None:
        return result, None
    if (allocated := _allocated(before, after)) is not None:
        return result, reserved + allocated

    most = before["peak_bytes_in_use"] - before["bytes_in_use"]  # or it would have passed the mark
    margins = [0]
    if compiled_bytes is not None and compiled_bytes > reserved:
        most = min(most, compiled_bytes - reserved)
        # Passing the mark only narrowly leaves room to measure later points in the same process.
        margins = [int(TRUSTED * most), 0]
    try:
        for least in margins:
            if (allocated := _allocated_under_ballast(call, least, most)) is not None:
                return result, reserved + allocated
    except (RuntimeError, ValueError) as error:  # JAX raises either, by the path that the call took
        if not is_out_of_memory(error):
            raise
    return result, None


def rise(call: Callable[[], Any], compiled_bytes: int | None = None) -> tuple[Any, int | None]:
    """The call's result, and its peak over the level before it: None if too small or hidden to be seen.

    On an accelerator the call may be repeated. A repeat that runs out of memory gives None, and may have used
    up the arguments that it donates. `compiled_bytes`, the rise that the compiler expects, only sizes the
    ballast for a repeat: it never enters the answer.
    """
    if (how := method()) is None:
        return jax.block_until_ready(call()), None
    collecting = gc.isenabled()
    gc.disable()  # older garbage, freed during the call, would hide part of the rise
    try:
        return _resident_rise(call) if how == "resident" else _allocator_rise(call, compiled_bytes)
    finally:
        if collecting:
            gc.enable()


def whole_bytes(shapes: Any) -> int:
    """What arrays of these shapes would take, before any is made."""
    return sum(-(-leaf.size * jax.dtypes.itemsize_bits(leaf.dtype) // 8) for leaf in jax.tree.leaves(shapes))


def buffer_bytes(tree: Any) -> int:
    """What one device holds of these arrays."""
    return sum(leaf.addressable_data(0).on_device_size_in_bytes() for leaf in jax.tree.leaves(tree))
