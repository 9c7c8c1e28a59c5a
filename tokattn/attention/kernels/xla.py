"""`jax.nn.dot_product_attention` as XLA compiles it: the reference that most JAX code uses."""

import jax
from jaxtyping import Array, Float

from tokattn.attention.kernels import Kernel, Problem
from tokattn.attention.kernels.naive import all_scores
from tokattn.attention.mask import View
from tokattn.theory.chip import Chip


def attend(
    q: Float[Array, "B T N H"], k: Float[Array, "B S K H"], v: Float[Array, "B S K H"], view: View
) -> Float[Array, "B T N H"]:
    # is_causal lines query 0 up with key 0, so it is right only when they really are the same token.
    named = view.aligned and view.mask.is_band
    keep = view.mask.keep
    return jax.nn.dot_product_attention(
        q,
        k,
        v,
        bias=view.bias(),
        mask=None if named else view.visible()[:, None],
        scale=view.scale,
        is_causal=named,
        local_window_size=(keep.last - 1, 0) if named and keep else None,  # JAX does not count the query
        implementation="xla",
    )


def refusal(problem: Problem, chip: Chip) -> str | None:
    if problem.dtype == "bfloat16" and chip.is_before_ampere:
        return "asks for bfloat16 matmuls, which this GPU has not: use dtype=float16"
    return None if problem.key_dim == problem.value_dim else "needs values of the same size as keys"


KERNEL = Kernel(attend, all_scores, refusal=refusal)
