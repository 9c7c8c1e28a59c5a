"""A layer's plain MLP, and its norms."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tokattn.attention.dense import Dense
from tokattn.devices.matmul import relu
from tokattn.theory import layers
from tokattn.theory.config import ModelConfig

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "swiglu": jax.nn.silu,
    "geglu": jax.nn.gelu,
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "relu": relu,
}
CLIPPED_SLOPE = 1.702  # with it, x · sigmoid(slope · x) is close to GELU


def make_norm(config: ModelConfig, rngs: nnx.Rngs, width: int | None = None) -> nnx.RMSNorm | nnx.LayerNorm:
    norm = nnx.RMSNorm if config.norm == "rms" else nnx.LayerNorm
    width = width or config.d_model
    return norm(width, epsilon=config.norm_eps, param_dtype=config.dtype, use_fast_variance=False, rngs=rngs)


def activated(hidden: Float[Array, "*B F"], kind: str, limit: float | None) -> Float[Array, "*B _"]:
    """A gate's entries come first."""
    if kind not in layers.GATED_MLPS:
        return ACTIVATIONS[kind](hidden)
    gate, hidden = jnp.split(hidden, 2, axis=-1)
    if limit is None:
        return ACTIVATIONS[kind](gate) * hidden
    gate = jnp.minimum(gate, limit)
    return gate * jax.nn.sigmoid(CLIPPED_SLOPE * gate) * (jnp.clip(hidden, -limit, limit) + 1)


class Mlp(nnx.Module):
    def __init__(self, spec: layers.Mlp, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.kind, self.limit = spec.kind, config.details.swiglu_limit
        dense = functools.partial(Dense, bias=spec.bias, dtype=config.dtype, rngs=rngs)
        self.up = dense(spec.width, spec.inputs * spec.hidden)
        self.down = dense(spec.hidden, spec.width)

    def __call__(self, x: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        return self.down(activated(self.up(x), self.kind, self.limit))
