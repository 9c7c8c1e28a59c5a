"""The formats that weights are stored in, with their scales."""

import dataclasses
from dataclasses import dataclass

from tokattn.theory.layers import Matrix

WHOLE = 2**40  # a block that spans its matrix's side


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    block: tuple[int, int]  # the rows and columns that share a scale
    scale_bits: float  # with any zero point
    arithmetic: str | None = None  # the narrow type that its matmuls can run in; None if it is widened first
    matrix_bits: int = 0  # a second scale, for the whole matrix
    column_bits: int = 0  # GPTQ names each column's group

    def nbytes(self, matrix: Matrix) -> int:
        """Of one matrix, or one expert's."""
        rows, columns = matrix.rows, matrix.columns
        blocks = -(-rows // self.block[0]) * -(-columns // self.block[1])
        scales = blocks * self.scale_bits + self.matrix_bits + columns * self.column_bits
        return round((rows * columns * self.bits + scales) / 8)

    def weights_only(self) -> "Format":
        return dataclasses.replace(self, arithmetic=None)


FP8 = Format("fp8", 8, (128, 128), 32, "fp8")
MXFP8 = Format("mxfp8", 8, (1, 32), 8, "fp8")
INT8 = Format("int8", 8, (1, WHOLE), 16, "int8")
INT4 = Format("int4", 4, (1, 128), 16 + 4)
MXFP4 = Format("mxfp4", 4, (1, 32), 8, "fp4")
NVFP4 = Format("nvfp4", 4, (1, 16), 8, "fp4", matrix_bits=32)
FORMATS = {one.name: one for one in (FP8, INT8, INT4, MXFP4, NVFP4)}
WEIGHT_FORMATS = ("native", *FORMATS)
ARITHMETIC = ("fp8", "int8", "fp4")

# Small matrices that steer the rest. Tools leave these, the tables and the head alone, unless told otherwise.
USUALLY_PLAIN = (
    *("embedding", "head", "mlp.router", "mlp.shared_gate", "attention.index_shares"),
    *("attention.compressor", "attention.index_compressor", "streams", "layer_inputs.table"),
)
ByMatrix = tuple[tuple[str, Format], ...]


@dataclass(frozen=True, repr=False)
class Quantization:
    """How a checkpoint stores each matrix. One that is not listed is in the model's dtype."""

    method: str
    layers: tuple[ByMatrix, ...] = ()  # repeated down the layers
    outer: ByMatrix = ()
    unknown: str | None = None  # why its bytes cannot be counted
    cache: str | None = None  # the cache dtype that it was calibrated for

    def __repr__(self) -> str:
        return repr(self.method)
