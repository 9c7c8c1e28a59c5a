"""The longest context that fits on the device, by the compiler's figures: those that skip a sweep's rows."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from tokattn.errors import Failure, Unsupported
from tokattn.measure import programs
from tokattn.measure.bench import Bench
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.program import UNTUNED, Program
from tokattn.measure.quantities import Row
from tokattn.theory import costs

WITHIN = 1.04  # a length this much longer than the answer does not fit
PAST_A_BUMP = 1.1
GUIDED_STEPS = 6  # then it halves the gap, in case the formula is no guide
# These programs never run. Buffers are assigned before machine code is made, and tuning would allocate them.
NEVER_RUN: dict[str, dict[str, Any]] = {
    "cpu": {"xla_backend_optimization_level": 0},
    # This pass steps through every turn of every loop, which takes many minutes at millions of tokens.
    "gpu": UNTUNED | {"xla_disable_hlo_passes": "dynamic-slice-annotator"},
}


def _rounded(length: int) -> int:
    """Down, to one of 32 lengths a doubling. One that blocks divide needs no padded copy, so it fits best."""
    step = 2 ** max(length.bit_length() - 6, 0)
    return length // step * step


def search(
    compiled: Callable[[int], float], formula: Callable[[int], float], memory_bytes: float, fits: int = 0
) -> int:
    """The longest length whose `compiled` bytes fit. Each try is a compile, so the formula guides it."""
    fails, scale, steps = costs.MAX_CONTEXT + 1, 1.0, 0
    while fails > (shortest := max(_rounded(int(WITHIN * fits)), fits + 1)):
        if steps < GUIDED_STEPS:
            guess = costs.largest(lambda length: scale * formula(length) <= memory_bytes)  # noqa: B023
        else:
            guess = round((shortest * fails) ** 0.5)
        length = max(_rounded(min(guess, fails - 1)), shortest)
        needed = compiled(length)
        fits, fails = (length, fails) if needed <= memory_bytes else (fits, length)
        scale, steps = needed / formula(length), steps + 1
    # Memory can fall as a prompt outgrows one block, so an answer well short of the formula's may be a bump.
    beyond = min(int(PAST_A_BUMP * fails), costs.MAX_CONTEXT)
    if beyond > fails and formula(beyond) <= memory_bytes and compiled(beyond) <= memory_bytes:
        return search(compiled, formula, memory_bytes, beyond)
    return fits


def longest_context(point: ModelPoint, bench: Bench) -> int | None:
    """None on a mesh, and where there is no formula to start from."""
    device, config = bench.device, point.config
    options = NEVER_RUN.get(device.platform)

    def formula(context: int) -> int:
        return costs.peak_bytes(config, context, point.batch, point.cached, point.chip) or 0

    @functools.cache
    def compiled(program: Callable[..., Program], context: int) -> float:
        try:
            return program(dataclasses.replace(point, context=context), device, options).peak_bytes
        except Failure:  # a TPU's compiler refuses what cannot fit
            return 2 * device.memory_bytes

    def prefill(context: int) -> float:
        return compiled(programs.prefill, context)

    def both(context: int) -> float:
        return max(prefill(context), compiled(programs.decoding, context))

    if point.mesh.devices > 1 or not formula(1):
        return None
    if "splash" in point.axes["kernel"]:
        raise Unsupported("the tables of splash's mask grow as the square, and may not fit at such lengths")
    longest = search(prefill, formula, device.memory_bytes)
    if longest and both(longest) > device.memory_bytes:  # decoding seldom needs more, so it is tried last
        return search(both, formula, device.memory_bytes)
    return longest


def measure(point: ModelPoint, bench: Bench) -> Iterator[Row]:
    """One search serves all the lengths of a series."""
    series = ("longest context", point.model_key, point.batch, point.decoding)
    if series not in bench.answers:
        bench.answers[series] = None
        yield {}  # so the runner knows that it was tried, and a search that fails is not made again
        bench.answers[series] = longest_context(point, bench)
    yield {"longest_context_tokens": bench.answers[series]}
