"""The tensors in a checkpoint's safetensors files, read a piece at a time."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt8
from safetensors import safe_open

from tokattn.errors import Unsupported, UserError
from tokattn.model.hub_formats import PREFIX

FLOATS = ("F64", "F32", "BF16", "F16")
PIECE_ENTRIES = 2**21
FP4_VALUES = np.arange(16, dtype=np.uint8).view(jnp.float4_e2m1fn).astype(np.float32)


def from_mxfp4(
    blocks: UInt8[np.ndarray, "O G 16"], scales: UInt8[np.ndarray, "O G"]
) -> Float[np.ndarray, "I O"]:
    """A byte holds two values, the first in its low half. A scale is a power of two, counted from 127."""
    values = FP4_VALUES[np.stack([blocks & 15, blocks >> 4], -1)]
    return np.ldexp(values, scales[..., None, None].astype(np.int32) - 127).reshape(len(blocks), -1).T


class TensorFiles:
    """A file is opened anew for each piece, since its pages count as memory for as long as it is open."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._stored: dict[str, tuple[Path, str, list[int], str]] = {}
        for path in files:
            with safe_open(path, "numpy") as file:
                for key in file.offset_keys():
                    tensor = file.get_slice(key)
                    self._stored[PREFIX.sub("", key)] = (path, key, tensor.get_shape(), tensor.get_dtype())
        self.unread = set(self._stored)

    def __contains__(self, name: str) -> bool:
        return name in self._stored or f"{name}_blocks" in self._stored

    def _shape(self, name: str) -> list[int]:
        if name not in self._stored:
            raise UserError(f"the checkpoint lacks the tensor {name}, which its config needs")
        return self._stored[name][2]

    def _rows(self, name: str, start: int, stop: int, dtypes: Sequence[str] = FLOATS) -> np.ndarray:
        path, key, _, dtype = self._stored[name]
        if dtype not in dtypes:
            raise Unsupported(
                f"{key} is stored as {dtype}, which the engine does not read: use unquantised weights"
            )
        self.unread.discard(name)
        with safe_open(path, "numpy") as file:
            return file.get_slice(key)[start:stop]

    def in_pieces(self, name: str) -> Iterator[np.ndarray]:
        rows, *rest = self._shape(name)
        step = max(PIECE_ENTRIES // max(math.prod(rest), 1), 1)
        for start in range(0, rows, step):
            yield self._rows(name, start, min(start + step, rows))

    def read(self, name: str, index: int | None, count: int) -> np.ndarray:
        """All of a tensor, or one of a stack of `count`."""
        if index is None:
            return self._rows(name, 0, self._shape(name)[0])
        is_packed = name not in self._stored
        names = [f"{name}_blocks", f"{name}_scales"] if is_packed else [name]
        if any(self._shape(one)[0] != count for one in names):
            raise UserError(f"{name} does not hold the {count} experts that config.json implies")
        parts = [self._rows(one, index, index + 1, ["U8"] if is_packed else FLOATS)[0] for one in names]
        return from_mxfp4(*parts) if is_packed else parts[0]
