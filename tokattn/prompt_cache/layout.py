"""Takes one sequence's `Cache` apart, into blocks of tokens and recurrent state, and puts it together again.

While a prompt runs, a window's ring is laid out flat, so that any of its blocks can be kept. The mask hides
what the ring would have dropped, as it does in any prefill. An evicting cache counts as state. Blocks'
summaries are not kept, since any call of several tokens makes them again from the keys.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree, Shaped

from tokattn.attention import pattern
from tokattn.attention.cache import TokenStore
from tokattn.attention.eviction import Budgeted
from tokattn.attention.variant import Variant
from tokattn.errors import Unsupported
from tokattn.model.transformer import Cache, Transformer, abstract_model
from tokattn.theory.config import ModelConfig

# Stores of one shape are stacked, so that a block of every layer is one buffer and moves in one operation.
Stacks = list[Shaped[Array, "L K S H"]]
State = list[Array]
RUN = 8  # blocks restored by one call; one at a time, the calls would take longer than the copying


def _is_store(node: Any) -> bool:
    return isinstance(node, TokenStore)


def _flat(node: Any, capacity: int) -> Any:
    if not (_is_store(node) and node.ring):
        return node
    wide = jax.tree.map(lambda x: jnp.zeros((len(x), capacity, x.shape[2]), x.dtype), node)
    return dataclasses.replace(wide, ring=None)


@functools.partial(jax.jit, static_argnums=1)
def empty(model: Transformer, capacity: int) -> Cache:
    cache = model.init_cache(1, capacity)
    layers = jax.tree.map(lambda node: _flat(node, capacity), cache.layers, is_leaf=_is_store)
    return dataclasses.replace(cache, layers=layers)


@functools.lru_cache(maxsize=64)
def _shapes(config: ModelConfig, batch: int, capacity: int) -> Cache:
    return jax.eval_shape(lambda model: model.init_cache(batch, capacity), abstract_model(config))


def _grouped(layers: PyTree) -> tuple[list[list[int]], list[int]]:
    """The leaves' numbers: those with a slot for each token, by shape; and those of the state."""
    owners = [node for node in jax.tree.leaves(layers, is_leaf=_is_store) for _ in jax.tree.leaves(node)]
    groups: dict[Any, list[int]] = {}
    state = []
    for index, (leaf, owner) in enumerate(zip(jax.tree.leaves(layers), owners, strict=True)):
        if not _is_store(owner):
            state.append(index)
        elif owner.stride == 1:
            groups.setdefault((leaf.shape, leaf.dtype), []).append(index)
    return list(groups.values()), state


def _stores(layers: PyTree) -> list[TokenStore]:
    return list(filter(_is_store, jax.tree.leaves(layers, is_leaf=_is_store)))


def _state(layers: PyTree) -> State:
    """All that is not kept token by token."""
    return [node for node in jax.tree.leaves(layers, is_leaf=_is_store) if not _is_store(node)]


def is_recurrent(config: ModelConfig, capacity: int) -> bool:
    return bool(_state(_shapes(config, 1, capacity).layers))


@functools.lru_cache(maxsize=64)
def require_supported(config: ModelConfig, capacity: int) -> None:
    """A layer may hold stores with a slot for each token, and state of a fixed size with the batch first."""
    pattern.require_fit_for("a prefix cache", config.attention)
    layers = (_shapes(config, *sizes).layers for sizes in [(1, capacity), (2, 2 * capacity)])
    for spec, one, two in zip(config.layer_specs, *layers, strict=True):
        doubled = [(2 * len(x), *x.shape[1:]) if x.ndim else None for x in _state(one)]
        is_fixed = isinstance(one, Budgeted) or doubled == [x.shape for x in _state(two)]
        is_whole = all(store.ring or store.slots * store.stride >= capacity for store in _stores(one))
        if not (is_fixed and is_whole):
            raise Unsupported(
                f"a prefix cache cannot take apart the cache of attention {cast(Variant, spec.mixer).name}: "
                "keep tokens in a TokenStore, and other state at a fixed size with the batch first"
            )


@functools.partial(jax.jit, static_argnums=2)
def block(cache: Cache, start: Int[Array, ""], size: int) -> Stacks:
    leaves = jax.tree.leaves(cache.layers)
    return [
        jnp.stack([jax.lax.dynamic_slice_in_dim(leaves[index], start, size, 1) for index in group])
        for group in _grouped(cache.layers)[0]
    ]


@jax.jit
def snapshot(cache: Cache) -> State:
    return [jnp.copy(x) for x in _state(cache.layers)]  # the next step overwrites the cache's own


@functools.partial(jax.jit, donate_argnums=0, static_argnums=2)
def _appended(cache: Cache, blocks: Sequence[Stacks], size: int, state: State) -> Cache:
    leaves, structure = jax.tree.flatten(cache.layers)
    groups, others = _grouped(cache.layers)
    for group, *stacks in zip(groups, *blocks, strict=True):
        for index, new in zip(group, jnp.concatenate(stacks, 2), strict=True):
            leaves[index] = jax.lax.dynamic_update_slice_in_dim(leaves[index], new, cache.length[0], 1)
    for index, saved in zip(others, state, strict=True):
        # An evicting cache under its budget is as large as its call's capacity, with its empty slots last.
        common = tuple(map(slice, map(min, saved.shape, leaves[index].shape)))
        leaves[index] = leaves[index].at[common].set(saved[common])
    return Cache(jax.tree.unflatten(structure, leaves), cache.length + len(blocks) * size, cache.capacity)


def restore(cache: Cache, blocks: Sequence[Stacks], size: int, state: State) -> Cache:
    """Fills an empty cache. Two programs serve every length: one for a run of blocks, one for a single."""
    whole = len(blocks) - len(blocks) % RUN
    for at in [*range(0, whole, RUN), *range(whole, len(blocks))]:
        cache = _appended(cache, blocks[at : at + (RUN if at < whole else 1)], size, state)
    return cache


@functools.partial(jax.jit, static_argnums=0)
def _joined(config: ModelConfig, rows: Sequence[Cache]) -> Cache:
    cache = jax.tree.map(lambda *parts: jnp.concatenate(parts), *rows)

    def wound(own: Any, flat: Any) -> Any:
        if not (_is_store(own) and own.ring):
            return flat
        held = own.positions(cache.length).repeat(own.heads, 0)[..., None]
        taken = jax.tree.map(lambda x: jnp.take_along_axis(x, held, 1, mode="clip"), flat)
        return dataclasses.replace(taken, ring=own.ring)

    layers = _shapes(config, len(rows), cache.capacity).layers
    return dataclasses.replace(cache, layers=jax.tree.map(wound, layers, cache.layers, is_leaf=_is_store))


def _has_rings(config: ModelConfig, capacity: int) -> bool:
    return any(store.ring for store in _stores(_shapes(config, 1, capacity).layers))


def least_width(cache: Cache) -> int:
    """Of a call after `restore`. A decode step would not make the summaries again."""
    return 2 if any(store.stride > 1 for store in _stores(cache.layers)) else 1


def for_decoding(config: ModelConfig, rows: Sequence[Cache]) -> Cache:
    """The rows as one batch, in the model's own layout."""
    return _joined(config, rows) if rows[1:] or _has_rings(config, rows[0].capacity) else rows[0]
