"""`jax.nn.dot_product_attention` as XLA compiles it: the reference that most JAX code uses."""

import jax
from jaxtyping import Array, Float

from tokattn.attention.kernels import Kernel, Workload, naive
from tokattn.attention.scoring import Scoring
from tokattn.theory.blocks import SCORE_BYTES
from tokattn.theory.chip import CPU, Chip


def attend(
    q: Float[Array, "B T N H"], k: Float[Array, "B S K H"], v: Float[Array, "B S K H"], scoring: Scoring
) -> Float[Array, "B T N H"]:
    # is_causal lines query 0 up with key 0, so it is right only when they really are the same token.
    named = scoring.aligned and scoring.mask.is_band
    keep = scoring.mask.keep
    return jax.nn.dot_product_attention(
        q,
        k,
        v,
        bias=scoring.bias(q.shape[2]),
        mask=None if named else scoring.visible()[:, None],
        scale=scoring.scale,
        is_causal=named,
        local_window_size=(keep.last - 1, 0) if named and keep else None,  # JAX does not count the query
        implementation="xla",
    )


def refusal(workload: Workload, chip: Chip) -> str | None:
    if workload.dtype == "bfloat16" and chip.is_before_ampere:
        return "asks for bfloat16 matmuls, which this GPU has not: use dtype=float16"
    return None if workload.key_dim == workload.value_dim else "needs values of the same size as keys"


def scratch_bytes(workload: Workload, chip: Chip) -> int:
    each = naive.score_bytes(workload, chip)
    if chip == CPU and workload.dtype == "float32" and workload.kv_heads < workload.heads:
        each += SCORE_BYTES  # a transposed copy, which puts the groups first
    return naive.all_scores(workload) * each


KERNEL = Kernel(attend, naive.all_scores, scratch_bytes, refusal=refusal)
