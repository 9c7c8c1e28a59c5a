"""Attention as the textbook writes it: all T×S scores exist at once."""

import jax
from jaxtyping import Array, Float

from tokattn.attention.heads import mix, products
from tokattn.attention.kernels import Kernel, Problem
from tokattn.attention.mask import View
from tokattn.theory.blocks import SCORE_BYTES
from tokattn.theory.chip import CPU, Chip


def attend(
    q: Float[Array, "B T N H"], k: Float[Array, "B S K H"], v: Float[Array, "B S K V"], view: View
) -> Float[Array, "B T N V"]:
    # The barrier makes the scores real: no compiler may fuse the square away.
    scores = view.finish(jax.lax.optimization_barrier(products(q.swapaxes(1, 2), k)))
    return mix(jax.nn.softmax(scores), v).swapaxes(1, 2).astype(q.dtype)


def all_scores(problem: Problem) -> int:
    return problem.heads * problem.queries * problem.keys


def score_bytes(problem: Problem, chip: Chip) -> int:
    """For each score: itself in float32, and its softmax, which only an accelerator narrows as it writes."""
    return SCORE_BYTES + (SCORE_BYTES if chip == CPU else problem.item_bytes)


def scratch_bytes(problem: Problem, chip: Chip) -> int:
    return all_scores(problem) * score_bytes(problem, chip)


KERNEL = Kernel(attend, all_scores, scratch_bytes)
