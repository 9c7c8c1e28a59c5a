"""From dot products to the scores that softmax takes: the whole of what a layer tells a kernel."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from tokattn.attention.mask import HIDDEN, Mask
from tokattn.attention.part import Part

STATIC = {"static": True}


class ScoreMod(Part):
    kind = "score function"
    inputs = ("score", "query", "key", "head")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scoring:
    queries: Int[Array, "#B T"]  # positions
    keys: Int[Array, "#B S"]  # in any order
    mask: Mask = field(metadata=STATIC)
    scale: float = field(metadata=STATIC)
    slopes: tuple[float, ...] | None = field(default=None, metadata=STATIC)  # ALiBi
    aligned: bool = field(default=False, metadata=STATIC)  # both are known to be 0..T-1
    all_seen: bool = field(default=False, metadata=STATIC)  # no key is hidden from any query
    score_mods: tuple[ScoreMod, ...] = field(default=(), metadata=STATIC)
    params: tuple[PyTree, ...] = ()  # of each score function, in float32
    first_head: Int[Array, ""] | None = None  # the number of the first head, if these are not all of them
    last_position: int | None = field(default=None, metadata=STATIC)  # if they are counted within a cache
    sink_logits: Float[Array, "N"] | None = None  # a score that has no value. Kernels leave it to `unsunk`

    @property
    def is_plain(self) -> bool:
        """Whether a score is its scaled product and no more."""
        return self.slopes is None and not self.score_mods

    def visible(self) -> Bool[Array, "#B T S"]:
        return self.mask(self.queries[:, :, None], self.keys[:, None, :])

    def _heads(self, count: int) -> Int[Array, "1 N 1 1"]:
        heads = jnp.arange(count)[None, :, None, None]
        return heads if self.first_head is None else self.first_head + heads

    def unsunk(self, x: Float[Array, "*B N _"], log_total: Float[Array, "*B N 1"]) -> Float[Array, "*B N _"]:
        """An output or its weights, less the share of attention that a head's sink logit takes."""
        if self.sink_logits is None:
            return x
        return x * jax.nn.sigmoid(log_total - self.sink_logits[self._heads(x.shape[-2])[0, :, 0]])

    def bias(self, heads: int) -> Float[Array, "#B N T S"] | None:
        if self.slopes is None:
            return None
        distance = self.queries[:, None, :, None] - self.keys[:, None, None, :]
        return -jnp.array(self.slopes)[self._heads(heads)] * distance

    def scores(self, products: Float[Array, "B N T S"]) -> Float[Array, "B N T S"]:
        """Scaled, biased, passed through the score functions, and masked, in that order."""
        scores = products * self.scale
        if (bias := self.bias(products.shape[1])) is not None:
            scores += bias
        query = self.queries[:, None, :, None]
        # A hidden key must not make a NaN, as log(query - key) would: it would reach the gradients.
        key = jnp.minimum(self.keys[:, None, None, :], query)
        if self.last_position is not None:
            dropped = jnp.maximum(query - self.last_position, 0)
            query, key = query - dropped, jnp.maximum(key - dropped, 0)
        for score_mod, params in zip(self.score_mods, self.params, strict=True):
            scores = score_mod.call(scores, query, key, self._heads(products.shape[1]), params=params)
            score_mod.require_shape(scores, products.shape, "one number for each score")
            scores = jnp.maximum(scores.astype(jnp.float32), HIDDEN)
        return scores if self.all_seen else jnp.where(self.visible()[:, None], scores, HIDDEN)
