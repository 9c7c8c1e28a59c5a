"""The best that the device was seen to do: its rate of FLOPs, and of bytes from a given working set."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tokattn.devices.matmul import STREAMING_OPTIONS
from tokattn.measure.bench import Bench
from tokattn.measure.timing import Budget

WIDTH = 1024
SMALLEST_BYTES = 2**14
PASSES_BYTES = 2**26  # a small buffer is read again and again in one program, until it comes to this


@dataclass(frozen=True)
class Ceilings:
    flops_per_s: float
    bytes_per_s: float


@jax.jit
def _matmul(a: Float[Array, "N N"], b: Float[Array, "N N"]) -> Float[Array, "N N"]:
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


def _read(rows: Float[Array, "R W"], passes: int, by_library: bool) -> Float[Array, "W"]:
    def again(_: int, x: Float[Array, "W"]) -> Float[Array, "W"]:
        out = rows @ x if by_library else (rows * x).sum(1)
        return x + 1e-30 * out.sum()  # each pass needs the one before, so that none can be left out

    return jax.lax.fori_loop(0, passes, again, jnp.ones(WIDTH))


_read_plainly = jax.jit(_read, static_argnames="by_library")
_read_streaming = jax.jit(_read, static_argnames="by_library", compiler_options=STREAMING_OPTIONS)


def flops_per_s(bench: Bench, dtype: str) -> float:
    """Of a large square matmul."""
    side = 1024 if bench.device.platform == "cpu" else 8192
    # Random, because a GPU multiplies constants on less power and so at a higher clock.
    square = jax.random.normal(jax.random.key(0), (side, side), dtype)
    return 2 * side**3 / min(bench.samples(lambda: _matmul(square, square), Budget(repeats=4, seconds=0)))


def bytes_per_s(bench: Bench, size: int) -> float:
    """Of reading a buffer of that size, in the better of the two ways in which a decode step can."""
    rows, passes = jnp.ones((size // (4 * WIDTH), WIDTH), jnp.float32), max(PASSES_BYTES // size, 1)
    fused = _read_streaming if bench.device.platform == "cpu" else _read_plainly
    ways = [
        functools.partial(fused, rows, passes, False),
        functools.partial(_read_plainly, rows, passes, True),
    ]
    seconds = min(min(bench.samples(way, Budget(repeats=4, seconds=0))) for way in ways)
    return passes * rows.nbytes / seconds


def probed_bytes(bench: Bench, working_set_bytes: int | None, held_bytes: int = 0) -> int:
    """No larger than the working set, so no slower to read; and rounded, so that points share it.

    Far past any cache a larger one would tell nothing new, and would need the room.
    """
    device = bench.device
    beyond_caches = max(2**28, 8 * (device.cache_bytes or 0)) if device.platform == "cpu" else 2**32
    size = min(working_set_bytes or beyond_caches, beyond_caches, (device.memory_bytes - held_bytes) // 2)
    size = max(size, SMALLEST_BYTES)
    step = 2 ** (size.bit_length() - 3)  # four sizes to a doubling
    return size // step * step


def _best(bench: Bench, key: Hashable, probe: Callable[[], float]) -> float:
    """A machine's speed dips for moments, so each round tries again, and the best is kept."""
    rates: dict[int, float] = bench.once(("ceiling", bench.group, key), dict)
    if bench.round not in rates:
        rates[bench.round] = probe()
    return max(rates.values())


def measure(bench: Bench, dtype: str, working_set_bytes: int | None, held_bytes: int) -> Ceilings:
    """`held_bytes` are on the device already."""
    sizes = {probed_bytes(bench, working_set_bytes, held_bytes)}
    if bench.device.platform != "cpu":  # there a small buffer is read no faster than kernels can be launched
        sizes.add(probed_bytes(bench, None, held_bytes))
    rates = [_best(bench, size, functools.partial(bytes_per_s, bench, size)) for size in sizes]
    return Ceilings(_best(bench, dtype, lambda: flops_per_s(bench, dtype)), max(rates))
