"""A variant made from one function of query and key positions."""

import dataclasses
import functools
import importlib
import inspect
import pickle
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

import cloudpickle
from jaxtyping import Array, Bool, Int

from tokattn.attention.counting import count_keys, count_pairs, count_summed_pairs
from tokattn.attention.kernels import Problem
from tokattn.attention.mask import Keep, Mask
from tokattn.attention.mask_trace import MaskTrace, evaluate, trace_mask
from tokattn.attention.variant import Core, Mixer, Projected
from tokattn.errors import UserError
from tokattn.theory import blocks
from tokattn.theory.config import ModelConfig

if TYPE_CHECKING:
    from flax import nnx


@dataclasses.dataclass(frozen=True, eq=False)
class Rules:
    """The functions that a mask's author wrote."""

    sees: Callable[..., Any]
    keep: Callable[..., Keep] | None
    pairs: Callable[..., int] | None
    # Pickling copies a function, and the copy is not equal to it. This is what the two have in common.
    origin: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Rules):
            return NotImplemented
        same_functions = (self.sees, self.keep, self.pairs) == (other.sees, other.keep, other.pairs)
        return same_functions or self.origin == other.origin

    def __hash__(self) -> int:
        return hash(self.sees.__name__)

    def __reduce__(self) -> tuple[Any, ...]:
        # By name, a worker would import the functions afresh and miss any global that has changed since.
        return _unpickled_rules, (cloudpickle.dumps((self.sees, self.keep, self.pairs)), self.origin)


def _unpickled_rules(functions: bytes, origin: uuid.UUID) -> Rules:
    sees, keep, pairs = pickle.loads(functions)
    return Rules(sees, keep, pairs, origin)


@dataclasses.dataclass(frozen=True, repr=False)
class MaskVariant(Projected):
    """It follows the globals that its functions read until it is `pinned`, as a model's variants are.

    Making, comparing, printing or pickling a user's runs none of their functions, which may hang.
    """

    rules: Rules
    sees_all_kept: bool
    arguments: tuple[tuple[str, Any], ...]
    trace: MaskTrace | None = None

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
        return cls(Rules(function, keep, pairs), sees_all_kept, defaults)

    def __post_init__(self) -> None:
        if self.is_built_in:
            self._trace_now()  # a bad setting is refused here, before any work

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{key}={value!r}' for key, value in self.arguments)})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if self.is_built_in:
            return _by_name, (self.definition.__module__, self.definition.__name__, self.settings)
        return super().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # it is frozen, and a copy would lose its trace

    @property
    def definition(self) -> Any:
        return self.rules.sees

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.arguments)

    def __call__(self, **settings: Any) -> Self:
        if not settings:
            return self
        if unknown := settings.keys() - self.settings.keys():
            raise UserError(f"attention {self.name} has no setting {min(unknown)!r}")
        return dataclasses.replace(self, arguments=tuple((self.settings | settings).items()), trace=None)

    def pinned(self) -> Self:
        """The mask as it is now, for good. It equals another only if their jaxprs and constants do."""
        if self.is_built_in or self.trace:
            return self
        return dataclasses.replace(self, trace=self._trace_now())

    def _trace_now(self) -> MaskTrace:
        return trace_mask(self.name, functools.partial(self.rules.sees, **self.settings), self._keep_now())

    def _keep_now(self) -> Keep | None:
        return self.rules.keep(**self.settings) if self.rules.keep else None

    def sees(self, query: Int[Array, "..."], key: Int[Array, "..."]) -> Bool[Array, "..."]:
        if self.trace is None:
            return self.rules.sees(query, key, **self.settings)
        trace = self.trace if self.trace.jaxpr is not None else self._trace_now()
        if trace != self.trace:
            raise UserError(f"attention {self.name} has changed since its model was loaded: load it again")
        return evaluate(trace.jaxpr, query, key)

    @property
    def keep(self) -> Keep | None:
        return self.trace.keep if self.trace else self._keep_now()

    @property
    def mask(self) -> Mask:
        """Compiled programs and counts are kept under the mask, so it is always pinned."""
        return _mask_of(self.pinned())

    @property
    def is_current(self) -> bool:
        """False for a pinned mask whose functions now do something else."""
        return self.trace is None or self.trace == self._trace_now()

    @property
    def has_pairs_formula(self) -> bool:
        """Once a global has changed, the author's formula is no longer that of a pinned mask."""
        return self.rules.pairs is not None and self.is_current

    def _pairs_by_formula(self, length: int) -> int:
        assert self.rules.pairs
        return int(self.rules.pairs(length, **self.settings))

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
        if self.has_pairs_formula:
            return self._pairs_by_formula(stop) - self._pairs_by_formula(start)
        return count_pairs(self.mask, start, stop)

    def summed_pairs(self, lengths: range) -> int:
        """The pairs of a prompt of each of these lengths, summed."""
        if self.sees_all_kept:
            return blocks.summed_causal_pairs(lengths, self.keep.size if self.keep else None)
        if self.has_pairs_formula:
            return sum(map(self._pairs_by_formula, lengths)) - len(lengths) * self._pairs_by_formula(0)
        return count_summed_pairs(self.mask, lengths)

    def flops(self, config: ModelConfig, start: int, stop: int) -> int:
        return self.pairs(start, stop) * blocks.pair_flops(config.heads, config.head_dim, config.head_dim)

    def summed_flops(self, config: ModelConfig, contexts: range, cached: bool) -> int:
        pairs = self.pairs(contexts[0] - 1, contexts[-1]) if cached else self.summed_pairs(contexts)
        return pairs * blocks.pair_flops(config.heads, config.head_dim, config.head_dim)

    def problem(self, config: ModelConfig, context: int) -> Problem:
        sizes = (config.heads, config.kv_heads, config.head_dim, config.head_dim)
        mask = _mask_of(self)  # choosing a kernel needs no trace, so a sweep's driver can do it
        return Problem(context, context, *sizes, config.dtype, mask, biased=config.position == "alibi")

    def core(self, config: ModelConfig, batch: int, context: int) -> Core | None:
        return Projected.core(self.pinned(), config, batch, context)


def _mask_of(variant: MaskVariant) -> Mask:
    return Mask(variant.keep, None if variant.sees_all_kept else _Rule(variant))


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
