"""Linear attention (Katharopoulos et al., 2020): the past is summed into a float32 state of constant size.

A prompt runs in chunks: pairwise within a chunk, and through the state from one chunk to the next. RoPE turns
the numerator only, as in RoFormer, so that the denominator stays positive.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tokattn.attention import chunks
from tokattn.attention.positions import Span, rotate
from tokattn.attention.variant import Core, Mixer, Projected
from tokattn.errors import Unsupported, require_count
from tokattn.theory import blocks
from tokattn.theory.chip import Chip, widens
from tokattn.theory.config import ModelConfig

if TYPE_CHECKING:
    from flax import nnx

State = tuple[Float[Array, "B K H H"], Float[Array, "B K H"]]  # the sums of key ⊗ value, and of keys


@dataclass(frozen=True)
class Linear(Projected):
    chunk: int = 128

    refused_positions = ("alibi",)

    def __post_init__(self) -> None:
        require_count(chunk=self.chunk)

    def build(self, config: ModelConfig, rngs: "nnx.Rngs") -> Mixer:
        from tokattn.attention.variants.linear_layer import LinearAttention

        if config.position in self.refused_positions:
            raise Unsupported("linear attention has no scores for ALiBi to bias")
        if config.cache_dtype not in (None, "float32"):
            raise Unsupported(f"linear attention sums its state in float32, not {config.cache_dtype}")
        return LinearAttention(config, self.chunk, rngs)

    def cache_bytes(self, config: ModelConfig, context: int) -> int:
        return 4 * config.kv_heads * config.head_dim * (config.head_dim + 1)

    def stored_dtype(self, config: ModelConfig) -> str:
        return "float32"

    def flops(self, config: ModelConfig, start: int, stop: int) -> int:
        size, (whole, rest) = config.head_dim, divmod(stop - start, self.chunk)
        pairs = whole * blocks.causal_pairs(0, self.chunk) + blocks.causal_pairs(0, rest)
        through_state = (stop - start) * 2 * (config.heads + config.kv_heads) * size * size
        return through_state + pairs * blocks.pair_flops(config.heads, size, size)

    def summed_flops(self, config: ModelConfig, contexts: range, cached: bool) -> int:
        if cached:
            return len(contexts) * self.flops(config, 0, 1)
        # A prompt's FLOPs lie on a line at lengths that are whole chunks apart.
        lines = (contexts[offset :: self.chunk] for offset in range(min(self.chunk, len(contexts))))
        return sum(blocks.quadratic_sum(lambda length: self.flops(config, 0, length), line) for line in lines)

    def attention_bytes(self, config: ModelConfig, context: int, batch: int, chip: Chip) -> int:
        chunk = min(context, self.chunk)
        # Each token of a chunk has two rows of scores, and about five vectors.
        one_chunk = config.heads * chunk * (2 * chunk + 5 * config.head_dim) * blocks.SCORE_BYTES
        inputs = context * config.qkv_dim * config.item_bytes
        output = context * config.heads * config.head_dim * config.item_bytes
        copies = chunks.copied_bytes(inputs, output, context, chunk, batch, chip)
        if widens(chip, config.dtype):
            copies = 2 * inputs + (output if copies else 0)
        return batch * (one_chunk + output + copies)

    def core(self, config: ModelConfig, batch: int, context: int) -> Core:
        def attend(q: Array, k: Array, v: Array) -> Array:
            return mix(q, k, v, Span.whole(batch, context), empty_state(config, batch), self.chunk, config)[0]

        heads = (config.heads, config.kv_heads, config.kv_heads)
        shapes = ((batch, context, count, config.head_dim) for count in heads)
        return Core(attend, tuple(jax.ShapeDtypeStruct(shape, config.dtype) for shape in shapes))


def empty_state(config: ModelConfig, batch: int) -> State:
    shape = (batch, config.kv_heads, config.head_dim)
    return jnp.zeros((*shape, config.head_dim), jnp.float32), jnp.zeros(shape, jnp.float32)


def mix_chunk(
    state: State, inputs: Sequence[Array], config: ModelConfig
) -> tuple[State, Float[Array, "B T N H"]]:
    q, k, v, positions, real = inputs
    memory, total = state
    queries, keys = (jax.nn.elu(x.astype(jnp.float32)) + 1 for x in (q, k))
    keys = keys * real[..., None, None]  # padding must leave no trace in the state
    grouped = (*k.shape[:3], -1, k.shape[3])
    turned_q = rotate(queries, positions, config).reshape(grouped)
    turned_k = rotate(keys, positions, config)
    within = jnp.tril(jnp.einsum("btkgh,bskh->bkgts", turned_q, turned_k))
    out = jnp.einsum("bkgts,bskv->btkgv", within, v) + jnp.einsum("btkgh,bkhv->btkgv", turned_q, memory)
    totals = total[:, None] + keys.cumsum(1)
    out /= (queries.reshape(grouped) * totals[:, :, :, None]).sum(-1, keepdims=True) + 1e-6
    memory += jnp.einsum("bskh,bskv->bkhv", turned_k, v)
    return (memory, totals[:, -1]), out.reshape(q.shape).astype(q.dtype)


def mix(
    q: Float[Array, "B T N H"],
    k: Float[Array, "B T K H"],
    v: Float[Array, "B T K H"],
    span: Span,
    state: State,
    chunk: int,
    config: ModelConfig,
) -> tuple[Float[Array, "B T N H"], State]:
    step = functools.partial(mix_chunk, config=config)
    state, out = chunks.over_chunks(step, state, (q, k, v, span.positions, span.real), chunk)
    return out, state
