"""A cache policy: each KV head holds `budget` tokens, and drops the one that a function values least.

What a token sees depends on every eviction before it, so even a prompt runs a token at a time.
"""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tokattn.attention import loops, per_head
from tokattn.attention.heads import mix, products
from tokattn.attention.mask import EMPTY, HIDDEN, Keep, Mask
from tokattn.attention.part import Part
from tokattn.attention.per_head import Tokens
from tokattn.attention.positions import Span
from tokattn.attention.scoring import Scoring
from tokattn.attention.selection import Selection
from tokattn.attention.storage import Codec, Encoded

BOOKKEEPING_BYTES = 8  # each held token's position, and its tally


class Held(NamedTuple):
    """The tokens that one KV head holds, in no particular order."""

    position: Int[Array, "S"]
    age: Int[Array, "S"]  # 1 for the token before the new one
    attention: Float[Array, "S"]  # its tally
    keys: Float[Array, "S H"]
    values: Float[Array, "S V"]


class Eviction(Part):
    kind = "eviction rule"
    inputs = ("held",)
    counts = ("budget", "observed")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_setting("budget")
        if self.acts_on_prompt:
            self.require_setting("observed")

    @property
    def acts_on_prompt(self) -> bool:
        return self.has("votes")

    def acts_at_each_token(self, prompt: bool) -> bool:
        return not (prompt and self.acts_on_prompt)

    def size(self, keep: Keep | None) -> int:
        return min(self.settings["budget"], keep.size) if keep else self.settings["budget"]

    def worth(self, held: Held, keep: Keep | None) -> Float[Array, "S"]:
        worth = self.call(held)
        self.require_shape(worth, held.position.shape, "one number for each held token")
        is_useful = held.age > 0
        if keep:
            is_useful &= keep.covers(held.position + held.age, held.position)
        return jnp.where(is_useful, jnp.maximum(worth.astype(jnp.float32), HIDDEN), -jnp.inf)

    def tally(self, attention: Float[Array, "S"], weights: Float[Array, "G S"]) -> Float[Array, "S"]:
        if not self.has("tally"):
            return attention + weights.sum(0)
        updated = self.call(attention, weights, helper="tally")
        self.require_shape(updated, attention.shape, "a tally for each held token")
        return updated.astype(jnp.float32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Budgeted:
    """A layer's cache. Slots fill in order. Its methods are for one KV head, without the first axis."""

    vectors: tuple[Encoded, ...]  # keys and values, [BK, S, _]
    positions: Int[Array, "BK S"]
    attention: Float[Array, "BK S"]
    codecs: tuple[Codec, ...] = field(metadata={"static": True})

    @classmethod
    def empty(cls, rows: int, slots: int, codecs: tuple[Codec, ...]) -> Self:
        vectors = tuple(codec.zeros(rows, slots) for codec in codecs)
        return cls(vectors, jnp.full((rows, slots), EMPTY), jnp.zeros((rows, slots), jnp.float32), codecs)

    @classmethod
    def of(
        cls, vectors: tuple[Array, ...], positions: Array, attention: Array, codecs: tuple[Codec, ...]
    ) -> Self:
        return cls(tuple(map(Codec.encode, codecs, vectors)), positions, attention, codecs)

    def read(self, dtype: jnp.dtype) -> list[Float[Array, "S _"]]:
        return [codec.decode(arrays, dtype) for codec, arrays in zip(self.codecs, self.vectors, strict=True)]

    def held(self, now: Int[Array, ""]) -> Held:
        vectors = self.read(jnp.dtype("float32"))
        held = Held(self.positions, now - self.positions, self.attention, vectors[0], vectors[-1])
        return jax.lax.stop_gradient(held)


def _scores(q: Float[Array, "T G H"], k: Float[Array, "S H"], scoring: Scoring) -> Float[Array, "G T S"]:
    return scoring.scores(products(q.swapaxes(0, 1)[None], k[None, :, None]))[0]


def _weights(scores: Float[Array, "G T S"], scoring: Scoring) -> Float[Array, "G T S"]:
    by_token = scores.swapaxes(0, 1)
    log_total = jax.nn.logsumexp(by_token, -1, keepdims=True)
    return scoring.unsunk(jax.nn.softmax(by_token), log_total).swapaxes(0, 1)


def _is_selected(
    selection: Selection, q: Float[Array, "G H"], k: Float[Array, "S H"], scoring: Scoring
) -> Bool[Array, "S"]:
    """Blocks are counted within the cache, over the tokens that the query may see."""
    is_seen = scoring.visible()[0, 0]
    order = jnp.argsort(jnp.where(is_seen, scoring.keys[0], EMPTY))
    ranks = selection.rank(q, selection.summarise(k[order]), None)
    chosen = selection.choose(ranks, is_seen.sum() - 1, Mask())
    return jnp.isin(jnp.argsort(order) // selection.block, chosen)


def step(
    policy: Eviction, selection: Selection | None, scoring: Scoring, token: Tokens, cache: Budgeted
) -> tuple[Budgeted, Float[Array, "G V"]]:
    """One KV head makes room for a token, stores it, attends, and adds the weights to its tally."""
    slots = len(cache.positions)
    worth = policy.worth(cache.held(token.position), scoring.mask.keep)
    oldest_of_least = jnp.where(worth == worth.min(), cache.positions, EMPTY + 1).argmin()
    slot = jnp.where(token.position < slots, token.position, oldest_of_least)
    slot = jnp.where(token.real, slot, slots)  # out of range, so padding is not written
    new = Budgeted.of(token.vectors, token.position, jnp.float32(0), cache.codecs)
    cache = jax.tree.map(lambda old, new: old.at[slot].set(new, mode="drop"), cache, new)

    vectors = cache.read(token.q.dtype)
    scoring = dataclasses.replace(scoring, queries=token.position[None, None], keys=cache.positions[None])
    scores = _scores(token.q[None], vectors[0], scoring)
    if selection:
        scores = jnp.where(_is_selected(selection, token.q, vectors[0], scoring), scores, HIDDEN)
    weights = _weights(scores, scoring)
    out = mix(weights[None], vectors[-1][None, :, None])[0, :, 0]
    out = jnp.where(token.real & jnp.isnan(worth).any(), jnp.nan, out)  # or it would pass for a choice
    attention = jnp.where(token.real, policy.tally(cache.attention, weights[:, 0]), cache.attention)
    return dataclasses.replace(cache, attention=attention), out.astype(token.q.dtype)


def attend(
    policy: Eviction,
    selection: Selection | None,
    scoring: Scoring,
    span: Span,
    tokens: Tokens,
    cache: Budgeted,
) -> tuple[Float[Array, "B T N V"], Budgeted]:
    def all_heads(cache: Budgeted, token: Tokens) -> tuple[Budgeted, Float[Array, "BK G V"]]:
        return per_head.over_heads(functools.partial(step, policy, selection), scoring, span, token, cache)

    in_turn = jax.tree.map(lambda x: x.swapaxes(0, 1), tokens)
    if span.width == 1:
        cache, out = all_heads(cache, jax.tree.map(lambda x: x[0], in_turn))
        return per_head.join(out[:, None], span), cache
    cache, out = loops.scan(all_heads, cache, in_turn, after=in_turn.q)
    return per_head.join(out.swapaxes(0, 1), span), cache


def after_prompt(policy: Eviction, scoring: Scoring, prompt: Tokens, empty: Budgeted) -> Budgeted:
    """What one KV head keeps of a prompt, by the votes of its last queries. Its tokens are along axis 0."""
    length, positions = prompt.real.sum(), jnp.where(prompt.real, prompt.position, EMPTY)
    whole = Budgeted.of(prompt.vectors, positions, jnp.zeros(len(positions)), empty.codecs)
    observed = min(policy.settings["observed"], len(positions))
    voters = length - observed + jnp.arange(observed)
    scoring = dataclasses.replace(scoring, queries=voters.clip(0)[None], keys=positions[None])
    scores = _scores(prompt.q[voters.clip(0)], whole.read(prompt.q.dtype)[0], scoring)
    weights = _weights(scores, scoring) * (voters >= 0)[:, None]
    votes = policy.call(weights, length - positions, helper="votes")
    policy.require_shape(votes, positions.shape, "votes for each token of the prompt")
    whole = dataclasses.replace(whole, attention=jnp.where(prompt.real, votes, 0).astype(jnp.float32))

    worth = policy.worth(whole.held(length), scoring.mask.keep)
    best = jnp.lexsort((-prompt.position, -worth, ~prompt.real))[: len(empty.positions)]
    kept = jnp.sort(best)
    return jax.tree.map(lambda old, new: old.at[: len(kept)].set(new[kept]), empty, whole)
