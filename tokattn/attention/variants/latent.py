"""Multi-head latent attention (DeepSeek-V2, 2024): all heads share one small cached vector a token."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokattn.attention.kernels import Problem
from tokattn.attention.mask import Mask
from tokattn.attention.variant import Mixer, Variant
from tokattn.errors import UserError, require_count
from tokattn.theory import blocks
from tokattn.theory.config import ModelConfig

if TYPE_CHECKING:
    from flax import nnx


@dataclass(frozen=True)
class Latent(Variant):
    kv_rank: int = 128
    q_rank: int | None = None  # None: queries are not compressed
    rope_dim: int = 32  # the part of a key that carries its position, shared by all heads
    key_dim: int | None = None  # the rest of it; None: the model's head size
    value_dim: int | None = None

    uses_kv_heads = False

    def __post_init__(self) -> None:
        require_count(**{name: size for name, size in self.settings.items() if size is not None})
        if self.rope_dim % 2:
            raise UserError(f"rope rotates pairs, so rope_dim={self.rope_dim} must be even")

    def head_sizes(self, config: ModelConfig) -> tuple[int, int]:
        return self.key_dim or config.head_dim, self.value_dim or config.head_dim

    def build(self, config: ModelConfig, rngs: "nnx.Rngs") -> Mixer:
        from tokattn.attention.variants.latent_layer import LatentAttention

        return LatentAttention(self, config, rngs)

    def _weights(self, config: ModelConfig) -> int:
        key_dim, value_dim = self.head_sizes(config)
        width, heads = config.d_model, config.heads
        queries = width * (self.q_rank or 0) + (self.q_rank or width) * heads * (key_dim + self.rope_dim)
        latent = width * (self.kv_rank + self.rope_dim) + self.kv_rank * heads * (key_dim + value_dim)
        return queries + latent + heads * value_dim * width

    def params(self, config: ModelConfig) -> int:
        return self._weights(config) + self.kv_rank + (self.q_rank or 0)

    def projection_flops(self, config: ModelConfig) -> int:
        return 2 * self._weights(config)

    def cache_bytes(self, config: ModelConfig, context: int) -> int:
        return context * blocks.vector_bytes(self.kv_rank + self.rope_dim, config.stored_dtype)

    def flops(self, config: ModelConfig, start: int, stop: int) -> int:
        key_dim, value_dim = self.head_sizes(config) if start == 0 else (self.kv_rank, self.kv_rank)
        each = blocks.pair_flops(config.heads, key_dim + self.rope_dim, value_dim)
        return each * blocks.causal_pairs(start, stop)

    def summed_flops(self, config: ModelConfig, contexts: range, cached: bool) -> int:
        def step(context: int) -> int:
            return self.flops(config, context - 1 if cached else 0, context)

        # The first step stands apart because a sequence's first token is a prompt, which has its own formula.
        return step(contexts[0]) + blocks.quadratic_sum(step, contexts[1:])

    def token_entries(self, config: ModelConfig) -> tuple[int, int]:
        key_dim, value_dim = self.head_sizes(config)
        projected = config.heads * key_dim + self.kv_rank + self.rope_dim
        return projected, config.heads * (2 * (key_dim + self.rope_dim) + value_dim)

    def problem(self, config: ModelConfig, context: int) -> Problem:
        key_dim, value_dim = self.head_sizes(config)
        sizes = (config.heads, config.heads, key_dim + self.rope_dim, value_dim)
        return Problem(context, context, *sizes, config.dtype, Mask(), biased=config.position == "alibi")
