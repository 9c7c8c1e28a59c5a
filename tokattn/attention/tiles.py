"""Sorts items by their group into tiles of one size, so that uneven groups become equal matmuls."""

import jax.numpy as jnp
from jaxtyping import Array, Int


def places_in_tiles(groups: Int[Array, "T"], count: int, tile: int) -> Int[Array, "T"]:
    """Each item's place, when each of the `count` groups starts a new tile."""
    order = jnp.argsort(groups)
    padding = -jnp.bincount(groups, length=count) % tile
    padding_before = padding.cumsum() - padding
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(groups)) + padding_before[groups[order]])
