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
from jaxtyping import Array, Bool, Int

from tokattn.attention.counting import count_keys, count_pairs, count_summed_pairs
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

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        keep: Callable[..., Keep] | None = None,
        sees_all_kept: bool = False,
        pairs: Callable[..., int] | None = None,
    ) -> Self:
        settings = list(inspect.signature(function).parameters.values())[2:]
        if bare := [setting.name for setting in settings if setting.default is setting.empty]:
            raise UserError(f"attention {function.__name__} must give its setting {bare[0]!r} a default")
        defaults = tuple((setting.name, setting.default) for setting in settings)
        return cls(function, keep, sees_all_kept, defaults, pairs)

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

    def held(self, context: int) -> int:
        """The tokens in the cache."""
        return min(context, self.keep.size) if self.keep else context

    def cache_bytes(self, config: ModelConfig, context: int) -> int:
        return blocks.kv_bytes(config, self.held(context))

    def cache_traffic_bytes(self, config: ModelConfig, start: int, stop: int) -> int:
        entries = self.held(stop)
        # A prompt writes all that the cache keeps. A later pass need touch only what its queries see.
        if start > 0 and not self.sees_all_kept:
            entries = min(entries, self.keys_seen(start, stop))
        return blocks.kv_bytes(config, entries)

    def keys_seen(self, start: int, stop: int) -> int:
        """The keys that any of the queries at start..stop-1 sees."""
        if stop - start == 1:
            return self.pairs(start, stop)
        return count_keys(self.mask, start, stop)

    def pairs(self, start: int, stop: int) -> int:
        if self.sees_all_kept:
            return blocks.causal_pairs(start, stop, self.keep.size if self.keep else None)
        if self.pairs_rule:
            return self.pairs_rule(stop, **self.settings) - self.pairs_rule(start, **self.settings)
        return count_pairs(self.mask, start, stop)

    def summed_pairs(self, lengths: range) -> int:
        """The pairs of a prompt of each of these lengths, summed."""
        if self.sees_all_kept:
            return blocks.summed_causal_pairs(lengths, self.keep.size if self.keep else None)
        if self.pairs_rule:
            return sum(self.pairs(0, length) for length in lengths)
        return count_summed_pairs(self.mask, lengths)

    def flops(self, config: ModelConfig, start: int, stop: int) -> int:
        return self.pairs(start, stop) * blocks.pair_flops(config.heads, config.head_dim, config.head_dim)

    def summed_flops(self, config: ModelConfig, contexts: range, cached: bool) -> int:
        pairs = self.pairs(contexts[0] - 1, contexts[-1]) if cached else self.summed_pairs(contexts)
        return pairs * blocks.pair_flops(config.heads, config.head_dim, config.head_dim)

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
    return functools.partial(MaskVariant.of, keep=keep, sees_all_kept=sees_all_kept, pairs=pairs)
