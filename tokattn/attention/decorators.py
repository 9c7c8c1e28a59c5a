"""Each decorator makes a variant of one function, as one part of the softmax layer. `&` combines them.

A function's arguments after its inputs are settings, and need defaults. A helper that is given to the
decorator may name any of those settings.
"""

import dataclasses
import inspect
from collections.abc import Callable

from tokattn.attention.eviction import Eviction
from tokattn.attention.mask_rule import MaskRule
from tokattn.attention.part import Function, Part
from tokattn.attention.scoring import ScoreMod
from tokattn.attention.selection import Selection
from tokattn.attention.softmax_variant import Softmax
from tokattn.attention.storage import Storage
from tokattn.errors import UserError

Decorator = Callable[[Function], Softmax]


def _decorator(name: str, kind: type[Part], bare: Function | None, **helpers: Function | None) -> Decorator:
    if bare:
        raise UserError(f"{name} needs its brackets, and its helpers by name: write @tokattn.{name}()")
    return lambda function: Softmax(parts=(kind.of(function, **helpers),))


def mask_variant(
    keep: Function | None = None, *, sees_all_kept: bool = False, pairs: Function | None = None
) -> Decorator:
    """`function(query, key)` says, from positions, which keys a query sees. The future is always hidden.

    `keep()` says which tokens the cache needs. `sees_all_kept` promises that a query sees every one of them,
    which gives closed-form FLOPs and lets fused kernels run it. Otherwise FLOPs are counted on the device,
    unless `pairs(length)` gives the query-key pairs of a prompt.
    """
    if keep and list(inspect.signature(keep).parameters)[:2] in (["query", "key"], ["q", "k"]):
        raise UserError("mask_variant needs its brackets: write @tokattn.mask_variant()")

    def decorate(function: Function) -> Softmax:
        rule = MaskRule.of(function, keep=keep, pairs=pairs)
        return Softmax(parts=(dataclasses.replace(rule, sees_all_kept=sees_all_kept),))

    return decorate


def score_variant(_: Function | None = None, /, *, params: Function | None = None) -> Decorator:
    """`function(score, query, key, head)` changes a scaled score, given positions and the head's number.

    `params(config)` gives the first values of arrays to be learned, which it then takes as `params`.
    """
    return _decorator("score_variant", ScoreMod, _, params=params)


def selection_variant(
    _: Function | None = None,
    /,
    *,
    summary: Function | None = None,
    index: Function | None = None,
    params: Function | None = None,
) -> Decorator:
    """`function(queries, summaries)` ranks the blocks for one token and KV head, which reads the `top` best.

    `summary(keys)` stands for a `block` of keys, and is their mean by default. Or `index(x)` makes queries
    and a key of the selection's own for each token, perhaps with `params(config)`.
    """
    return _decorator("selection_variant", Selection, _, summary=summary, index=index, params=params)


def eviction_variant(
    _: Function | None = None, /, *, tally: Function | None = None, votes: Function | None = None
) -> Decorator:
    """`function(held)` values the tokens that a KV head holds. Past its `budget`, the least valued goes.

    `tally(attention, weights)` updates `held.attention` at each step, by default as a sum. With
    `votes(weights, age)`, a prompt is attended in full and cut once, by its last `observed` queries.
    """
    return _decorator("eviction_variant", Eviction, _, tally=tally, votes=votes)


def storage_variant(_: Function | None = None, /, *, decode: Function | None = None) -> Decorator:
    """`function(vectors)` gives the arrays that the cache holds, and `decode(*arrays)` the vectors again."""
    if not (_ or decode):
        raise UserError("storage_variant needs decode=, a function from the stored arrays to the vectors")
    return _decorator("storage_variant", Storage, _, decode=decode)
