"""Counts what a mask lets its queries see, on the device and a tile at a time, where no formula says."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from tokattn.attention.mask import Mask

TILE = 2048


@functools.partial(jax.jit, static_argnums=(0, 1))
def _count_tile(
    mask: Mask, height: int, row: int, column: int, stop: int
) -> tuple[Int[Array, "height"], Bool[Array, "TILE"]]:
    """How many of the tile's keys each query sees, and which of them any query sees."""
    query = row + jnp.arange(height)[:, None]
    key = column + jnp.arange(TILE)
    seen = mask(query, key) & (query < stop)
    return seen.sum(1), seen.any(0)


def _columns(mask: Mask, row: int, stop: int) -> Iterator[int]:
    """The first key of each tile that the queries from `row` on can reach."""
    for column in range(0, min(row + TILE, stop), TILE):
        nearest = row - (column + TILE - 1)
        if not mask.keep or column < mask.keep.first or nearest < mask.keep.last:
            yield column


@functools.lru_cache(maxsize=32)
def count(mask: Mask, start: int, stop: int) -> tuple[Int[np.ndarray, "T"], int]:
    """For the queries at start..stop-1: the keys that each sees, and the keys that any of them sees."""
    height = 1 if stop - start == 1 else TILE
    by_query = np.zeros(stop + height, np.int64)
    by_any = np.zeros(stop + TILE, bool)
    for row in range(start, stop, height):
        for column in _columns(mask, row, stop):
            counts, seen = jax.device_get(_count_tile(mask, height, row, column, stop))
            by_query[row : row + height] += counts
            by_any[column : column + TILE] |= seen
    return by_query[start:stop].copy(), int(by_any.sum())


def count_pairs(mask: Mask, start: int, stop: int) -> int:
    by_query, _ = count(mask, start, stop)
    return int(by_query.sum())


def count_keys(mask: Mask, start: int, stop: int) -> int:
    _, by_any = count(mask, start, stop)
    return by_any


def count_summed_pairs(mask: Mask, lengths: range) -> int:
    """The pairs of a prompt of each of these lengths, summed."""
    by_query, _ = count(mask, 0, lengths[-1])
    by_length = by_query.cumsum()[lengths[0] - 1 :]
    return sum(by_length.tolist())  # in Python's integers, which do not overflow
