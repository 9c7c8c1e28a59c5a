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

RANK_BYTES = 12  # a rank, and about two numbers on the way to it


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


def entries(parts: Parts, config: ModelConfig, context: int) -> tuple[int, int]:
    """The entries of one sequence's Q, K and V, and of its output."""
    stored = parts.kv_heads * sum(codec.size for codec in parts.codecs)
    queries, output = (config.heads * parts.codecs[which].size for which in (0, -1))
    return context * (queries + stored), context * output


def eviction_bytes(parts: Parts, config: ModelConfig, context: int, batch: int, chip: Chip) -> int:
    """What one sequence's prompt adds to its inputs. They are copied, to put the tokens first."""
    inputs, output = entries(parts, config, context)
    copies = inputs + output if chip == CPU else inputs if batch > 1 else 0
    return (copies + output) * config.item_bytes


def voting_bytes(parts: Parts, config: ModelConfig, context: int, observed: int, chip: Chip) -> int:
    """All that a layer holds while a prompt's last queries vote."""
    scores = config.heads * min(observed, context) * context
    return sum(entries(parts, config, context)) * config.item_bytes + scores * SCORE_BYTES * (
        2 if chip == CPU else 1
    )


def selection_bytes(
    selection: Selection, ranking: Ranking, parts: Parts, config: ModelConfig, context: int, chip: Chip
) -> int:
    """What one sequence's prompt adds to its inputs: the choices, the output, and one turn of a loop."""
    inputs, output = entries(parts, config, context)
    group, size, blocks = config.heads // parts.kv_heads, parts.codecs[0].size, selection.blocks(context)
    key_bytes = sum(codec.size for codec in parts.codecs) * config.item_bytes
    score_bytes = SCORE_BYTES + (SCORE_BYTES if chip == CPU else config.item_bytes)
    top = min(selection.top, blocks)
    chosen = context * (parts.kv_heads * top + ranking.index_entries) * SCORE_BYTES
    if tile := sparse.tile_size(selection, context, context):
        tiles = context // tile + blocks + 1
        turn = sparse.at_once(tiles, selection.block * (tile * group + 2 * size), chip)
        one_turn = parts.kv_heads * turn * selection.block * (key_bytes + tile * group * score_bytes)
        by_tile = output * tiles * tile // context if turn < tiles else 0
        return chosen + one_turn + inputs * config.item_bytes + (output + by_tile) * SCORE_BYTES
    keys = top * selection.block
    reading = sparse.at_once(context, keys * size, chip) * keys * (key_bytes + group * score_bytes)
    choosing = sparse.at_once(context, blocks * selection.block, chip) * blocks * RANK_BYTES
    return chosen + max(parts.kv_heads * reading, ranking.rows * choosing) + output * config.item_bytes
