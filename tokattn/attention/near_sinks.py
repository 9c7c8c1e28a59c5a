"""Positions counted within a cache that holds the first tokens and a window.

Within the window that changes no distance, so keys stay as they were rotated. Only the sinks come nearer:
they are scored apart, by a query that stands at the end of the cache.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tokattn.attention import kernels, mesh
from tokattn.attention.heads import merge
from tokattn.attention.mask import Keep, Mask
from tokattn.attention.scoring import Scoring
from tokattn.errors import Unsupported


@dataclasses.dataclass(frozen=True)
class BeyondWindow:
    window: int

    def __call__(self, query: Int[Array, "..."], key: Int[Array, "..."]) -> Bool[Array, "..."]:
        return query - key >= self.window


def attend(
    kernel: str,
    queries_at: Callable[[Int[Array, "#B T"]], Float[Array, "B T N H"]],
    vectors: tuple[Float[Array, "B S K _"], ...],
    sinks: tuple[Float[Array, "B first K _"], ...],
    scoring: Scoring,
    keep: Keep,
) -> Float[Array, "B T N V"]:
    if mesh.size("sequence") > 1:
        raise Unsupported("positions counted within the cache have no ring form for mesh.sequence: use sinks")
    window = dataclasses.replace(scoring, mask=Mask(Keep(keep.last)), last_position=keep.size - 1)
    recent = kernels.with_log_total(kernel, queries_at(scoring.queries), vectors[0], vectors[-1], window)
    in_cache = jnp.minimum(scoring.queries, keep.size - 1)
    keys, mask = jnp.arange(sinks[0].shape[1])[None], Mask(sees=BeyondWindow(keep.last))
    older = dataclasses.replace(scoring, queries=in_cache, keys=keys, mask=mask, aligned=False)
    first = kernels.with_log_total("naive", queries_at(in_cache), sinks[0], sinks[-1], older)
    return scoring.unsunk(*merge(recent, first)).astype(vectors[0].dtype)
