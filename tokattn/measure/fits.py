"""Scaling laws fitted to measurements."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

FIT_POINTS = 3  # the longest lengths, where the leading term dominates
FIT_SPAN = 4  # of the longest to the shortest: over less, a little noise is a large change of slope
FLAT = 0.02  # a size that changes by less than this share of itself is a constant, not a line


@dataclass(frozen=True)
class PowerLaw:
    """y ∝ x ** exponent over start..stop. If there is a `constant`, y is that plus a line."""

    exponent: float
    low: float
    high: float
    start: int
    stop: int
    constant: float | None = None

    @property
    def margin(self) -> float:
        return max(self.high - self.exponent, self.exponent - self.low)

    def __str__(self) -> str:
        law = f"n^{self.exponent:z.2f} ± {self.margin:.2f}"
        if self.constant is not None:
            law = "n^1.00 (linear, plus a constant)" if self.constant else "n^1.00 (linear)"
        return f"{law} over {self.start:,}–{self.stop:,} tokens"


def _longest(x: Sequence[float], y: Sequence[float], span: float = 1) -> list[int]:
    """The places of the largest x that have a y, in order. Empty if there are too few.

    More are taken until the last is `span` times the first, if there are that many.
    """
    known = [place for place in np.argsort(x).tolist() if y[place] is not None and y[place] > 0]
    if len({x[place] for place in known[-FIT_POINTS:]}) < FIT_POINTS:
        return []
    counts = (count for count in range(FIT_POINTS, len(known)) if x[known[-1]] >= span * x[known[-count]])
    return known[-next(counts, len(known)) :]


def _slope(x: Float[np.ndarray, "N"], y: Float[np.ndarray, "N *R"]) -> Float[np.ndarray, "*R"]:
    return np.polyfit(np.log(x), np.log(y), deg=1)[0]


def line(x: Sequence[float], y: Sequence[float], within: float) -> PowerLaw | None:
    """A constant plus a line, which a slope in log-log would hide. None unless the last values lie on one.

    `within` is how far from it they may lie, as a share of their rise.
    """
    if not (places := _longest(x, y)):
        return None
    lengths, values = (np.array([column[place] for place in places], float) for column in (x, y))
    start, stop, rise = int(lengths[0]), int(lengths[-1]), values[-1] - values[0]
    off_line = abs(values - np.interp(lengths, lengths[[0, -1]], values[[0, -1]])).max()
    constant, slack = values[0] - rise * start / (stop - start), within * rise
    if rise <= FLAT * values[-1] or off_line > slack or constant < -slack:
        return None
    return PowerLaw(1.0, 1.0, 1.0, start, stop, float(constant) if constant > slack else 0.0)


def power_law(x: Sequence[float], y: Sequence[float]) -> PowerLaw | None:
    """Least squares in log-log, with the range of the slopes from each length to the next."""
    if not (places := _longest(x, y, FIT_SPAN)):
        return None
    lengths, values = (np.array([column[place] for place in places], float) for column in (x, y))
    local = np.diff(np.log(values)) / np.diff(np.log(lengths))
    ends = (float(local.min()), float(local.max()), int(lengths[0]), int(lengths[-1]))
    return PowerLaw(float(_slope(lengths, values)), *ends)


def timed_power_law(
    x: Sequence[float], y: Sequence[float], rounds: Sequence[Sequence[float]]
) -> PowerLaw | None:
    """The same slope, with a 95% interval from the slopes that each round gives by itself."""
    from scipy.special import stdtrit

    law, places = power_law(x, y), _longest(x, y, FIT_SPAN)
    if law is None:
        return None
    lengths, count = (
        np.array([x[place] for place in places], float),
        min(len(rounds[place]) for place in places),
    )
    if count > 1:
        slopes = _slope(lengths, np.array([rounds[place][:count] for place in places]))
        error = 1.25 * slopes.std(ddof=1) / count**0.5  # a median errs by a quarter more than a mean
        margin = stdtrit(count - 1, 0.975) * error
    else:  # one round's noise shows only in how far the points lie from their line
        _, covariance = np.polyfit(np.log(lengths), np.log([y[place] for place in places]), deg=1, cov=True)
        margin = stdtrit(len(places) - 2, 0.975) * covariance[0, 0] ** 0.5
    return PowerLaw(
        law.exponent, float(law.exponent - margin), float(law.exponent + margin), law.start, law.stop
    )


def crossover(x: Sequence[float], y: Sequence[float]) -> float | None:
    """Fits y = a + bx + cx² to relative error, and gives the x at which the last two terms are equal."""
    from scipy.optimize import nnls

    lengths, values = np.array(x, float), np.array(y, float)
    lengths, values = lengths[values > 0], values[values > 0]
    if len(set(lengths)) < 4:
        return None
    scale = lengths.max()
    (_, linear, quadratic), _ = nnls(
        np.vander(lengths / scale, 3, True) / values[:, None], np.ones(len(values))
    )
    return float(scale * linear / quadratic) if linear > 0 and quadratic > 0 else None
