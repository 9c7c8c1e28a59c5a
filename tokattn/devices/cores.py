"""How many of a CPU's cores run a program. Most of a timing's noise comes from hand-offs between them."""

import contextlib
import os
from collections.abc import Iterator

import psutil

POOL_SIZE = "PJRT_NPROC"  # XLA reads this variable once, as it starts


def count() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads() -> int:
    """The size of XLA's thread pool in this process."""
    return min(int(os.environ.get(POOL_SIZE, count())), count())


def _move_to(chosen: set[int]) -> None:
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):  # it has just ended
            os.sched_setaffinity(thread.id, chosen)


@contextlib.contextmanager
def pinned(cores: int | None) -> Iterator[None]:
    """Keeps every thread of this process on that many cores, where the system can. Compiling is left free."""
    if cores is None or cores >= count() or not hasattr(os, "sched_setaffinity"):
        yield
        return
    allowed, current = os.sched_getaffinity(0), psutil.Process().cpu_num()
    # The scheduler has put this thread where there is room, so another sweep's worker is not on that core.
    _move_to({current, *sorted(allowed - {current})[: cores - 1]})
    try:
        yield
    finally:
        _move_to(allowed)
