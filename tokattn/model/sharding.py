"""Where weights and caches lie on the current mesh. Without one, nothing here changes anything."""

from typing import Any

import jax

from tokattn.attention import mesh
from tokattn.attention.cache import TokenStore
from tokattn.attention.eviction import Budgeted


def place_weight(path: jax.tree_util.KeyPath, weight: Any) -> Any:
    """Matrices that leave a layer split by input and the others by output, so a pair needs one sum."""
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    experts = [None] * (".experts." in name)  # every device has its part of each
    if weight.ndim - len(experts) < 2:
        return mesh.split(weight)
    inputs = [None] * (".out." in name or ".down." in name)
    return mesh.split(weight, *experts, *inputs, "tensor")


def place_weights[Tree](weights: Tree) -> Tree:
    return jax.tree.map_with_path(place_weight, weights) if mesh.size() > 1 else weights


def place_cache[Tree](cache: Tree) -> Tree:
    def place(part: Any) -> Any:
        if isinstance(part, TokenStore):
            return jax.tree.map(lambda x: mesh.split(x, ("data", "tensor"), "sequence"), part)
        if isinstance(part, Budgeted):
            return jax.tree.map(lambda x: mesh.split(x, ("data", "tensor")), part)
        return mesh.split(part, "data")

    return (
        jax.tree.map(place, cache, is_leaf=lambda part: isinstance(part, TokenStore | Budgeted))
        if mesh.size() > 1
        else cache
    )
