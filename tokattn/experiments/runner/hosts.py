"""A sweep whose mesh may span several processes. Process 0 decides and records; the others follow it."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from tokattn.errors import UserError
from tokattn.experiments.runner.experiment import Request
from tokattn.experiments.runner.rounds import Timed
from tokattn.experiments.runner.sweep import SweepSettings
from tokattn.measure.point import Point, Row
from tokattn.measure.processes import ProcessSettings, exchange

RELEASE = "release"


@dataclass
class HostsSettings(SweepSettings):
    processes: ProcessSettings = field(default_factory=ProcessSettings)


class AcrossHosts(Timed):
    Settings: ClassVar[type[Any]] = HostsSettings

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.processes: ProcessSettings = self.settings.processes
        self.follows, self._awaited = self.processes.index > 0, False  # whether others wait for an order
        if self.processes.count > 1:
            if (
                self.settings.profile
                or self.settings.limits.isolate
                or "limits.timeout_s" in request.overridden
            ):
                raise UserError("profile, limits.isolate and limits.timeout_s are for one process: drop them")
            self.settings.limits.isolate = False

    def identity(self) -> Row:
        return super().identity() | {"processes": self.processes.count}

    def prepare(self) -> Row:
        if self.processes.count == 1:
            return super().prepare()
        devices = self.processes.join()
        shared = json.dumps(self.identity() | {"weights": None})  # each host's copy has its own file times
        if len(set(exchange(hashlib.sha256(shared.encode()).hexdigest()))) > 1:
            raise UserError("the processes have different settings: only processes.index may differ")
        if self.settings.mesh.devices != devices:
            raise UserError(f"the processes have {devices} devices: set mesh.* to multiply to that")
        machine = super().prepare()
        self.device = dataclasses.replace(self.device, memory_bytes=min(exchange(self.device.memory_bytes)))
        self._awaited = not self.follows
        return machine

    def follow(self) -> None:
        self.prepare()
        while order := exchange(None)[0]:
            if order == RELEASE:
                self.release()
            else:
                self.row(self.points[order[0]], *order[1:])

    def attempt(self, point: Point, round_: int = 0, probes: bool = False) -> Iterator[Row]:
        leads, self._awaited = self._awaited, False
        if leads:
            exchange([self.points.index(point), round_, probes])
        for columns in super().attempt(point, round_, probes):
            # Unlike a refusal, this may have struck one process alone, and then they are out of step.
            if self.processes.count > 1 and columns.get("status") in ("error", "oom"):
                raise UserError(
                    f"{columns['reason']}: mend it and resume, or run without {self.label(point)}"
                )
            yield columns
        self._awaited = leads

    def release(self) -> None:
        if self._awaited:  # all must build the next weights together
            exchange(RELEASE)
        super().release()

    def close(self) -> None:
        if self._awaited:
            self._awaited = False
            exchange(None)
        super().close()
