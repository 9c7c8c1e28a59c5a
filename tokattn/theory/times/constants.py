"""What a hardware file says about real times, under `timing`."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import yaml

from tokattn.theory.times.kernels import KernelModel

KINDS = (
    *("matmul", "attention_prefill", "attention_decode", "recurrence_prefill", "recurrence_decode"),
    *("experts", "all_reduce"),
)
Range = tuple[float, float]  # the measured time over the predicted one, at its lowest and highest
RANGES = ("token_range", "prefill_range", "first_token_range")


@dataclass(frozen=True)
class Engine:
    """What a pass through a model takes beyond its kernels' own times."""

    launch_share: float  # of the kernels' fixed costs, which is left when they run back to back
    step_s: float
    layer_s: float  # norms, RoPE and activations are kernels too
    sequence_s: float  # choosing a token, and the scheduler's bookkeeping
    activation_passes: float  # how often, in a layer, those small kernels move a token's vector


@dataclass(frozen=True)
class Scheduler:
    """How requests that are served together hold each other up."""

    memory_share: float  # of the device, which a server gives to weights and caches
    stall_share: float  # of the other requests' prefills, which falls between one request's tokens
    first_steps: float  # of the server's, which a request waits for if others are running
    crowding: float  # of the others' prefills, which a request waits for since they arrive in bursts


@dataclass(frozen=True)
class Timing:
    kernels: Mapping[str, KernelModel]
    engine: Engine
    scheduler: Scheduler
    token_range: Range
    prefill_range: Range
    first_token_range: Range
    caveat: str | None = None  # which goes into an estimate's notes

    def __post_init__(self) -> None:
        if missing := [kind for kind in KINDS if kind not in self.kernels]:
            raise ValueError(f"it has no kernel {missing[0]}")
        groups = (*self.kernels.values(), self.engine, self.scheduler)
        if not all(0 <= value < math.inf for group in groups for value in vars(group).values()):
            raise ValueError("a constant is negative or not finite")
        if not all(
            one.compute_share and one.bandwidth_share and one.sharpness for one in self.kernels.values()
        ):
            raise ValueError("a kernel's share or sharpness is 0")

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        token, prefill, first = ((float(low), float(high)) for low, high in (settings[one] for one in RANGES))
        return cls(
            {kind: KernelModel(**constants) for kind, constants in settings["kernels"].items()},
            Engine(**settings["engine"]),
            Scheduler(**settings["scheduler"]),
            token,
            prefill,
            first,
            settings.get("caveat"),
        )

    def as_yaml(self) -> str:
        def numbers(constants: Any) -> dict[str, float]:
            return {name: value for name, value in vars(constants).items() if value}

        stored = {
            "kernels": {kind: numbers(kernel) for kind, kernel in self.kernels.items()},
            "engine": vars(self.engine),
            "scheduler": vars(self.scheduler),
            **{name: list(getattr(self, name)) for name in RANGES},
            **({"caveat": self.caveat} if self.caveat else {}),
        }
        return yaml.safe_dump({"timing": stored}, default_flow_style=None, sort_keys=False, width=100)

    def borrowed(self, lender: str) -> Self:
        """For hardware that nobody measured. Its ranges reach twice as far, in ratio."""
        ranges = {name: getattr(self, name) for name in RANGES}
        wider: dict[str, Any] = {
            name: (round(low**2, 2), round(high**2, 2)) for name, (low, high) in ranges.items()
        }
        caveat = (
            f"Nothing was measured on this hardware: its predictions borrow the constants of {lender}, "
            "with wider ranges. +experiment=calibrate fits its own."
        )
        return dataclasses.replace(self, caveat=caveat, **wider)

    def kernel(self, kind: str, variety: str | None) -> KernelModel:
        nearest = "fp8" if variety == "int8" else variety  # which also scales its activations first
        return self.kernels.get(f"{kind}_{nearest}") or self.kernels[kind]
