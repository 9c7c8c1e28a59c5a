"""What a user's own layer does, found by tracing it on shapes alone. Nothing is allocated or compiled."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PyTree

from tokattn.attention.digests import digest, jaxpr_digest
from tokattn.attention.positions import Span
from tokattn.attention.variant import Mixer, Variant
from tokattn.errors import UserError
from tokattn.theory.config import ModelConfig

SHORT, LONG = 7, 1031  # a size such as `min(CHUNK, length)` shows in a jaxpr only at a length beyond it
SMALL_CACHE, LARGE_CACHE = 64, 2**17


@dataclass(frozen=True)
class LayerTrace:
    """A layer at one moment. It is part of the key of every program that is compiled for that layer."""

    name: str
    digest: str
    layer: Mixer = field(compare=False, repr=False)  # with shapes for weights
    config: ModelConfig = field(compare=False, repr=False)

    def require_unchanged(self) -> None:
        """Otherwise new behaviour would be compiled, and kept, under the old key."""
        if _apart(_layer_digest, self.layer, self.config) != self.digest:
            raise UserError(
                f"attention {self.name}, or a global that it reads, has changed since the model was loaded: "
                "load it again"
            )


def trace_layer(variant: Variant, config: ModelConfig) -> LayerTrace:
    layer = _apart(_abstract_layer, variant, config)
    return LayerTrace(variant.name, _apart(_layer_digest, layer, config), layer, config)


def behaviour(variant: Variant, config: ModelConfig) -> str:
    """A digest of what the layer computes and caches, to compare with that under other settings."""
    return _apart(_or_failure, lambda: _calls_digest(_abstract_layer(variant, config), config))


def whole_digest(variant: Variant, config: ModelConfig, context: int) -> str:
    """A digest of all that a sweep may run: initialisation, calls, gradients and attention alone."""

    def parts() -> str:
        layer = _abstract_layer(variant, config)
        core = variant.core(config, 1, context)
        return digest(
            _traced(lambda: variant.build(config, nnx.Rngs(0))),
            _layer_digest(layer, config),
            _or_failure(lambda: _traced(jax.grad(_loss), layer, _inputs(config, SHORT))),
            _or_failure(lambda: _call_digest(layer, config, context, context, fresh=True)),
            core and _or_failure(lambda: _traced(core.function, *core.inputs)),
        )

    return _apart(parts)


def cache_dtypes(variant: Variant, config: ModelConfig) -> list[str]:
    """The dtypes in which the cache holds its data. Flags and counters are left out."""
    cache = jax.eval_shape(lambda: variant.build(config, nnx.Rngs(0)).init_cache(1, SMALL_CACHE))
    leaves = [leaf for leaf in jax.tree.leaves(cache) if leaf.size]
    data = [leaf for leaf in leaves if leaf.dtype.name not in ("bool", "int32", "uint32", "int64")]
    # Beside a quantised store, a leaf with one number for each of its vectors holds their scales.
    vectors = {leaf.size // leaf.shape[-1] for leaf in data if leaf.ndim and leaf.dtype.itemsize == 1}
    stores = [leaf for leaf in data if leaf.dtype.itemsize == 1 or leaf.size not in vectors]
    return list(dict.fromkeys(leaf.dtype.name for leaf in stores))


def _apart[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls it in a new thread, where the caller's mesh and matmul precision do not enter the jaxpr."""
    pool = ThreadPoolExecutor(1)
    result = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return result.result()


def _or_failure(trace: Callable[[], str]) -> str:
    """A layer may refuse some calls, and that is part of its behaviour. Making such a call still raises."""
    try:
        return trace()
    except Exception as error:  # noqa: BLE001
        return type(error).__name__


def _traced(function: Callable[..., Any], *shapes: Any) -> str:
    # JAX remembers its trace of any function that it has met, hence the new lambda.
    return jaxpr_digest(jax.make_jaxpr(lambda *arguments: function(*arguments))(*shapes))


def _abstract_layer(variant: Variant, config: ModelConfig) -> Mixer:
    shapes = jax.eval_shape(lambda: variant.build(config, nnx.Rngs(0)))
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), shapes)


def _inputs(config: ModelConfig, width: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((2, width, config.d_model), config.dtype)


def _loss(layer: Mixer, x: Float[Array, "B T D"]) -> Float[Array, ""]:
    out, _ = layer(x, Span.whole(*x.shape[:2]), None)
    return out.sum()


def _call_digest(layer: Mixer, config: ModelConfig, width: int, capacity: int | None, fresh: bool) -> str:
    def call(layer: Mixer, x: Float[Array, "B T D"], span: Span) -> PyTree:
        cache = None if capacity is None else layer.init_cache(len(x), capacity)
        return layer(x, span, cache)

    rows: Any = jax.ShapeDtypeStruct((2,), jnp.int32)
    return _traced(call, layer, _inputs(config, width), Span(rows, rows, width, fresh))


def _calls_digest(layer: Mixer, config: ModelConfig) -> str:
    """Training, a prompt, a later chunk and a decode step, each of which may take a branch of its own."""
    calls = [
        (SHORT, None, True),
        (SHORT, SMALL_CACHE, True),
        (SHORT, SMALL_CACHE, False),
        (1, SMALL_CACHE, False),
        (LONG, LARGE_CACHE, True),
    ]
    return digest([_or_failure(functools.partial(_call_digest, layer, config, *call)) for call in calls])


def _layer_digest(layer: Mixer, config: ModelConfig) -> str:
    sizes = [(path, value) for path, value in nnx.iter_graph(layer) if isinstance(value, int | float)]
    return digest(_calls_digest(layer, config), sizes)
