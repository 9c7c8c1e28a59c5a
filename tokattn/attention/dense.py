"""A linear layer."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tokattn.devices.matmul import project


class Dense(nnx.Module):
    """A linear layer whose weight is stored [out, in], the order in which decoding reads it."""

    def __init__(self, inputs: int, outputs: int, *, dtype: str, rngs: nnx.Rngs, bias: bool = False) -> None:
        self.weight = nnx.Param(jax.random.normal(rngs.params(), (outputs, inputs), dtype) * inputs**-0.5)
        self.bias = nnx.Param(jnp.zeros(outputs, dtype)) if bias else None

    def __call__(self, x: Float[Array, "*B I"]) -> Float[Array, "*B O"]:
        out = project(x, self.weight[...], narrow=True)
        return (out if self.bias is None else out + self.bias[...]).astype(x.dtype)
