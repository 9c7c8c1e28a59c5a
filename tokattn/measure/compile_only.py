"""A point's programs, compiled for a GPU that is not here. Nothing runs, so nothing is timed or measured."""

import math
from collections.abc import Iterator
from typing import Any

import jax

from tokattn.devices import memory
from tokattn.measure import inference, stages
from tokattn.measure.bench import Bench
from tokattn.measure.model_point import ModelPoint, kernel_label
from tokattn.measure.program import Program
from tokattn.measure.quantities import Row, Size
from tokattn.model.sharding import place_weights
from tokattn.model.transformer import abstract_model


def shard_bytes(shapes: Any) -> int:
    """What one device would hold of them."""
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)


def auto_kernel(point: ModelPoint) -> str:
    if point.mesh.sequence > 1:
        return point.axes["kernel"]  # a ring has one form
    return kernel_label(point.config.changed(kernel="auto"), point.context, point.chip)


def fits(bench: Bench, *programs: Program) -> Row:
    return {"fits": all(program.peak_bytes <= bench.device.memory_bytes for program in programs)}


def whole_model(point: ModelPoint, bench: Bench) -> Iterator[Row]:
    """The programs that `inference` would run. It fits if all of them do."""
    yield inference.formulas(point) | {"auto_kernel": auto_kernel(point)}
    inference.require_mesh_form(point)
    with point.mesh.entered(bench.device):
        if point.mesh.devices == 1:
            yield stages.AttentionAlone(point, bench).columns
        prefill = stages.Prefill(point, bench)
        _, cache = prefill.program.outputs
        layers = cache and cache.layers
        yield prefill.columns | {"kv": Size("compiled", memory.whole_bytes(layers))}
        decoding = stages.Decode(point, bench)
        yield decoding.columns
        programs = [prefill.program, decoding.program]
        if point.mesh.devices > 1:
            weights = place_weights(abstract_model(point.config))
            yield inference.mesh_columns(point, shard_bytes(weights), shard_bytes(layers), *programs)
        if point.training:
            from tokattn.measure import training  # Optax is slow to import

            programs.append(training.train_step(point, bench.device))
            yield training.compiled_columns(programs[-1], bench)
    yield fits(bench, *programs)
