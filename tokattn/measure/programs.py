"""The programs of a point: attention alone, prefill and decoding. Compiling one allocates nothing."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tokattn.devices.device import Device
from tokattn.devices.matmul import STREAMING_OPTIONS, streaming
from tokattn.devices.platform import tracing_for
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.program import Program
from tokattn.model.generation import History, decode, feed, streams
from tokattn.model.sampling import Sampler
from tokattn.model.sharding import place_cache, place_weights
from tokattn.model.transformer import Cache, Transformer, abstract_model

Options = dict[str, Any] | None


def prompt(point: ModelPoint) -> tuple[Int[np.ndarray, "B T"], Int[np.ndarray, "B"]]:
    """Random tokens, exactly `context` to a row."""
    shape = (point.batch, point.context)
    tokens = np.random.default_rng(point.seed).integers(point.config.vocab_size, size=shape, dtype=np.int32)
    return tokens, np.full(point.batch, point.context, np.int32)


def _prompt_shapes(point: ModelPoint) -> list[jax.ShapeDtypeStruct]:
    shapes = [(point.batch, point.context), (point.batch,)]
    return [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes]


def attention_alone(point: ModelPoint, device: Device) -> Program | None:
    """One layer's attention, from Q, K and V to its output. None if the variant does not say what that is."""
    core = point.core()
    return Program(device, core.function, *core.inputs) if core else None


def prefill(point: ModelPoint, device: Device, options: Options = None) -> Program:
    """A whole prompt, with logits for the last position. A cache, if there is one, is exactly its size."""

    def run(model: Transformer, tokens: Int[Array, "B T"], count: Int[Array, "B"]) -> Any:
        cache = model.init_cache(*tokens.shape) if point.cached else None
        return feed(model, tokens, count, cache, fresh=True)

    model = place_weights(abstract_model(point.config))
    return Program(device, run, model, *_prompt_shapes(point), options=options)


def decode_steps(point: ModelPoint) -> int:
    """A naive step costs as much as a prefill, and only the last is at the stated length."""
    return min(point.new_tokens, point.context) if point.cached else 1


def decoding(point: ModelPoint, device: Device, options: Options = None) -> Program:
    """The last few steps up to the context, in one device loop. Gives the tokens, and if all was finite."""
    steps = decode_steps(point)

    def loop(model: Transformer, logits: Float[Array, "B V"], state: Cache | History) -> Any:
        rewound = dataclasses.replace(state, length=jnp.full_like(state.length, point.context - steps))
        run = decode(model, logits, rewound, steps + 1, Sampler(), None, room=steps + 1)
        return (run.tokens, run.finite.all()), run.state

    model = place_weights(abstract_model(point.config))
    logits = jax.ShapeDtypeStruct((point.batch, point.config.vocab_size), jnp.float32)
    state: Any = History(*_prompt_shapes(point))  # type: ignore[arg-type]
    if point.cached:
        state = jax.eval_shape(lambda model: model.init_cache(point.batch, point.context), model)
        state = dataclasses.replace(state, layers=place_cache(state.layers))
    with tracing_for(device.chip), streaming(streams(state)):
        options = (STREAMING_OPTIONS if streaming.value else {}) | (options or {})
        return Program(device, loop, model, logits, state, carries=True, options=options)
