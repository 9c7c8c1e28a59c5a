"""Prefix matching, for the engine and the bill alike: cumulative hashes, and entries that expire."""

import hashlib
import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

KEY_BYTES = 16


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:KEY_BYTES]


def chain(root: bytes, blocks: Iterable[bytes]) -> list[bytes]:
    """`keys[n]` stands for the first n blocks. Each hashes the one before, so a change alters all after."""
    keys = [digest(root)]
    for block in blocks:
        keys.append(digest(keys[-1] + block))
    return keys


@dataclass(frozen=True, slots=True)
class Entry[Value]:
    value: Value
    used_s: float
    ttl_s: float
    nbytes: int = 0

    def is_live(self, now: float) -> bool:
        return now - self.used_s <= self.ttl_s


class Entries[Value]:
    """Entries by key, the least recently used first. An expired one stays until it is swept."""

    def __init__(self, max_bytes: float = math.inf) -> None:
        self.held: OrderedDict[bytes, Entry[Value]] = OrderedDict()
        self.max_bytes, self.nbytes = max_bytes, 0

    def is_live(self, key: bytes, now: float) -> bool:
        return key in self.held and self.held[key].is_live(now)

    def longest(self, keys: Sequence[bytes], lengths: Iterable[int], now: float) -> int:
        """The longest of those prefixes that has a live entry, or 0."""
        return next((n for n in sorted(lengths, reverse=True) if self.is_live(keys[n], now)), 0)

    def put(self, key: bytes, entry: Entry[Value]) -> None:
        self._drop(key)
        self.held[key] = entry
        self.nbytes += entry.nbytes
        while self.nbytes > self.max_bytes:
            self._drop(next(iter(self.held)))

    def renew(self, key: bytes, now: float) -> None:
        self.put(key, replace(self.held[key], used_s=now))

    def sweep(self, now: float) -> None:
        while self.held and not self.is_live(oldest := next(iter(self.held)), now):
            self._drop(oldest)

    def copy(self) -> "Entries[Value]":
        other = Entries[Value](self.max_bytes)
        other.held, other.nbytes = self.held.copy(), self.nbytes
        return other

    def _drop(self, key: bytes) -> None:
        if entry := self.held.pop(key, None):
            self.nbytes -= entry.nbytes
