"""An accelerator as its datasheet and its runtime state it, and the roofline that follows."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from numbers import Real
from typing import Any, Self

from tokattn.errors import UserError, require_choice, require_count
from tokattn.theory.chip import AMPERE, Chip
from tokattn.theory.config import ITEM_BYTES
from tokattn.theory.formats import ARITHMETIC


@dataclass(frozen=True)
class Gpu:
    """What a compiler needs to know of an NVIDIA GPU. A core is a streaming multiprocessor."""

    kind: str  # the name that CUDA reports
    capability: int  # 10 * major + minor
    cores: int
    fpus_per_core: int
    threads_per_core: int
    blocks_per_core: int
    shared_bytes_per_core: int
    shared_bytes_per_block: int  # the limit that a kernel can opt in to
    l2_bytes: int
    clock_hz: float

    def __post_init__(self) -> None:
        if not isinstance(self.kind, str) or not self.kind:
            raise UserError(f"hardware.gpu.kind={self.kind!r} must be a name, such as Tesla T4")
        if not isinstance(self.capability, int) or self.capability < 10:
            raise UserError(
                f"hardware.gpu.capability={self.capability!r} must be 10 * major + minor, such as 75 for 7.5"
            )
        counts = [field.name for field in fields(self) if field.type is int]
        require_count(**{f"hardware.gpu.{name}": getattr(self, name) for name in counts})
        _require_base_units("gpu.clock_hz", self.clock_hz, example="1.98e9")

    @classmethod
    def of(cls, settings: Any) -> Self:
        _require_keys("hardware.gpu", settings, cls)
        return cls(**settings)


@dataclass(frozen=True)
class Hardware:
    name: str
    memory_bytes: float
    bytes_per_s: float
    flops_per_s: Mapping[str, float]  # dense matmuls, by dtype
    gpu: Gpu | None = None
    jax_memory_share: float | None = None  # of the memory, which JAX may use unless it is told otherwise

    def __post_init__(self) -> None:
        if not isinstance(self.flops_per_s, Mapping) or not self.flops_per_s:
            raise UserError("hardware.flops_per_s must give a rate for each dtype, as in {bfloat16: 989e12}")
        sizes = {"memory_bytes": self.memory_bytes, "bytes_per_s": self.bytes_per_s}
        for dtype, rate in self.flops_per_s.items():
            require_choice("dtype in hardware.flops_per_s", dtype, (*ITEM_BYTES, *ARITHMETIC))
            sizes[f"flops_per_s.{dtype}"] = rate
        if not self.flops_per_s.keys() & ITEM_BYTES.keys():
            raise UserError(f"hardware.flops_per_s needs a rate for one of {', '.join(ITEM_BYTES)}")
        for key, value in sizes.items():
            _require_base_units(key, value, example="80e9")
        share = self.jax_memory_share
        is_share = type(share) is not bool and isinstance(share, Real) and 0 < float(share) <= 1
        if share is not None and not is_share:
            raise UserError(
                f"hardware.jax_memory_share={share!r} must be above 0 and at most 1, such as 0.75"
            )

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """From the contents of a YAML."""
        _require_keys("hardware", settings, cls)
        values = dict(settings)
        if values.get("gpu") is not None:
            values["gpu"] = Gpu.of(values["gpu"])
        return cls(**values)

    @property
    def chip(self) -> Chip:
        """Without a `gpu` block or a TPU's name, it is taken for a GPU that has a fused kernel."""
        if self.gpu:
            return Chip("gpu", self.gpu.capability)
        return Chip("tpu") if "TPU" in self.name.upper() else Chip("gpu", AMPERE)

    @property
    def jax_memory_bytes(self) -> int | None:
        if self.jax_memory_share is None:
            return None
        return round(self.jax_memory_share * self.memory_bytes)

    @property
    def usual_dtype(self) -> str:
        return next(dtype for dtype in ("bfloat16", "float16", "float32") if dtype in self.flops_per_s)

    def roofline(
        self, flops: Mapping[str, int] | None, traffic: int | None
    ) -> tuple[float | None, str | None]:
        """The least seconds that a pass can take, and the ceiling that sets them. FLOPs are by dtype."""
        if flops is None or traffic is None or flops.keys() - self.flops_per_s.keys():
            return None, None
        compute_s = sum(count / self.flops_per_s[dtype] for dtype, count in flops.items())
        return max((compute_s, "compute"), (traffic / self.bytes_per_s, "bandwidth"))


def _require_keys(group: str, settings: Any, schema: type) -> None:
    known = [field.name for field in fields(schema)]
    required = [field.name for field in fields(schema) if field.default is MISSING]
    needs = f"{group} needs {', '.join(required)}"
    if not isinstance(settings, Mapping):
        raise UserError(f"{group}={settings!r} is not a block of settings: {needs}")
    for key in settings:
        if key not in known:
            raise UserError(f"{group}.{key} is not a setting: {needs}")
    for key in required:
        if key not in settings:
            raise UserError(f"{group}.{key} is missing: {needs}")


def _require_base_units(key: str, value: Any, example: str) -> None:
    # No device is this small or slow, so such a number was meant as GB, GHz or TFLOP/s.
    if not isinstance(value, Real) or not 1e6 <= float(value) < math.inf:
        raise UserError(f"hardware.{key}={value!r} must be a number in base units, such as {example}")
