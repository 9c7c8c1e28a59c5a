"""Wall-clock timing of device calls."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from tokattn.errors import UserError, require_count
from tokattn.measure import processes

SHORTEST_SAMPLE_S = 0.005  # quicker calls are queued several to a sample, or the timer would measure itself
STEADY_ERROR = 0.01  # standard error of the median, as a share of it
CPU_DRIFT = 0.15  # see "Between runs" in docs/benchmarks.md
NOISY_RATIO = 1.5  # of an interval's two ends


@dataclass
class Budget:
    repeats: int = 3  # the fewest samples
    seconds: float = 1.0  # after which no more are started, steady or not
    rounds: int = 1  # over which a sweep spreads those seconds
    drift: float | None = None  # what the error bars allow for changes slower than a run

    def __post_init__(self) -> None:
        require_count(**{"timing.repeats": self.repeats, "timing.rounds": self.rounds})
        if not self.seconds >= 0:
            raise UserError(f"timing.seconds={self.seconds} must be 0 or more")
        if not 0 <= (self.drift or 0) <= 1:
            raise UserError(f"timing.drift={self.drift} must be 0 to 1: write 10% as 0.1")

    def drift_on(self, platform: str) -> float:
        return self.drift if self.drift is not None else CPU_DRIFT if platform == "cpu" else 0

    def of_round(self, index: int) -> "Budget":
        """Each round takes a sample or more, and the first makes up the rest of the repeats."""
        return Budget(1 if index else max(1, self.repeats - self.rounds + 1), self.seconds / self.rounds)


def _sample(call: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls - 1):
        call()
    jax.block_until_ready(call())
    # Processes that share a mesh must take equally many samples, so all go by the slowest clock.
    return max(processes.exchange(time.perf_counter() - start)) / calls


def _is_steady(samples: list[float]) -> bool:
    return len(samples) >= 7 and 1.25 * np.std(samples) / len(samples) ** 0.5 < STEADY_ERROR * np.median(
        samples
    )


def time_calls(call: Callable[[], Any], budget: Budget, warmed: bool = False) -> list[float]:
    """Seconds for each sample of an already compiled call."""
    if not warmed:
        _sample(call, 1)
    first = _sample(call, 1)
    calls = math.ceil(SHORTEST_SAMPLE_S / first)
    samples = [first] if calls == 1 else []
    while len(samples) < budget.repeats or (
        calls * sum(samples) < budget.seconds and not _is_steady(samples)
    ):
        samples.append(_sample(call, calls))
    return samples


def columns(name: str, samples: list[float], per: int = 1) -> dict[str, Any]:
    """The median, the 10th and 90th percentiles and the samples, each divided by `per`."""
    scaled = [sample / per for sample in samples]
    low, median, high = np.percentile(scaled, [10, 50, 90]).tolist()
    return {f"{name}_s": median, f"{name}_low_s": low, f"{name}_high_s": high, f"{name}_samples_s": scaled}


def names(row: Mapping[str, Any]) -> list[str]:
    """What the row has timings of."""
    return [column.removesuffix("_samples_s") for column in row if column.endswith("_samples_s")]


def pooled(name: str, rounds: list[list[float]], drift: float = 0) -> dict[str, Any]:
    """`columns` of all samples, widened to the 95% prediction interval of another run's median."""
    row = columns(name, [sample for samples in rounds for sample in samples])
    medians, count = [float(np.median(samples)) for samples in rounds], len(rounds)
    seen = 0.0
    if count > 1:
        from scipy.special import stdtrit

        # This run's median and the other's each err by 1.25σ/√count.
        seen = 1.25 * stdtrit(count - 1, 0.975) * np.log(medians).std(ddof=1) * (2 / count) ** 0.5
    factor = math.exp(math.hypot(seen, math.log1p(drift)))
    row[f"{name}_low_s"] = min(row[f"{name}_low_s"], row[f"{name}_s"] / factor)
    row[f"{name}_high_s"] = max(row[f"{name}_high_s"], row[f"{name}_s"] * factor)
    return row | {f"{name}_rounds_s": medians}


def noisy(row: Mapping[str, Any]) -> str | None:
    """Names the row's timings whose interval is wide."""
    wide = [name for name in names(row) if row[f"{name}_high_s"] > NOISY_RATIO * row[f"{name}_low_s"]]
    return ", ".join(name.removesuffix("_per_token").replace("_", " ") for name in wide) or None
