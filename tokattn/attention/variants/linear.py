"""Linear attention (Katharopoulos et al., 2020): the past is summed into a float32 state of constant size.

A prompt runs in chunks: pairwise within a chunk, and through the state from one chunk to the next. RoPE turns
the numerator only, as in RoFormer, so that the denominator stays positive.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from tokattn.attention import chunks
from tokattn.attention.positions import rotate
from tokattn.attention.recurrent import Recurrent
from tokattn.attention.variant import Mixer
from tokattn.errors import Unsupported
from tokattn.theory import blocks
from tokattn.theory.chip import Chip
from tokattn.theory.config import ModelConfig

State = tuple[Float[Array, "K H H"], Float[Array, "K H"]]  # the sums of key ⊗ value, and of keys
EPSILON = 1e-6


@dataclass(frozen=True)
class Linear(Recurrent):
    chunk: int = 128

    ignored_positions = ("alibi",)
    takes_positions = True
    masks_padding = True

    def build(self, config: ModelConfig, rngs: nnx.Rngs) -> Mixer:
        if config.position == "alibi":
            raise Unsupported("linear attention has no scores for ALiBi to bias")
        return super().build(config, rngs)

    def state(self, config: ModelConfig) -> State:
        shape = (config.kv_heads, config.head_dim)
        return jnp.zeros((*shape, config.head_dim), jnp.float32), jnp.zeros(shape, jnp.float32)

    def update(
        self,
        config: ModelConfig,
        state: State,
        q: Float[Array, "N H"],
        k: Float[Array, "K H"],
        v: Float[Array, "K H"],
        position: Int[Array, ""],
    ) -> tuple[State, Float[Array, "N H"]]:
        memory, total = state
        queries, keys = features(q), features(k)
        grouped = (config.kv_heads, -1, config.head_dim)
        turned_q = rotate(queries, position, config).reshape(grouped)
        turned_k = rotate(keys, position, config)
        memory += jnp.einsum("kh,kv->khv", turned_k, v)
        total += keys
        out = jnp.einsum("kgh,khv->kgv", turned_q, memory)
        out /= (queries.reshape(grouped) * total[:, None]).sum(-1, keepdims=True) + EPSILON
        return (memory, total), out.reshape(q.shape)

    def update_chunk(
        self,
        config: ModelConfig,
        state: State,
        q: Float[Array, "T N H"],
        k: Float[Array, "T K H"],
        v: Float[Array, "T K H"],
        positions: Int[Array, "T"],
        real: Bool[Array, "T"],
    ) -> tuple[State, Float[Array, "T N H"]]:
        memory, total = state
        queries = features(q)
        keys = features(k) * real[:, None, None]
        grouped = (len(q), config.kv_heads, -1, config.head_dim)
        turned_q = rotate(queries, positions, config).reshape(grouped)
        turned_k = rotate(keys, positions, config)
        within = jnp.tril(jnp.einsum("tkgh,skh->kgts", turned_q, turned_k))
        out = jnp.einsum("kgts,skv->tkgv", within, v) + jnp.einsum("tkgh,khv->tkgv", turned_q, memory)
        totals = total + keys.cumsum(0)
        out /= (queries.reshape(grouped) * totals[:, :, None]).sum(-1, keepdims=True) + EPSILON
        memory += jnp.einsum("skh,skv->khv", turned_k, v)
        return (memory, totals[-1]), out.reshape(q.shape)

    def flops(self, config: ModelConfig, start: int, stop: int) -> int:
        size, tokens = config.head_dim, stop - start
        through_state = tokens * 2 * (config.heads + config.kv_heads) * size * size
        if tokens == 1:
            return through_state
        return through_state + chunks.pairs(tokens, self.chunk) * blocks.pair_flops(config.heads, size, size)

    def summed_flops(self, config: ModelConfig, contexts: range, cached: bool) -> int:
        return chunks.summed_flops(lambda tokens: self.flops(config, 0, tokens), self.chunk, contexts, cached)

    def attention_bytes(self, config: ModelConfig, context: int, batch: int, chip: Chip) -> int:
        chunk = self.tokens_at_once(context)
        # Each token of a chunk has two rows of scores, and about five vectors.
        one_chunk = config.heads * chunk * (2 * chunk + 5 * config.head_dim) * blocks.SCORE_BYTES
        return batch * (one_chunk + self.scan_bytes(config, context, batch, chip))


def features(x: Float[Array, "*B"]) -> Float[Array, "*B"]:
    return jax.nn.elu(x) + 1
