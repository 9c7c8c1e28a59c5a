"""Several processes as one JAX cluster, and how they agree on a value."""

import json
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from tokattn.errors import UserError, require_count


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
    if jax.process_count() == 1:
        return [value]
    from jax.experimental.multihost_utils import process_allgather

    message = np.frombuffer(json.dumps(value).encode().ljust(128), np.uint8)  # JAX would round a float64
    with jax.set_mesh(None):
        return [json.loads(row.tobytes()) for row in process_allgather(message)]
