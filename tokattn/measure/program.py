"""A function compiled from shapes alone, so that its memory is known before anything is allocated."""

import time
from collections.abc import Callable
from typing import Any

import jax

from tokattn.devices.device import Device
from tokattn.devices.platform import tracing_for
from tokattn.measure import distributed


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
        jitted = jax.jit(flat, donate_argnums=1, keep_unused=True, compiler_options=options)
        with tracing_for(device.platform):
            self._compiled = jitted.lower(*self._split(shapes)).compile()
        self.compile_s = time.perf_counter() - start
        sizes = self._compiled.memory_analysis()
        assert sizes is not None
        self.scratch_bytes: int = sizes.temp_size_in_bytes
        self.added_bytes: int = self.scratch_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        self.peak_bytes: int = self.added_bytes + sizes.argument_size_in_bytes

    @property
    def communication_bytes(self) -> int:
        return distributed.communication_bytes(self._compiled.as_text() or "")

    def _split(self, arguments: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
        fixed = len(arguments) - self._carries
        return jax.tree.leaves(arguments[:fixed]), jax.tree.leaves(arguments[fixed:])

    def bind(self, *arguments: Any) -> Callable[[], Any]:
        placed = jax.device_put(self._split(arguments), tuple(self._compiled.input_shardings[0]))
        fixed, carried = jax.block_until_ready(placed)

        def call() -> Any:
            nonlocal carried
            result, carried = self._compiled(fixed, carried)
            self.has_run = True
            return result

        return call
