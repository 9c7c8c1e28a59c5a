"""A published figure, and the rule by which ours is judged against it."""

import math
from dataclasses import dataclass, field
from typing import Any

from tokattn.claims.readings import READINGS
from tokattn.errors import UserError, require_choice

TESTS = {
    "near": lambda excess, tolerance: abs(excess) <= tolerance,
    "under": lambda excess, tolerance: excess < -tolerance,
    "over": lambda excess, tolerance: excess > tolerance,
}


@dataclass
class Claim:
    claim: str
    source: str
    published: float
    unit: str  # as columns end: bytes, ratio, share; or exponent
    tolerance: float  # in the same unit
    test: str = "near"
    run: str | None = None  # None: no experiment can measure it
    figure: str | None = None  # a file of that run
    reading: str = "value"
    columns: list[str] = field(default_factory=list)
    where: dict[str, Any] = field(default_factory=dict)  # columns or settings that the rows must have
    against: dict[str, Any] = field(default_factory=dict)  # ours is divided by the claim with these changes
    remark: str = ""

    def __post_init__(self) -> None:
        require_choice("test", self.test, TESTS)
        require_choice("reading", self.reading, READINGS)
        if not (0 <= self.tolerance < math.inf and math.isfinite(self.published)):
            raise UserError(f"{self.claim!r} needs a finite published figure, and a tolerance of 0 or more")

    def verdict(self, ours: float | None, low: float | None = None, high: float | None = None) -> str:
        """All of an interval must pass the test, or all of it fail."""
        if ours is None:
            return "not_measurable"
        low, high = (ours if end is None else end for end in (low, high))
        nearest = min(max(self.published, low), high)
        passes = {TESTS[self.test](one - self.published, self.tolerance) for one in (low, nearest, high)}
        return "inconclusive" if len(passes) > 1 else "holds" if all(passes) else "differs"
