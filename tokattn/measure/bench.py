"""All that a measurement is handed besides its point: the device, a clock, and places to keep things."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokattn.devices import cores, heap
from tokattn.devices.device import Device
from tokattn.errors import Failure
from tokattn.measure.quantities import Timing
from tokattn.measure.timing import Budget, time_calls
from tokattn.units import human_bytes


@dataclass
class Workspace:
    """What lives beside the device from one measurement to the next. An executor owns it."""

    kept: dict[Hashable, Any] = field(default_factory=dict)
    largest: Callable[[float], float] = float  # of a value over all the processes that share a mesh


@dataclass(frozen=True)
class Bench:
    device: Device
    folder: Path = Path()  # the run's
    budget: Budget = field(default_factory=Budget)  # of this round
    group: str = ""  # names the points that are taking turns
    round: int = 0
    earlier: Mapping[str, Timing] = field(default_factory=dict)  # this point's rounds so far
    answers: dict[Hashable, Any] = field(default_factory=dict)  # small values, which outlive a worker
    workspace: Workspace = field(default_factory=Workspace)

    @property
    def first(self) -> bool:
        """Whether this is the point's first round. Later ones need only time."""
        return self.round == 0

    def keep[Value](self, key: Hashable, make: Callable[[], Value]) -> Value:
        """Makes something once for all rounds, such as a compiled program."""
        if key not in self.workspace.kept:
            self.workspace.kept[key] = make()
        return self.workspace.kept[key]

    def keep_last[Value](self, kind: str, key: Hashable, make: Callable[[], Value]) -> Value:
        """The same for something large, such as weights, of which only one of a kind is held."""
        slot: dict[Hashable, Value] = self.keep(kind, dict)
        if key not in slot:
            slot.clear()
            slot[key] = make()
        return slot[key]

    def once[Value](self, key: Hashable, find: Callable[[], Value]) -> Value:
        """Finds a plain value once for the whole run, such as the result of a search."""
        if key not in self.answers:
            self.answers[key] = find()
        return self.answers[key]

    def samples(self, call: Callable[[], Any], budget: Budget, has_run: bool = False) -> list[float]:
        with cores.pinned(self.device.threads):
            return time_calls(call, budget, has_run, self.workspace.largest)

    def time(self, name: str, call: Callable[[], Any], has_run: bool = False, per: int = 1) -> Timing:
        """This round's samples, each divided by `per`, joined to the earlier rounds of that name."""
        samples = self.samples(call, self.budget, has_run)
        return self.earlier.get(name, Timing()).with_round([sample / per for sample in samples])

    def require_room(self, needed_bytes: int) -> None:
        if needed_bytes > self.device.memory_bytes:
            free = human_bytes(self.device.memory_bytes)
            raise Failure("skipped", f"needs {human_bytes(needed_bytes)}, and the device has {free} free")
        if self.device.platform == "cpu":
            heap.make_room(needed_bytes, self.device.memory_bytes)
