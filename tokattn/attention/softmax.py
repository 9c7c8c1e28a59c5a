"""The one softmax layer. `Attention.__call__` is where its parts meet."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from tokattn.attention import eviction, kernels, near_sinks, per_head, sparse
from tokattn.attention.cache import TokenStore
from tokattn.attention.eviction import Budgeted, Eviction
from tokattn.attention.mask import Mask
from tokattn.attention.positions import Span, alibi_slopes, rotate
from tokattn.attention.projections import Projections
from tokattn.attention.scoring import ScoreMod, Scoring
from tokattn.attention.selection import Selection
from tokattn.attention.storage import Codec
from tokattn.theory.config import ModelConfig

Vectors = tuple[Float[Array, "B T K _"], ...]  # keys and values, or one array that is both
Stores = tuple[TokenStore, ...]  # one for each of those, then any that a selection ranks by
Queries = Callable[[Int[Array, "#B T"]], Float[Array, "B T N H"]]  # as they are at these positions


@dataclasses.dataclass(frozen=True)
class Parts:
    """A variant, as one model's layer needs it."""

    mask: Mask
    score_mods: tuple[ScoreMod, ...]
    selection: Selection | None
    eviction: Eviction | None
    kv_heads: int
    codecs: tuple[Codec, ...]
    index_codec: Codec | None  # of a selection's summaries or index keys


class Visible(NamedTuple):
    """All that a call's queries may see."""

    vectors: Vectors
    positions: Int[Array, "#B S"]


class Inputs(NamedTuple):
    queries: Queries
    vectors: Vectors
    scale: float
    x: Float[Array, "B T D"] | None = None  # the next two are for a selection's index
    query_input: Float[Array, "B T _"] | None = None
    expand: Callable[[Vectors], Vectors] = tuple  # for a prompt, from what is cached to what a kernel reads

    def by_kv_head(self, span: Span) -> per_head.Tokens:
        return per_head.split(self.queries(span.positions), self.vectors, span)


class Attention(nnx.Module):
    """From projected heads to their outputs. Its only weights are those of its parts."""

    def __init__(self, parts: Parts, config: ModelConfig, rngs: nnx.Rngs, query_width: int = 0) -> None:
        self.parts, self.config = parts, config
        # Only those that learn are numbered, so that adding another leaves a checkpoint's names alone.
        learned = [one.init_params(config, rngs) for one in parts.score_mods if one.has("params")]
        params = {"scores": learned, "selection": None}
        if parts.selection:
            params["selection"] = parts.selection.init_params(config, rngs, query_width=query_width)
        self.params = nnx.data(jax.tree.map(nnx.Param, params))
        has_sinks = config.extras.sink_logits
        self.sink_logits = nnx.Param(jnp.zeros(config.heads, config.dtype)) if has_sinks else None

    def _params(self, name: str) -> PyTree:
        return jax.tree.map(lambda p: p[...], self.params[name], is_leaf=lambda p: isinstance(p, nnx.Param))

    def init_cache(self, batch: int, capacity: int) -> Stores | Budgeted:
        parts, keep = self.parts, self.parts.mask.keep
        if parts.eviction:
            return Budgeted.empty(
                batch * parts.kv_heads, min(parts.eviction.size(keep), capacity), parts.codecs
            )
        ring = None if parts.selection else keep  # a selection finds a block by its position
        stores = [TokenStore.empty(batch, capacity, parts.kv_heads, codec, ring) for codec in parts.codecs]
        if parts.selection and parts.index_codec:
            heads = 1 if parts.selection.has("index") else parts.kv_heads
            stores.append(
                TokenStore.empty(batch, capacity, heads, parts.index_codec, stride=parts.selection.block)
            )
        return tuple(stores)

    def __call__(self, inputs: Inputs, span: Span, cache: Any) -> tuple[Float[Array, "B T N V"], Any]:
        parts, policy = self.parts, self.parts.eviction
        scoring = self.scoring(span.positions, span.positions, inputs.scale)
        if policy and policy.acts_at_each_token(prompt=span.fresh):
            return self._evicting(policy, inputs, span, cache, scoring)
        stores = None if policy else cache
        if parts.selection:
            out, stores = self._selecting(parts.selection, inputs, span, stores, scoring)
        else:
            visible, stores = self.extend(inputs.vectors, span, stores)
            out = self.by_kernel(inputs, span, visible, stores)
        if policy and cache:
            cut = functools.partial(eviction.after_prompt, policy)
            return out, per_head.over_heads(cut, scoring, span, inputs.by_kv_head(span), cache)
        return out, stores

    def scoring(self, queries: Int[Array, "#B T"], keys: Int[Array, "#B S"], scale: float) -> Scoring:
        slopes, parts = alibi_slopes(self.config), self.parts
        learned = iter(jax.tree.map(lambda x: x.astype(jnp.float32), self._params("scores")))
        params = tuple(next(learned) if one.has("params") else None for one in parts.score_mods)
        sinks = None if self.sink_logits is None else self.sink_logits[...].astype(jnp.float32)
        return Scoring(
            queries,
            keys,
            parts.mask,
            scale,
            slopes,
            score_mods=parts.score_mods,
            params=params,
            sink_logits=sinks,
        )

    def _rounded(self, vectors: Vectors) -> Vectors:
        return tuple(map(Codec.rounded, self.parts.codecs, vectors))

    def extend(self, new: Vectors, span: Span, cache: Stores | None) -> tuple[Visible, Stores | None]:
        if cache is None:
            return Visible(self._rounded(new), span.positions), None
        with jax.named_scope("cache"):
            extended = [store.extend(one, span) for store, one in zip(cache, new, strict=True)]
        vectors, positions, cache = zip(*extended, strict=True)
        return Visible(vectors, positions[0]), cache

    def by_kernel(
        self, inputs: Inputs, span: Span, visible: Visible, cache: Stores | None
    ) -> Float[Array, "B T N V"]:
        vectors, scoring = visible.vectors, self.scoring(span.positions, visible.positions, inputs.scale)
        if span.fresh:
            vectors, scoring = inputs.expand(vectors), dataclasses.replace(scoring, aligned=True)
        kernel = kernels.DECODE_KERNEL if span.width == 1 and not span.fresh else self.config.kernel
        if not ((keep := scoring.mask.keep) and keep.moves_sinks):
            return kernels.run(kernel, inputs.queries(span.positions), vectors[0], vectors[-1], scoring)
        sinks = tuple(x[:, : keep.first] for x in vectors)
        if cache and not span.fresh:
            sinks = tuple(store.read(vectors[0].dtype, keep.first) for store in cache)
        return near_sinks.attend(kernel, inputs.queries, vectors, sinks, scoring, keep)

    def _selecting(
        self, selection: Selection, inputs: Inputs, span: Span, cache: Stores | None, scoring: Scoring
    ) -> tuple[Float[Array, "B T N V"], Stores | None]:
        tokens, params = inputs.by_kv_head(span), self._params("selection")
        index = cache[-1] if cache else None
        with jax.named_scope("cache"):
            pairs = zip(cache[:-1], inputs.vectors, strict=True) if cache else ()
            written = tuple(store.written(new, span) for store, new in pairs)
        readable = tuple(map(TokenStore.of, self._rounded(inputs.vectors))) if span.fresh else written
        with jax.named_scope("selection"):
            if selection.has("index"):
                queries, summaries, index = self._indexed(selection, inputs, span, index)
            else:
                queries = tokens.q
                summaries, index = sparse.summaries_of(selection, readable[0], index, span, tokens.q.dtype)
            sharing = len(tokens.q) // len(summaries)
            chosen = sparse.choices(
                selection, queries, tokens.position[::sharing], summaries, params, scoring.mask
            )
            out = sparse.attend(selection, scoring, span, tokens, readable, chosen.repeat(sharing, 0))
        return out, (*written, index) if index else None

    def _indexed(
        self, selection: Selection, inputs: Inputs, span: Span, store: TokenStore | None
    ) -> tuple[PyTree, Float[Array, "B S X"], TokenStore | None]:
        """The index's queries, its keys so far, and the store of those."""
        assert self.parts.index_codec and inputs.x is not None
        params = self._params("selection")
        queries, keys = selection.index(inputs.x, inputs.query_input, span.positions, params, self.config)
        store = store and store.written(keys[:, :, None], span)
        held = store.rows(keys.dtype) if store and not span.fresh else self.parts.index_codec.rounded(keys)
        return queries, held, store

    def _evicting(
        self, policy: Eviction, inputs: Inputs, span: Span, cache: Budgeted | None, scoring: Scoring
    ) -> tuple[Float[Array, "B T N V"], Budgeted | None]:
        parts, held = self.parts, cache
        if held is None:  # rounded beforehand and then held as they are, so that gradients pass
            inputs = inputs._replace(vectors=self._rounded(inputs.vectors))
            plain = tuple(Codec(x.dtype.name, x.shape[-1]) for x in inputs.vectors)
            slots = min(policy.size(parts.mask.keep), span.width)
            held = Budgeted.empty(len(span.start) * parts.kv_heads, slots, plain)
        with jax.named_scope("eviction"):
            out, held = eviction.attend(policy, parts.selection, scoring, span, inputs.by_kv_head(span), held)
        return out, cache and held


class SoftmaxAttention(Projections):
    """Multi-head, grouped or multi-query."""

    def __init__(self, parts: Parts, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.attend = Attention(parts, config, rngs, config.d_model)

    def init_cache(self, batch: int, capacity: int) -> PyTree:
        return self.attend.init_cache(batch, capacity)

    def inputs(self, x: Float[Array, "B T D"], span: Span) -> Inputs:
        config = self.config
        q, k, v = self.split(x)
        queries = functools.partial(rotate, q, config=config)
        return Inputs(
            queries, (rotate(k, span.positions, config), v), config.score_scale(config.head_dim), x, x
        )

    def __call__(
        self, x: Float[Array, "B T D"], span: Span, cache: PyTree | None
    ) -> tuple[Float[Array, "B T D"], PyTree | None]:
        heads, cache = self.attend(self.inputs(x, span), span, cache)
        return self.merge(heads, x), cache
