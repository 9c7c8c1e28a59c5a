"""The longest context that fits on the device, by the compiler's figures: those that skip a sweep's rows."""

import dataclasses
from collections.abc import Callable, Iterator

import jax

from tokattn.errors import Failure, Unsupported
from tokattn.measure import programs
from tokattn.measure.bench import Bench
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.quantities import Row
from tokattn.theory import costs

WITHIN = 1.04  # a length this much longer than the answer does not fit
GUIDED_STEPS = 6  # then it halves the gap, in case the formula is no guide
# Buffers are assigned before machine code is made, so a program that never runs needs no good code.
UNOPTIMISED = {"xla_backend_optimization_level": 0}


def search(compiled: Callable[[int], float], formula: Callable[[int], float], memory_bytes: float) -> int:
    """The longest length whose `compiled` bytes fit. Each try is a compile, so the formula guides it."""
    fits, fails, scale, steps = 0, costs.MAX_CONTEXT + 1, 1.0, 0
    while fails > max(WITHIN * fits, fits + 1):
        guess = costs.largest(lambda length: scale * formula(length) <= memory_bytes)  # noqa: B023
        # A little under the guess, and never so near a known length that the answer could not close the gap.
        length = round(guess / WITHIN**0.5) if steps < GUIDED_STEPS else round((max(fits, 1) * fails) ** 0.5)
        length = max(min(length, int(fails / WITHIN) + 1), int(WITHIN * fits))
        length = min(max(length, fits + 1), fails - 1)
        needed = compiled(length)
        fits, fails = (length, fails) if needed <= memory_bytes else (fits, length)
        scale, steps = needed / formula(length), steps + 1
    return fits


def longest_context(point: ModelPoint, bench: Bench) -> int | None:
    """None where there is no formula to start from, or the kernel cannot take the lengths in question."""
    device, config = bench.device, point.config
    options = UNOPTIMISED if device.platform == "cpu" else None

    def formula(context: int) -> int:
        return costs.peak_bytes(config, context, point.batch, cached=point.cached) or 0

    def compiled(context: int) -> float:
        other = dataclasses.replace(point, context=context)
        try:
            needed = programs.prefill(other, device, options).peak_bytes
            if needed > device.memory_bytes:
                return needed
            return max(needed, programs.decoding(other, device, options).peak_bytes)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):  # as an accelerator's compiler says that it cannot fit
                raise
            return 2 * device.memory_bytes

    if point.mesh.devices > 1 or not formula(1):
        return None
    try:
        return search(compiled, formula, device.memory_bytes)
    except Unsupported:
        return None


def with_longest_context(point: ModelPoint, bench: Bench, columns: Iterator[Row]) -> Iterator[Row]:
    """Adds it after a point's other columns, since compiling can raise an accelerator's high-water mark."""

    def found() -> Row:
        series = ("longest context", point.model_key, point.batch, point.decoding)
        return {"longest_context_tokens": bench.once(series, lambda: longest_context(point, bench))}

    try:
        yield from columns
    except Failure:  # a row that was skipped is where it is wanted most
        yield found()
        raise
    if bench.first:
        yield found()
