"""The decoder-only Transformer that serves presets, checkpoints and training."""

import functools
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
from tokattn.devices.matmul import look_up, project
from tokattn.errors import Unsupported, UserError, require_count
from tokattn.model.experts import Mixture, NormedMixture
from tokattn.model.inspection import pinned
from tokattn.model.layer_inputs import LayerInput, LayerInputs
from tokattn.model.mlp import Mlp, make_norm
from tokattn.model.sharding import place_cache
from tokattn.theory.config import ModelConfig
from tokattn.theory.layers import LayerSpec
from tokattn.theory.rope import LongRope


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


def finished(span: Span, results: PyTree) -> PyTree:
    """Ends half a layer. XLA would rather add up the residual afresh, and so hold every layer's output."""
    return jax.lax.optimization_barrier(results) if span.width > 1 else results


class Block(nnx.Module):
    def __init__(self, spec: LayerSpec, rngs: nnx.Rngs) -> None:
        variant, config, experts = cast(Variant, spec.mixer), spec.config, spec.feed_forward.experts
        has_own_norms, is_sandwich = experts and experts.normed_apart, spec.norm_count == 4
        self.attention_norm = make_norm(config, rngs)
        self.attention = variant.build(config, rngs)
        self.mlp_norm = nnx.identity if has_own_norms else make_norm(config, rngs)
        mixture = NormedMixture if has_own_norms else Mixture
        self.mlp = (
            mixture(spec.feed_forward, config, rngs)
            if experts
            else Mlp(spec.feed_forward.shared, config, rngs)
        )
        self.after_attention = make_norm(config, rngs) if is_sandwich else nnx.identity
        self.after_mlp = make_norm(config, rngs) if is_sandwich else nnx.identity
        self.layer_input = LayerInput(config, rngs) if config.details.layer_input_dim else None
        self.output_scale = nnx.Variable(jnp.ones(1, config.dtype)) if config.details.scaled_layers else None
        self.layer_trace = variant.layer_trace  # so that a user's layer is compiled anew once it has changed

    @jax.jit  # layers of one kind are traced once, however many there are
    def __call__(
        self, x: Float[Array, "B T D"], span: Span, cache: PyTree | None, own_input: Array | None = None
    ) -> tuple[Float[Array, "B T D"], PyTree | None]:
        if self.layer_trace:
            self.layer_trace.require_unchanged()
        with jax.named_scope("attention"):
            mixed, cache = self.attention(self.attention_norm(x), span, cache)
        x, cache = finished(span, (x + self.after_attention(mixed), cache))
        with jax.named_scope("mlp"):
            x += self.after_mlp(self.mlp(self.mlp_norm(x)))
            if self.layer_input and own_input is not None:
                x += self.layer_input(x, own_input)
            return finished(span, x if self.output_scale is None else x * self.output_scale[...]), cache


class Transformer(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        require_runnable(config)
        self.config = config = pinned(config)
        table = functools.partial(Dense, config.d_model, dtype=config.dtype, rngs=rngs)
        self.embedding = table(config.vocab_size).weight
        self.position_table = table(config.position_limit).weight if config.position_limit else None
        self.blocks = nnx.List(Block(spec, rngs) for spec in config.layer_specs)
        self.final_norm = make_norm(config, rngs)
        self.head = None if config.tied_embeddings else table(config.vocab_size).weight
        self.layer_inputs = LayerInputs(config, rngs) if config.details.layer_input_dim else None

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
        if self.config.details.scaled_embedding:
            x *= self.config.d_model**0.5
        if self.position_table is not None:
            return x + look_up(self.position_table[...], positions)
        if self.config.position == "sinusoidal":
            # Scaled as in the original, or the unit-sized waves would drown the token.
            return x * self.config.d_model**0.5 + sinusoidal(positions, x.shape[-1]).astype(x.dtype)
        return x

    def hidden(
        self, tokens: Int[Array, "B T"], span: Span, cache: Cache | None = None, last_only: bool = False
    ) -> tuple[Float[Array, "B T D"], Cache | None]:
        """The last layer's output. It checks nothing: callers check lengths and ids on the host.

        With `last_only`, it is that of each row's last token.
        """
        with jax.named_scope("embed"):
            x = self.embed(tokens, span.positions)
            own_inputs: list[Any] = (
                list(self.layer_inputs(tokens, x)) if self.layer_inputs else [None] * len(self.blocks)
            )
        blocks = for_length(self, cache.capacity if cache else span.width).blocks
        caches, stop = [], span.stop
        lent: dict[int, PyTree] = {}
        for index, (block, spec) in enumerate(zip(blocks, self.config.layer_specs, strict=True)):
            details, held = spec.config.details, cache.layers[index] if cache else None
            if details.kv_from is not None:
                held = lent[details.kv_from]
                if last_only and span.width > 1:  # no later layer writes a cache, so no other token matters
                    x, own_inputs = jax.tree.map(span.last_of, (x, own_inputs))
                    span = Span(stop - 1, jnp.ones_like(stop), 1, fresh=False)
            x, held = block(mesh.split(x, "data", "sequence"), span, held, own_inputs[index])
            if details.lends_kv:
                held, lent[index] = held
            caches.append(held)
        x = span.last_of(x) if last_only else x
        return x, cache and Cache(place_cache(tuple(caches)), mesh.split(stop), cache.capacity)

    def logits(self, x: Float[Array, "*B D"]) -> Float[Array, "*B V"]:
        with jax.named_scope("head"):
            logits = project(self.final_norm(x), (self.embedding if self.head is None else self.head)[...])
            cap = self.config.details.logit_cap
            return cap * jnp.tanh(logits / cap) if cap else logits


def reconfigured(model: Transformer, config: ModelConfig) -> Transformer:
    """The same weight buffers under another kernel, mask or cache dtype."""
    return jax.tree.unflatten(jax.tree.structure(abstract_model(config)), jax.tree.leaves(model))


def for_length(model: Transformer, tokens: int) -> Transformer:
    """Under LongRoPE, the model for a text that will be this long. Any other is the same at every length."""
    if not isinstance(scaling := model.config.rope_scaling, LongRope):
        return model
    return reconfigured(model, model.config.changed(rope_scaling=scaling.for_length(tokens)))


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
