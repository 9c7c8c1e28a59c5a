"""The device mesh: sequences over `data`, heads and matrices over `tensor`, and tokens over `sequence`."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.sharding import AxisType, PartitionSpec
from jaxtyping import Array, Shaped

from tokattn.errors import Unsupported, require_count

AXES = ("data", "tensor", "sequence")
Axis = str | tuple[str, ...] | None


def mesh(data: int = 1, tensor: int = 1, sequence: int = 1) -> AbstractContextManager[Any]:
    """Models that are loaded and run inside this `with` block are spread over that many devices."""
    require_count(data=data, tensor=tensor, sequence=sequence)
    if (needed := data * tensor * sequence) > jax.device_count():
        raise Unsupported(f"the mesh needs {needed} devices, and there are {jax.device_count()}")
    return over(jax.devices()[:needed], (data, tensor, sequence))


def over(devices: Sequence[Any], shape: tuple[int, int, int]) -> AbstractContextManager[Any]:
    return jax.set_mesh(jax.make_mesh(shape, AXES, (AxisType.Auto,) * 3, devices=devices))


def size(axis: Axis = AXES) -> int:
    """How many ways the current mesh splits over these axes. Within one device's share, 1."""
    current = jax.sharding.get_abstract_mesh()
    names = (axis,) if isinstance(axis, str) else axis or ()
    return math.prod(current.shape[name] for name in names if name in current.auto_axes)


def spec(shape: tuple[int, ...], *axes: Axis) -> PartitionSpec:
    """A dimension that its mesh axis does not divide stays whole on every device."""
    return PartitionSpec(
        *(axis if n % size(axis) == 0 else None for n, axis in zip(shape, axes, strict=False))
    )


def split(x: Shaped[Array, "..."] | jax.ShapeDtypeStruct, *axes: Axis) -> Any:
    """Lays an array, or a shape that stands for one, over the current mesh."""
    if size() == 1:
        return x
    if isinstance(x, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=spec(x.shape, *axes))
    return jax.lax.with_sharding_constraint(x, spec(x.shape, *axes))
