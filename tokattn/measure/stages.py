"""Sizes and times a point's programs on the device. Building a stage compiles it, once for all rounds."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tokattn.attention import kernels
from tokattn.devices import memory
from tokattn.measure import programs
from tokattn.measure.bench import Bench
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.program import Program
from tokattn.measure.quantities import Row, Size, Timing
from tokattn.model.generation import History, require_finite
from tokattn.model.loading import materialise
from tokattn.model.transformer import Cache, Transformer, abstract_model, reconfigured, require_positions

Prefilled = tuple[Float[Array, "B V"], Cache | None]


def weights(point: ModelPoint, bench: Bench) -> Transformer:
    """The point's model. The last weights stay loaded, since the next point mostly has the same."""
    shapes = tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(abstract_model(point.config)))
    modules = [repr(variant) for variant in point.pattern if not variant.is_plain]
    owner = (point.axes["attention"], *modules) if modules else ()  # all masks have the same weights
    key = (point.source.location, point.seed, shapes, owner)
    model = bench.keep_last("weights", key, lambda: materialise(point.source, point.seed))
    return reconfigured(jax.block_until_ready(model), point.config)


def random_inputs(point: ModelPoint, shapes: Any) -> Any:
    random = np.random.default_rng(point.seed)
    return jax.tree.map(
        lambda x: jnp.asarray(random.standard_normal(x.shape, np.float32).astype(x.dtype)), shapes
    )


def compile_time(name: str, program: Program, bench: Bench) -> Row:
    """A later round may compile again, with warm caches."""
    return {f"{name}_compile_s": program.compile_s} if bench.first else {}


class AttentionAlone:
    """Its bytes are what it adds to its inputs. It yields nothing for a variant that has no such part."""

    def __init__(self, point: ModelPoint, bench: Bench) -> None:
        self.point, self.bench = point, bench
        key = ("attention", point.shape_key)
        self.program = bench.keep(key, lambda: programs.attention_alone(point, bench.device))
        self.peak_bytes = self.program.peak_bytes if self.program else 0
        self.columns = {"attention": Size("compiled", self.program.added_bytes if self.program else None)}

    def inputs(self) -> Any:
        core = self.point.core()
        return core and random_inputs(self.point, core.inputs)

    def size(self) -> Row:
        if self.program is None:
            return {}
        call = self.program.bind(*self.inputs(), timed=False)
        return {"attention": Size("measured", memory.rise(call, self.program.added_bytes)[1])}

    def time(self) -> dict[str, Timing]:
        if self.program is None:
            return {}
        call = self.program.bind(*self.inputs())
        return {"attention": self.bench.time("attention", call, self.program.has_run)}


class Prefill:
    def __init__(self, point: ModelPoint, bench: Bench) -> None:
        require_positions(point.config, point.context)
        self.point, self.bench = point, bench
        self.program = bench.keep(("prefill", point.shape_key), lambda: programs.prefill(point, bench.device))
        self.columns = {
            "peak": Size("compiled", self.program.peak_bytes),
            **compile_time("prefill", self.program, bench),
        }

    def bind(self, model: Transformer) -> Callable[[], Prefilled]:
        return self.program.bind(model, *jax.device_put(programs.prompt(self.point)))

    def size(self, model: Transformer) -> tuple[Row, Prefilled]:
        """Runs once, for its memory and its cache."""
        (logits, cache), rise = memory.rise(self.bind(model), self.program.added_bytes)
        held = memory.buffer_bytes(model) + sum(x.nbytes for x in programs.prompt(self.point))
        row = {
            "params": sum(leaf.size for leaf in jax.tree.leaves(model)),
            "kv": Size("measured", cache.nbytes if cache else 0),
            "peak": Size("measured", rise and rise + held),
            "peak_method": rise and memory.method(),
        }
        return row, (logits, cache)

    def time(self, model: Transformer) -> tuple[Timing, Prefilled]:
        run = self.bind(model)
        last: list[Prefilled] = []

        def call() -> Prefilled:
            last.clear()  # or there would have to be room for two caches
            last.append(run())
            return last[0]

        return self.bench.time("prefill", call, self.program.has_run), last[0]


class Decode:
    def __init__(self, point: ModelPoint, bench: Bench) -> None:
        self.point, self.bench = point, bench
        kernel, alike = point.axes["kernel"], point
        if point.cached:  # a step runs the same code under every kernel, so those points share a program
            alike = dataclasses.replace(point, source=point.source.changed(kernel="auto"))
        self.program = bench.keep(("decode", alike.shape_key), lambda: programs.decoding(alike, bench.device))
        self.columns = {
            "decode_kernel": kernels.DECODE_KERNEL if point.cached and kernel != "own" else kernel,
            "decode": Size("compiled", self.program.peak_bytes),
            **compile_time("decode", self.program, bench),
        }

    def bind(self, model: Transformer, prefilled: Prefilled) -> Callable[[], Any]:
        logits, cache = prefilled
        state = cache or History(*map(jnp.asarray, programs.prompt(self.point)))
        return self.program.bind(model, logits, state)

    def time(self, model: Transformer, prefilled: Prefilled) -> Timing:
        """Refuses logits that are not finite, the prefill's included: such a model's time means nothing."""
        run = self.bind(model, prefilled)
        last: list[Any] = []

        def call() -> Any:
            last[:] = run()
            return last

        steps = programs.decode_steps(self.point)
        timing = self.bench.time("decode_per_token", call, self.program.has_run, per=steps)
        _, finite = last
        require_finite(self.point.config, np.asarray(finite))
        return timing
