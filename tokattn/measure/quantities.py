"""What a measurement yields: plain values, sizes and timings, and the columns that they become."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

Row = dict[str, Any]
# Under normal noise, a standard deviation over a mean absolute one, and a median's error over a mean's.
NORMAL_RATIO = math.sqrt(math.pi / 2)
NOISY_RATIO = 1.5  # of an interval's two ends


class Size(NamedTuple):
    """Bytes, and which of the three ways they are known by. None if they are not known."""

    way: Literal["predicted", "compiled", "measured"]
    bytes: int | None


class Interval(NamedTuple):
    middle: float
    low: float
    high: float

    @classmethod
    def over_rounds(cls, middle: float, rounds: Sequence[float]) -> Self:
        """Where another run's median should fall: a 95% interval by Student's t, from the rounds.

        With two or three rounds that would span orders of magnitude, so it stops at twice their range.
        """
        from scipy.special import stdtrit  # SciPy is slow to import, and most experiments time nothing

        count, centre = len(rounds), statistics.median(rounds)
        # From absolute deviations, which one disturbed round sways less than it would squared ones.
        deviation = NORMAL_RATIO * sum(abs(one - centre) for one in rounds) / max(count - 1, 1)
        # This run's median errs, and so does the other's.
        error = NORMAL_RATIO * deviation * (2 / count) ** 0.5
        margin = float(stdtrit(max(count - 1, 1), 0.975)) * error
        factor = 1 + min(margin, 2 * (max(rounds) - min(rounds))) / centre
        return cls(middle, middle / factor, middle * factor)


@dataclass(frozen=True)
class Timing:
    """Seconds for one call: every sample, and the median of each round's."""

    samples: tuple[float, ...] = ()
    rounds: tuple[float, ...] = ()

    @classmethod
    def of(cls, row: Mapping[str, Any], name: str) -> Self | None:
        """From a stored row, or a table's. None if it was not timed."""
        samples, rounds = row.get(f"{name}_samples_s"), row.get(f"{name}_rounds_s")
        if not isinstance(samples, list):
            return None
        return cls(tuple(samples), tuple(rounds if isinstance(rounds, list) else [row[f"{name}_s"]]))

    def with_round(self, samples: Sequence[float]) -> "Timing":
        return Timing((*self.samples, *samples), (*self.rounds, statistics.median(samples)))

    @property
    def seconds(self) -> float:
        """Each round counts once, or a quick one, which fits in more samples, would count for more."""
        return statistics.median(self.rounds)

    @property
    def interval(self) -> Interval:
        if len(self.rounds) > 1 or len(self.samples) == 1:
            return Interval.over_rounds(self.seconds, self.rounds)
        deciles = statistics.quantiles(self.samples, n=10, method="inclusive")
        return Interval(self.seconds, deciles[0], deciles[-1])

    def over(self, other: "Timing", in_turns: bool) -> Interval:
        """The ratio to another timing. If they took turns, what slowed a whole round cancels."""
        paired = [ours / theirs for ours, theirs in zip(self.rounds, other.rounds, strict=False)]
        if in_turns and len(paired) > 1:
            return Interval.over_rounds(statistics.median(paired), paired)
        ours, theirs = self.interval, other.interval
        return Interval(ours.middle / theirs.middle, ours.low / theirs.high, ours.high / theirs.low)


def key_of(row: Row, keys: Sequence[str]) -> tuple[Any, ...]:
    return tuple(row.get(key) for key in keys)


def timings(row: Mapping[str, Any]) -> dict[str, Timing]:
    """All that a stored row has, by name."""
    names = [column.removesuffix("_samples_s") for column in row if column.endswith("_samples_s")]
    return {name: timing for name in names if (timing := Timing.of(row, name))}


def flattened(values: Row, drift: float = 0) -> Row:
    """Columns that end in their unit. `drift` is a user's own allowance, which widens each interval."""
    row: Row = {}
    for name, value in values.items():
        if isinstance(value, Size):
            row[f"{name}_{value.way}_bytes"] = value.bytes
        elif isinstance(value, Timing):
            middle, low, high = value.interval
            down, up = (math.hypot(math.log(end / middle), math.log1p(drift)) for end in (low, high))
            row[f"{name}_s"] = middle
            row[f"{name}_low_s"] = middle / math.exp(down)
            row[f"{name}_high_s"] = middle * math.exp(up)
            row[f"{name}_samples_s"] = list(value.samples)
            row[f"{name}_rounds_s"] = list(value.rounds)
            row["rounds"] = len(value.rounds)
        else:
            row[name] = value
    return row


def noisy(row: Mapping[str, Any]) -> str | None:
    """Names the row's timings whose interval is wide."""
    wide = [name for name in timings(row) if row[f"{name}_high_s"] > NOISY_RATIO * row[f"{name}_low_s"]]
    return ", ".join(name.removesuffix("_per_token").replace("_", " ") for name in wide) or None
