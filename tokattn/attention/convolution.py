"""The short causal convolution with which recurrent layers blend each token with the few before it."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tokattn.attention.positions import Span

Recent = Float[Array, "B taps-1 C"]  # the last inputs, oldest first


class Convolution(nnx.Module):
    """Each channel has its own `taps` weights, the last of them for the token itself. SiLU follows."""

    def __init__(self, channels: int, taps: int, *, dtype: str, rngs: nnx.Rngs, bias: bool = False) -> None:
        bound = taps**-0.5
        self.weight = nnx.Param(jax.random.uniform(rngs.params(), (channels, taps), dtype, -bound, bound))
        self.bias = nnx.Param(jnp.zeros(channels, dtype)) if bias else None

    def init_cache(self, batch: int) -> Recent:
        channels, taps = self.weight.shape
        return jnp.zeros((batch, taps - 1, channels), self.weight.dtype)

    def __call__(
        self, x: Float[Array, "B T C"], span: Span, recent: Recent
    ) -> tuple[Float[Array, "B T C"], Recent]:
        weights = self.weight[...].astype(jnp.float32).T
        joined = jnp.concatenate([recent, x], 1)
        out = sum(weight * joined[:, tap : tap + span.width] for tap, weight in enumerate(weights))
        if self.bias is not None:
            out += self.bias[...]
        # Each row keeps the inputs before its own padding.
        kept = span.count[:, None] + jnp.arange(recent.shape[1])
        recent = jnp.take_along_axis(joined, kept[..., None], 1, mode="clip")
        return jax.nn.silu(out).astype(x.dtype), recent
