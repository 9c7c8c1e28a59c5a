"""Multi-head latent attention (DeepSeek-V2, 2024): all heads share one small cached vector a token."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from tokattn.attention.dense import Dense
from tokattn.attention.positions import Span, rotate
from tokattn.attention.softmax import Attention, Inputs, Vectors
from tokattn.attention.softmax_variant import Heads, Softmax
from tokattn.attention.variant import Mixer
from tokattn.errors import UserError, require_count
from tokattn.theory.config import ModelConfig
from tokattn.theory.layers import Matrices, Matrix, token_flops, total_size


@dataclass(frozen=True, repr=False)
class Latent(Softmax):
    kv_rank: int = 128
    q_rank: int | None = None  # None: queries are not compressed
    rope_dim: int = 32  # the part of a key that carries its position, shared by all heads
    key_dim: int | None = None  # the rest of it; None: the model's head size
    value_dim: int | None = None

    uses_kv_heads = False
    rotates_heads = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(**{name: size for name, size in self.own_settings.items() if size is not None})
        if self.rope_dim % 2:
            raise UserError(f"rope rotates pairs, so rope_dim={self.rope_dim} must be even")

    @property
    def name(self) -> str:
        return "&".join(["latent", *(part.name for part in self.parts)])

    def __repr__(self) -> str:
        own = ", ".join(f"{key}={value!r}" for key, value in self.own_settings.items())
        return " & ".join([f"Latent({own})", *map(repr, self.parts)])

    @property
    def definitions(self) -> tuple[Any, ...]:
        return (type(self), *super().definitions)

    def head_sizes(self, config: ModelConfig) -> tuple[int, int]:
        return self.key_dim or config.head_dim, self.value_dim or config.head_dim

    def expands(self, prompt: bool) -> bool:
        """A prompt is cheapest with each head's own keys and values, unless a part chooses among latents."""
        return prompt and not (self.selection or self.eviction)

    def heads(self, config: ModelConfig, prompt: bool) -> Heads:
        if not self.expands(prompt):
            return Heads(1, self.kv_rank + self.rope_dim, self.kv_rank)
        key_dim, value_dim = self.head_sizes(config)
        return Heads(config.heads, key_dim + self.rope_dim, value_dim)

    def vector_sizes(self, config: ModelConfig) -> tuple[int, ...]:
        return (self.kv_rank + self.rope_dim,)

    def query_width(self, config: ModelConfig) -> int:
        return self.q_rank or config.d_model

    def build(self, config: ModelConfig, rngs: nnx.Rngs) -> Mixer:
        return LatentAttention(self, config, rngs)

    def _own_matrices(self, config: ModelConfig) -> Matrices:
        key_dim, value_dim = self.head_sizes(config)
        width, heads = config.d_model, config.heads
        return ({"q_down": Matrix(self.q_rank, width)} if self.q_rank else {}) | {
            "q_up": Matrix(heads * (key_dim + self.rope_dim), self.query_width(config)),
            "kv_down": Matrix(self.kv_rank + self.rope_dim, width),
            "k_up": Matrix(heads * key_dim, self.kv_rank),
            "v_up": Matrix(heads * value_dim, self.kv_rank),
            "out": Matrix(width, heads * value_dim),
        }

    def matrices(self, config: ModelConfig) -> Matrices:
        return self._own_matrices(config)

    def params(self, config: ModelConfig) -> int:
        vectors = self.kv_rank + (self.q_rank or 0) + config.extras.sink_logits * config.heads
        return total_size(self._own_matrices(config)) + vectors + self.part_params(config)

    def projection_flops(self, config: ModelConfig) -> int:
        return token_flops(self._own_matrices(config)) + self.index_flops(config)

    def token_entries(self, config: ModelConfig) -> tuple[int, int]:
        projected = config.heads * self.head_sizes(config)[0] + self.kv_rank + self.rope_dim
        kv_heads, key_dim, value_dim = self.heads(config, prompt=True)
        return projected, config.heads * key_dim + kv_heads * (key_dim + value_dim)


class LatentAttention(nnx.Module):
    def __init__(self, variant: Latent, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config, self.rank, self.rope_dim = config, variant.kv_rank, variant.rope_dim
        self.expands = variant.expands(prompt=True)
        (key_dim, value_dim), width, heads = variant.head_sizes(config), config.d_model, config.heads

        def dense(inputs: int, outputs: int) -> Dense:
            return Dense(inputs, outputs, dtype=config.dtype, rngs=rngs)

        def norm(size: int) -> nnx.RMSNorm:
            epsilon = config.details.latent_norm_eps or config.norm_eps
            return nnx.RMSNorm(size, epsilon=epsilon, param_dtype=config.dtype, rngs=rngs)

        rank = variant.q_rank
        self.q_down = nnx.Sequential(dense(width, rank), norm(rank)) if rank else None
        self.q_up = dense(rank or width, heads * (key_dim + variant.rope_dim))
        self.kv_down, self.kv_norm = dense(width, variant.kv_rank + variant.rope_dim), norm(variant.kv_rank)
        self.k_up = dense(variant.kv_rank, heads * key_dim)
        self.v_up = dense(variant.kv_rank, heads * value_dim)
        self.out = dense(heads * value_dim, width)
        self.attend = Attention(variant.parts_for(config), config, rngs, rank or width)

    def init_cache(self, batch: int, capacity: int) -> PyTree:
        return self.attend.init_cache(batch, capacity)

    def _expand(self, vectors: Vectors) -> Vectors:
        (held,), heads = vectors, self.config.heads
        latent, shared = held[..., : self.rank], held[..., self.rank :].repeat(heads, 2)
        k, v = (up(latent).reshape(*held.shape[:2], heads, -1) for up in (self.k_up, self.v_up))
        return jnp.concatenate([k, shared], -1), v

    def _by_head(self, up: Dense) -> Float[Array, "N H R"]:
        return up.weight[...].reshape(self.config.heads, -1, self.rank)

    def __call__(
        self, x: Float[Array, "B T D"], span: Span, cache: PyTree | None
    ) -> tuple[Float[Array, "B T D"], PyTree | None]:
        config, expands = self.config, self.expands and span.fresh
        query_input = self.q_down(x) if self.q_down else x
        q = self.q_up(query_input).reshape(*x.shape[:2], config.heads, -1)
        q_plain, q_rope = q[..., : -self.rope_dim], q[..., -self.rope_dim :]
        latent, k_rope = jnp.split(self.kv_down(x)[:, :, None], [self.rank], axis=-1)
        held = jnp.concatenate([self.kv_norm(latent), rotate(k_rope, span.positions, config)], -1)
        if not expands:  # the up-projections move to the query's side, so the cache is never expanded
            q_plain = jnp.einsum("btnh,nhr->btnr", q_plain, self._by_head(self.k_up))

        def queries(positions: Int[Array, "#B T"]) -> Float[Array, "B T N H"]:
            return jnp.concatenate([q_plain, rotate(q_rope, positions, config)], -1)

        inputs = Inputs(
            queries,
            (held,),
            config.score_scale(q.shape[-1]),
            x,
            query_input,
            self._expand if expands else tuple,
        )
        heads, cache = self.attend(inputs, span, cache)
        if not expands:
            heads = jnp.einsum("btnr,nvr->btnv", heads[..., : self.rank], self._by_head(self.v_up))
        return self.out(heads.reshape(*x.shape[:2], -1)), cache
