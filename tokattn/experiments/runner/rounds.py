"""A sweep that times its points in rounds, so that a row's interval holds the machine's slow drift.

The first round measures everything, and its rows are recorded at once. Later rounds only time, and the rows
are then replaced by their final form.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from tokattn.errors import UserError
from tokattn.experiments.runner.sweep import Sweep
from tokattn.measure import timing, utilisation
from tokattn.measure.device import Ceilings
from tokattn.measure.point import Point, Row
from tokattn.report.record import key_of

GROUP_POINTS = 32  # timed in turn; their compiled programs are all held until the group ends


class Timed(Sweep):
    revises = True

    def finished(self, point: Point, row: Row) -> Row:
        """The columns that follow from the row's timings."""
        return {}

    def is_done(self, row: Row) -> bool:
        """A run that was stopped between rounds can leave a slow call short of samples."""
        counts = [len(row[f"{name}_samples_s"]) for name in timing.names(row) if row["status"] == "ok"]
        return super().is_done(row) and all(count >= self.settings.timing.repeats for count in counts)

    def rows(self, done: set[tuple[Any, ...]]) -> Iterator[Row | list[Row]]:
        waiting = [point for point in self.points if key_of(point.axes, self.keys) not in done]
        self._best: dict[str, Ceilings] = {}  # by dtype
        for start in range(0, len(waiting), GROUP_POINTS):
            group: list[tuple[Point, list[Row]]] = [(point, []) for point in waiting[start:][:GROUP_POINTS]]
            probed: set[str] = set()
            for point, results in group:
                results.append(self._measured(point, 0, probed))
                yield self._pooled(point, results)
            try:
                self._time_again(group)
            except (KeyboardInterrupt, UserError):
                yield [self._pooled(point, results) for point, results in group]  # the rounds so far
                raise
            yield [self._pooled(point, results) for point, results in group]
            self.release()

    def _time_again(self, group: list[tuple[Point, list[Row]]]) -> None:
        for round_ in range(1, self.settings.timing.rounds):
            probed: set[str] = set()
            for point, results in group:
                if results[-1]["status"] == "ok" and timing.names(results[0]):
                    results.append(self._measured(point, round_, probed))

    def _measured(self, point: Point, round_: int, probed: set[str]) -> Row:
        """A machine's speed dips for moments, so each round tries the ceilings, and the best are kept."""
        dtype = point.config.dtype
        row = self.row(point, round_, probes=dtype not in probed)
        if now := row.pop("ceilings", None):
            probed.add(dtype)
            best = self._best.setdefault(dtype, now)
            self._best[dtype] = Ceilings(*map(max, dataclasses.astuple(now), dataclasses.astuple(best)))
        return row

    def _pooled(self, point: Point, results: list[Row]) -> Row:
        row, whole = dict(results[0]), [result for result in results if result["status"] == "ok"]
        if not (whole and timing.names(row)):
            return row
        drift = self.settings.timing.drift_on(self.device.platform)
        for name in timing.names(row):
            row |= timing.pooled(name, [result[f"{name}_samples_s"] for result in whole], drift)
        row["rounds"] = len(whole)
        if len(whole) < len(results):
            row["reason"] = f"round {len(results)} failed: {results[-1]['reason']}"
        if ceilings := self._best.get(point.config.dtype):
            row |= utilisation.columns(row, ceilings, self.device)
        return row | self.finished(point, row)
