"""The weights of a standard attention layer, which any variant may reuse."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tokattn.attention.dense import Dense
from tokattn.errors import Unsupported
from tokattn.theory import blocks
from tokattn.theory.config import ModelConfig


class Projections(nnx.Module):
    """Into queries, keys and values by one fused matmul, and back out of the heads."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config, matrices = config, blocks.projections(config)
        dense = functools.partial(Dense, dtype=config.dtype, rngs=rngs)
        fused = sum(matrices[name].rows for name in "qkv" if name in matrices)
        self.qkv = dense(config.d_model, fused, bias=config.qkv_bias)
        self.out = dense(matrices["out"].columns, config.d_model, bias=config.out_bias)
        if "gate" in matrices:
            self.gate = dense(config.d_model, matrices["gate"].rows, bias=config.qkv_bias)
        if config.qk_norm:
            norm = functools.partial(
                nnx.RMSNorm, epsilon=config.norm_eps, param_dtype=config.dtype, rngs=rngs
            )
            self.q_norm = norm(config.head_dim)
            self.k_norm = norm(config.head_dim) if "k" in matrices else None

    def fused_heads(self, x: Float[Array, "B T D"]) -> Float[Array, "B T _ H"]:
        with jax.named_scope("qkv"):
            return self.qkv(x).reshape(*x.shape[:2], -1, self.config.head_dim)

    def split(
        self, x: Float[Array, "B T D"]
    ) -> tuple[Float[Array, "B T N H"], Float[Array, "B T K H"], Float[Array, "B T K H"]]:
        config = self.config
        q, k, v = jnp.split(self.fused_heads(x), [config.heads, config.heads + config.kv_heads], axis=2)
        if config.details.keys_as_values:
            v = k
        if config.details.value_norm:
            mean_square = jnp.square(v.astype(jnp.float32)).mean(-1, keepdims=True)
            v = (v * jax.lax.rsqrt(mean_square + config.norm_eps)).astype(v.dtype)
        return (self.q_norm(q), self.k_norm(k), v) if config.qk_norm and self.k_norm else (q, k, v)

    def merge(
        self, heads: Float[Array, "B T N H"], x: Float[Array, "B T D"] | None = None
    ) -> Float[Array, "B T D"]:
        """A model that gates its heads, as Qwen3.5 does, makes the gate from the layer's input `x`."""
        with jax.named_scope("out"):
            if self.config.details.gate_dim:
                if x is None:
                    raise Unsupported(f"{self.config.name} gates its heads: call merge(heads, x)")
                heads *= jax.nn.sigmoid(self.gate(x)).reshape(*heads.shape[:3], -1)
            return self.out(heads.reshape(*heads.shape[:2], -1))
