"""Tries a fused kernel before a sweep relies on it, in the sweep's own head layout, mask and dtype."""

from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tokattn.attention.variant import Core, Variant
from tokattn.devices import target
from tokattn.errors import Unsupported, first_line
from tokattn.measure.program import Program
from tokattn.theory.config import ModelConfig
from tokattn.theory.hardware import Hardware

LENGTH = 1101  # odd, and over two of any kernel's blocks
WINDOW = 300  # a longer one might hide nothing at that length
STRETCHES = 8  # judged apart, since the first tokens' outputs are far larger than the rest
TOLERANCE = 0.03  # of a stretch's norm: a few steps of bfloat16


def _core(config: ModelConfig) -> Core:
    variant = cast(Variant, config.attention[0])
    if isinstance(window := variant.settings.get("window"), int) and window > WINDOW:
        variant = variant(window=WINDOW)
    core = variant.core(config, 1, LENGTH)
    assert core
    return core


def _results(attend: Callable[..., Array], inputs: list[Array], gradients: bool) -> dict[str, Array]:
    if not gradients:
        return {"output": attend(*inputs)}
    out, backward = jax.vjp(attend, *inputs)
    cotangent = jax.random.normal(jax.random.key(0), out.shape, out.dtype)
    names = ("output", "gradient of Q", "gradient of K", "gradient of V")
    return dict(zip(names, (out, *backward(cotangent)), strict=True))


def _worst_error(found: Float[Array, "B T N H"], wanted: Float[Array, "B T N H"]) -> float:
    ours, theirs = (np.array_split(np.asarray(x, float), STRETCHES, axis=1) for x in (found, wanted))
    pairs = zip(ours, theirs, strict=True)
    return float(np.max([np.linalg.norm(one - other) / np.linalg.norm(other) for one, other in pairs]))


def agrees(config: ModelConfig, gradients: bool) -> None:
    """Against `naive`, on the attached device."""
    fused, plain = _core(config), _core(config.changed(kernel="naive"))
    random = np.random.default_rng(0)
    inputs = [jnp.asarray(random.standard_normal(x.shape), x.dtype) for x in fused.inputs]
    run = jax.jit(_results, static_argnums=(0, 2))
    ours, expected = (run(core.function, inputs, gradients) for core in (fused, plain))
    for name in ours:
        if not (error := _worst_error(ours[name], expected[name])) <= TOLERANCE:
            wrong = f"its {name} is {error:.0%} away from naive's"
            raise Unsupported(f"kernel {config.kernel} fails on this device, where {wrong}: use blockwise")


def compiles(config: ModelConfig, hardware: Hardware) -> None:
    """All that can be tried for a target."""
    target.require_cudnn()
    core = _core(config)
    try:
        Program(target.describe(hardware), core.function, *core.inputs)
    except RuntimeError as error:
        raise Unsupported(
            f"kernel {config.kernel} does not compile for {hardware.name} ({first_line(error):.120}). "
            f"It needs cuDNN 9.19: {target.INSTALL}, or set kernel=blockwise"
        ) from error
