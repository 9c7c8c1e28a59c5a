"""The engine's prefix cache: prompts' keys and values, kept on the device between calls to `generate`."""

import copy
import itertools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tokattn.errors import UserError, require_count
from tokattn.model.generation import append
from tokattn.model.transformer import Cache, Transformer
from tokattn.prompt_cache import layout
from tokattn.prompt_cache.prefixes import Entries, Entry, chain

STATE = b"state"  # after a prefix's key, it names the recurrent state at that point
_serials: dict[int, int] = {}
_counter = itertools.count()


class Reuse(NamedTuple):
    """What happened to one prompt."""

    prompt_tokens: int
    read_tokens: int
    written_tokens: int


def _serial(weight: Any) -> int:
    """A number for one buffer, never used again. Hashing its bytes would cost more than a hit saves."""
    if not isinstance(weight, jax.Array):
        raise UserError("a prefix cache needs weights that cannot change in place: jax.device_put the model")
    if id(weight) not in _serials:
        _serials[id(weight)] = next(_counter)
        weakref.finalize(weight, _serials.pop, id(weight))
    return _serials[id(weight)]


def _entry_bytes(arrays: Sequence[Array]) -> int:
    return sum(array.on_device_size_in_bytes() for array in arrays)


class PrefixCache:
    """Pass one to `generate` as `prefix_cache`. Afterwards `last` says what each prompt read and wrote.

    A prefix is reused in whole blocks of `block_tokens`. Recurrent state cannot be cut into blocks, so it is
    saved every `state_tokens` and at a prompt's last block, and a read ends at one of those points.
    """

    def __init__(
        self,
        max_bytes: float = 2**30,
        ttl_s: float = 300,
        min_tokens: int = 16,
        block_tokens: int = 16,
        state_tokens: int = 256,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        require_count(block_tokens=block_tokens, state_tokens=state_tokens)
        require_count(0, min_tokens=min_tokens)
        if not (max_bytes > 0 and ttl_s > 0):
            raise UserError(f"max_bytes={max_bytes} and ttl_s={ttl_s} must be above 0")
        self.ttl_s, self.min_tokens, self.clock = ttl_s, min_tokens, clock
        self._size, self._blocks_a_state = block_tokens, -(-state_tokens // block_tokens)
        self._entries = Entries[list[Array]](max_bytes)
        self._settings: dict[Any, int] = {}
        self.last: list[Reuse] = []

    @property
    def nbytes(self) -> int:
        return self._entries.nbytes

    def copy(self) -> "PrefixCache":
        """A cache that starts with the same entries, in the same buffers, and goes its own way."""
        other = copy.copy(self)
        other._entries = self._entries.copy()
        return other

    def prefill(
        self, model: Transformer, prompts: Sequence[Int[np.ndarray, "T"]], capacity: int
    ) -> tuple[Float[Array, "B V"], Cache]:
        """Rows run one after another, since each has its own hit, and may read what the last one wrote."""
        layout.require_supported(model.config, capacity)
        weights, structure = jax.tree.flatten(model)
        settings = (structure, model.config, jax.config.jax_default_matmul_precision)
        root = repr([self._settings.setdefault(settings, len(self._settings)), *map(_serial, weights)])
        rows = [self._row(model, root.encode(), prompt, capacity) for prompt in prompts]
        logits, caches, self.last = (list(column) for column in zip(*rows, strict=True))
        return jnp.concatenate(logits), layout.for_decoding(model.config, caches)

    def _row(
        self, model: Transformer, root: bytes, prompt: Int[np.ndarray, "T"], capacity: int
    ) -> tuple[Float[Array, "1 V"], Cache, Reuse]:
        now, size, held = self.clock(), self._size, self._entries.held
        self._entries.sweep(now)
        blocks = len(prompt) // size if len(prompt) // size * size >= self.min_tokens else 0
        readable = min(blocks, (len(prompt) - 1) // size)  # the last token always runs, for its logits
        keys = chain(root, (prompt[at : at + size].tobytes() for at in range(0, blocks * size, size)))
        recurrent = layout.is_recurrent(model.config, capacity)
        cache = layout.empty(model, capacity)
        if hit := self._hit(keys[: readable + 1], recurrent, now):
            state = held[keys[hit] + STATE].value if recurrent else []
            cache = layout.restore(cache, [held[key].value for key in keys[1 : hit + 1]], size, state)

        done, states, width = hit * size, {}, layout.least_width(cache)
        for end in range(hit + 1, blocks + 1):
            if recurrent and (end >= readable or end % self._blocks_a_state == 0):
                logits, cache = append(model, prompt[None, done : end * size], cache, width)
                done, states[end] = end * size, layout.snapshot(cache)
        if done < len(prompt):
            logits, cache = append(model, prompt[None, done:], cache, width)
        kept = self._keep(keys, cache, states, now)
        return logits, cache, Reuse(len(prompt), hit * size, max(kept - hit, 0) * size)

    def _hit(self, keys: list[bytes], recurrent: bool, now: float) -> int:
        """How many blocks can be read. Tails are evicted first, so all before a live block are live too."""
        ends = [key + STATE for key in keys] if recurrent else keys
        hit = self._entries.longest(ends, range(1, len(keys)), now)
        return hit if hit * self._size >= self.min_tokens else 0

    def _keep(self, keys: list[bytes], cache: Cache, states: dict[int, layout.State], now: float) -> int:
        """Stores or renews as much of the prompt's start as the budget holds. Gives that many blocks."""
        entries, total, kept = self._entries, 0, 0
        chosen: dict[bytes, list[Array]] = {}
        for end, key in enumerate(keys[1:], 1):
            found = {name: entries.held[name].value for name in (key, key + STATE) if name in entries.held}
            if key not in found:
                found = {key: layout.block(cache, (end - 1) * self._size, self._size)}
            if end in states:
                found[key + STATE] = states[end]
            total += sum(map(_entry_bytes, found.values()))
            if total > entries.max_bytes:
                break
            chosen |= found
            kept = end if key + STATE in found or not states else kept
        # From the tail back: each entry is then newer than all that depend on it, and is evicted after them.
        for name, arrays in reversed(chosen.items()):
            entries.put(name, Entry(arrays, now, self.ttl_s, _entry_bytes(arrays)))
        return kept
