"""A variant made from one function of query and key positions."""

import dataclasses
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from tokattn.attention.kernels import Problem
from tokattn.attention.mask import Keep, Mask
from tokattn.attention.variant import Mixer, Projected
from tokattn.errors import UserError, first_line
from tokattn.theory import blocks
from tokattn.theory.config import ModelConfig

if TYPE_CHECKING:
    from flax import nnx


@dataclasses.dataclass(frozen=True, repr=False)
class MaskVariant(Projected):
    function: Callable[..., Any]
    keep_rule: Callable[..., Keep] | None
    sees_all_kept: bool
    arguments: tuple[tuple[str, Any], ...]
    pairs_rule: Callable[..., int] | None = None

    def __post_init__(self) -> None:
        shapes = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(2, 1), (1, 3)]]
        try:
            seen = jax.eval_shape(self.sees, *shapes)
        except UserError:
            raise
        except (TypeError, ValueError) as error:
            raise UserError(
                f"attention {self.name} must work on arrays of positions (write & | ~, not and, or, if): "
                + first_line(error)
            ) from error
        if getattr(seen, "dtype", None) != jnp.bool_:
            raise UserError(f"attention {self.name} must return booleans: True where the query sees the key")
        _ = self.keep  # a bad window is refused here, before any work

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{key}={value!r}' for key, value in self.arguments)})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # The decorator has taken the function's name, so the function itself would be copied to a worker at
        # every point, and no copy would equal the last. Send the name where there is one.
        module, name = self.function.__module__, self.function.__name__
        named = getattr(sys.modules.get(module), name, None)
        if module != "__main__" and isinstance(named, MaskVariant) and named.function is self.function:
            return _by_name, (module, name, self.settings)
        return super().__reduce_ex__(protocol)

    @property
    def definition(self) -> Any:
        return self.function

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.arguments)

    def __call__(self, **settings: Any) -> Self:
        if unknown := settings.keys() - self.settings.keys():
            raise UserError(f"attention {self.name} has no setting {min(unknown)!r}")
        return dataclasses.replace(self, arguments=tuple((self.settings | settings).items()))

    def sees(self, query: Int[Array, "..."], key: Int[Array, "..."]) -> Bool[Array, "..."]:
        return self.function(query, key, **self.settings)

    @property
    def keep(self) -> Keep | None:
        return self.keep_rule(**self.settings) if self.keep_rule else None

    @property
    def mask(self) -> Mask:
        return Mask(self.keep, None if self.sees_all_kept else _Rule(self))

    def build(self, config: ModelConfig, rngs: "nnx.Rngs") -> Mixer:
        from tokattn.attention.softmax import SoftmaxAttention  # Flax is slow to import; formulas need none

        return SoftmaxAttention(config, self.mask, rngs)

    def cache_bytes(self, config: ModelConfig, context: int) -> int:
        return blocks.kv_bytes(config, min(context, self.keep.size) if self.keep else context)

    def pairs(self, start: int, stop: int) -> int:
        if self.sees_all_kept:
            return blocks.causal_pairs(start, stop, self.keep.size if self.keep else None)
        if self.pairs_rule:
            return self.pairs_rule(stop, **self.settings) - self.pairs_rule(start, **self.settings)
        return count_pairs(self.mask, start, stop)

    def flops(self, config: ModelConfig, start: int, stop: int) -> int:
        return self.pairs(start, stop) * blocks.pair_flops(config.heads, config.head_dim, config.head_dim)

    def problem(self, config: ModelConfig, context: int) -> Problem:
        sizes = (config.heads, config.kv_heads, config.head_dim, config.head_dim)
        return Problem(context, context, *sizes, config.dtype, self.mask, biased=config.position == "alibi")


def _by_name(module: str, name: str, settings: dict[str, Any]) -> MaskVariant:
    return getattr(importlib.import_module(module), name)(**settings)


@dataclasses.dataclass(frozen=True)
class _Rule:
    """`variant.sees`, but equal for equal variants, so that they share compiled code."""

    variant: MaskVariant

    def __call__(self, query: Int[Array, "..."], key: Int[Array, "..."]) -> Bool[Array, "..."]:
        return self.variant.sees(query, key)


TILE = 2048


@functools.partial(jax.jit, static_argnums=0)
def _count_tile(mask: Mask, row: int, column: int, stop: int) -> Int[Array, ""]:
    query, key = row + jnp.arange(TILE)[:, None], column + jnp.arange(TILE)
    return (mask(query, key) & (query < stop)).sum()


@functools.lru_cache(maxsize=256)
def count_pairs(mask: Mask, start: int, stop: int) -> int:
    """Counts what the mask lets the queries at start..stop-1 see, a tile at a time."""
    counts = [
        _count_tile(mask, row, column, stop)
        for row in range(start, stop, TILE)
        for column in range(0, min(row + TILE, stop), TILE)
        if not mask.keep or column < mask.keep.first or row - (column + TILE - 1) < mask.keep.last
    ]
    return int(np.sum(counts, dtype=np.int64))


def mask_variant(
    keep: Callable[..., Keep] | None = None,
    *,
    sees_all_kept: bool = False,
    pairs: Callable[..., int] | None = None,
) -> Callable[[Callable[..., Any]], MaskVariant]:
    """Makes a variant of `function(query, key, setting=default, ...)`. The future is always hidden.

    `keep` takes the same settings and says which tokens the cache needs. `sees_all_kept` promises that a
    query sees every one of them, which gives closed-form FLOPs and lets fused kernels run it. Otherwise
    FLOPs are counted on the device, unless `pairs(length, **settings)` gives the query-key pairs of a prompt.
    """

    if keep and list(inspect.signature(keep).parameters)[:2] in (["query", "key"], ["q", "k"]):
        raise UserError("mask_variant needs its brackets: write @tokattn.mask_variant()")

    def wrap(function: Callable[..., Any]) -> MaskVariant:
        settings = list(inspect.signature(function).parameters.values())[2:]
        if bare := [setting.name for setting in settings if setting.default is setting.empty]:
            raise UserError(f"attention {function.__name__} must give its setting {bare[0]!r} a default")
        return MaskVariant(function, keep, sees_all_kept, tuple((s.name, s.default) for s in settings), pairs)

    return wrap
