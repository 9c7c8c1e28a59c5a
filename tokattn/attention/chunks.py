"""Carries a recurrent state through a prompt, a chunk of tokens at a time, and counts what that costs."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree, Shaped

from tokattn.attention import loops
from tokattn.theory import blocks
from tokattn.theory.chip import CPU, Chip, widens

Shape = jax.ShapeDtypeStruct
Step = Callable[[PyTree, Sequence[Array]], tuple[PyTree, Array]]

CHUNKS_AT_ONCE = 16
LEAST_LOG = -104.0  # whose exponential is 0 in float32


def over_chunks(
    step: Step,
    state: PyTree,
    inputs: Sequence[Shaped[Array, "B T ..."]],
    chunk: int,
    out: Shape,
) -> tuple[PyTree, Float[Array, "B T ..."]]:
    """`step` gives the new state, and an output like `out` for each token. The last chunk ends in zeros."""
    batch, length = inputs[0].shape[:2]
    if length == chunk:
        return step(state, inputs)
    count = -(-length // chunk)
    shapes = [(batch, chunk, *x.shape[2:]) for x in inputs]

    def in_chunks(x: Shaped[Array, "B T ..."]) -> Shaped[Array, "chunks flat"]:
        # Flat, or a GPU's compiler would turn whole inputs round to suit one chunk's matmuls.
        padded = jnp.pad(x.reshape(batch, length, -1), [(0, 0), (0, -length % chunk), (0, 0)])
        return padded.reshape(batch, count, -1).swapaxes(0, 1).reshape(count, -1)

    def flat_step(state: PyTree, flat: Sequence[Array]) -> tuple[PyTree, Array]:
        state, outputs = step(state, list(map(jnp.reshape, flat, shapes)))
        return state, outputs.ravel()

    chunks = list(map(in_chunks, inputs))
    state, flat = loops.scan(flat_step, state, chunks, after=chunks[0])
    rows = flat.reshape(count, batch, -1).swapaxes(0, 1)
    return state, rows.reshape(batch, -1, *out.shape)[:, :length]


def several(length: int, chunk: int) -> int:
    """How many tokens to take at once so that a matmul covers several whole chunks, with little padding."""
    if length <= chunk:
        return length
    count = math.ceil(length / chunk)
    passes = math.ceil(count / CHUNKS_AT_ONCE)
    return chunk * math.ceil(count / passes)


def by_chunk(x: Float[Array, "T N *X"], chunk: int) -> Float[Array, "chunks N C *X"]:
    """Chunks and heads lead, as the batch of a matmul."""
    return x.reshape(-1, min(chunk, len(x)), *x.shape[1:]).swapaxes(1, 2)


def by_token(x: Float[Array, "chunks N C X"]) -> Float[Array, "T N X"]:
    return x.swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3])


class Decays(NamedTuple):
    """The share that is left after a stretch of one chunk."""

    from_start: Float[Array, "*B C"]  # of the state before the chunk, at each token
    between: Float[Array, "*B C C"]  # of a column's token, at a row's; 0 for the future
    to_end: Float[Array, "*B C"]  # of each token, after the chunk
    whole: Float[Array, "*B"]  # of the state before the chunk, after it


def decays(log_decay: Float[Array, "*B C"]) -> Decays:
    log_decay = jnp.clip(log_decay, LEAST_LOG, 0)
    # After a strong decay, one running sum would round weak ones away. Whole numbers add up exactly.
    rounded = jnp.round(log_decay)
    coarse = rounded.cumsum(-1)
    fine = (log_decay - rounded).cumsum(-1)
    gaps = (coarse[..., :, None] - coarse[..., None, :]) + (fine[..., :, None] - fine[..., None, :])
    # The future's gaps are positive and would overflow, so they are masked before the exponential.
    is_past = jnp.tri(log_decay.shape[-1], dtype=bool)
    between = jnp.exp(jnp.where(is_past, gaps, -jnp.inf))
    from_start = jnp.exp(coarse + fine)
    return Decays(from_start, between, between[..., -1, :], from_start[..., -1])


def pairs(length: int, chunk: int) -> int:
    """Of a token with itself or an earlier one in its chunk."""
    whole, rest = divmod(length, chunk)
    return whole * blocks.causal_pairs(0, chunk) + blocks.causal_pairs(0, rest)


def summed_flops(flops: Callable[[int], int], chunk: int, contexts: range, cached: bool) -> int:
    """Of a decode step at each context, given the `flops` of a call by its number of tokens."""
    if cached:
        return len(contexts) * flops(1)
    # A prompt's FLOPs lie on a line at lengths that are whole chunks apart. One token alone is not chunked.
    first, rest = contexts[:1], contexts[1:]
    lines = (rest[offset::chunk] for offset in range(min(chunk, len(rest))))
    return sum(map(flops, first)) + sum(blocks.quadratic_sum(flops, line) for line in lines)


def held_bytes(inputs: Sequence[Shape], out: Shape, length: int, chunk: int, batch: int, chip: Chip) -> int:
    """What `over_chunks` adds to one sequence's inputs, given one token's: its output, and copies of both."""
    sizes = [x.size * x.dtype.itemsize for x in inputs]
    output = out.size * out.dtype.itemsize
    is_padded = length % chunk > 0
    is_reordered = batch > 1 and length > chunk  # one sequence's chunks are in order already
    if widens(chip, inputs[0].dtype.name):
        copies = [4 * x.size for x in inputs]
        is_output_copied = is_padded or is_reordered
    else:
        copies = sizes if is_padded or is_reordered else []
        is_output_copied = is_padded or (is_reordered and chip != CPU)
        if is_padded and chip == CPU:  # it pads the first input again, to make the loop's buffer from it
            copies = [*sizes, sizes[0]]
    held = output + sum(copies)
    if is_output_copied:
        # Until the loop ends, a CPU keeps a smaller array in the place of the final output.
        sheltered = copies[0] if chip == CPU and copies[0] < output else 0
        held += output - sheltered
    return length * held
