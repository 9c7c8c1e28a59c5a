"""Selection and eviction differ from one KV head to the next, so they are written for one, and mapped."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from tokattn.attention.heads import by_head
from tokattn.attention.positions import Span
from tokattn.attention.scoring import Scoring


class Tokens(NamedTuple):
    """The leading axes are [BK, T], or fewer once they have been mapped over."""

    q: Float[Array, "*B G H"]  # the query heads that share the KV head
    vectors: tuple[Float[Array, "*B _"], ...]  # keys and values, or one array that is both
    position: Int[Array, "*B"]
    real: Bool[Array, "*B"]


def split(q: Float[Array, "B T N H"], vectors: tuple[Float[Array, "B T K _"], ...], span: Span) -> Tokens:
    batch, width, kv_heads, _ = vectors[0].shape
    grouped = by_head(q.reshape(batch, width, kv_heads, -1)).reshape(batch * kv_heads, width, -1, q.shape[-1])
    position = jnp.broadcast_to(span.positions, (batch, width)).repeat(kv_heads, 0)
    return Tokens(grouped, tuple(map(by_head, vectors)), position, span.real.repeat(kv_heads, 0))


def join(out: Float[Array, "BK T G V"], span: Span) -> Float[Array, "B T N V"]:
    by_sequence = out.reshape(len(span.start), -1, *out.shape[1:])
    return by_sequence.swapaxes(1, 2).reshape(len(span.start), span.width, -1, out.shape[-1])


def over_heads(
    function: Callable[..., Any], scoring: Scoring, span: Span, tokens: Tokens, *rest: PyTree
) -> Any:
    """Calls `function(scoring, tokens, *rest)` for each row, with a scoring that knows that row's heads."""
    kv_heads, group = len(tokens.q) // len(span.start), tokens.q.shape[-2]
    first_heads = jnp.arange(len(tokens.q)) % kv_heads * group

    def one(first_head: Int[Array, ""], *row: PyTree) -> Any:
        return function(dataclasses.replace(scoring, first_head=first_head), *row)

    return jax.vmap(one)(first_heads, tokens, *rest)
