"""An executor in the caller's own process, for a caller who already holds the device."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokattn.devices import local, target
from tokattn.devices.device import Device
from tokattn.errors import UserError
from tokattn.measure.bench import Workspace
from tokattn.runner.executors import Job, attempt
from tokattn.theory.hardware import Hardware


@dataclass
class Limits:
    timeout_s: float = 600
    memory_bytes: float | None = None
    isolate: bool | None = None

    def __post_init__(self) -> None:
        if not 0 < self.timeout_s <= 1e6 or (self.memory_bytes is not None and not self.memory_bytes > 0):
            raise UserError("limits.timeout_s (at most 1e6) and limits.memory_bytes must be above 0")


def describe(limits: Limits, hardware: Hardware | None = None) -> Device:
    """This process's device, or else a target, with the memory that the user allows it."""
    device = target.describe(hardware) if hardware else local.describe()
    if limits.memory_bytes is None:
        return device
    return dataclasses.replace(device, memory_bytes=int(limits.memory_bytes), jax_memory_share=None)


class InProcess:
    isolation, follows = "in_process", False

    def __init__(self, limits: Limits) -> None:
        self._limits, self._workspace = limits, Workspace()

    def start(self) -> Device:
        return describe(self._limits)

    def run(self, job: Job) -> Iterator[Any]:
        return attempt(job, self._workspace)

    def release(self) -> None:
        self._workspace.kept.clear()

    def close(self) -> None:
        self.release()
