"""Training as a sweep sees it: one step's cost, and a trainer for a point."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from tokattn.devices import memory
from tokattn.devices.device import Device
from tokattn.measure import programs, stages
from tokattn.measure.bench import Bench
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.program import Program
from tokattn.measure.quantities import Row, Size
from tokattn.model import training
from tokattn.model.data import Batch, Data
from tokattn.model.recipe import Recipe
from tokattn.model.sharding import place_weights
from tokattn.model.transformer import Transformer, abstract_model


def train_step(point: ModelPoint, device: Device) -> Program:
    """Forward, backward and AdamW, with a loss at every position."""
    tokens = jax.ShapeDtypeStruct((point.batch, point.context), jnp.int32)
    state = jax.eval_shape(lambda model: training.start(model, Recipe()), abstract_model(point.config))

    def step(batch: Batch, state: training.State) -> tuple[jax.Array, training.State]:
        loss, state = training.step(Recipe(), batch, state)
        return loss, place_weights(state)

    return Program(device, step, Batch(tokens, tokens), place_weights(state), carries=True)  # type: ignore[arg-type]


def compiled_columns(program: Program, bench: Bench) -> Row:
    return {"train": Size("compiled", program.peak_bytes), **stages.compile_time("train", program, bench)}


def measured_peak(program: Program, batch: Batch, state: training.State) -> int | None:
    held = memory.buffer_bytes((batch, state))
    rise = memory.rise(program.bind(batch, state), program.added_bytes)[1]
    return rise and held + rise


def measure_step(point: ModelPoint, bench: Bench, model: Transformer) -> Iterator[Row]:
    program = bench.keep(("train", point.shape_key), lambda: train_step(point, bench.device))
    yield compiled_columns(program, bench)
    bench.require_room(program.peak_bytes + memory.buffer_bytes(model))
    tokens = programs.prompt(point)[0]

    def inputs() -> tuple[Batch, training.State]:
        return jax.device_put(Batch(tokens, tokens[:, ::-1])), training.start(model, Recipe())

    if bench.first:  # on a state of its own, which reading the peak may use up
        yield {"train": Size("measured", measured_peak(program, *inputs()))}
    yield {"train_step": bench.time("train_step", program.bind(*inputs()), program.has_run)}


def trainer(point: ModelPoint, bench: Bench, data: Data, recipe: Recipe) -> training.Trainer:
    held = memory.whole_bytes(abstract_model(point.config))
    bench.require_room(held + 12 * held // point.config.item_bytes)  # float32 weights and two moments
    model = stages.weights(point, bench)
    run = training.Trainer(model, data, recipe, point.batch, point.context, point.seed)
    bench.require_room(held + run.step_bytes())
    return run
