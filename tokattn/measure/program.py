"""A function compiled from shapes alone, so that its memory is known before anything is allocated."""

import time
from collections.abc import Callable
from typing import Any

import jax

from tokattn.measure import distributed, timing


class Program:
    _last_run = 0  # any other has cold caches and cold scratch

    def __init__(
        self,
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
        self._compiled = (
            jax.jit(flat, donate_argnums=1, keep_unused=True, compiler_options=options)
            .lower(*self._split(shapes))
            .compile()
        )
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
            self.has_run, Program._last_run = True, id(self)
            return result

        return call

    def time(self, name: str, call: Callable[[], Any], budget: timing.Budget, per: int = 1) -> dict[str, Any]:
        """The columns of a call that runs this program."""
        warm = self.has_run and Program._last_run == id(self)
        return timing.columns(name, timing.time_calls(call, budget, warmed=warm), per)
