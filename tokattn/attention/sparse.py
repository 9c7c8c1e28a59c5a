"""Attention under a selection. Keys that no query chose are neither fetched nor multiplied."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from tokattn.attention import loops, per_head
from tokattn.attention.cache import TokenStore
from tokattn.attention.heads import Partial, merge
from tokattn.attention.kernels import naive
from tokattn.attention.mask import HIDDEN, Mask
from tokattn.attention.per_head import Tokens
from tokattn.attention.positions import Span
from tokattn.attention.scoring import Scoring
from tokattn.attention.selection import NO_CHOICE, Selection
from tokattn.attention.tiles import places_in_tiles
from tokattn.devices import platform
from tokattn.theory.chip import CPU, Chip

SMALLEST_TILE = 8  # queries; with fewer to a block, each might as well fetch its own


def tile_size(selection: Selection, queries: int, keys: int) -> int | None:
    """How many queries that chose one block are multiplied together. Each block's last tile is padded."""
    tile = min(queries // selection.blocks(keys) // 4, 128)
    return tile if tile >= SMALLEST_TILE else None


def at_once(count: int, entries_each: int, chip: Chip) -> int:
    """How many one turn of a loop takes, for each KV head: to suit a CPU's cache, or fill a GPU."""
    room = max((2**19 if chip == CPU else 2**23) // entries_each, 1)
    return min(2 ** (room.bit_length() - 1), count)


def _map(function: Callable[[Any], Any], inputs: PyTree, entries_each: int) -> PyTree:
    """Like `vmap`, in turns."""
    first = jax.tree.leaves(inputs)[0]
    count, size = len(first), at_once(len(first), entries_each, platform.current())
    if size == count:
        return jax.vmap(function)(inputs)

    def turn(_: None, rows: Int[Array, "size"]) -> tuple[None, PyTree]:
        return None, jax.vmap(function)(jax.tree.map(lambda x: x[rows], inputs))

    rows = jnp.minimum(jnp.arange(count + -count % size), count - 1)  # the last turn repeats the last row
    _, results = loops.scan(turn, None, rows.reshape(-1, size), after=first)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)


def summaries_of(
    selection: Selection, keys: TokenStore, cached: TokenStore | None, span: Span, dtype: jnp.dtype
) -> tuple[Float[Array, "BK blocks X"], TokenStore | None]:
    """Every block's summary, and the store of them. A decode step makes only that of its own block."""
    if cached is None or span.fresh or span.width > 1:
        summaries = selection.summarise(keys.rows(dtype))
        return summaries, cached and cached.starting_with(summaries)
    block = span.start // selection.block
    # A block that slides back to fit the store is never whole, so its summary does not matter.
    members, _ = jax.vmap(lambda row, one: row.take(one, selection.block, dtype))(
        keys, block.repeat(keys.heads)[:, None]
    )
    newest = selection.summarise(members).reshape(len(block), 1, keys.heads, -1)
    cached = cached.written(newest, dataclasses.replace(span, start=block))
    return cached.rows(dtype), cached


def choices(
    selection: Selection,
    queries: PyTree,
    positions: Int[Array, "R T"],
    summaries: Float[Array, "R blocks X"],
    params: PyTree,
    mask: Mask,
) -> Int[Array, "R T top"]:
    """A row is a KV head, or under an index a whole sequence. No gradient passes through a choice."""
    queries, summaries, params = jax.lax.stop_gradient((queries, summaries, params))

    def one_row(queries: PyTree, positions: Int[Array, "T"], summaries: Float[Array, "blocks X"]) -> Array:
        def one_token(token: tuple[PyTree, Array]) -> Int[Array, "top"]:
            return selection.choose(selection.rank(token[0], summaries, params), token[1], mask)

        return _map(one_token, (queries, positions), len(summaries) * selection.block)

    return jax.vmap(one_row)(queries, positions, summaries)


class Reader(NamedTuple):
    """Of one KV head."""

    selection: Selection
    stores: tuple[TokenStore, ...]  # keys and values, or one store that is both
    scoring: Scoring

    def read(
        self, q: Float[Array, "T G H"], positions: Int[Array, "T"], blocks: Int[Array, "count"]
    ) -> Partial:
        """All these queries over all these blocks."""
        vectors, keys = zip(
            *(store.take(blocks, self.selection.block, q.dtype) for store in self.stores), strict=True
        )
        scoring = dataclasses.replace(self.scoring, queries=positions[None], keys=keys[0][None])
        k, v = vectors[0][None, :, None], vectors[-1][None, :, None]
        out, log_total = naive.with_log_total(q[None], k, v, scoring)
        return out[0], log_total[0]

    def by_query(self, tokens: Tokens, chosen: Int[Array, "T top"]) -> Float[Array, "T G V"]:
        """Each query fetches its own keys."""

        @jax.checkpoint
        def one(token: tuple[Array, Array, Array]) -> Float[Array, "G V"]:
            q, position, blocks = token
            out = self.scoring.unsunk(*self.read(q[None], position[None], blocks))
            return out[0].astype(q.dtype)

        fetched = chosen.shape[1] * self.selection.block * tokens.q.shape[-1]
        return _map(one, (tokens.q, tokens.position, chosen), fetched)

    def one_block_each(self, tokens: Tokens, blocks: Int[Array, "T"], tile: int) -> Partial:
        """Queries that chose the same block are put in tiles together, so that the work is matmuls."""
        length, group, size = tokens.q.shape
        count = self.selection.blocks(self.stores[0].slots) + 1
        places = places_in_tiles(blocks, count, tile)
        members = jnp.zeros((length // tile + count) * tile, places.dtype).at[places].set(jnp.arange(length))

        def one_tile(rows: Int[Array, "tile"]) -> Partial:
            return self.read(tokens.q[rows], tokens.position[rows], blocks[rows[:1]])

        entries = self.selection.block * (tile * group + 2 * size)
        out, log_total = _map(one_tile, members.reshape(-1, tile), entries)
        return out.reshape(-1, *out.shape[2:])[places], log_total.reshape(-1, group, 1)[places]

    def by_block(self, tokens: Tokens, chosen: Int[Array, "T top"], tile: int) -> Float[Array, "T G V"]:
        """Every query's first choice, then every query's second, merged as they come."""

        @jax.checkpoint
        def next_choice(so_far: Partial, blocks: Int[Array, "T"]) -> tuple[Partial, None]:
            return merge(so_far, self.one_block_each(tokens, blocks, tile)), None

        zeros = 0 * jax.lax.stop_gradient(tokens.q[..., :1]).astype(jnp.float32)
        nothing = zeros.repeat(self.stores[-1].codec.size, -1), zeros + HIDDEN
        merged, _ = jax.lax.scan(next_choice, nothing, chosen.T)
        return self.scoring.unsunk(*merged).astype(tokens.q.dtype)


def _one_head(
    selection: Selection, scoring: Scoring, tokens: Tokens, stores: tuple[TokenStore, ...], chosen: Array
) -> Float[Array, "T G V"]:
    reader = Reader(selection, stores, scoring)
    tile = tile_size(selection, len(chosen), stores[0].slots)
    failed, chosen = tokens.real & (chosen[:, 0] == NO_CHOICE), jnp.maximum(chosen, 0)
    out = reader.by_block(tokens, chosen, tile) if tile else reader.by_query(tokens, chosen)
    return jnp.where(failed[:, None, None], jnp.nan, out)


def attend(
    selection: Selection,
    scoring: Scoring,
    span: Span,
    tokens: Tokens,
    stores: tuple[TokenStore, ...],
    chosen: Int[Array, "BK T top"],
) -> Float[Array, "B T N V"]:
    one_head = functools.partial(_one_head, selection)
    return per_head.join(per_head.over_heads(one_head, scoring, span, tokens, stores, chosen), span)
