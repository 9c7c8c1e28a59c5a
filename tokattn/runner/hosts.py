"""An executor whose mesh spans several processes. Process 0 decides and records; the others follow it."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from tokattn.devices.device import Device
from tokattn.errors import Failure, UserError, require_count
from tokattn.measure.bench import Workspace
from tokattn.runner.executors import Job, Turn, attempt
from tokattn.runner.in_process import Limits, describe

RELEASE = "release"


@dataclass
class ProcessSettings:
    count: int = 1
    index: int = 0
    coordinator: str | None = None

    def __post_init__(self) -> None:
        require_count(**{"processes.count": self.count})
        if not 0 <= self.index < self.count:
            raise UserError(f"processes.index={self.index} must be from 0 to processes.count - 1")
        if self.count == 1 and self.coordinator:
            raise UserError("processes.coordinator needs processes.count of 2 or more")
        if self.count > 1 and not (self.coordinator or "").rpartition(":")[2].isdigit():
            raise UserError("processes.coordinator must be process 0's HOST:PORT, such as 127.0.0.1:29500")

    def join(self) -> int:
        """Gives the number of devices that they have together."""
        # Call stacks are compiled into a program, and collectives wait for ever unless all copies are equal.
        jax.config.update("jax_traceback_in_locations_limit", 0)
        if not jax.distributed.is_initialized():
            # By default the coordinator would listen on every interface, whichever one was named.
            address = self.coordinator
            jax.distributed.initialize(address, self.count, self.index, coordinator_bind_address=address)
        return jax.device_count()


def exchange(value: Any) -> list[Any]:
    """Every process's value, in order. All of them must call it at the same point."""
    message = np.frombuffer(json.dumps(value).encode().ljust(128), np.uint8)  # JAX would round a float64
    with jax.set_mesh(None):
        return [json.loads(row.tobytes()) for row in process_allgather(message)]


class Hosts:
    isolation = "in_process"

    def __init__(self, processes: ProcessSettings, devices: int, limits: Limits) -> None:
        self._processes, self._devices, self._limits = processes, devices, limits
        self.follows = processes.index > 0
        self._workspace = Workspace(largest=lambda value: max(exchange(value)))
        self._in_step = False  # whether all are known to be at the same place, so that an exchange is safe

    def start(self) -> Device:
        devices = self._processes.join()
        if self._devices != devices:
            raise UserError(f"the processes have {devices} devices: set mesh.* to multiply to that")
        device = describe(self._limits)
        least = min(exchange(device.memory_bytes))
        self._in_step = True
        return dataclasses.replace(device, memory_bytes=least)

    def _order(self, order: Any) -> None:
        if self._in_step and not self.follows:
            exchange(order)

    def run(self, job: Job) -> Iterator[Any]:
        if isinstance(job, Turn) and job.index is not None:
            self._order([job.index, job.bench.round])
        self._in_step = False
        try:
            yield from attempt(job, self._workspace)
        except Failure as failure:
            # Unlike a refusal, this may have struck one process alone, and then they are out of step.
            if failure.status in ("error", "oom"):
                point = f", or run without {job.point.label or 'this point'}" if isinstance(job, Turn) else ""
                raise UserError(f"{failure.reason}: mend it and resume{point}") from failure
            self._in_step = True
            raise
        self._in_step = True

    def follow(self, measure: Callable[[int, int], None]) -> None:
        """Measures each point and round that process 0 names, until it says to stop."""
        while order := exchange(None)[0]:
            if order == RELEASE:
                self.release()
            else:
                measure(*order)
        self._in_step = False

    def release(self) -> None:
        self._order(RELEASE)  # all must build the next weights together
        self._workspace.kept.clear()

    def close(self) -> None:
        self._workspace.kept.clear()
        if self._in_step:
            self._in_step = False
            exchange(None)
