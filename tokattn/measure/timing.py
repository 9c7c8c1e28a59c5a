"""Wall-clock timing of device calls."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil

from tokattn.errors import UserError, require_count

SHORTEST_SAMPLE_S = 0.005  # quicker calls are queued several to a sample, or the timer would measure itself
LONG_CALL_S = 0.1  # beside which cold caches are no more than noise
STEADY_ERROR = 0.01  # standard error of the median, as a share of it
NEW_PAGES_BYTES_PER_S = 5e7  # a call that took new memory at this rate spent a few percent of its time so
MOST_WARM_UPS = 3


@dataclass
class Budget:
    repeats: int = 3  # the fewest samples
    seconds: float = 1.0  # after which no more are started, steady or not
    rounds: int = 1  # over which a sweep spreads those seconds
    threads: Any = None  # on a CPU: a number or "all"; None leaves it to the runner
    drift: float | None = None  # a user's own allowance for changes slower than a run

    def __post_init__(self) -> None:
        require_count(**{"timing.repeats": self.repeats, "timing.rounds": self.rounds})
        if not self.seconds >= 0:
            raise UserError(f"timing.seconds={self.seconds} must be 0 or more")
        if not 0 <= (self.drift or 0) <= 1:
            raise UserError(f"timing.drift={self.drift} must be 0 to 1: write 10% as 0.1")
        if self.threads not in (None, "all") and not (type(self.threads) is int and self.threads > 0):
            raise UserError(f"timing.threads={self.threads} must be all, or a whole number above 0")

    def of_round(self, index: int) -> "Budget":
        """Each round takes a sample or more, and the first makes up the rest of the repeats."""
        return Budget(1 if index else max(1, self.repeats - self.rounds + 1), self.seconds / self.rounds)


def _is_steady(samples: list[float]) -> bool:
    if len(samples) < 7:
        return False
    error = 1.25 * statistics.pstdev(samples) / len(samples) ** 0.5
    return error < STEADY_ERROR * statistics.median(samples)


def time_calls(
    call: Callable[[], Any], budget: Budget, has_run: bool = False, largest: Callable[[float], float] = float
) -> list[float]:
    """Seconds for each sample of a compiled call.

    Processes on one mesh must take equally many samples, so all go by the `largest` of their values.
    """
    import jax  # the experiments that time nothing are spared its import

    process = psutil.Process()

    def sample(calls: int = 1) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        jax.block_until_ready(call())
        return largest(time.perf_counter() - start) / calls

    for _ in range(MOST_WARM_UPS):
        before = process.memory_info().rss
        first = sample()
        grew = largest(process.memory_info().rss - before) > NEW_PAGES_BYTES_PER_S * max(first, LONG_CALL_S)
        if not grew:
            break
    if grew or not has_run or first < LONG_CALL_S:
        first = sample()
    calls = math.ceil(SHORTEST_SAMPLE_S / first)
    samples = [first] if calls == 1 else []
    while len(samples) < budget.repeats or (
        calls * sum(samples) < budget.seconds and not _is_steady(samples)
    ):
        samples.append(sample(calls))
    return samples
