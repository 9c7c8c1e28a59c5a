"""How models stretch RoPE past the length that they were first trained at. Rates are radians a position."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

Rates = Float[np.ndarray, "F"]


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int

    magnitude = 1.0

    def stretched(self, rates: Rates, theta: float) -> Rates:
        """Pairs that turn often within the trained length keep their rate; slow ones are slowed further."""
        turns = self.original_context * rates / (2 * np.pi)
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        return rates * (kept + (1 - kept) / self.factor)


@dataclass(frozen=True)
class Yarn:
    """Peng et al., 2023. As Llama 3's, but the blend is linear in a pair's index, and vectors grow."""

    factor: float
    original_context: int
    magnitude: float
    fast_turns: float
    slow_turns: float
    whole_pairs: bool

    def stretched(self, rates: Rates, theta: float) -> Rates:
        def pair_that_makes(turns: float) -> float:
            return len(rates) * math.log(self.original_context / (2 * math.pi * turns), theta)

        first, last = pair_that_makes(self.fast_turns), pair_that_makes(self.slow_turns)
        if self.whole_pairs:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * len(rates) - 1)
        slowed = np.clip((np.arange(len(rates)) - first) / (last - first or 1e-3), 0, 1)
        return rates * (1 - slowed + slowed / self.factor)


@dataclass(frozen=True)
class Slowed:
    """Each pair by a factor of its own, or all by one."""

    factors: tuple[float, ...]
    magnitude: float = 1.0
    rotated_share: float = 1.0  # the slowest pairs beyond it stand still

    def stretched(self, rates: Rates, theta: float) -> Rates:
        is_rotated = np.arange(len(rates)) < int(self.rotated_share * len(rates))
        return rates / np.array(self.factors) * is_rotated


@dataclass(frozen=True)
class LongRope:
    """Ding et al., 2024: one set of factors for a text that fits the trained length, and one for longer."""

    short: Slowed
    long: Slowed
    original_context: int

    @property
    def magnitude(self) -> float:
        return self.short.magnitude

    def for_length(self, tokens: int) -> Slowed:
        return self.long if tokens > self.original_context else self.short

    def stretched(self, rates: Rates, theta: float) -> Rates:
        return self.short.stretched(rates, theta)


RopeScaling = Llama3Scaling | Yarn | Slowed | LongRope
