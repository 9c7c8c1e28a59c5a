"""One layer's store of per-token vectors, updated in place.

Position p lives in slot p until a bounded store is full. From then on the slots after `keep.first` form a
ring. A slot's position follows from the sequence's length, so the store holds nothing but the vectors.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from tokattn.attention.heads import by_head
from tokattn.attention.mask import EMPTY, Keep
from tokattn.attention.positions import Span
from tokattn.attention.storage import Codec


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TokenStore:
    # Batch and head share one axis. With two, XLA copies the whole store to write one token.
    arrays: tuple[Shaped[Array, "BK S _"], ...]
    codec: Codec = field(metadata={"static": True})
    heads: int = field(metadata={"static": True})
    ring: Keep | None = field(default=None, metadata={"static": True})
    stride: int = field(default=1, metadata={"static": True})  # tokens to a slot: more, for blocks' summaries

    @classmethod
    def empty(
        cls, batch: int, capacity: int, heads: int, codec: Codec, keep: Keep | None = None, stride: int = 1
    ) -> Self:
        ring = keep if keep and keep.size < capacity else None
        slots = ring.size if ring else -(-capacity // stride)
        return cls(codec.zeros(batch * heads, slots), codec, heads, ring, stride)

    @classmethod
    def of(cls, vectors: Float[Array, "B T K H"]) -> Self:
        """These vectors and no others, as they are."""
        return cls((by_head(vectors),), Codec(vectors.dtype.name, vectors.shape[-1]), vectors.shape[2])

    @property
    def slots(self) -> int:
        return self.arrays[0].shape[-2]

    def positions(self, length: Int[Array, "B"]) -> Int[Array, "B S"]:
        """The position that each slot holds when the sequence is `length` long."""
        slot, length = jnp.arange(self.slots), length[:, None]
        held = slot
        if self.ring:
            laps = (length - 1 - slot) // self.ring.last
            held = jnp.where(slot < self.ring.first, slot, slot + laps * self.ring.last)
        return jnp.where(slot < length, held, EMPTY)

    def rows(self, dtype: jnp.dtype) -> Float[Array, "BK S H"]:
        return self.codec.decode(self.arrays, dtype)

    def read(self, dtype: jnp.dtype, slots: int | None = None) -> Float[Array, "B S K H"]:
        """All of it, or its first `slots`."""
        rows = self.codec.decode(tuple(array[:, :slots] for array in self.arrays), dtype)
        return rows.reshape(-1, self.heads, *rows.shape[1:]).swapaxes(1, 2)

    def take(
        self, blocks: Int[Array, "count"], size: int, dtype: jnp.dtype
    ) -> tuple[Float[Array, "S H"], Int[Array, "S"]]:
        """Blocks of one head's row, as under `vmap`, and their positions. No other slot is read."""
        firsts, length = blocks * size, min(size, self.slots)
        starts = jnp.minimum(firsts, self.slots - length)  # a last block that is short slides back to fit
        fetch = jax.vmap(lambda array, start: jax.lax.dynamic_slice_in_dim(array, start, length), (None, 0))
        vectors = self.codec.decode(tuple(fetch(array, starts) for array in self.arrays), dtype)
        slots = starts[:, None] + jnp.arange(length)
        return vectors.reshape(slots.size, -1), jnp.where(slots >= firsts[:, None], slots, EMPTY).ravel()

    def written(self, new: Float[Array, "B T K H"], span: Span) -> Self:
        write = self._write_one if span.width == 1 else self._write_many
        pairs = zip(self.arrays, self.codec.encode(by_head(new)), strict=True)
        return dataclasses.replace(self, arrays=tuple(write(old, fresh, span) for old, fresh in pairs))

    def starting_with(self, rows: Float[Array, "BK T H"]) -> Self:
        pairs = zip(self.arrays, self.codec.encode(rows[:, : self.slots]), strict=True)
        return dataclasses.replace(
            self, arrays=tuple(old.at[:, : new.shape[1]].set(new) for old, new in pairs)
        )

    def extend(
        self, new: Float[Array, "B T K H"], span: Span
    ) -> tuple[Float[Array, "B S K H"], Int[Array, "#B S"], Self]:
        """Store `new`. Returns all that its queries may see, those tokens' positions, and the new store."""
        store = self.written(new, span)
        if span.fresh:
            return self.codec.rounded(new), span.positions, store
        if self.ring and span.width > 1:
            # The ring has just dropped tokens that this call's first queries still need.
            both = jnp.concatenate([self.read(new.dtype), self.codec.rounded(new)], 1)
            return both, jnp.concatenate([self.positions(span.start), span.positions], 1), store
        return store.read(new.dtype), store.positions(span.stop), store

    def _write_one(
        self, old: Shaped[Array, "BK S H"], new: Shaped[Array, "BK 1 H"], span: Span
    ) -> Shaped[Array, "BK S H"]:
        slot = span.start
        if self.ring:
            first, last = self.ring.first, self.ring.last
            slot = jnp.where(slot < first, slot, first + (slot - first) % last)
        if len(slot) == 1:  # older XLA copies a 16-bit store to float32 and back for a scatter
            return jax.lax.dynamic_update_slice_in_dim(old, new, slot[0], 1)
        return old.at[jnp.arange(len(old)), slot.repeat(self.heads)].set(new[:, 0], unique_indices=True)

    def _write_many(
        self, old: Shaped[Array, "BK S H"], new: Shaped[Array, "BK T H"], span: Span
    ) -> Shaped[Array, "BK S H"]:
        if span.fresh and span.width <= old.shape[1]:  # padding lands in slots that count as empty
            return jax.lax.dynamic_update_slice_in_dim(old, new, 0, 1)
        # Each slot fetches its own token, so a prompt that laps the ring has no colliding writes.
        offset = self.positions(span.stop) - span.start[:, None]
        is_new = ((offset >= 0) & (offset < span.count[:, None])).repeat(self.heads, 0)
        fetched = jnp.take_along_axis(new, offset.repeat(self.heads, 0)[..., None], 1, mode="clip")
        return jnp.where(is_new[..., None], fetched, old)
