"""TOVA (Oren et al., 2024): drop the token that the latest query attended to least.

The paper's main results average over all of a layer's heads. Here each KV head decides for its own group.
"""

from jax import Array

import tokattn


def latest_weights(attention: Array, weights: Array) -> Array:
    return weights.mean(0)


@tokattn.eviction_variant(tally=latest_weights)
def tova(held: tokattn.Held, budget: int = 256) -> Array:
    return held.attention
