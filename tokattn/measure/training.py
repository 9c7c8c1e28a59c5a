"""Training as a sweep sees it: one step's cost, and a trainer for a point."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from tokattn.devices import memory
from tokattn.measure import stages, timing
from tokattn.measure.point import Conditions, Point, Row
from tokattn.measure.program import Program
from tokattn.model import training
from tokattn.model.data import Batch, Data
from tokattn.model.recipe import Recipe
from tokattn.model.sharding import place_weights
from tokattn.model.transformer import Transformer, abstract_model


class TrainStep:
    """Forward, backward and AdamW, with a loss at every position."""

    def __init__(self, point: Point) -> None:
        self.point = point
        tokens = jax.ShapeDtypeStruct((point.batch, point.context), jnp.int32)
        state = jax.eval_shape(lambda model: training.start(model, Recipe()), abstract_model(point.config))

        def step(batch: Batch, state: training.State) -> tuple[jax.Array, training.State]:
            loss, state = training.step(Recipe(), batch, state)
            return loss, place_weights(state)

        self.program = Program(step, Batch(tokens, tokens), place_weights(state), carries=True)  # type: ignore[arg-type]
        self.columns = {
            "train_compiled_bytes": self.program.peak_bytes,
            "train_compile_s": self.program.compile_s,
        }

    def run(self, model: Transformer, budget: timing.Budget) -> Row:
        tokens = stages.prompt(self.point)[0]
        inputs = jax.device_put(Batch(tokens, tokens[:, ::-1])), training.start(model, Recipe())
        held = memory.buffer_bytes(inputs)
        call = self.program.bind(*inputs)
        rise = None if self.program.has_run else memory.rise(call)[1]
        return {"train_measured_bytes": rise and held + rise} | self.program.time("train_step", call, budget)


def trainer(point: Point, conditions: Conditions, data: Data, recipe: Recipe) -> training.Trainer:
    held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(abstract_model(point.config)))
    conditions.require_room(held + 12 * held // point.config.item_bytes)  # float32 weights and two moments
    run = training.Trainer(stages.weights(point), data, recipe, point.batch, point.context, point.seed)
    conditions.require_room(held + run.step_bytes())
    return run


def measure_step(point: Point, conditions: Conditions, model: Transformer) -> Iterator[Row]:
    step = stages.compiled(TrainStep, point)
    yield step.columns
    conditions.require_room(step.program.peak_bytes + memory.buffer_bytes(model))
    yield step.run(model, conditions.budget)
