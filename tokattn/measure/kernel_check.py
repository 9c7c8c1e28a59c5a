"""Tries a fused kernel before a sweep relies on it, in the sweep's own head layout, mask and dtype."""

import dataclasses
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tokattn.attention.variant import Core, Variant
from tokattn.devices import target
from tokattn.errors import Unsupported, first_line
from tokattn.measure.program import Program
from tokattn.theory.config import ModelConfig
from tokattn.theory.hardware import Hardware

LENGTH = 1101  # odd, and over two of any kernel's blocks
TOLERANCE = 0.02  # of the largest entry: a few steps of bfloat16


def _core(config: ModelConfig) -> Core:
    core = cast(Variant, config.attention[0]).core(config, 1, LENGTH)
    assert core
    return core


def _results(attend: Callable[..., Array], inputs: list[Array], gradients: bool) -> dict[str, Array]:
    if not gradients:
        return {"output": attend(*inputs)}
    out, backward = jax.vjp(attend, *inputs)
    cotangent = jax.random.normal(jax.random.key(0), out.shape, out.dtype)
    names = ("output", "gradient of Q", "gradient of K", "gradient of V")
    return dict(zip(names, (out, *backward(cotangent)), strict=True))


def agrees(config: ModelConfig, gradients: bool) -> None:
    """Against `naive`, on the attached device."""
    fused, plain = _core(config), _core(dataclasses.replace(config, kernel="naive"))
    random = np.random.default_rng(0)
    inputs = [jnp.asarray(random.standard_normal(x.shape), x.dtype) for x in fused.inputs]
    run = jax.jit(_results, static_argnums=(0, 2))
    ours, expected = (run(core.function, inputs, gradients) for core in (fused, plain))
    for name in ours:
        found, wanted = np.asarray(ours[name], float), np.asarray(expected[name], float)
        if not (error := np.abs(found - wanted).max() / np.abs(wanted).max()) <= TOLERANCE:
            raise Unsupported(
                f"kernel {config.kernel}'s {name} is {error:.0%} away from naive's on this device: use blockwise"
            )


def compiles(config: ModelConfig, hardware: Hardware) -> None:
    """All that can be tried for a target."""
    target.require_driver()
    core = _core(config)
    try:
        Program(target.describe(hardware), core.function, *core.inputs)
    except RuntimeError as error:
        raise Unsupported(
            f"kernel {config.kernel} does not compile for {hardware.name} ({first_line(error):.120}). "
            f"It needs cuDNN 9.19: {target.INSTALL}, or set kernel=blockwise"
        ) from error
