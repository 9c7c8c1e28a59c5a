"""Mamba-2 (Dao and Gu, 2024): linear attention whose state decays, by an amount that each token chooses.

The paper's C, B and x are the queries, keys and values here. The heads of a group share queries and keys.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from tokattn.attention import chunks
from tokattn.attention.chunks import Shape
from tokattn.attention.convolution import Convolution, Recent
from tokattn.attention.dense import Dense
from tokattn.attention.positions import Span
from tokattn.attention.recurrent import Decay, PiecewiseLayer, Recurrent, over_rms, piecewise_bytes
from tokattn.attention.variant import Mixer
from tokattn.errors import UserError, require_count
from tokattn.theory import blocks
from tokattn.theory.chip import Chip
from tokattn.theory.config import ModelConfig
from tokattn.theory.layers import Matrices, Matrix, total_size

State = Float[Array, "N V H"]
Cache = tuple[Float[Array, "B N V H"], Recent]


@dataclass(frozen=True)
class Mamba2(Recurrent):
    value_heads: int | None = None  # None: the model's heads
    value_dim: int | None = None  # the size of a head; None: the model's
    state_dim: int | None = None  # the size of a query or key; None: the model's head size
    groups: int = 1
    taps: int = 4
    chunk: int = 64

    uses_kv_heads = False
    ignored_positions = ("rope", "alibi", "none")
    masks_padding = True
    weights_prefix = "recurrent"

    def __post_init__(self) -> None:
        require_count(groups=self.groups, taps=self.taps, chunk=self.chunk)
        require_count(**{name: size for name, size in self.settings.items() if size is not None})

    def sizes(self, config: ModelConfig) -> tuple[int, int, int]:
        """Heads, and the size of a value and of a key."""
        heads = self.value_heads or config.heads
        if heads % self.groups:
            raise UserError(f"groups={self.groups} must divide value_heads={heads}")
        return heads, self.value_dim or config.head_dim, self.state_dim or config.head_dim

    def channels(self, config: ModelConfig) -> int:
        """Of q, k and v together, which the convolution blends."""
        heads, value_dim, state_dim = self.sizes(config)
        return 2 * self.groups * state_dim + heads * value_dim

    def build(self, config: ModelConfig, rngs: nnx.Rngs) -> Mixer:
        return Mamba2Layer(self, config, rngs)

    def inputs(self, config: ModelConfig) -> tuple[Shape, ...]:
        heads, value_dim, state_dim = self.sizes(config)
        key = Shape((self.groups, state_dim), config.dtype)
        gate = Shape((heads,), jnp.float32)
        return key, key, Shape((heads, value_dim), config.dtype), gate, gate

    def output(self, config: ModelConfig) -> Shape:
        heads, value_dim, _ = self.sizes(config)
        # Until the norm it is a sum over the whole past, which can outgrow float16.
        return Shape((heads, value_dim), "float32" if config.dtype == "float16" else config.dtype)

    def state(self, config: ModelConfig) -> State:
        return jnp.zeros(self.sizes(config), jnp.float32)

    def update(
        self,
        config: ModelConfig,
        state: State,
        q: Float[Array, "G H"],
        k: Float[Array, "G H"],
        v: Float[Array, "N V"],
        step: Float[Array, "N"],
        log_decay: Float[Array, "N"],
    ) -> tuple[State, Float[Array, "N V"]]:
        values = (step[:, None] * v).reshape(self.groups, -1)
        written = jnp.einsum("gv,gh->gvh", values, k)
        state = jnp.exp(log_decay)[:, None, None] * state + written.reshape(state.shape)
        out = jnp.einsum("gvh,gh->gv", state.reshape(written.shape), q)
        return state, out.reshape(v.shape)

    def tokens_at_once(self, length: int) -> int:
        return chunks.several(length, self.chunk)

    def update_chunk(
        self,
        config: ModelConfig,
        state: State,
        q: Float[Array, "T G H"],
        k: Float[Array, "T G H"],
        v: Float[Array, "T N V"],
        step: Float[Array, "T N"],
        log_decay: Float[Array, "T N"],
        real: Bool[Array, "T"],
    ) -> tuple[State, Float[Array, "T N V"]]:
        """Several chunks. Each matmul covers them all, so the loop only scales and adds."""
        log_decay = jnp.where(real[:, None], log_decay, 0)
        v = jnp.where(real[:, None, None], step[..., None] * v, 0)
        q, k, v, log_decay = (chunks.by_chunk(x, self.chunk) for x in (q, k, v, log_decay))
        decays = chunks.decays(log_decay)
        group = v.shape[1] // self.groups

        def grouped(x: Float[Array, "chunks N X Y"]) -> Float[Array, "chunks G group X Y"]:
            return x.reshape(len(x), self.groups, group, *x.shape[2:])

        def carry(state: State, chunk: tuple[State, Float[Array, "N"]]) -> tuple[State, State]:
            written, decay = chunk
            return decay[:, None, None] * state + written, state

        written = jnp.einsum("cgntv,cgth->cgnvh", grouped(v * decays.to_end[..., None]), k)
        state, starts = jax.lax.scan(carry, state, (written.reshape(-1, *state.shape), decays.whole))
        earlier = jnp.einsum("cgth,cgnvh->cgntv", q, grouped(starts)).reshape(v.shape)
        scores = (q @ k.mT).repeat(group, 1)
        out = decays.from_start[..., None] * earlier + (scores * decays.between) @ v
        return state, chunks.by_token(out)

    def matrices(self, config: ModelConfig) -> Matrices:
        width, (heads, value_dim) = config.d_model, self.output(config).shape
        return {
            "qkv": Matrix(self.channels(config), width),
            "decay.step": Matrix(heads, width),
            "gate": Matrix(heads * value_dim, width),
            "out": Matrix(width, heads * value_dim),
        }

    def params(self, config: ModelConfig) -> int:
        heads, value_dim, _ = self.sizes(config)
        convolution = (self.taps + 1) * self.channels(config)
        return total_size(self.matrices(config)) + convolution + 3 * heads + heads * value_dim

    def cache_bytes(self, config: ModelConfig, context: int) -> int:
        recent = (self.taps - 1) * self.channels(config) * config.item_bytes
        return super().cache_bytes(config, context) + recent

    def flops(self, config: ModelConfig, start: int, stop: int) -> int:
        heads, value_dim, state_dim = self.sizes(config)
        tokens = stop - start
        through_state = tokens * 2 * 2 * heads * value_dim * state_dim  # writing and reading
        if tokens == 1:
            return through_state
        each_pair = 2 * (self.groups * state_dim + heads * value_dim)
        return through_state + chunks.pairs(tokens, self.chunk) * each_pair

    def summed_flops(self, config: ModelConfig, contexts: range, cached: bool) -> int:
        return chunks.summed_flops(lambda tokens: self.flops(config, 0, tokens), self.chunk, contexts, cached)

    def attention_bytes(self, config: ModelConfig, context: int, batch: int, chip: Chip) -> int:
        heads, value_dim, state_dim = self.sizes(config)
        tokens, chunk = self.tokens_at_once(context), min(context, self.chunk)
        each_token = 2 * chunk + 3 * value_dim + 2 * value_dim * state_dim // chunk
        at_once = tokens * heads * each_token * blocks.SCORE_BYTES
        return batch * (at_once + self.scan_bytes(config, context, batch, chip))

    def layer_bytes(self, config: ModelConfig, context: int, batch: int, chip: Chip) -> int:
        """What the whole layer holds in a prefill, where it mixes only one piece at a time."""
        mixing = self.attention_bytes(config, self.tokens_at_once(context), batch, chip)
        return mixing + piecewise_bytes(self, config, context, batch, chip)


class Mamba2Layer(PiecewiseLayer):
    variant: Mamba2

    def __init__(self, variant: Mamba2, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(variant, config)
        heads, value_dim, _ = variant.sizes(config)
        width, channels, dtype = config.d_model, variant.channels(config), config.dtype
        self.qkv = Dense(width, channels, dtype=dtype, rngs=rngs)
        self.convolution = Convolution(channels, variant.taps, bias=True, dtype=dtype, rngs=rngs)
        self.decay = Decay(config, heads, least_rate=1, rngs=rngs)
        self.skip = nnx.Param(jnp.ones(heads, dtype))  # the paper's D
        self.gate = Dense(width, heads * value_dim, dtype=dtype, rngs=rngs)
        self.norm_scale = nnx.Param(jnp.ones(heads * value_dim, dtype))
        self.out = Dense(heads * value_dim, width, dtype=dtype, rngs=rngs)

    def init_cache(self, batch: int, capacity: int) -> Cache:
        return self.variant.batch_state(self.config, batch), self.convolution.init_cache(batch)

    def piece(
        self, x: Float[Array, "B T D"], span: Span, cache: Cache
    ) -> tuple[Float[Array, "B T D"], Cache]:
        groups = self.variant.groups
        _, value_dim, state_dim = self.variant.sizes(self.config)
        state, recent = cache
        with jax.named_scope("qkv"):
            qkv, recent = self.convolution(self.qkv(x), span, recent)
            step, log_decay = self.decay(x)
        q, k, v = jnp.split(qkv, [groups * state_dim, 2 * groups * state_dim], -1)
        q, k = (part.reshape(*x.shape[:2], -1, state_dim) for part in (q, k))
        v = v.reshape(*x.shape[:2], -1, value_dim)
        state, heads = self.variant.scan(self.config, span, state, q, k, v, step, log_decay)
        with jax.named_scope("out"):
            heads = heads.astype(jnp.float32) + self.skip[...][:, None] * v
            out = self.out(self.gated_norm(heads, self.gate(x)))
        return out, (state, recent)

    def gated_norm(
        self, heads: Float[Array, "B T N V"], gate: Float[Array, "B T NV"]
    ) -> Float[Array, "B T NV"]:
        """The gate comes first, and each group is then normalised by itself."""
        gated = heads.reshape(gate.shape) * jax.nn.silu(gate.astype(jnp.float32))
        groups = gated.reshape(*gate.shape[:2], self.variant.groups, -1)
        return over_rms(gated * self.norm_scale[...], groups, self.config.norm_eps).astype(gate.dtype)
