"""What a selection or an eviction rule costs, read from the shapes and jaxprs of its functions."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tokattn.attention import sparse
from tokattn.attention.matmuls import traced_flops
from tokattn.attention.selection import Selection
from tokattn.attention.softmax import Parts
from tokattn.devices.platform import tracing_for
from tokattn.theory.blocks import SCORE_BYTES
from tokattn.theory.chip import CPU, Chip
from tokattn.theory.config import ModelConfig

INDEX_BYTES = 4


class Ranking(NamedTuple):
    rows: int  # that choose apart: each KV head, or under an index the whole layer
    size: int  # of a summary
    flops: int  # for one query and one summary, in all rows
    token_flops: int  # of making one token's index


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
        rows, size, token_flops = 1, key.size, traced_flops(index, *inputs)
    else:
        queries = shape(config.heads // kv_heads, key_dim)
        summary = jax.eval_shape(lambda keys: selection.summarise(keys), shape(selection.block, key_dim))
        rows, size, token_flops = kv_heads, summary.size, 0
    two, three = (traced_flops(selection.rank, queries, shape(count, size), params) for count in (2, 3))
    return Ranking(rows, size, rows * (three - two), token_flops)


_remembered = functools.lru_cache(maxsize=64)(_ranking)


def ranking(
    selection: Selection, config: ModelConfig, kv_heads: int, key_dim: int, query_width: int
) -> Ranking:
    # A user's function may read a global that has changed since the last time.
    find = _remembered if selection.is_built_in else _ranking
    with tracing_for(CPU):  # any chip would do, but asking for the attached one would claim it
        return find(selection, config, kv_heads, key_dim, query_width)


def scratch_bytes(parts: Parts, config: ModelConfig, context: int, chip: Chip) -> int:
    """What a prompt that uses no kernel adds to its inputs, output included, for one sequence."""
    key_dim, value_dim = parts.codecs[0].size, parts.codecs[-1].size
    stored = parts.kv_heads * sum(codec.size for codec in parts.codecs)
    inputs = context * (config.heads * key_dim + stored) * config.item_bytes
    output = context * config.heads * value_dim
    if parts.eviction or not (selection := parts.selection):
        return inputs + output * config.item_bytes
    chosen = parts.kv_heads * context * min(selection.top, selection.blocks(context)) * INDEX_BYTES
    if sparse.tile_size(selection, context, context):
        return inputs + chosen + int(2.25 * output) * SCORE_BYTES
    return chosen + output * config.item_bytes
