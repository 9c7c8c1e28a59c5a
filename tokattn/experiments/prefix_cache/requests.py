"""The cache that is tried, and the requests that are sent to it."""

from dataclasses import dataclass


@dataclass
class CacheSettings:
    block_tokens: int
    state_tokens: int
    min_tokens: int
    ttl_s: float


@dataclass(frozen=True)
class SecondRequest:
    """A prompt of `length` tokens is sent at each of the `earlier_s`, and then with some tokens changed."""

    length: int
    changed: range = range(0)
    earlier_s: tuple[float, ...] = (0.0,)  # seconds before
