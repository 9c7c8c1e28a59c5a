"""What a selection or an eviction rule costs, read from the shapes and jaxprs of its functions."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tokattn.attention.eviction import Budgeted
from tokattn.attention.matmuls import traced_flops
from tokattn.attention.selection import Selection
from tokattn.attention.softmax import Parts
from tokattn.attention.storage import Codec
from tokattn.devices.platform import tracing_for
from tokattn.theory.chip import CPU
from tokattn.theory.config import ModelConfig


class Ranking(NamedTuple):
    rows: int  # that choose apart: each KV head, or under an index the whole layer
    size: int  # of a summary
    flops: int  # for one query and one summary, in all rows
    token_flops: int  # of making one token's index
    index_entries: int  # in that index's queries and key


def _ranking(
    selection: Selection, config: ModelConfig, kv_heads: int, key_dim: int, query_width: int
) -> Ranking:
    def shape(*sizes: int) -> Any:
        return jax.ShapeDtypeStruct(sizes, jnp.float32)

    params = selection.param_shapes(config.changed(dtype="float32"), query_width=query_width)
    if selection.has("index"):
        index = functools.partial(selection.index, config=config)
        inputs = (
            shape(1, 1, config.d_model),
            shape(1, 1, query_width),
            jax.ShapeDtypeStruct((1, 1), jnp.int32),
            params,
        )
        queries, key = jax.tree.map(lambda x: shape(*x.shape[2:]), jax.eval_shape(index, *inputs))
        rows, size = 1, key.size
        of_index = traced_flops(index, *inputs), sum(leaf.size for leaf in jax.tree.leaves((queries, key)))
    else:
        queries = shape(config.heads // kv_heads, key_dim)
        summary = jax.eval_shape(lambda keys: selection.summarise(keys), shape(selection.block, key_dim))
        rows, size, of_index = kv_heads, summary.size, (0, 0)
    two, three = (traced_flops(selection.rank, queries, shape(count, size), params) for count in (2, 3))
    return Ranking(rows, size, rows * (three - two), *of_index)


_remembered = functools.lru_cache(maxsize=64)(_ranking)


def ranking(
    selection: Selection, config: ModelConfig, kv_heads: int, key_dim: int, query_width: int
) -> Ranking:
    # A user's function may read a global that has changed since the last time.
    find = _remembered if selection.is_built_in else _ranking
    with tracing_for(CPU):  # any chip would do, but asking for the attached one would claim it
        return find(selection, config, kv_heads, key_dim, query_width)


def eviction_flops(parts: Parts, config: ModelConfig) -> int:
    """Of the rule's own matmuls, as one token enters a full cache."""
    policy, keep = parts.eviction, parts.mask.keep
    assert policy
    slots = policy.size(keep)

    def step(cache: Budgeted, weights: Array) -> Any:
        return policy.worth(cache.held(cache.positions[0]), keep), policy.tally(cache.attention, weights)

    plain = tuple(Codec("float32", codec.size) for codec in parts.codecs)
    cache = jax.eval_shape(lambda: jax.tree.map(lambda x: x[0], Budgeted.empty(1, slots, plain)))
    weights = jax.ShapeDtypeStruct((config.heads // parts.kv_heads, slots), jnp.float32)
    return parts.kv_heads * traced_flops(step, cache, weights)
