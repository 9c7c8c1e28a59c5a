"""Variants that keep the past in a state of fixed size. Their authors write one token of one sequence."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from tokattn.attention import chunks
from tokattn.attention.chunks import Shape
from tokattn.attention.dense import Dense
from tokattn.attention.positions import Span
from tokattn.attention.projections import Projections
from tokattn.attention.variant import Core, Mixer, Projected
from tokattn.devices.memory import whole_bytes
from tokattn.errors import UserError, require_count
from tokattn.theory.chip import Chip
from tokattn.theory.config import ModelConfig


@dataclass(frozen=True)
class Recurrent(Projected):
    """Subclass as a frozen dataclass whose fields are the settings, and write `state` and `update`.

    For weights other than the usual projections, override `build` with a layer that calls `scan`, and declare
    its `inputs`, `output`, `params` and `projection_flops`.
    """

    chunk = 64  # declare it as a field to make it a setting
    takes_positions: ClassVar[bool] = False  # both updates then take each token's position, after its inputs
    # `update_chunk` then takes `real` last, which is false for padding, and keeps padding out of the state.
    masks_padding: ClassVar[bool] = False

    is_recurrent = True

    def __post_init__(self) -> None:
        require_count(chunk=self.chunk)

    def state(self, config: ModelConfig) -> PyTree:
        """One sequence's state before its first token."""
        raise UserError(f"attention {self.name} must define state(config)")

    def update(self, config: ModelConfig, state: PyTree, *inputs: Any, **_: Any) -> tuple[PyTree, Array]:
        """From one token's float32 q [N, H], k [K, H] and v [K, H], the new state and the output [N, H]."""
        raise UserError(f"attention {self.name} must define update(config, state, q, k, v)")

    def update_chunk(
        self, config: ModelConfig, state: PyTree, *inputs: Any, **_: Any
    ) -> tuple[PyTree, Array]:
        """Optional: `update` for up to `chunk` tokens at once, which lead the inputs and the output."""
        raise NotImplementedError

    def tokens_at_once(self, length: int) -> int:
        """How many of a call's tokens go to each `update_chunk`."""
        return min(length, self.chunk)

    def inputs(self, config: ModelConfig) -> tuple[Shape, ...]:
        """What the layer hands to `scan` for each token."""
        heads = (config.heads, config.kv_heads, config.kv_heads)
        return tuple(Shape((count, config.head_dim), config.dtype) for count in heads)

    def output(self, config: ModelConfig) -> Shape:
        """What `scan` gives back for each token."""
        return Shape((config.heads, config.head_dim), config.dtype)

    def build(self, config: ModelConfig, rngs: nnx.Rngs) -> Mixer:
        return RecurrentAttention(self, config, rngs)

    def batch_state(self, config: ModelConfig, batch: int) -> PyTree:
        """`state` for each sequence of a batch."""
        state = jax.tree.map(jnp.asarray, self.state(config))
        return jax.tree.map(lambda leaf: jnp.full((batch, *leaf.shape), leaf, leaf.dtype), state)

    def scan(
        self, config: ModelConfig, span: Span, state: PyTree, *inputs: Shaped[Array, "B T ..."]
    ) -> tuple[PyTree, Float[Array, "B T ..."]]:
        """Carries a batch's state through a span. Gives the new state, and each token's output."""
        if self.takes_positions:
            inputs = (*inputs, jnp.broadcast_to(span.positions, span.real.shape))
        if span.width == 1 or type(self).update_chunk is Recurrent.update_chunk:
            return _token_by_token(self, config, state, inputs, span.real)
        width = self.tokens_at_once(span.width)
        step = _for_batch(_masked_chunk if self.masks_padding else _whole_chunk, self, config)
        state, out = chunks.over_chunks(step, state, (*inputs, span.real), width, self.output(config))
        if not self.masks_padding:
            state = _finish_last_chunk(self, config, state, inputs, span.count, width)
        return state, out

    def cache_bytes(self, config: ModelConfig, context: int) -> int:
        return whole_bytes(self._state_shapes(config))

    def stored_dtype(self, config: ModelConfig) -> str:
        return "+".join(dict.fromkeys(leaf.dtype.name for leaf in self._state_shapes(config)))

    def core(self, config: ModelConfig, batch: int, context: int) -> Core:
        def attend(*inputs: Array) -> Array:
            return self.scan(config, Span.whole(batch, context), self.batch_state(config, batch), *inputs)[1]

        return Core(attend, tuple(Shape((batch, context, *x.shape), x.dtype) for x in self.inputs(config)))

    def scan_bytes(self, config: ModelConfig, context: int, batch: int, chip: Chip) -> int:
        """What a chunked `scan` holds for one sequence, beside its inputs and the work of `update_chunk`."""
        inputs, width = self.inputs(config), self.tokens_at_once(context)
        return chunks.held_bytes(inputs, self.output(config), context, width, batch, chip)

    def _state_shapes(self, config: ModelConfig) -> list[Shape]:
        # A user's `state` may read a global that has changed since.
        return (_known_state_shapes if self.is_built_in else _state_shapes)(self, config)


def _state_shapes(variant: Recurrent, config: ModelConfig) -> list[Shape]:
    return jax.tree.leaves(jax.eval_shape(lambda: variant.state(config)))


_known_state_shapes = functools.lru_cache(maxsize=32)(_state_shapes)


class RecurrentAttention(Projections):
    """The usual projections, with a recurrence in place of the softmax."""

    def __init__(self, variant: Recurrent, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.variant = variant

    def init_cache(self, batch: int, capacity: int) -> PyTree:
        return self.variant.batch_state(self.config, batch)

    def __call__(
        self, x: Float[Array, "B T D"], span: Span, cache: PyTree | None
    ) -> tuple[Float[Array, "B T D"], PyTree | None]:
        state = self.init_cache(len(x), span.width) if cache is None else cache
        state, heads = self.variant.scan(self.config, span, state, *self.split(x))
        return self.merge(heads, x), None if cache is None else state


class PiecewiseLayer(nnx.Module):
    """A layer with weights of its own. All of it runs on one piece of a prompt at a time.

    So its projections, which are several times as wide as the model, never exist for the whole prompt.
    """

    def __init__(self, variant: Recurrent, config: ModelConfig) -> None:
        self.variant, self.config = variant, config

    def init_cache(self, batch: int, capacity: int) -> PyTree:
        raise NotImplementedError

    def piece(
        self, x: Float[Array, "B T D"], span: Span, cache: PyTree
    ) -> tuple[Float[Array, "B T D"], PyTree]:
        raise NotImplementedError

    def __call__(
        self, x: Float[Array, "B T D"], span: Span, cache: PyTree | None
    ) -> tuple[Float[Array, "B T D"], PyTree | None]:
        width = self.variant.tokens_at_once(span.width)

        def step(carried: PyTree, inputs: Sequence[Array]) -> tuple[PyTree, Array]:
            start, state = carried
            x, real = inputs
            part = Span(start, real.sum(1, start.dtype), width, fresh=False)
            out, state = self.piece(x, part, state)
            return (part.stop, state), out

        state = self.init_cache(len(x), span.width) if cache is None else cache
        token = Shape(x.shape[2:], x.dtype)
        (_, state), out = chunks.over_chunks(step, (span.start, state), (x, span.real), width, token)
        return out, None if cache is None else state


def piecewise_bytes(variant: Recurrent, config: ModelConfig, context: int, batch: int, chip: Chip) -> int:
    """What a `PiecewiseLayer` holds beside its work on one piece: the prompt, going in and coming out."""
    width = variant.tokens_at_once(context)
    token = Shape((config.d_model,), config.dtype)
    prompt = context * config.d_model * config.item_bytes
    return batch * (prompt + chunks.held_bytes([token], token, context, width, batch, chip))


class Decay(nnx.Module):
    """Mamba-2's forgetting: each head decays at its own rate, for a time step that the token chooses."""

    def __init__(self, config: ModelConfig, heads: int, least_rate: float, rngs: nnx.Rngs) -> None:
        self.step = Dense(config.d_model, heads, dtype=config.dtype, rngs=rngs)
        # Steps start between 0.001 and 0.1, so that some heads remember a few tokens and others hundreds.
        step = 10 ** jax.random.uniform(rngs.params(), (heads,), minval=-3, maxval=-1)
        self.step_bias = nnx.Param(jnp.log(jnp.expm1(step)).astype(config.dtype))  # undoes the softplus
        rate = jax.random.uniform(rngs.params(), (heads,), minval=least_rate, maxval=16)
        self.log_rate = nnx.Param(jnp.log(rate).astype(config.dtype))

    def __call__(self, x: Float[Array, "B T D"]) -> tuple[Float[Array, "B T N"], Float[Array, "B T N"]]:
        """The time step, and the log of the share of the state that outlasts it. Both are float32."""
        step = jax.nn.softplus(self.step(x).astype(jnp.float32) + self.step_bias[...])
        rate = jnp.exp(self.log_rate[...].astype(jnp.float32))
        return step, -rate * step


def over_rms(
    x: Float[Array, "B T GH"], of: Float[Array, "B T G H"], epsilon: float
) -> Float[Array, "B T GH"]:
    """Each group of `x` over the root mean square of that group in `of`: the end of a gated norm."""
    rms = jnp.sqrt((of * of).mean(-1) + epsilon)
    # Broadcast, this becomes a product, which a CPU's decode step redoes for each row of the next matrix.
    return x / rms.repeat(of.shape[-1], -1)


def _token_by_token(
    variant: Recurrent, config: ModelConfig, state: PyTree, inputs: Sequence[Array], real: Bool[Array, "B T"]
) -> tuple[PyTree, Array]:
    step = _for_batch(_one_token, variant, config)
    return chunks.over_chunks(step, state, (*inputs, real), 1, variant.output(config))


def _finish_last_chunk(
    variant: Recurrent,
    config: ModelConfig,
    state: PyTree,
    inputs: Sequence[Array],
    count: Int[Array, "B"],
    width: int,
) -> PyTree:
    """Adds to each row's state the real tokens of the chunk in which its padding begins."""
    rows = jnp.arange(len(count))[:, None]
    columns = (count - count % width)[:, None] + jnp.arange(width - 1)
    if not columns.size:
        return state
    left_over = [x.at[rows, columns].get(mode="clip") for x in inputs]
    return _token_by_token(variant, config, state, left_over, columns < count[:, None])[0]


def _for_batch(step: Callable[..., Any], variant: Recurrent, config: ModelConfig) -> chunks.Step:
    return jax.vmap(functools.partial(step, variant, config))


def _one_token(
    variant: Recurrent, config: ModelConfig, state: PyTree, chunk: Sequence[Array]
) -> tuple[PyTree, Array]:
    *inputs, real = (x[0] for x in chunk)
    new, out = _checked(variant, "update", config, state, inputs)
    return _either(real, new, state), out[None]


def _whole_chunk(
    variant: Recurrent, config: ModelConfig, state: PyTree, chunk: Sequence[Array]
) -> tuple[PyTree, Array]:
    """Padding comes last, so it changes no real output. But a chunk that holds any must not set the state."""
    *inputs, real = chunk
    # Padding repeats the first token, because zeros would be NaN to an update that normalises its keys.
    inputs = [x[jnp.where(real, jnp.arange(len(real)), 0)] for x in inputs]
    new, out = _checked(variant, "update_chunk", config, state, inputs, tokens=real.shape)
    return _either(real[-1], new, state), out


def _masked_chunk(
    variant: Recurrent, config: ModelConfig, state: PyTree, chunk: Sequence[Array]
) -> tuple[PyTree, Array]:
    return _checked(variant, "update_chunk", config, state, chunk, tokens=chunk[-1].shape)


def _either(is_new: Bool[Array, ""], new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(functools.partial(jnp.where, is_new), new, old)


def _checked(
    variant: Recurrent,
    method: str,
    config: ModelConfig,
    state: PyTree,
    inputs: Sequence[Array],
    tokens: tuple[int, ...] = (),
) -> tuple[PyTree, Array]:
    """Runs an update in float32. A wrong result would otherwise be broadcast, or fail deep inside a loop."""
    inputs = [x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in inputs]
    # By default a GPU rounds float32 matmuls to 10 bits, and a state would gather that error token by token.
    with jax.default_matmul_precision("highest"):
        result = getattr(variant, method)(config, state, *inputs)
    must = f"{method} of attention {variant.name} must return"
    if not isinstance(result, tuple) or len(result) != 2:
        raise UserError(f"{must} (state, out), not {_described(result)}")
    new, out = result
    if _described(new) != _described(state):
        raise UserError(
            f"{must} a state like the one it was given, {_described(state)}, not {_described(new)}"
        )
    wanted = variant.output(config)
    shape = (*tokens, *wanted.shape)
    if getattr(out, "shape", None) != shape or not jnp.issubdtype(out.dtype, jnp.floating):
        raise UserError(f"{must} an output of floats shaped {list(shape)}, not {_described(out)}")
    return new, out.astype(wanted.dtype)


def _described(tree: PyTree) -> str:
    """Such as `(float32[4, 8], int32[])`."""
    names = jax.tree.map(lambda leaf: f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}", tree)
    return str(names).replace("'", "")
