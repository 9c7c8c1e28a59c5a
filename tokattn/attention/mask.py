"""Which keys a query sees."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxtyping import Array, Bool, Int

from tokattn.errors import require_count

# The position of a slot that holds nothing. It lies in every query's future, so causality hides it.
EMPTY = 2**30
# Finite, so that a padding row that sees no key gives numbers and not NaN.
HIDDEN = -1e30

Sees = Callable[[Int[Array, "..."], Int[Array, "..."]], Bool[Array, "..."]]


@dataclass(frozen=True)
class Keep:
    """A bounded cache: the `first` tokens of the sequence and the `last` ones, counting the query's own."""

    last: int
    first: int = 0
    renumbered: bool = False  # positions are counted within the cache, not within the text

    def __post_init__(self) -> None:
        require_count(window=self.last)
        require_count(0, first=self.first)

    @property
    def size(self) -> int:
        return self.first + self.last

    @property
    def moves_sinks(self) -> bool:
        return self.renumbered and self.first > 0

    def covers(self, query: Int[Array, "..."], key: Int[Array, "..."]) -> Bool[Array, "..."]:
        return (key < self.first) | (query - key < self.last)


@dataclass(frozen=True)
class Mask:
    """A causal mask. `keep` bounds how far back it looks; `sees`, if given, picks among those keys."""

    keep: Keep | None = None
    sees: Sees | None = None

    def __call__(self, query: Int[Array, "..."], key: Int[Array, "..."]) -> Bool[Array, "..."]:
        seen = key <= query
        if self.keep:
            seen = seen & self.keep.covers(query, key)
        return seen & self.sees(query, key) if self.sees else seen

    @property
    def is_band(self) -> bool:
        """Plain causal attention or a plain window, which fused kernels know by name."""
        return self.sees is None and not (self.keep and self.keep.first)
