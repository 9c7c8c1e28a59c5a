"""A mask as its author wrote it: one function of query and key positions, and what can be counted of it."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from tokattn.attention.counting import count_keys, count_pairs, count_summed_pairs
from tokattn.attention.mask import Keep, Mask
from tokattn.attention.mask_trace import MaskTrace, evaluate, trace_mask
from tokattn.attention.part import Part
from tokattn.errors import UserError
from tokattn.theory import blocks

SAMPLED_ROWS = 64


@dataclasses.dataclass(frozen=True, repr=False)
class MaskRule(Part):
    """It follows the globals that its functions read until it is `pinned`, as a model's masks are."""

    sees_all_kept: bool = False
    trace: MaskTrace | None = None

    kind = "mask"
    inputs = ("query", "key")

    def __post_init__(self) -> None:
        if self.is_built_in:
            self._trace_now()  # a bad setting is refused here, before any work

    def configured(self, settings: Mapping[str, Any]) -> Self:
        changed = super().configured(settings)
        return self if changed == self else dataclasses.replace(changed, trace=None)

    def pinned(self) -> Self:
        """The mask as it is now, for good. It equals another only if their jaxprs and constants do."""
        if self.is_built_in or self.trace:
            return self
        return dataclasses.replace(self, trace=self._trace_now())

    def _trace_now(self) -> MaskTrace:
        return trace_mask(
            self.name, functools.partial(self.functions.main, **self.settings), self._keep_now()
        )

    def _keep_now(self) -> Keep | None:
        return self.call(helper="keep") if self.has("keep") else None

    def sees(self, query: Int[Array, "..."], key: Int[Array, "..."]) -> Bool[Array, "..."]:
        if self.trace is None:
            return self.functions.main(query, key, **self.settings)
        trace = self.trace if self.trace.jaxpr is not None else self._trace_now()
        if trace != self.trace:
            raise UserError(f"attention {self.name} has changed since its model was loaded: load it again")
        return evaluate(trace.jaxpr, query, key)

    @property
    def keep(self) -> Keep | None:
        return self.trace.keep if self.trace else self._keep_now()

    @property
    def outline(self) -> Mask:
        """Enough to choose a kernel by. It needs no trace, so a sweep's driver can do that."""
        return Mask(self.keep, None if self.sees_all_kept else _Sees(self))

    @property
    def mask(self) -> Mask:
        """Compiled programs and counts are kept under the mask, so it is always pinned."""
        return self.pinned().outline

    @property
    def is_current(self) -> bool:
        """False for a pinned mask whose functions now do something else."""
        return self.trace is None or self.trace == self._trace_now()

    @property
    def has_pairs_formula(self) -> bool:
        """Once a global has changed, the author's formula is no longer that of a pinned mask."""
        return self.has("pairs") and self.is_current

    def _pairs_by_formula(self, length: int) -> int:
        return int(self.call(length, helper="pairs"))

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

    def broken_promises(self, queries: Int[np.ndarray, "T"]) -> Iterator[str]:
        """Where the function disagrees with `keep` or `sees_all_kept`, which the engine acts on."""
        query: Any = queries.astype(np.int32)[:, None]
        key: Any = np.arange(queries.max() + 1, dtype=np.int32)[None]
        with jax.ensure_compile_time_eval():
            answers = self.sees(query, key)
        if isinstance(answers, jax.core.Tracer):  # it closes over a value that is not yet known
            return
        seen, kept = (key <= query) & np.asarray(answers), Mask(self.keep)(query, key)
        for row, column in np.argwhere(seen & ~kept)[:1]:
            yield f"the query at {queries[row]} sees the key at {column}, which {self.keep} has dropped"
        for row, column in np.argwhere(kept & ~seen)[:1] if self.sees_all_kept else ():
            yield f"sees_all_kept is set, but the query at {queries[row]} does not see the key at {column}"

    def sampled_faults(self) -> Iterator[str]:
        """From the queries just past the cache's edge, and others far beyond it."""
        edge = min(self.keep.size if self.keep else 0, 2**18)
        far = np.geomspace(1, max(2**15, 2 * edge), SAMPLED_ROWS).astype(int)
        yield from self.broken_promises(edge + np.union1d(np.arange(SAMPLED_ROWS), far))

    def require_sound(self) -> None:
        if not self.is_built_in and (self.keep or self.sees_all_kept):
            _require_sound(self.pinned())


@functools.lru_cache(maxsize=64)
def _require_sound(rule: MaskRule) -> None:
    for fault in rule.sampled_faults():
        raise UserError(f"attention {rule.name} disagrees with its decorator: {fault}. Make them agree")


@dataclasses.dataclass(frozen=True)
class _Sees:
    """`rule.sees`, but equal for equal rules, so that they share compiled code."""

    rule: MaskRule

    def __call__(self, query: Int[Array, "..."], key: Int[Array, "..."]) -> Bool[Array, "..."]:
        return self.rule.sees(query, key)
