"""An accelerator as its datasheet and its runtime state it, and the constants that predict its times."""

import functools
import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from numbers import Real
from typing import Any, Self

from tokattn import configs
from tokattn.errors import UserError, first_line, require_choice, require_count
from tokattn.theory.chip import AMPERE, CPU, Chip
from tokattn.theory.config import ITEM_BYTES
from tokattn.theory.formats import ARITHMETIC
from tokattn.theory.times.constants import Timing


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
        counts = [one.name for one in fields(self) if one.type is int]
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
    link_bytes_per_s: float | None = None  # that one device can send to the others of its node
    threads: int | None = None  # of a CPU, on which its rates were measured
    timing: Timing = field(default_factory=lambda: _timing(None))

    def __post_init__(self) -> None:
        if not isinstance(self.flops_per_s, Mapping) or not self.flops_per_s:
            raise UserError("hardware.flops_per_s must give a rate for each dtype, as in {bfloat16: 989e12}")
        sizes = {"memory_bytes": self.memory_bytes, "bytes_per_s": self.bytes_per_s}
        for dtype, rate in self.flops_per_s.items():
            require_choice("dtype in hardware.flops_per_s", dtype, (*ITEM_BYTES, *ARITHMETIC))
            sizes[f"flops_per_s.{dtype}"] = rate
        if not self.flops_per_s.keys() & ITEM_BYTES.keys():
            raise UserError(f"hardware.flops_per_s needs a rate for one of {', '.join(ITEM_BYTES)}")
        if self.link_bytes_per_s is not None:
            sizes["link_bytes_per_s"] = self.link_bytes_per_s
        for key, value in sizes.items():
            _require_base_units(key, value, example="80e9")
        if self.threads is not None:
            require_count(**{"hardware.threads": self.threads})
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
        values["timing"] = _timing(values.get("timing"))
        return cls(**values)

    @property
    def chip(self) -> Chip:
        """Without a `gpu` block, `threads` or a TPU's name, it is taken for a GPU that has a fused kernel."""
        if self.gpu:
            return Chip("gpu", self.gpu.capability)
        if self.threads:
            return CPU
        return Chip("tpu") if "TPU" in self.name.upper() else Chip("gpu", AMPERE)

    @property
    def jax_memory_bytes(self) -> int | None:
        if self.jax_memory_share is None:
            return None
        return round(self.jax_memory_share * self.memory_bytes)

    @property
    def usual_dtype(self) -> str:
        return next(dtype for dtype in ("bfloat16", "float16", "float32") if dtype in self.flops_per_s)


@functools.cache
def _borrowed(lender: str) -> Timing:
    own = configs.read("hardware", lender)["timing"]
    return _borrowed(own) if isinstance(own, str) else Timing.of(own).borrowed(lender)


def _timing(settings: Any) -> Timing:
    """A file has its own constants, or names the preset whose constants it borrows."""
    if isinstance(lender := "h100" if settings is None else settings, str):
        return _borrowed(lender)
    try:
        return Timing.of(settings)
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise UserError(
            f"hardware.timing must name a preset, or be as calibrate writes it: {reason}"
        ) from error


def _require_keys(group: str, settings: Any, schema: type) -> None:
    known = [one.name for one in fields(schema)]
    required = [
        one.name for one in fields(schema) if one.default is MISSING and one.default_factory is MISSING
    ]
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
