"""The things that a sweep compiles, sizes and times at a point: attention alone, prefill and decoding.

Building a stage compiles it and allocates nothing.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tokattn.attention import kernels
from tokattn.attention.mask_variant import MaskVariant
from tokattn.devices import memory
from tokattn.devices.matmul import STREAMING_OPTIONS, streaming
from tokattn.measure import timing
from tokattn.measure.point import Point, Row
from tokattn.measure.program import Program
from tokattn.model.generation import History, decode, feed, streams
from tokattn.model.loading import materialise, reconfigured
from tokattn.model.sampling import Sampler
from tokattn.model.sharding import place_cache, place_weights
from tokattn.model.transformer import Cache, Transformer, abstract_model, require_positions

Stage = TypeVar("Stage")
_resident: dict[Any, Transformer] = {}
_compiled: dict[Any, Any] = {}


def weights(point: Point) -> Transformer:
    """The point's model. The last weights stay loaded, since the next point mostly has the same."""
    shapes = tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(abstract_model(point.config)))
    modules = tuple(
        repr(variant) for variant in point.config.attention if not isinstance(variant, MaskVariant)
    )
    key = (point.source.location, point.seed, shapes, modules, jax.sharding.get_abstract_mesh())
    if key not in _resident:
        _resident.clear()
        _resident[key] = jax.block_until_ready(materialise(point.source, point.seed))
    return reconfigured(_resident[key], point.config)


def compiled(stage: Callable[..., Stage], point: Point, *arguments: Any) -> Stage:
    """The stage, built once for all rounds."""
    key = (stage, repr(point), arguments)
    if key not in _compiled:
        _compiled[key] = stage(point, *arguments)
    return _compiled[key]


def release() -> None:
    _resident.clear()
    _compiled.clear()


def prompt(point: Point) -> tuple[Int[np.ndarray, "B T"], Int[np.ndarray, "B"]]:
    """Random tokens, exactly `context` to a row."""
    shape = (point.batch, point.context)
    tokens = np.random.default_rng(point.seed).integers(point.config.vocab_size, size=shape, dtype=np.int32)
    return tokens, np.full(point.batch, point.context, np.int32)


def random_inputs(point: Point, shapes: Any) -> Any:
    random = np.random.default_rng(point.seed)
    return jax.tree.map(
        lambda x: jnp.asarray(random.standard_normal(x.shape, np.float32).astype(x.dtype)), shapes
    )


class AttentionAlone:
    """One layer's attention, from Q, K and V to its output. Its bytes are what it adds to those inputs."""

    def __init__(self, point: Point) -> None:
        self.point = point
        self.core = point.variant.core(point.config, point.batch, point.context)
        self.program = self.core and Program(self.core.function, *self.core.inputs)
        self.peak_bytes = self.program.peak_bytes if self.program else 0
        self.columns = {"attention_compiled_bytes": self.program and self.program.added_bytes}

    def run(self, budget: timing.Budget | None) -> Row:
        """Memory on its first run, and time if there is a budget."""
        if not (self.core and self.program):
            return {}
        call = self.program.bind(*random_inputs(self.point, self.core.inputs))
        row = {} if self.program.has_run else {"attention_measured_bytes": memory.rise(call)[1]}
        return row | (self.program.time("attention", call, budget) if budget else {})


class Prefill:
    """A whole prompt into a new cache of exactly its size, with logits for the last position."""

    def __init__(self, point: Point) -> None:
        def prefill(model: Transformer, tokens: Int[Array, "B T"], count: Int[Array, "B"]) -> Any:
            return feed(model, tokens, count, model.init_cache(*tokens.shape), fresh=True)

        require_positions(point.config, point.context)
        self.point = point
        shapes = [
            jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(point.batch, point.context), (point.batch,)]
        ]
        self.program = Program(prefill, place_weights(abstract_model(point.config)), *shapes)
        self.columns = {
            "peak_compiled_bytes": self.program.peak_bytes,
            "prefill_compile_s": self.program.compile_s,
        }

    def bind(self, model: Transformer) -> Callable[[], tuple[Float[Array, "B V"], Cache]]:
        return self.program.bind(model, *jax.device_put(prompt(self.point)))

    def fill(self, model: Transformer) -> tuple[Row, Float[Array, "B V"], Cache]:
        """Runs once, for its memory and its cache."""
        (logits, cache), rise = memory.rise(self.bind(model))
        held = memory.buffer_bytes(model) + sum(x.nbytes for x in prompt(self.point))
        row = {
            "params": sum(leaf.size for leaf in jax.tree.leaves(model)),
            "kv_measured_bytes": cache.nbytes,
            "peak_measured_bytes": rise and rise + held,
            "peak_method": rise and memory.method(),
        }
        return row, logits, cache

    def time(self, model: Transformer, budget: timing.Budget) -> tuple[Row, Float[Array, "B V"], Cache]:
        run = self.bind(model)
        last: list[Any] = []

        def call() -> Any:
            last.clear()  # or there would have to be room for two caches
            last.extend(run())
            return last

        return self.program.time("prefill", call, budget), last[0], last[1]


def _state(point: Point, cache: Cache) -> Cache | History:
    return cache if point.decoding == "cached" else History(*map(jnp.asarray, prompt(point)))


def _decode_program(point: Point, steps: int) -> Program:
    def loop(model: Transformer, logits: Float[Array, "B V"], state: Cache | History) -> Any:
        rewound = dataclasses.replace(state, length=jnp.full_like(state.length, point.context - steps))
        run = decode(model, logits, rewound, steps + 1, Sampler(), None, room=steps + 1)
        return run.tokens, run.state

    model = place_weights(abstract_model(point.config))
    logits = jax.ShapeDtypeStruct((point.batch, point.config.vocab_size), jnp.float32)
    state = jax.eval_shape(lambda model: _state(point, model.init_cache(point.batch, point.context)), model)
    if isinstance(state, Cache):
        state = dataclasses.replace(state, layers=place_cache(state.layers))
    with streaming(streams(state)):
        options = STREAMING_OPTIONS if streaming.value else None
        return Program(loop, model, logits, state, carries=True, options=options)


class Decode:
    """The last few steps up to the context, in one device loop. Every step reads a cache of full size."""

    def __init__(self, point: Point, new_tokens: int) -> None:
        self.point = point
        # A naive step costs as much as a prefill, and only the last is at the stated length.
        self.steps = min(new_tokens, point.context) if point.decoding == "cached" else 1
        # A cached step runs the same code under every kernel, so those points share a program.
        alike = dataclasses.replace(
            point, axes=point.axes | {"kernel": None}, source=point.source.changed(kernel="auto")
        )
        self.program = compiled(_decode_program, alike if point.decoding == "cached" else point, self.steps)
        kernel = point.axes["kernel"]
        self.columns = {
            "decode_kernel": kernels.DECODE_KERNEL
            if point.decoding == "cached" and kernel != "own"
            else kernel,
            "decode_compile_s": self.program.compile_s,
        }

    def bind(self, model: Transformer, logits: Float[Array, "B V"], cache: Cache) -> Callable[[], Any]:
        return self.program.bind(model, logits, _state(self.point, cache))

    def time(
        self, model: Transformer, logits: Float[Array, "B V"], cache: Cache, budget: timing.Budget
    ) -> Row:
        return self.program.time("decode_per_token", self.bind(model, logits, cache), budget, per=self.steps)
