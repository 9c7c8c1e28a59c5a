"""The pieces from which variants state their costs. All are for one layer and one sequence."""

import math
from collections.abc import Callable

from tokattn.theory.config import ITEM_BYTES, ModelConfig
from tokattn.theory.layers import Matrices, Matrix, total_size

SCORE_BYTES = 4  # softmax runs in float32 whatever the model's dtype
SCALE_BYTES = 4  # an int8 vector's float32 scale, or an int4 group's 16-bit step and lowest value
INT4_GROUP = 32  # entries that share a step


def int4_groups(size: int) -> int:
    return -(-size // INT4_GROUP)


def vector_bytes(size: int, dtype: str) -> int:
    """One cached vector."""
    narrow = {
        "int8": size + SCALE_BYTES,
        "fp8": size,
        "int4": -(-size // 2) + int4_groups(size) * SCALE_BYTES,
    }
    return narrow[dtype] if dtype in narrow else size * ITEM_BYTES[dtype]


def projections(config: ModelConfig) -> Matrices:
    """The standard layer's matrices."""
    width, heads, details = config.d_model, config.heads, config.details
    found = {"q": Matrix(heads * config.head_dim, width)}
    if details.kv_from is None:
        found["k"] = Matrix(config.kv_heads * config.head_dim, width)
        if not details.keys_as_values:
            found["v"] = Matrix(config.kv_heads * config.value_dim, width)
    if details.gate_dim:
        found["gate"] = Matrix(heads * details.gate_dim, width)
    return found | {"out": Matrix(width, heads * config.value_dim)}


def projection_params(config: ModelConfig) -> int:
    matrices = projections(config)
    vectors = (
        config.qkv_bias * sum(matrix.rows for name, matrix in matrices.items() if name != "out")
        + config.out_bias * config.d_model
        + config.qk_norm * (1 + ("k" in matrices)) * config.head_dim
        + config.extras.wide_qk_norm * (config.heads + config.kv_heads) * config.head_dim
        + config.extras.sink_logits * config.heads
    )
    return total_size(matrices) + vectors


def causal_pairs(start: int, stop: int, reach: int | None = None) -> int:
    """Query-key pairs of the queries at start..stop-1, if each sees at most `reach` keys."""

    def before(position: int) -> int:
        growing = position if reach is None else min(position, reach)
        return growing * (growing + 1) // 2 + (position - growing) * growing

    return before(stop) - before(start)


def quadratic_sum(term: Callable[[int], int], values: range) -> int:
    """The exact sum of a term that is a polynomial of degree 2 or less over `values`, from three of them."""
    if len(values) < 3:
        return sum(map(term, values))
    first, second, third = map(term, values[:3])
    # Newton's forward differences, which end here because the third difference is zero.
    slope = second - first
    curve = third - 2 * second + first
    return len(values) * first + math.comb(len(values), 2) * slope + math.comb(len(values), 3) * curve


def summed_causal_pairs(lengths: range, reach: int | None = None) -> int:
    """The pairs of a prompt of each of these lengths, summed."""
    growing = len(lengths) if reach is None else max(reach - lengths.start, 0)
    parts = lengths[:growing], lengths[growing:]
    return sum(quadratic_sum(lambda length: causal_pairs(0, length, reach), part) for part in parts)


def pair_flops(heads: int, key_dim: int, value_dim: int) -> int:
    """A dot product for the score, and a multiply-add of the value."""
    return 2 * heads * (key_dim + value_dim)
