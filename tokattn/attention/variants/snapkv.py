"""SnapKV (Li et al., 2024): a prompt is attended in full, then cut to what its last queries looked at.

The paper lets the cache grow from there. Here it stays within `budget`: each new token displaces the one
with the fewest votes, until those that were never voted on fill half of it. Then it displaces their oldest.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tokattn.attention.decorators import eviction_variant
from tokattn.attention.eviction import Held
from tokattn.errors import require_count


def pooled_votes(
    weights: Float[Array, "G observed S"], age: Int[Array, "S"], budget: int, observed: int, pool: int
) -> Float[Array, "S"]:
    """Each token gets the most votes of its neighbourhood, so that passages are kept whole."""
    require_count(pool=pool)
    is_earlier = age > min(observed, budget // 2)
    votes = jnp.where(is_earlier, weights.sum((0, 1)), 0)
    pooled = jax.lax.reduce_window(votes, -jnp.inf, jax.lax.max, (pool,), (1,), "SAME")
    return jnp.where(is_earlier, jnp.maximum(pooled, 1e-30), 0)  # 0 marks a token that was never voted on


@eviction_variant(votes=pooled_votes, tally=lambda attention, weights: attention)
def snapkv(held: Held, budget: int = 512, observed: int = 64, pool: int = 7) -> Float[Array, "S"]:
    is_recent = (held.attention == 0) & (held.age <= budget // 2)
    return jnp.where(is_recent, jnp.inf, held.attention)
