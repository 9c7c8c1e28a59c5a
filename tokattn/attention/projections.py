"""The weights of a standard attention layer, which any variant may reuse."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tokattn.attention.dense import Dense
from tokattn.theory.config import ModelConfig


class Projections(nnx.Module):
    """Into queries, keys and values by one fused matmul, and back out of the heads."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        dtype, inner = config.dtype, config.heads * config.head_dim
        self.qkv = Dense(config.d_model, config.qkv_dim, bias=config.qkv_bias, dtype=dtype, rngs=rngs)
        self.out = Dense(inner, config.d_model, bias=config.out_bias, dtype=dtype, rngs=rngs)
        if config.qk_norm:
            self.q_norm, self.k_norm = (
                nnx.RMSNorm(config.head_dim, epsilon=config.norm_eps, param_dtype=dtype, rngs=rngs)
                for _ in "qk"
            )

    def split(
        self, x: Float[Array, "B T D"]
    ) -> tuple[Float[Array, "B T N H"], Float[Array, "B T K H"], Float[Array, "B T K H"]]:
        config = self.config
        with jax.named_scope("qkv"):
            heads = self.qkv(x).reshape(*x.shape[:2], -1, config.head_dim)
        q, k, v = jnp.split(heads, [config.heads, config.heads + config.kv_heads], axis=2)
        return (self.q_norm(q), self.k_norm(k), v) if config.qk_norm else (q, k, v)

    def merge(self, heads: Float[Array, "B T N H"]) -> Float[Array, "B T D"]:
        with jax.named_scope("out"):
            return self.out(heads.reshape(*heads.shape[:2], -1))
