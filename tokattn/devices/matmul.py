"""Matmuls and table look-ups, arranged so that each chip runs them near its limit."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tokattn.devices import platform
from tokattn.theory.chip import CPU

# Decoding one sequence on a CPU is a chain of matrix-vector products, for which the matmul library repacks
# every weight. A fused multiply-and-sum streams them up to three times faster, but only in a program that is
# compiled with these options: they keep the sum away from that library, and whole.
STREAMING_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
    "xla_cpu_prefer_vector_width": 512,
}
streaming = jax.make_user_context(False)  # true while such a program is traced
FEW_ROWS = 32


def _widens_for_one_row() -> bool:
    """Whether XLA would copy a 16-bit matrix to float32 to multiply it by one row, but not by two."""
    chip = platform.current()
    return chip == CPU or chip.is_before_ampere


def project(
    x: Float[Array, "*B I"], weight: Float[Array, "O I"], narrow: bool = False
) -> Float[Array, "*B O"]:
    """`x @ weight.T`, accumulated and returned in float32. With `narrow` it may have x's dtype instead."""
    rows, on_cpu = x.size // x.shape[-1], platform.current() == CPU
    if on_cpu and 1 < rows <= FEW_ROWS and weight.dtype == jnp.float32:
        # The library repacks its right operand, so the few rows go there. The barriers keep them there.
        columns = jax.lax.optimization_barrier(x.reshape(rows, -1).T)
        return jax.lax.optimization_barrier(weight @ columns).T.reshape(*x.shape[:-1], -1)
    if rows > 1 or not _widens_for_one_row():
        # A GPU's library writes the dtype that it is asked for, and narrowing that would take a second pass.
        dtype = x.dtype if narrow and not on_cpu else jnp.float32
        return jnp.einsum("...i,oi->...o", x, weight, preferred_element_type=dtype)
    row = x.reshape(-1)
    if streaming.value:
        # Tied to the row, the weight's conversion cannot be lifted out of the loop as a float32 copy.
        weight, row = jax.lax.optimization_barrier((weight, row.astype(jnp.float32)))
        return (weight.astype(jnp.float32) * row).sum(-1).reshape(*x.shape[:-1], -1)
    # In float32, only this order makes XLA stream the weight's rows on all of a CPU's cores.
    out = weight @ row if weight.dtype == jnp.float32 else project(jnp.stack([row, row]), weight, narrow)[0]
    return out.reshape(*x.shape[:-1], -1)


def project_by_one_of(
    x: Float[Array, "R I"], stack: Float[Array, "E O I"], index: Int[Array, ""]
) -> Float[Array, "R O"]:
    """`project` by one matrix of a stack. The others are not read."""
    if platform.current() == CPU:  # or older XLA lifts a float32 copy of the whole stack out of the loop
        stack, index = jax.lax.optimization_barrier((stack, index))
    if len(x) == 1 and streaming.value:  # the matrix is summed where it lies, and not copied out first
        return (stack[index].astype(jnp.float32) * x.astype(jnp.float32)).sum(-1)[None]
    return project(x, stack[index], narrow=True)


def relu(x: Float[Array, "*B"]) -> Float[Array, "*B"]:
    # A GPU's matmul takes the maximum as it writes. A CPU's would need a whole array of zeros for that.
    return jnp.where(x <= 0, 0, x) if platform.current() == CPU else jax.nn.relu(x)


def look_up(table: Float[Array, "V D"], rows: Int[Array, "*B"]) -> Float[Array, "*B D"]:
    # The barrier stops older XLA from lifting a float32 copy of a 16-bit table out of a CPU's decode loop.
    if platform.current() == CPU:
        table, rows = jax.lax.optimization_barrier((table, rows))
    elif rows.size == 1 and jax.sharding.get_abstract_mesh().size > 1:
        # One row would become a slice, for which each device would fetch the whole table from the others.
        return table[jax.lax.optimization_barrier(jnp.stack([rows, rows]))][0]
    return table[rows]


def batched(pattern: str, rows: Float[Array, "B R X"], other: Float[Array, "B S H"]) -> Float[Array, "B R Y"]:
    """An einsum over stacks of matrices, accumulated and returned in float32."""
    if rows.shape[1] == 1 and rows.dtype != jnp.float32 and _widens_for_one_row():
        return batched(pattern, rows.repeat(2, 1), other)[:, :1]
    return jnp.einsum(pattern, rows, other, preferred_element_type=jnp.float32)
