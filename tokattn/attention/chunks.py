"""Carries a recurrent state through a prompt, a chunk of tokens at a time."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree, Shaped

from tokattn.attention.heads import blank_like
from tokattn.theory.chip import CPU, Chip

Step = Callable[[PyTree, Sequence[Array]], tuple[PyTree, Array]]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scan(step: Step, state: PyTree, chunks: Sequence[Array]) -> tuple[PyTree, Array]:
    """`lax.scan`, but into a buffer that is not made until the inputs are."""

    def write(index: Array, carry: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
        state, out = step(carry[0], [x[index] for x in chunks])
        return state, jax.lax.dynamic_update_index_in_dim(carry[1], out, index, 0)

    first = chunks[0]
    return jax.lax.fori_loop(0, len(first), write, (state, blank_like(first, first.shape[-1])))


@_scan.defjvp
def _scan_jvp(step: Step, primals: PyTree, tangents: PyTree) -> PyTree:
    # Differentiated as it is written, it would copy the whole buffer for each chunk.
    return jax.jvp(functools.partial(jax.lax.scan, step), primals, tangents)


def over_chunks(
    step: Step, state: PyTree, inputs: Sequence[Shaped[Array, "#B T ..."]], chunk: int
) -> tuple[PyTree, Float[Array, "B T ..."]]:
    """`step` gives the new state, and an output like its first input. The last chunk is padded with zeros."""
    batch, length, *rest = inputs[0].shape
    if length <= chunk:
        return step(state, inputs)
    count = -(-length // chunk)
    shapes = [(len(x), chunk, *x.shape[2:]) for x in inputs]

    def in_chunks(x: Shaped[Array, "#B T ..."]) -> Shaped[Array, "chunks flat"]:
        # Flat, or a GPU's compiler would turn whole inputs round to suit one chunk's matmuls.
        padded = jnp.pad(x.reshape(len(x), length, -1), [(0, 0), (0, -length % chunk), (0, 0)])
        return padded.reshape(len(x), count, -1).swapaxes(0, 1).reshape(count, -1)

    def flat_step(state: PyTree, flat: Sequence[Array]) -> tuple[PyTree, Array]:
        state, out = step(state, list(map(jnp.reshape, flat, shapes)))
        return state, out.ravel()

    state, out = _scan(flat_step, state, list(map(in_chunks, inputs)))
    return state, out.reshape(count, batch, -1).swapaxes(0, 1).reshape(batch, -1, *rest)[:, :length]


def copied_bytes(inputs: int, output: int, length: int, chunk: int, batch: int, chip: Chip) -> int:
    """What `over_chunks` holds for one sequence's inputs and output of these sizes."""
    if length <= chunk:
        return 0
    if length % chunk:  # padded copies of both, and on a CPU one more to cut the output back
        return inputs + output * (2 if chip == CPU else 1)
    return inputs if batch > 1 else 0  # one sequence's chunks are in order already
