"""The layer that `latent.py` builds. Flax is slow to import, and the formulas there need none."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tokattn.attention.cache import TokenStore
from tokattn.attention.dense import Dense
from tokattn.attention.mask import Mask
from tokattn.attention.positions import Span, rotate
from tokattn.attention.softmax import attend_span
from tokattn.attention.variants.latent import Latent
from tokattn.theory.config import ModelConfig


class LatentAttention(nnx.Module):
    def __init__(self, variant: Latent, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.variant, self.config = variant, config
        (key_dim, value_dim), width, heads = variant.head_sizes(config), config.d_model, config.heads

        def dense(inputs: int, outputs: int) -> Dense:
            return Dense(inputs, outputs, dtype=config.dtype, rngs=rngs)

        def norm(size: int) -> nnx.RMSNorm:
            return nnx.RMSNorm(size, epsilon=config.norm_eps, param_dtype=config.dtype, rngs=rngs)

        rank = variant.q_rank
        self.q_down = nnx.Sequential(dense(width, rank), norm(rank)) if rank else None
        self.q_up = dense(rank or width, heads * (key_dim + variant.rope_dim))
        self.kv_down, self.kv_norm = dense(width, variant.kv_rank + variant.rope_dim), norm(variant.kv_rank)
        self.k_up = dense(variant.kv_rank, heads * key_dim)
        self.v_up = dense(variant.kv_rank, heads * value_dim)
        self.out = dense(heads * value_dim, width)

    def init_cache(self, batch: int, capacity: int) -> TokenStore:
        size = self.variant.kv_rank + self.variant.rope_dim
        return TokenStore.empty(batch, capacity, 1, size, self.config.stored_dtype, keep=None)

    def __call__(
        self, x: Float[Array, "B T D"], span: Span, cache: TokenStore | None
    ) -> tuple[Float[Array, "B T D"], TokenStore | None]:
        config, rank, rope_dim = self.config, self.variant.kv_rank, self.variant.rope_dim
        per_head = (*x.shape[:2], config.heads, -1)
        q = self.q_up(self.q_down(x) if self.q_down else x).reshape(per_head)
        q_plain, q_rope = q[..., :-rope_dim], rotate(q[..., -rope_dim:], span.positions, config)
        latent, k_rope = jnp.split(self.kv_down(x)[:, :, None], [rank], axis=-1)
        held = jnp.concatenate([self.kv_norm(latent), rotate(k_rope, span.positions, config)], -1)
        keys = span.positions
        if cache is not None:
            held, keys, cache = cache.extend(held, span)

        def attend(queries: Array, k: Array, v: Array) -> Array:
            both = jnp.concatenate([queries, q_rope], -1)
            return attend_span(both, k, v, keys, span, Mask(), q.shape[-1] ** -0.5, config)

        if span.fresh:  # a prompt is cheapest with each head's own keys and values
            latent, shared = held[..., :rank], held[..., rank:].repeat(config.heads, 2)
            k = jnp.concatenate([self.k_up(latent).reshape(per_head), shared], -1)
            heads = attend(q_plain, k, self.v_up(latent).reshape(per_head))
        else:  # later, the up-projections move to the query's side, so the cache is never expanded
            k_up, v_up = (up.weight[...].reshape(config.heads, -1, rank) for up in (self.k_up, self.v_up))
            mixed = attend(jnp.einsum("btnh,nhr->btnr", q_plain, k_up), held, held)
            heads = jnp.einsum("btnr,nvr->btnv", mixed[..., :rank], v_up)
        return self.out(heads.reshape(*x.shape[:2], -1)), cache
