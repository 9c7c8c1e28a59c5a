"""A function compiled from shapes alone, so that its memory is known before anything is allocated."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import jax

from tokattn.devices import target
from tokattn.devices.device import Device
from tokattn.devices.platform import tracing_for
from tokattn.errors import Failure, first_line, is_out_of_memory
from tokattn.measure import distributed

UNTUNED = {"xla_gpu_autotune_level": 0}
NO_ROOM_TO_TUNE = (
    "it fits, but the copies of its buffers that the autotuner makes do not: "
    "XLA_FLAGS=--xla_gpu_autotune_level=0 runs it untuned"
)


def _placement(device: Device) -> dict[str, Any]:
    """Left to itself, a program is compiled for the current mesh, or else for the attached device."""
    if device.target is None or not jax.sharding.get_abstract_mesh().empty:
        return {}
    sharding = jax.sharding.make_single_device_sharding(target.devices(device.target)[0])
    return {"in_shardings": sharding, "out_shardings": sharding}


def _sizes(compiled: jax.stages.Compiled) -> tuple[int, int, int]:
    """The bytes of its arguments, those that it adds to them, and those of them that it updates in place."""
    sizes = compiled.memory_analysis()
    assert sizes is not None
    added = sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes, added, sizes.alias_size_in_bytes


def _compile(
    lowered: jax.stages.Lowered, device: Device, options: dict[str, Any]
) -> tuple[jax.stages.Compiled, bool]:
    """The program, and whether it is as the device would run it. One that is too large is only sized."""
    try:
        return lowered.compile(options), True
    except jax.errors.JaxRuntimeError as error:
        if device.platform == "tpu" and is_out_of_memory(error) and "hbm" in str(error).lower():
            raise Failure("skipped", f"too large to compile for this TPU: {first_line(error)}") from error
        if device.platform != "gpu" or UNTUNED.items() <= options.items():
            raise
        # The autotuner runs matmuls on full-size buffers, and does not always say that it lacked the room.
        untuned = lowered.compile(options | UNTUNED)
        arguments, added, _ = _sizes(untuned)
        if not is_out_of_memory(error) and arguments + added <= device.memory_bytes:
            raise
        return untuned, False


class Program:
    def __init__(
        self,
        device: Device,
        function: Callable[..., Any],
        *shapes: Any,
        carries: bool = False,
        options: dict[str, Any] | None = None,
    ) -> None:
        """With `carries`, the last argument is updated in place: `function` gives (result, new value)."""
        structure = jax.tree.structure(shapes)

        # Flat lists, because walking a module at every call would be timed along with it.
        def flat(fixed: list[Any], carried: list[Any]) -> Any:
            out = function(*jax.tree.unflatten(structure, fixed + carried))
            return (out[0], jax.tree.leaves(out[1])) if carries else (out, [])

        self._carries, self.has_run = carries, False
        start = time.perf_counter()
        jitted = jax.jit(flat, donate_argnums=1, keep_unused=True, **_placement(device))
        abilities = target.answering_for(device.chip) if device.target else contextlib.nullcontext()
        with tracing_for(device.chip), abilities:
            lowered = jitted.lower(*self._split(shapes))
        options = (UNTUNED | target.OPTIONS if device.target else {}) | (options or {})
        self._compiled, self._is_tuned = _compile(lowered, device, options)
        self.compile_s = time.perf_counter() - start
        arguments, self.added_bytes, self.aliased_bytes = _sizes(self._compiled)
        self.peak_bytes = arguments + self.added_bytes

    @property
    def outputs(self) -> Any:
        """The shapes of the function's result, each with its sharding."""
        return self._compiled.out_info[0]

    @property
    def text(self) -> str:
        """The optimised HLO."""
        return self._compiled.as_text() or ""

    @property
    def communication_bytes(self) -> int:
        return distributed.communication_bytes(self.text)

    def _split(self, arguments: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
        fixed = len(arguments) - self._carries
        return jax.tree.leaves(arguments[:fixed]), jax.tree.leaves(arguments[fixed:])

    def bind(self, *arguments: Any, timed: bool = True) -> Callable[[], Any]:
        if timed and not self._is_tuned:
            raise Failure("skipped", NO_ROOM_TO_TUNE)
        placed = jax.device_put(self._split(arguments), tuple(self._compiled.input_shardings[0]))
        fixed, carried = jax.block_until_ready(placed)

        def call() -> Any:
            nonlocal carried
            result, carried = self._compiled(fixed, carried)
            self.has_run = True
            return result

        return call
