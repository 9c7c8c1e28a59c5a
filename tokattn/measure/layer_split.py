"""One layer's prefill time, split into attention, its projections and the MLP, each timed by itself."""

import dataclasses
import functools
import math
from typing import Any

import jax
from flax import nnx

from tokattn.attention.dense import Dense
from tokattn.measure import timing
from tokattn.measure.point import Conditions, Point, Row
from tokattn.measure.program import Program
from tokattn.measure.stages import AttentionAlone, compiled, random_inputs
from tokattn.model.transformer import Block
from tokattn.theory import costs

SEARCH_STEPS = 5
LINEAR_FROM_TOKENS = 2048  # a CPU's matmuls are at full speed by then, so longer ones need not be timed


@functools.lru_cache(maxsize=1)
def _block(config: Any, variant: Any) -> Block:
    return Block(config, variant, nnx.Rngs(0))


def _modules(point: Point, part: str) -> tuple[list[Any], list[jax.ShapeDtypeStruct]]:
    """The MLP or the attention's matrices, and the shape of each one's input."""
    block = _block(point.config, point.variant)
    inside = jax.tree.leaves(block.attention, lambda module: isinstance(module, Dense))
    matrices = [(module, module.weight.shape[1]) for module in inside if isinstance(module, Dense)]
    parts = [(block.mlp, point.config.d_model)] if part == "mlp" else matrices
    shapes = [(point.batch, point.context, width) for _, width in parts]
    return [module for module, _ in parts], [
        jax.ShapeDtypeStruct(shape, point.config.dtype) for shape in shapes
    ]


def _program(point: Point, part: str) -> Program:
    return Program(
        lambda modules, xs: [m(x) for m, x in zip(modules, xs, strict=True)], *_modules(point, part)
    )


def attention_times(point: Point, conditions: Conditions) -> Row:
    """Empty for a variant that does not say what its attention alone is."""
    alone = compiled(AttentionAlone, point)
    conditions.require_room(alone.peak_bytes)
    return alone.run(conditions.budget)


def matrix_times(point: Point, conditions: Conditions) -> Row:
    row: Row = {}
    for part in ("projections", "mlp"):
        modules, shapes = _modules(point, part)
        if modules:
            program = compiled(_program, point, part)
            conditions.require_room(program.peak_bytes)
            row |= program.time(part, program.bind(modules, random_inputs(point, shapes)), conditions.budget)
    return row


def predicted_takeover(point: Point) -> int | None:
    """The shortest prompt in which attention has more FLOPs than the projections and the MLP together."""
    config = dataclasses.replace(point.config, attention=(point.variant,))

    def is_minor(context: int) -> bool:
        flops = costs.forward_flops(config, 0, context)
        return flops is None or flops.attention <= flops.projections + flops.mlp

    # Doubling first, since a mask's pairs may have to be counted one by one.
    bound = next((2**power for power in range(1, 19) if not is_minor(2**power)), None)
    return bound and costs.largest(is_minor, bound) + 1


def measured_takeover(point: Point, conditions: Conditions, predicted: int) -> int | None:
    """Halves or doubles the length until attention's time passes the rest's, and interpolates between."""
    quick = dataclasses.replace(conditions, budget=timing.Budget(conditions.budget.repeats, 0))

    @functools.cache
    def matrices_s(context: int) -> float:
        row = matrix_times(dataclasses.replace(point, context=context, batch=1), quick)
        return row["projections_s"] + row["mlp_s"]

    def log_ratio(context: int) -> float:
        timed = min(context, LINEAR_FROM_TOKENS) if conditions.device.platform == "cpu" else context
        row = attention_times(dataclasses.replace(point, context=context, batch=1), quick)
        return math.log(row["attention_s"] / (matrices_s(timed) * context / timed))

    context = max(predicted // 2, 1)
    ratio = log_ratio(context)
    for _ in range(SEARCH_STEPS):
        other = 2 * context if ratio < 0 else max(context // 2, 1)
        other_ratio = log_ratio(other)
        if (ratio < 0) != (other_ratio < 0):
            return round(context * (other / context) ** (ratio / (ratio - other_ratio)))
        context, ratio = other, other_ratio
    return None
