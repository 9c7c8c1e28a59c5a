"""`lax.scan`, with outputs that take no memory until it starts.

XLA makes a scan's zeroed outputs as the program begins, so a deep model would hold every layer's at once.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

Step = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]


def scan(step: Step, state: PyTree, inputs: PyTree, after: Array) -> tuple[PyTree, PyTree]:
    """The outputs are not made before `after` is."""
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), inputs)
    # Whatever `step` closes over becomes an argument, or it would have no derivative.
    traced, shapes = jax.make_jaxpr(step, return_shape=True)(state, one)

    def closed(constants: list[Array], state: PyTree, one: PyTree) -> PyTree:
        results = jax.core.eval_jaxpr(traced.jaxpr, constants, *jax.tree.leaves((state, one)))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    @jax.custom_jvp
    def loop(constants: list[Array], state: PyTree, inputs: PyTree, seed: Array) -> PyTree:
        def write(index: Array, carry: PyTree) -> PyTree:
            state, out = closed(constants, carry[0], jax.tree.map(lambda x: x[index], inputs))
            put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
            return state, jax.tree.map(put, carry[1], out)

        count = len(jax.tree.leaves(inputs)[0])
        blank = jax.tree.map(lambda out: jnp.full((count, *out.shape), seed, out.dtype), shapes[1])
        return jax.lax.fori_loop(0, count, write, (state, blank))

    def plain(constants: list[Array], state: PyTree, inputs: PyTree, seed: Array) -> PyTree:
        return jax.lax.scan(functools.partial(closed, constants), state, inputs)

    # Differentiated as it is written, the loop would copy its whole output at each step.
    loop.defjvp(functools.partial(jax.jvp, plain))
    return loop(list(traced.consts), state, inputs, after[(0,) * after.ndim])
