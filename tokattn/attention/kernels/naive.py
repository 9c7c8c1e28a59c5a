"""Attention as the textbook writes it: all T×S scores exist at once."""

import jax
from jaxtyping import Array, Float

from tokattn.attention.heads import Partial, mix, products
from tokattn.attention.kernels import Kernel, Workload
from tokattn.attention.scoring import Scoring
from tokattn.theory.blocks import SCORE_BYTES
from tokattn.theory.chip import CPU, Chip


def with_log_total(
    q: Float[Array, "B T N H"], k: Float[Array, "B S K H"], v: Float[Array, "B S K V"], scoring: Scoring
) -> Partial:
    # The barrier makes the scores real: no compiler may fuse the square away.
    scores = scoring.scores(jax.lax.optimization_barrier(products(q.swapaxes(1, 2), k)))
    out = mix(jax.nn.softmax(scores), v)
    return out.swapaxes(1, 2), jax.nn.logsumexp(scores, -1, keepdims=True).swapaxes(1, 2)


def attend(
    q: Float[Array, "B T N H"], k: Float[Array, "B S K H"], v: Float[Array, "B S K V"], scoring: Scoring
) -> Float[Array, "B T N V"]:
    out, _ = with_log_total(q, k, v, scoring)
    return out.astype(q.dtype)


def all_scores(workload: Workload) -> int:
    return workload.heads * workload.queries * workload.keys


def score_bytes(workload: Workload, chip: Chip) -> int:
    """For each score: itself in float32, and its softmax, which only an accelerator narrows as it writes."""
    return SCORE_BYTES + (SCORE_BYTES if chip == CPU else workload.item_bytes)


def scratch_bytes(workload: Workload, chip: Chip) -> int:
    return all_scores(workload) * score_bytes(workload, chip)


KERNEL = Kernel(attend, all_scores, scratch_bytes, with_log_total=with_log_total, takes_score_mods=True)
