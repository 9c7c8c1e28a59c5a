"""The C library's heap, from which XLA takes a CPU's scratch afresh at every call."""

import ctypes

import psutil

# With several arenas, glibc keeps freed pages that cannot be handed back, and a measured rise reads too low.
ONE_ARENA = {"MALLOC_ARENA_MAX": "1"}
TUNABLES = {
    # The first touch of a new page can outlast the work on it. So pages are huge, and are kept until `trim`.
    "hugetlb": 1,
    "mmap_max": 0,
    "trim_threshold": 2**40,
    # Small blocks that are cached for reuse would keep large ones from merging, and the heap would grow.
    "tcache_count": 0,
    "mxfast": 0,
}
KEEP_PAGES = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in TUNABLES.items())}


def can_trim() -> bool:
    return hasattr(ctypes.CDLL(None), "malloc_trim")


def trim() -> None:
    """Hands freed pages back to the system."""
    ctypes.CDLL(None).malloc_trim(0)


def make_room(needed_bytes: int, free_bytes: int) -> None:
    """Trims if what is about to run may not fit beside the pages that were kept."""
    if can_trim() and psutil.Process().memory_info().rss + needed_bytes > free_bytes:
        trim()
