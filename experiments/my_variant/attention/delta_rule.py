"""The delta rule (Schlag et al., 2021): move what a key recalls towards its new value, at a fixed `rate`."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

import tokattn


def unit(vectors: Array) -> Array:
    return vectors / jnp.sqrt((vectors**2).sum(-1, keepdims=True) + 1e-6)


@dataclass(frozen=True)
class DeltaRule(tokattn.Recurrent):
    rate: float = 0.5

    def state(self, config: tokattn.ModelConfig) -> Array:
        return jnp.zeros((config.kv_heads, config.head_dim, config.head_dim))

    def update(
        self, config: tokattn.ModelConfig, state: Array, q: Array, k: Array, v: Array
    ) -> tuple[Array, Array]:
        keys, queries = unit(k), unit(q).reshape(config.kv_heads, -1, config.head_dim)
        error = v - jnp.einsum("kh,khv->kv", keys, state)
        state = state + self.rate * jnp.einsum("kh,kv->khv", keys, error)
        return state, jnp.einsum("kgh,khv->kgv", queries, state).reshape(q.shape)

    def flops(self, config: tokattn.ModelConfig, start: int, stop: int) -> int:
        """Each KV head recalls and writes once a token, and each query head reads once."""
        return 2 * config.head_dim**2 * (2 * config.kv_heads + config.heads) * (stop - start)
