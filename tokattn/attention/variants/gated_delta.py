"""Gated DeltaNet (Yang et al., 2024), as in Qwen3-Next and Qwen3.5.

Each head's state maps keys to values. A token first lets it decay, then moves what it returns for the token's
key towards the token's value, by a share `beta`: the delta rule.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, PyTree

from tokattn.attention import chunks
from tokattn.attention.chunks import Shape
from tokattn.attention.convolution import Convolution, Recent
from tokattn.attention.dense import Dense
from tokattn.attention.positions import Span
from tokattn.attention.recurrent import Decay, PiecewiseLayer, Recurrent, over_rms, piecewise_bytes
from tokattn.attention.variant import Mixer
from tokattn.errors import UserError, require_count
from tokattn.theory import blocks
from tokattn.theory.chip import CPU, Chip
from tokattn.theory.config import ModelConfig
from tokattn.theory.layers import Matrices, Matrix, total_size

State = Float[Array, "N H V"]
Cache = tuple[Float[Array, "B N H V"], Recent]


@dataclass(frozen=True)
class GatedDelta(Recurrent):
    key_heads: int | None = None  # of queries and keys; None: as many as of values
    value_heads: int | None = None  # None: the model's heads
    key_dim: int | None = None  # None: the model's head size
    value_dim: int | None = None
    taps: int = 4
    chunk: int = 64

    uses_kv_heads = False
    ignored_positions = ("rope", "alibi", "none")
    masks_padding = True
    weights_prefix = "recurrent"

    def __post_init__(self) -> None:
        require_count(taps=self.taps, chunk=self.chunk)
        require_count(**{name: size for name, size in self.settings.items() if size is not None})

    @property
    def name(self) -> str:
        return "gated_delta" if self.is_built_in else super().name

    def sizes(self, config: ModelConfig) -> tuple[int, int, int, int]:
        """Key heads, value heads, and the size of a key and of a value."""
        value_heads = self.value_heads or config.heads
        key_heads = self.key_heads or value_heads
        if value_heads % key_heads:
            raise UserError(f"key_heads={key_heads} must divide value_heads={value_heads}")
        return key_heads, value_heads, self.key_dim or config.head_dim, self.value_dim or config.head_dim

    def channels(self, config: ModelConfig) -> int:
        """Of q, k and v together, which the convolution blends."""
        key_heads, heads, key_dim, value_dim = self.sizes(config)
        return 2 * key_heads * key_dim + heads * value_dim

    def build(self, config: ModelConfig, rngs: nnx.Rngs) -> Mixer:
        return GatedDeltaLayer(self, config, rngs)

    def inputs(self, config: ModelConfig) -> tuple[Shape, ...]:
        key_heads, heads, key_dim, _ = self.sizes(config)
        key = Shape((key_heads, key_dim), config.dtype)
        gate = Shape((heads,), jnp.float32)
        return key, key, self.output(config), gate, gate

    def output(self, config: ModelConfig) -> Shape:
        _, heads, _, value_dim = self.sizes(config)
        return Shape((heads, value_dim), config.dtype)

    def state(self, config: ModelConfig) -> State:
        _, heads, key_dim, value_dim = self.sizes(config)
        return jnp.zeros((heads, key_dim, value_dim), jnp.float32)

    def update(
        self,
        config: ModelConfig,
        state: State,
        q: Float[Array, "K H"],
        k: Float[Array, "K H"],
        v: Float[Array, "N V"],
        log_decay: Float[Array, "N"],
        beta_logit: Float[Array, "N"],
    ) -> tuple[State, Float[Array, "N V"]]:
        q, k = (x.repeat(len(v) // len(x), 0) for x in normalised(q, k))
        decay = jnp.exp(log_decay)[:, None]
        recalled = decay * jnp.einsum("nh,nhv->nv", k, state)
        delta = jax.nn.sigmoid(beta_logit)[:, None] * (v - recalled)
        state = decay[..., None] * state + jnp.einsum("nh,nv->nhv", k, delta)
        return state, jnp.einsum("nh,nhv->nv", q, state)

    def tokens_at_once(self, length: int) -> int:
        return chunks.several(length, self.chunk)

    def update_chunk(
        self,
        config: ModelConfig,
        state: State,
        q: Float[Array, "T K H"],
        k: Float[Array, "T K H"],
        v: Float[Array, "T N V"],
        log_decay: Float[Array, "T N"],
        beta_logit: Float[Array, "T N"],
        real: Bool[Array, "T"],
    ) -> tuple[State, Float[Array, "T N V"]]:
        """Several chunks. All that needs no state is done for them together, so the loop is two matmuls."""
        log_decay = jnp.where(real[:, None], log_decay, 0)
        beta = jnp.where(real[:, None], jax.nn.sigmoid(beta_logit), 0)
        q, k = normalised(q, k)
        q, k, v, log_decay, beta = (chunks.by_chunk(x, self.chunk) for x in (q, k, v, log_decay, beta))
        decays = chunks.decays(log_decay)
        scores, overlaps = q @ k.mT, k @ k.mT
        group = v.shape[1] // k.shape[1]
        q, k, scores, overlaps = (x.repeat(group, 1) for x in (q, k, scores, overlaps))

        # A token's delta depends on the earlier deltas whose keys overlap its own: a triangular system.
        # Its solution is `u - w @ state`, for the state that the chunk starts from.
        solver = unit_lower_inverse(beta[..., None] * overlaps * decays.between) * beta[..., None, :]
        u = solver @ v
        w = solver @ (k * decays.from_start[..., None])

        def carry(state: State, chunk: PyTree) -> tuple[State, PyTree]:
            u, w, keys, decay = chunk
            deltas = u - w @ state
            return decay[:, None, None] * state + keys.mT @ deltas, (state, deltas)

        keys_at_end = k * decays.to_end[..., None]
        state, (starts, deltas) = jax.lax.scan(carry, state, (u, w, keys_at_end, decays.whole))
        out = decays.from_start[..., None] * (q @ starts) + (scores * decays.between) @ deltas
        return state, chunks.by_token(out)

    def matrices(self, config: ModelConfig) -> Matrices:
        width, (heads, value_dim) = config.d_model, self.output(config).shape
        return {
            "qkv": Matrix(self.channels(config), width),
            "decay.step": Matrix(heads, width),
            "beta": Matrix(heads, width),
            "gate": Matrix(heads * value_dim, width),
            "out": Matrix(width, heads * value_dim),
        }

    def params(self, config: ModelConfig) -> int:
        _, heads, _, value_dim = self.sizes(config)
        return total_size(self.matrices(config)) + self.taps * self.channels(config) + 2 * heads + value_dim

    def cache_bytes(self, config: ModelConfig, context: int) -> int:
        recent = (self.taps - 1) * self.channels(config) * config.item_bytes
        return super().cache_bytes(config, context) + recent

    def flops(self, config: ModelConfig, start: int, stop: int) -> int:
        key_heads, heads, key_dim, value_dim = self.sizes(config)
        tokens = stop - start
        through_state = tokens * 3 * 2 * heads * key_dim * value_dim  # recalling, writing and reading
        if tokens == 1:
            return through_state
        pairs = chunks.pairs(tokens, self.chunk)
        attending = pairs * 2 * (key_heads * key_dim + heads * value_dim)
        # Keys' overlaps, and the solve as substitution would do it. Neither pairs a token with itself.
        solving = (pairs - tokens) * 2 * (key_heads * key_dim + heads * (key_dim + value_dim))
        return through_state + attending + solving

    def summed_flops(self, config: ModelConfig, contexts: range, cached: bool) -> int:
        return chunks.summed_flops(lambda tokens: self.flops(config, 0, tokens), self.chunk, contexts, cached)

    def attention_bytes(self, config: ModelConfig, context: int, batch: int, chip: Chip) -> int:
        _, heads, key_dim, value_dim = self.sizes(config)
        tokens, chunk = self.tokens_at_once(context), min(context, self.chunk)
        each_token = 3 * chunk + 3 * key_dim + 3 * value_dim + key_dim * value_dim // chunk
        at_once = tokens * heads * each_token * blocks.SCORE_BYTES
        if chip == CPU and context % tokens:  # it works in the place of the unpadded output, until the end
            at_once = max(at_once - context * heads * value_dim * config.item_bytes, 0)
        return batch * (at_once + self.scan_bytes(config, context, batch, chip))

    def layer_bytes(self, config: ModelConfig, context: int, batch: int, chip: Chip) -> int:
        """What the whole layer holds in a prefill, where it mixes only one piece at a time."""
        mixing = self.attention_bytes(config, self.tokens_at_once(context), batch, chip)
        return mixing + piecewise_bytes(self, config, context, batch, chip)


class GatedDeltaLayer(PiecewiseLayer):
    variant: GatedDelta

    def __init__(self, variant: GatedDelta, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(variant, config)
        _, heads, _, value_dim = variant.sizes(config)
        width, channels, dtype = config.d_model, variant.channels(config), config.dtype
        self.qkv = Dense(width, channels, dtype=dtype, rngs=rngs)
        self.convolution = Convolution(channels, variant.taps, dtype=dtype, rngs=rngs)
        self.decay = Decay(config, heads, least_rate=0.01, rngs=rngs)
        self.beta = Dense(width, heads, dtype=dtype, rngs=rngs)
        self.gate = Dense(width, heads * value_dim, dtype=dtype, rngs=rngs)
        self.norm_scale = nnx.Param(jnp.ones(value_dim, dtype))
        self.out = Dense(heads * value_dim, width, dtype=dtype, rngs=rngs)

    def init_cache(self, batch: int, capacity: int) -> Cache:
        return self.variant.batch_state(self.config, batch), self.convolution.init_cache(batch)

    def piece(
        self, x: Float[Array, "B T D"], span: Span, cache: Cache
    ) -> tuple[Float[Array, "B T D"], Cache]:
        key_heads, _, key_dim, value_dim = self.variant.sizes(self.config)
        state, recent = cache
        with jax.named_scope("qkv"):
            qkv, recent = self.convolution(self.qkv(x), span, recent)
            _, log_decay = self.decay(x)
            beta_logit = self.beta(x).astype(jnp.float32)
        q, k, v = jnp.split(qkv, [key_heads * key_dim, 2 * key_heads * key_dim], -1)
        q, k = (part.reshape(*x.shape[:2], -1, key_dim) for part in (q, k))
        v = v.reshape(*x.shape[:2], -1, value_dim)
        state, heads = self.variant.scan(self.config, span, state, q, k, v, log_decay, beta_logit)
        with jax.named_scope("out"):
            out = self.out(self.gated_norm(heads, self.gate(x)))
        return out, (state, recent)

    def gated_norm(
        self, heads: Float[Array, "B T N V"], gate: Float[Array, "B T NV"]
    ) -> Float[Array, "B T NV"]:
        """Each head is normalised by its size before the gate."""
        heads = heads.astype(jnp.float32)
        scaled = (heads * self.norm_scale[...]).reshape(gate.shape)
        gated = scaled * jax.nn.silu(gate.astype(jnp.float32))
        return over_rms(gated, heads, self.config.norm_eps).astype(gate.dtype)


def normalised(q: Float[Array, "*B H"], k: Float[Array, "*B H"]) -> tuple[Array, Array]:
    """Keys of length 1 keep the delta rule stable. Queries are then scaled as in softmax attention."""
    q, k = (x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    return q * q.shape[-1] ** -0.5, k


def unit_lower_inverse(matrix: Float[Array, "*B C C"]) -> Float[Array, "*B C C"]:
    """Inverts the matrix that has this one's entries below the diagonal, ones on it, and zeros above.

    By halves, both in one batch: log2(C) rounds of matmuls, where substitution takes C steps in turn. A power
    series would be as short, but its terms overflow float32's precision when keys repeat.
    """
    size = matrix.shape[-1]
    if size == 1:
        return jnp.ones_like(matrix)
    if size % 2:
        padded = jnp.pad(matrix, [(0, 0)] * (matrix.ndim - 2) + [(0, 1), (0, 1)])
        return unit_lower_inverse(padded)[..., :size, :size]
    half = size // 2
    first, second = unit_lower_inverse(jnp.stack([matrix[..., :half, :half], matrix[..., half:, half:]]))
    corner = -second @ matrix[..., half:, :half] @ first
    return jnp.block([[first, jnp.zeros_like(corner)], [corner, second]])
