"""The decoder-only Transformer that serves presets, checkpoints and training."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from tokattn.attention import mesh
from tokattn.attention.dense import Dense
from tokattn.attention.positions import Span, sinusoidal
from tokattn.attention.variant import Variant
from tokattn.devices.matmul import look_up, project, relu
from tokattn.errors import Unsupported, UserError, require_count
from tokattn.model.inspection import pinned
from tokattn.model.sharding import place_cache
from tokattn.theory import layers
from tokattn.theory.config import ModelConfig

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "swiglu": jax.nn.silu,
    "geglu": jax.nn.gelu,
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "relu": relu,
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cache:
    layers: tuple[PyTree, ...]
    length: Int[Array, "B"]  # tokens seen by each row
    capacity: int = field(metadata={"static": True})

    @property
    def nbytes(self) -> int:
        """The size of the real buffers, with any padding that the device adds."""
        return sum(leaf.on_device_size_in_bytes() for leaf in jax.tree.leaves(self.layers))


def make_norm(spec: layers.Norm, dtype: str, rngs: nnx.Rngs) -> nnx.RMSNorm | nnx.LayerNorm:
    norm = nnx.RMSNorm if spec.kind == "rms" else nnx.LayerNorm
    return norm(spec.width, epsilon=spec.eps, param_dtype=dtype, use_fast_variance=False, rngs=rngs)


def finished(span: Span, results: PyTree) -> PyTree:
    """Ends half a layer. XLA would rather add up the residual afresh, and so hold every layer's output."""
    return jax.lax.optimization_barrier(results) if span.width > 1 else results


class Mlp(nnx.Module):
    def __init__(self, spec: layers.Mlp, dtype: str, rngs: nnx.Rngs) -> None:
        self.kind = spec.kind
        dense = functools.partial(Dense, bias=spec.bias, dtype=dtype, rngs=rngs)
        self.up = dense(spec.width, spec.inputs * spec.hidden)  # a gate's rows come first
        self.down = dense(spec.hidden, spec.width)

    def __call__(self, x: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        activation, hidden = ACTIVATIONS[self.kind], self.up(x)
        if self.kind not in layers.GATED_MLPS:
            return self.down(activation(hidden))
        gate, hidden = jnp.split(hidden, 2, axis=-1)
        return self.down(activation(gate) * hidden)


class Block(nnx.Module):
    def __init__(self, spec: layers.LayerSpec, rngs: nnx.Rngs) -> None:
        variant, dtype = cast(Variant, spec.mixer), spec.config.dtype
        self.attention_norm = make_norm(spec.norm, dtype, rngs)
        self.attention = variant.build(spec.config, rngs)
        self.mlp_norm = make_norm(spec.norm, dtype, rngs)
        self.mlp = Mlp(spec.feed_forward.shared, dtype, rngs)
        self.layer_trace = variant.layer_trace  # so that a user's layer is compiled anew once it has changed

    @jax.jit  # layers of one kind are traced once, however many there are
    def __call__(
        self, x: Float[Array, "B T D"], span: Span, cache: PyTree | None
    ) -> tuple[Float[Array, "B T D"], PyTree | None]:
        if self.layer_trace:
            self.layer_trace.require_unchanged()
        with jax.named_scope("attention"):
            mixed, cache = self.attention(self.attention_norm(x), span, cache)
        x, cache = finished(span, (x + mixed, cache))
        with jax.named_scope("mlp"):
            return finished(span, x + self.mlp(self.mlp_norm(x))), cache


class Transformer(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        require_runnable(config)
        self.config = config = pinned(config)
        table = functools.partial(Dense, config.d_model, dtype=config.dtype, rngs=rngs)
        self.embedding = table(config.vocab_size).weight
        self.position_table = table(config.position_limit).weight if config.position_limit else None
        self.blocks = nnx.List(Block(spec, rngs) for spec in config.layer_specs)
        self.final_norm = make_norm(config.norm_spec, config.dtype, rngs)
        self.head = None if config.tied_embeddings else table(config.vocab_size).weight

    def __call__(self, tokens: Int[ArrayLike, "B T"]) -> Float[Array, "B T V"]:
        """Float32 logits at every position."""
        if not isinstance(tokens, jax.core.Tracer):
            tokens = checked_tokens(self.config, tokens, ndim=2)
        require_positions(self.config, np.shape(tokens)[1])
        return self._all_logits(tokens)

    @jax.jit
    def _all_logits(self, tokens: Int[Array, "B T"]) -> Float[Array, "B T V"]:
        return self.logits(self.hidden(tokens, Span.whole(*tokens.shape))[0])

    def init_cache(self, batch: int, capacity: int) -> Cache:
        """An empty cache for `batch` sequences of up to `capacity` tokens."""
        require_count(batch=batch, capacity=capacity)
        for trace in {block.layer_trace for block in self.blocks} - {None}:
            trace.require_unchanged()
        caches = tuple(block.attention.init_cache(batch, capacity) for block in self.blocks)
        return Cache(place_cache(caches), jnp.zeros(batch, jnp.int32), capacity)

    def embed(self, tokens: Int[Array, "B T"], positions: Int[Array, "#B T"]) -> Float[Array, "B T D"]:
        x = look_up(self.embedding[...], tokens)
        if self.position_table is not None:
            return x + look_up(self.position_table[...], positions)
        if self.config.position == "sinusoidal":
            # Scaled as in the original, or the unit-sized waves would drown the token.
            return x * self.config.d_model**0.5 + sinusoidal(positions, x.shape[-1]).astype(x.dtype)
        return x

    def hidden(
        self, tokens: Int[Array, "B T"], span: Span, cache: Cache | None = None
    ) -> tuple[Float[Array, "B T D"], Cache | None]:
        """The last layer's output. It checks nothing: callers check lengths and ids on the host."""
        with jax.named_scope("embed"):
            x = self.embed(tokens, span.positions)
        caches = []
        for index, block in enumerate(self.blocks):
            x, layer = block(mesh.split(x, "data", "sequence"), span, cache.layers[index] if cache else None)
            caches.append(layer)
        return x, cache and Cache(place_cache(tuple(caches)), mesh.split(span.stop), cache.capacity)

    def logits(self, x: Float[Array, "*B D"]) -> Float[Array, "*B V"]:
        with jax.named_scope("head"):
            return project(self.final_norm(x), (self.embedding if self.head is None else self.head)[...])


def abstract_model(config: ModelConfig) -> Transformer:
    """The model with shapes for weights: enough to compile, and it allocates nothing."""
    return _abstract_model(pinned(config))


@functools.lru_cache(maxsize=8)
def _abstract_model(config: ModelConfig) -> Transformer:
    shapes = jax.eval_shape(lambda: Transformer(config, nnx.Rngs(0)))
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), shapes)  # tied to no mesh


def require_runnable(config: ModelConfig) -> None:
    if config.unimplemented:
        raise Unsupported(
            f"{config.name} uses {', '.join(config.unimplemented)}, which the engine does not implement; "
            "+experiment=estimate can still cost it"
        )


def require_positions(config: ModelConfig, length: int) -> None:
    if config.position_limit and length > config.position_limit:
        raise Unsupported(
            f"{length} tokens run past {config.name}'s {config.position_limit} learned positions"
        )


def checked_tokens(config: ModelConfig, tokens: Any, ndim: int) -> Int[np.ndarray, "..."]:
    """On the device an id out of range would be clamped in silence, so ids are checked here."""
    form = "[batch, length]" if ndim == 2 else "one list for each prompt"
    try:
        ids = np.asarray(tokens)
    except ValueError as error:
        raise UserError(f"tokens must be shaped {form}, but the rows differ in length") from error
    if ids.ndim != ndim or not ids.size or ids.dtype.kind not in "iu":
        raise UserError(
            f"tokens must be whole numbers, {form}, and not empty; got {ids.dtype} {list(ids.shape)}"
        )
    if (outside := ids[(ids < 0) | (ids >= config.vocab_size)]).size:
        raise UserError(f"token id {outside[0]} is outside the vocabulary, 0 to {config.vocab_size - 1}")
    return ids.astype(np.int32)
