"""One thing to measure."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tokattn.measure.bench import Bench
from tokattn.measure.quantities import Row


@dataclass(frozen=True, kw_only=True)
class Point:
    axes: Row  # the columns that name it
    inputs: Any = None  # whatever else measuring it needs
    # None: it makes one row, of all that is yielded. Otherwise each yield is a whole row, and these are the
    # columns that tell those rows apart, in order. Leave it empty if they cannot be known beforehand.
    parts: Sequence[Row] | None = None

    @property
    def columns(self) -> Row:
        """What each of its rows starts with."""
        return self.axes

    @property
    def resolved(self) -> str:
        """All that it stands for, beyond the run's settings. A folder resumes only if this is unchanged."""
        return repr(self.axes)

    @property
    def cohort(self) -> Hashable:
        """The same for points that a report will set against each other, which must be timed in turns."""
        return None

    def ready(self, bench: Bench) -> Self:
        """The point as it is handed to `measure`. This is called where the device is."""
        return self
