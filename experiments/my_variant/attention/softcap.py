"""Soft-capping, from Gemma 2 (Gemma Team, 2024): scores bend smoothly so as to stay within ±`cap`."""

import jax.numpy as jnp
from jax import Array

import tokattn


@tokattn.score_variant()
def softcap(score: Array, query: Array, key: Array, head: Array, cap: float = 50.0) -> Array:
    return jnp.tanh(score / cap) * cap
