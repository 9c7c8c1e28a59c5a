"""A sweep over several devices: its mesh, and what the devices send each other."""

import contextlib
import math
import re
from dataclasses import dataclass
from typing import Any

from tokattn.attention import mesh
from tokattn.devices import target
from tokattn.devices.device import Device
from tokattn.errors import require_count

COLLECTIVE = re.compile(
    r" = (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-done)?\("
)


@dataclass
class MeshSettings:
    data: int = 1
    tensor: int = 1
    sequence: int = 1

    def __post_init__(self) -> None:
        require_count(**{f"mesh.{axis}": size for axis, size in vars(self).items()})

    @property
    def devices(self) -> int:
        return self.data * self.tensor * self.sequence

    def entered(self, device: Device) -> contextlib.AbstractContextManager[Any]:
        shape = (self.data, self.tensor, self.sequence)
        if self.devices == 1:
            return contextlib.nullcontext()
        if device.target:
            return mesh.over(target.devices(device.target, self.devices), shape)
        return mesh.mesh(*shape)


def communication_bytes(compiled_text: str) -> int:
    """The bytes that a compiled program's collectives deliver to one device. A loop's body counts once."""
    results = " ".join(COLLECTIVE.findall(compiled_text))
    arrays = re.findall(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", results)
    return sum(
        int(bits or 8) // 8 * math.prod(int(n) for n in shape.split(",") if n) for bits, shape in arrays
    )
