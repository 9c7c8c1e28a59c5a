"""Gemma 4's per-layer embeddings: each layer gates a small vector of the token's into its output."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from tokattn.attention.dense import Dense
from tokattn.devices.matmul import look_up
from tokattn.model.mlp import ACTIVATIONS, make_norm
from tokattn.theory.config import ModelConfig


class LayerInputs(nnx.Module):
    """Makes those vectors for all the layers, half from a table and half from the token's embedding."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.size, entries = config.details.layer_input_dim, config.layers * config.details.layer_input_dim
        self.table = Dense(entries, config.vocab_size, dtype=config.dtype, rngs=rngs).weight
        self.projection = Dense(config.d_model, entries, dtype=config.dtype, rngs=rngs)
        self.norm = make_norm(config, rngs, self.size)

    def __call__(self, tokens: Int[Array, "B T"], x: Float[Array, "B T D"]) -> Float[Array, "L B T P"]:
        shape = (*tokens.shape, -1, self.size)
        looked_up = look_up(self.table[...], tokens).reshape(shape) * self.size**0.5
        projected = self.norm(self.projection(x).reshape(shape) * x.shape[-1] ** -0.5)
        return jnp.moveaxis((looked_up + projected) * 0.5**0.5, 2, 0)


class LayerInput(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.kind, size = config.mlp, config.details.layer_input_dim
        self.gate = Dense(config.d_model, size, dtype=config.dtype, rngs=rngs)
        self.out = Dense(size, config.d_model, dtype=config.dtype, rngs=rngs)
        self.norm = make_norm(config, rngs)

    def __call__(self, x: Float[Array, "B T D"], own: Float[Array, "B T P"]) -> Float[Array, "B T D"]:
        return self.norm(self.out(ACTIVATIONS[self.kind](self.gate(x)) * own))
