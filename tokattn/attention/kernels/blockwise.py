"""Online softmax over blocks of scores, skipping those that the mask hides. O(n) memory, both ways.

Inputs are never padded, which would copy them. The last block of an odd length slides back to fit, and the
tokens that it shares with the block before are hidden.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from tokattn.attention.heads import Partial, blank_like, mix, products, stack
from tokattn.attention.kernels import Kernel, Workload, naive
from tokattn.attention.mask import EMPTY, HIDDEN, Mask
from tokattn.attention.scoring import Scoring
from tokattn.theory.blocks import SCORE_BYTES
from tokattn.theory.chip import AMPERE, CPU, Chip, widens

Arrays = tuple[Array, ...]
Saved = tuple[Array, Array, Array, Scoring, Array, Array]


def is_wide(keys: int, mask: Mask) -> bool:
    """Wide blocks make faster matmuls, but waste more work along a mask's edges."""
    return keys >= 2048 and mask == Mask()


def short_window(mask: Mask) -> int | None:
    """A window so short that one block can hold all that a block of queries sees."""
    return mask.keep.last if mask.is_band and mask.keep and mask.keep.last <= 1024 else None


def block_sizes(queries: int, keys: int, mask: Mask) -> tuple[int, int]:
    if reach := short_window(mask):
        return min(queries, 128), min(keys, 128 + reach)
    rows = min(queries, 256)
    # A few queries after a long cache have no edge to speak of, so their blocks can be wider still.
    wide = 2048 if rows <= 64 else 1024 if rows <= 128 else 512
    return rows, min(keys, wide if is_wide(keys, mask) else 256)


@dataclasses.dataclass(frozen=True)
class Block:
    """One block of the token axis, which is axis 1."""

    first: Int[Array, ""]  # the first token that is its own
    size: int
    length: int

    @property
    def start(self) -> Int[Array, ""]:
        return jnp.clip(self.first, 0, self.length - self.size)

    @property
    def unshared(self) -> Shaped[Array, "size"]:
        return self.start + jnp.arange(self.size) >= self.first

    def of(self, x: Shaped[Array, "B T ..."]) -> Shaped[Array, "B size ..."]:
        return lax.dynamic_slice_in_dim(x, self.start, self.size, 1)

    def put(self, x: Shaped[Array, "B T ..."], part: Shaped[Array, "B size ..."]) -> Shaped[Array, "B T ..."]:
        return lax.dynamic_update_slice_in_dim(x, part.astype(x.dtype), self.start, 1)


def over_queries[Carry](scoring: Scoring, step: Callable[[Block, Carry], Carry], carry: Carry) -> Carry:
    length = scoring.queries.shape[1]
    size, _ = block_sizes(length, scoring.keys.shape[1], scoring.mask)
    return lax.fori_loop(
        0, -(-length // size), lambda i, carry: step(Block(i * size, size, length), carry), carry
    )


def over_visible_keys[Carry](
    scoring: Scoring, rows: Block, step: Callable[[Block, Scoring, Carry], Carry], carry: Carry
) -> Carry:
    """Folds `step` over the key blocks of which some query in `rows` sees anything."""
    queries, length = rows.of(scoring.queries), scoring.keys.shape[1]
    _, size = block_sizes(rows.length, length, scoring.mask)
    count = -(-length // size)

    def narrowed(index: Int[Array, ""]) -> tuple[Block, Scoring]:
        columns = Block(index * size, size, length)
        keys = jnp.where(columns.unshared, columns.of(scoring.keys), EMPTY)
        return columns, dataclasses.replace(scoring, queries=queries, keys=keys)

    def by_block(flags: Bool[Array, "S"]) -> Bool[Array, "count size"]:
        return jnp.pad(flags, (0, count * size - length)).reshape(count, size)

    if scoring.aligned and short_window(scoring.mask):
        columns = Block(rows.start + rows.size - size, size, length)
        return step(
            columns, dataclasses.replace(scoring, queries=queries, keys=columns.of(scoring.keys)), carry
        )
    # A key's position alone says whether it is in reach, at O(S) for the row of blocks.
    earliest, latest = queries.min(1, keepdims=True), queries.max(1, keepdims=True)
    in_reach = scoring.keys <= latest
    if scoring.mask.keep:
        in_reach &= scoring.mask.keep.covers(earliest, scoring.keys)
    live = by_block(in_reach.any(0)).any(1)
    if scoring.mask.sees:

        def looks_at(index: Int[Array, ""]) -> Array:
            return lax.cond(live[index], lambda: narrowed(index)[1].visible().any(), lambda: False)

        live = lax.map(looks_at, jnp.arange(count))
    order = jnp.argsort(~live)
    past: Any = 0
    if is_wide(length, scoring.mask) and scoring.is_plain and scoring.scale > 0:

        def unmasked(turn: Int[Array, ""], carry: Carry) -> Carry:
            columns, part = narrowed(order[turn])
            return step(columns, dataclasses.replace(part, all_seen=True), carry)

        # Blocks wholly in every query's past come first, and save a pass over their scores.
        is_past = by_block((scoring.keys <= earliest).all(0)).all(1)
        order, past = jnp.lexsort((~live, ~is_past)), is_past.sum()
        carry = lax.fori_loop(0, past, unmasked, carry)
    return lax.fori_loop(past, live.sum(), lambda i, carry: step(*narrowed(order[i]), carry), carry)


def forward(
    q: Float[Array, "B T N H"], k: Float[Array, "B S K H"], v: Float[Array, "B S K V"], scoring: Scoring
) -> tuple[Partial, Saved]:
    def row_of_blocks(rows: Block, results: Arrays) -> Arrays:
        queries = rows.of(q).swapaxes(1, 2)

        def absorb(columns: Block, part: Scoring, running: Arrays) -> Arrays:
            peak, total, out = running
            raw = products(queries, columns.of(k))
            scores = part.scores(raw)
            # Taken from the raw products where it can be, so that scaling them fuses into the exponential.
            top = (
                raw.max(-1, keepdims=True) * scoring.scale if part.all_seen else scores.max(-1, keepdims=True)
            )
            new_peak = jnp.maximum(peak, top)
            weights, rescale = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            total = rescale * total + weights.sum(-1, keepdims=True)
            return new_peak, total, rescale * out + mix(weights, columns.of(v))

        zeros = jnp.zeros((*queries.shape[:3], 1), jnp.float32)
        nothing: Arrays = (zeros + HIDDEN, zeros + 1e-30, zeros.repeat(v.shape[-1], -1))
        peak, total, out = over_visible_keys(scoring, rows, absorb, nothing)
        parts = (out / total, peak + jnp.log(total))
        return tuple(rows.put(whole, part.swapaxes(1, 2)) for whole, part in zip(results, parts, strict=True))

    blank: Arrays = (blank_like(q, v.shape[-1]), blank_like(q, 1).astype(jnp.float32))
    out, log_total = over_queries(scoring, row_of_blocks, blank)
    return (out, log_total), (q, k, v, scoring, out, log_total)


def backward(saved: Saved, cotangents: Partial) -> PyTree:
    """Rebuilds each block's softmax from the saved log of its denominator, as FlashAttention does."""
    q, k, v, scoring, out, log_total = saved
    (d_out, d_log_total), kv_heads = cotangents, k.shape[2]

    def to_keys(weights: Float[Array, "B N T S"], x: Float[Array, "B N T X"]) -> Float[Array, "B S K X"]:
        stacked = stack(weights.astype(x.dtype), kv_heads), stack(x, kv_heads)
        summed = jnp.einsum("kts,ktx->ksx", *stacked, preferred_element_type=jnp.float32)
        return summed.reshape(-1, kv_heads, *summed.shape[1:]).swapaxes(1, 2)

    def row_of_blocks(rows: Block, grads: PyTree) -> PyTree:
        queries, d_rows, outs, logs = (rows.of(x).swapaxes(1, 2) for x in (q, d_out, out, log_total))
        d_logs = rows.of(d_log_total).swapaxes(1, 2)
        d_rows, d_logs = (jnp.where(rows.unshared[:, None], x, 0) for x in (d_rows, d_logs))
        mean = (d_rows.astype(jnp.float32) * outs).sum(-1, keepdims=True) - d_logs

        def add_block(columns: Block, part: Scoring, running: PyTree) -> PyTree:
            def to_scores(raw: Float[Array, "B N T S"], params: PyTree) -> Float[Array, "B N T S"]:
                return dataclasses.replace(part, params=params).scores(raw)

            d_queries, dk, dv, d_params = running
            scores, pull_back = jax.vjp(to_scores, products(queries, columns.of(k)), part.params)
            weights = jnp.exp(scores - logs)
            d_raw, d_more = pull_back(weights * (products(d_rows, columns.of(v)) - mean))
            dk = columns.put(dk, columns.of(dk) + to_keys(d_raw, queries))
            dv = columns.put(dv, columns.of(dv) + to_keys(weights, d_rows))
            return d_queries + mix(d_raw, columns.of(k)), dk, dv, jax.tree.map(jnp.add, d_params, d_more)

        dq, *rest = grads
        d_queries, *rest = over_visible_keys(scoring, rows, add_block, (rows.of(dq).swapaxes(1, 2), *rest))
        return rows.put(dq, d_queries.swapaxes(1, 2)), *rest

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), (q, k, v, scoring.params))
    *grads, d_params = over_queries(scoring, row_of_blocks, zeros)
    no_gradient: Any = {"queries": None, "keys": None, "first_head": None}
    return *(grad.astype(q.dtype) for grad in grads), dataclasses.replace(
        scoring, params=d_params, **no_gradient
    )


@jax.custom_vjp
def with_log_total(q: Array, k: Array, v: Array, scoring: Scoring) -> Partial:
    return forward(q, k, v, scoring)[0]


def attend(
    q: Float[Array, "B T N H"], k: Float[Array, "B S K H"], v: Float[Array, "B S K V"], scoring: Scoring
) -> Float[Array, "B T N V"]:
    return with_log_total(q, k, v, scoring)[0]


def one_block(workload: Workload) -> int:
    rows, columns = block_sizes(workload.queries, workload.keys, workload.mask)
    return workload.heads * rows * columns


def scratch_bytes(workload: Workload, chip: Chip) -> int:
    rows, columns = block_sizes(workload.queries, workload.keys, workload.mask)
    in_place = workload.dtype == "float32" and chip.is_at_least(AMPERE)  # the softmax, over its scores
    scores = one_block(workload) * (SCORE_BYTES if in_place else naive.score_bytes(workload, chip))
    running_sums = workload.heads * (rows * workload.value_dim + workload.queries) * SCORE_BYTES
    # A block of Q, and one of K or V, with the heads first. An accelerator turns K, V and the output whole.
    blocks = workload.heads * rows * workload.key_dim + workload.kv_heads * columns * workload.value_dim
    query_bytes = workload.queries * workload.heads * workload.key_dim * workload.item_bytes
    copies = 0 if chip == CPU else workload.input_bytes - query_bytes + workload.output_bytes
    if widens(chip, workload.dtype):
        copies = 2 * workload.input_bytes
    return scores + running_sums + blocks * workload.item_bytes + copies


with_log_total.defvjp(forward, backward)
# Narrow blocks, wide ones, and those for a few queries after a long cache.
PATHS = ((301, 301), (2051, 2051), (45, 4201))
KERNEL = Kernel(
    attend, one_block, scratch_bytes, with_log_total=with_log_total, takes_score_mods=True, paths=PATHS
)
