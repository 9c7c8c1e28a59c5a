"""H2O (Zhang et al., 2023): half the budget for the newest tokens, and half for the most attended so far."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from tokattn.attention.decorators import eviction_variant
from tokattn.attention.eviction import Held


@eviction_variant()
def h2o(held: Held, budget: int = 512) -> Float[Array, "S"]:
    return jnp.where(held.age < budget // 2, jnp.inf, held.attention)
