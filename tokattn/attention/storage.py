"""How a cache stores a vector: as it is, or encoded in fewer bits."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from tokattn.attention.part import Part
from tokattn.devices.memory import whole_bytes
from tokattn.errors import UserError
from tokattn.theory.blocks import INT4_GROUP, int4_groups, vector_bytes

Encoded = tuple[Shaped[Array, "*B _"], ...]


class Storage(Part):
    kind = "storage"
    inputs = ("vectors",)


def int8(vectors: Float[Array, "*B H"]) -> Encoded:
    scales = jnp.maximum(jnp.abs(vectors).max(-1, keepdims=True), 1e-30) / 127
    return jnp.round(vectors / scales).astype(jnp.int8), scales


def fp8(vectors: Float[Array, "*B H"]) -> Encoded:
    """E4M3 with no scale, as servers store it by default. It has no infinity, so large values are clipped."""
    largest = float(jnp.finfo(jnp.float8_e4m3fn).max)
    return (jnp.clip(vectors, -largest, largest).astype(jnp.float8_e4m3fn),)


def _in_groups(x: Shaped[Array, "*B H"]) -> Shaped[Array, "*B groups group"]:
    padding = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % INT4_GROUP)]
    return jnp.pad(x, padding, mode="edge").reshape(*x.shape[:-1], int4_groups(x.shape[-1]), INT4_GROUP)


def int4(vectors: Float[Array, "*B H"]) -> Encoded:
    """Sixteen levels across each group's own range, two to a byte."""
    groups = _in_groups(vectors)
    lowest = groups.min(-1).astype(jnp.bfloat16)
    step = (jnp.maximum(groups.max(-1) - lowest, 1e-30) / 15).astype(jnp.bfloat16)
    levels = jnp.clip(jnp.round((groups - lowest[..., None]) / step[..., None]), 0, 15)
    pairs = levels.astype(jnp.uint8).reshape(*vectors.shape[:-1], -1, 2)[..., : -(-vectors.shape[-1] // 2), :]
    return pairs[..., 0] | pairs[..., 1] << 4, lowest, step


def _from_int4(packed: Array, lowest: Array, step: Array, size: int) -> Float[Array, "*B H"]:
    levels = jnp.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)
    groups = _in_groups(levels).astype(jnp.float32) * step[..., None] + lowest[..., None]
    return groups.reshape(*packed.shape[:-1], -1)[..., :size]


NARROW = {
    "int8": Storage.of(int8, decode=lambda levels, scales: levels * scales),
    "fp8": Storage.of(fp8, decode=lambda values: values),
    "int4": Storage.of(int4, decode=_from_int4),
}


@dataclass(frozen=True)
class Codec:
    """Vectors of one size, in a `cache_dtype` or a researcher's own storage."""

    form: str | Storage
    size: int

    @property
    def storage(self) -> Storage | None:
        return NARROW.get(self.form) if isinstance(self.form, str) else self.form

    @property
    def nbytes(self) -> int:
        """Of one vector."""
        if isinstance(self.form, str):
            return vector_bytes(self.size, self.form)
        return whole_bytes(jax.eval_shape(lambda: self.zeros(1, 1)))

    def encode(self, vectors: Float[Array, "*B H"]) -> Encoded:
        if (storage := self.storage) is None:
            return (vectors.astype(str(self.form)),)
        arrays = storage.call(vectors.astype(jnp.float32))
        arrays = tuple(arrays) if isinstance(arrays, tuple | list) else (arrays,)
        if any(jnp.shape(array)[:-1] != vectors.shape[:-1] for array in arrays):
            raise UserError(
                f"attention {storage.name} may change only the last axis of its vectors: use keepdims=True"
            )
        return arrays

    def decode(self, arrays: Encoded, dtype: jnp.dtype) -> Float[Array, "*B H"]:
        if (storage := self.storage) is None:
            return arrays[0].astype(dtype)
        vectors = storage.call(*arrays, helper="decode", size=self.size)
        storage.require_shape(vectors, (*arrays[0].shape[:-1], self.size), "whole vectors from decode")
        return vectors.astype(dtype)

    def zeros(self, rows: int, slots: int) -> Encoded:
        shapes = jax.eval_shape(lambda: self.encode(jnp.zeros((rows, slots, self.size))))
        return tuple(jnp.zeros(one.shape, one.dtype) for one in shapes)

    def rounded(self, vectors: Float[Array, "*B H"]) -> Float[Array, "*B H"]:
        """As they would be read back, so that a pass without a cache has the logits of one with it."""
        return vectors if self.form in (vectors.dtype.name, "float32") else _rounded(self, vectors)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _rounded(codec: Codec, vectors: Array) -> Array:
    # Without the barrier, XLA may drop a conversion there and back.
    return codec.decode(jax.lax.optimization_barrier(codec.encode(vectors)), vectors.dtype)


@_rounded.defjvp
def _straight_through(codec: Codec, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _rounded(codec, *primals), tangents[0]
