"""Measures the points that a record still lacks.

Points take turns, in rounds, so that what slows the machine for a while slows all of them, and shows in their
error bars. A point's first round measures everything. One that timed something has more, which only time.
"""

import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokattn.devices import memory
from tokattn.devices.device import Device
from tokattn.errors import Failure
from tokattn.measure import quantities
from tokattn.measure.bench import Bench
from tokattn.measure.point import Point
from tokattn.measure.quantities import Row, key_of
from tokattn.runner.executors import Executor, Turn, call
from tokattn.runner.experiment import Experiment, Plan

GROUP_POINTS = 32  # that take turns; their compiled programs are all held until the group ends
# By a resume, since the cause may have been mended.
TRIED_AGAIN = ("error", "timeout", "skipped", "unsupported")


@dataclass
class Rounds:
    experiment: Experiment
    plan: Plan
    executor: Executor
    device: Device
    folder: Path
    latest: dict[tuple[Any, ...], Row] = field(default_factory=dict)  # the caller adds each new row
    answers: dict[Any, Any] = field(default_factory=dict)
    group: str = ""  # names the points that are now taking turns

    def _stored(self, columns: Row) -> Row | None:
        return self.latest.get(key_of(columns, self.experiment.keys))

    def next_round(self, row: Row | None) -> int | None:
        """The round that a stored row is waiting for. None if it is done."""
        if row is None or row["status"] in TRIED_AGAIN:
            return 0
        had = row.get("rounds") if row["status"] == "ok" else None
        return had if had and had < self.plan.timing.rounds else None

    def _waits_for(self, point: Point) -> int | None:
        if point.parts is None:
            return self.next_round(self._stored(point.axes))
        return None if point.parts and not self._missing(point) else 0

    def _missing(self, point: Point) -> list[Row]:
        return [part for part in point.parts or () if self.next_round(self._stored(point.axes | part)) == 0]

    def steps_left(self) -> int | None:
        """Turns, or the rows of a point that makes several. None if that cannot be known."""
        points = self.plan.points
        if any(point.parts is not None and not point.parts for point in points):
            return None
        rounds = [self._waits_for(point) for point in points if point.parts is None]
        turns = sum(self.plan.timing.rounds - round_ for round_ in rounds if round_ is not None)
        return turns + sum(len(self._missing(point)) for point in points)

    def _groups(self) -> Iterator[list[int]]:
        """The points that are waiting. Those that a report sets against each other stay together."""
        cohorts: dict[Any, list[int]] = {}
        for index, point in enumerate(self.plan.points):
            if self._waits_for(point) is not None:
                cohorts.setdefault(point.cohort if self.plan.timing.rounds > 1 else index, []).append(index)
        group: list[int] = []
        for cohort in cohorts.values():
            for start in range(0, len(cohort), GROUP_POINTS):
                if len(group) + len(part := cohort[start : start + GROUP_POINTS]) > GROUP_POINTS:
                    yield sorted(group)
                    group = []
                group += part
        yield sorted(group)

    def rows(self) -> Iterator[Row]:
        """Each new line of the record."""
        for count, group in enumerate(self._groups()):
            if count:
                self.executor.release()
            self.group = uuid.uuid4().hex[:8]
            for round_ in range(self.plan.timing.rounds):
                for index in group:
                    if self._waits_for(self.plan.points[index]) == round_:
                        yield from self.turn(index, round_)

    def turn(self, index: int, round_: int) -> Iterator[Row]:
        if self.plan.points[index].parts is None:
            yield self._one_row(index, round_)
        else:
            yield from self._whole_rows(index)

    def _hides_peaks(self) -> bool:
        """A new process compiles every program again, so it is started only when a peak needs it."""
        if self.device.peak_method != "allocator" or self.executor.follows:
            return False
        is_gpu_worker = self.device.platform == "gpu" and self.executor.isolation == "worker"
        return call(self.executor, memory.is_mark_high) if is_gpu_worker else True

    def _measured(self, index: int, round_: int = 0, before: Row | None = None) -> Iterator[Row]:
        if round_ == 0 and self._hides_peaks():
            self.executor.release()  # an allocator's marks and reservations fall only with its process
        budget, earlier = self.plan.timing.of_round(round_), quantities.timings(before or {})
        bench = Bench(self.device, self.folder, budget, self.group, round_, earlier, self.answers)
        return self._run(Turn(self.experiment.measure, index, self.plan.points[index], bench))

    def _run(self, turn: Turn) -> Iterator[Row]:
        for columns, answers in self.executor.run(turn):
            self.answers = answers
            yield columns

    def _extra(self, measure: Callable[[Any, Bench], Iterable[Row]], point: Point) -> Row:
        row: Row = {}
        try:
            for columns in self._run(Turn(measure, None, point, Bench(self.device, answers=self.answers))):
                row |= quantities.flattened(columns)
        except Failure as failure:
            row["left_out"] = failure.reason
        return row

    def _blank(self, point: Point) -> Row:
        if self.executor.isolation is None:
            return point.columns | {"status": "ok"}
        place = {"isolation": self.executor.isolation, "threads": self.device.threads}
        return point.columns | {
            "status": "ok",
            "reason": None,
            **place,
            "device_memory_bytes": self.device.memory_bytes,
            **({"jax_memory_share": self.device.jax_memory_share} if self.device.platform == "gpu" else {}),
        }

    def _one_row(self, index: int, round_: int) -> Row:
        point = self.plan.points[index]
        before = self._stored(point.axes) if round_ else None
        row: Row = {}
        try:
            for columns in self._measured(index, round_, before):
                row |= quantities.flattened(columns, self.plan.timing.drift or 0)
        except Failure as failure:
            if before:
                return before | {"reason": f"round {round_ + 1} failed: {failure.reason}"}
            row |= {"status": failure.status, "reason": failure.reason}
        if "rounds" in row:
            row["timing_group"] = self.group
        if before:
            return before | row | {"reason": None, "rounds": round_ + 1}
        if self.experiment.extra and row.get("status", "ok") in ("ok", "skipped", "oom") and not round_:
            row |= self._extra(self.experiment.extra, point)
        return self._blank(point) | row

    def _whole_rows(self, index: int) -> Iterator[Row]:
        point = self.plan.points[index]
        blank, parts, made = self._blank(point), point.parts, 0
        try:
            for columns in self._measured(index):
                row = blank | (parts[made] if parts else {}) | columns
                made += 1
                if self.next_round(self._stored(row)) == 0:
                    yield row
        except Failure as failure:  # it stands in for the first row that it kept from being made
            lacking = self._missing(point)[:1] or parts[-1:] or [{}]
            yield blank | lacking[0] | {"status": failure.status, "reason": failure.reason}
