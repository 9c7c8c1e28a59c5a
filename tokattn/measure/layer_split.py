"""One layer's prefill time, split into attention, its projections and the MLP, each timed by itself."""

import dataclasses
import functools
import math
from typing import Any

import jax
from flax import nnx

from tokattn.attention.dense import Dense
from tokattn.measure.bench import Bench
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.program import Program
from tokattn.measure.quantities import Row, Timing
from tokattn.measure.stages import AttentionAlone, random_inputs
from tokattn.measure.timing import Budget
from tokattn.model.transformer import Block
from tokattn.theory import costs

SEARCH_STEPS = 5
LINEAR_FROM_TOKENS = 2048  # a CPU's matmuls are at full speed by then, so longer ones need not be timed


def _apply_each(modules: list[Any], inputs: list[jax.Array]) -> list[jax.Array]:
    return [module(x) for module, x in zip(modules, inputs, strict=True)]


def _time(point: ModelPoint, bench: Bench, name: str, modules: list[Any], widths: list[int]) -> Timing:
    shapes = [
        jax.ShapeDtypeStruct((point.batch, point.context, width), point.config.dtype) for width in widths
    ]
    program = bench.keep((name, point.shape_key), lambda: Program(bench.device, _apply_each, modules, shapes))
    bench.require_room(program.peak_bytes)
    return bench.time(name, program.bind(modules, random_inputs(point, shapes)), program.has_run)


def attention_size(point: ModelPoint, bench: Bench) -> Row:
    alone = AttentionAlone(point, bench)
    bench.require_room(alone.peak_bytes)
    return alone.size()


def attention_times(point: ModelPoint, bench: Bench) -> dict[str, Timing]:
    """Empty for a variant that does not say what its attention alone is."""
    alone = AttentionAlone(point, bench)
    bench.require_room(alone.peak_bytes)
    return alone.time()


def matrix_times(point: ModelPoint, bench: Bench) -> dict[str, Timing]:
    """The MLP, and the attention's matrices if they are tokattn's own `Dense`."""
    counts = point.config.layer_counts
    alike = [spec for spec in counts if (spec.mixer, spec.config) == point.layer]
    spec = max(alike, key=counts.__getitem__)  # a model with experts may begin with a few plain MLPs
    block = bench.keep_last("block", point.model_key, lambda: Block(spec, nnx.Rngs(0)))
    inside = jax.tree.leaves(block.attention, lambda module: isinstance(module, Dense))
    matrices = [module for module in inside if isinstance(module, Dense)]
    times = {}
    if matrices:
        widths = [matrix.weight.shape[1] for matrix in matrices]
        times["projections"] = _time(point, bench, "projections", matrices, widths)
    times["mlp"] = _time(point, bench, "mlp", [block.mlp], [point.config.d_model])
    return times


def predicted_takeover(point: ModelPoint) -> int | None:
    """The shortest prompt in which attention has more FLOPs than the projections and the MLP together."""
    variant, own = point.layer
    config = own.changed(attention=(variant,), lends_kv=False)

    def is_minor(context: int) -> bool:
        flops = costs.forward_flops(config, 0, context)
        return flops is None or flops.attention <= flops.projections + flops.mlp

    # Doubling first, since a mask's pairs may have to be counted one by one.
    bound = next((2**power for power in range(1, 19) if not is_minor(2**power)), None)
    return bound and costs.largest(is_minor, bound) + 1


def measured_takeover(point: ModelPoint, bench: Bench, predicted: int) -> int | None:
    """Halves or doubles the length until attention's time passes the rest's, and interpolates between."""
    quick = dataclasses.replace(bench, budget=Budget(bench.budget.repeats, 0), earlier={})

    @functools.cache
    def matrices_s(context: int) -> float:
        times = matrix_times(dataclasses.replace(point, context=context), quick)
        return times["projections"].seconds + times["mlp"].seconds

    def log_ratio(context: int) -> float:
        timed = min(context, LINEAR_FROM_TOKENS) if bench.device.platform == "cpu" else context
        attention = attention_times(dataclasses.replace(point, context=context), quick)["attention"]
        return math.log(attention.seconds / (matrices_s(timed) * context / timed))

    context = max(predicted // 2, 1)
    ratio = log_ratio(context)
    for _ in range(SEARCH_STEPS):
        other = 2 * context if ratio < 0 else max(context // 2, 1)
        other_ratio = log_ratio(other)
        if (ratio < 0) != (other_ratio < 0):
            return round(context * (other / context) ** (ratio / (ratio - other_ratio)))
        context, ratio = other, other_ratio
    return None
