"""What a variant is: a layer that mixes tokens, its cache, and the costs that it declares."""

import copy
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import jax
from flax import nnx
from jaxtyping import Array, Float, PyTree

from tokattn.attention import kernels
from tokattn.attention.part import BUILT_IN
from tokattn.attention.positions import Span
from tokattn.errors import UserError
from tokattn.theory import blocks
from tokattn.theory.chip import CPU, Chip
from tokattn.theory.config import ModelConfig
from tokattn.theory.layers import Choosing, Matrices, Matrix, token_flops

if TYPE_CHECKING:
    from tokattn.attention.mask_rule import MaskRule


class Mixer(Protocol):
    """The Flax NNX module that a variant builds. Without a cache, the span is a whole sequence."""

    def init_cache(self, batch: int, capacity: int) -> PyTree: ...

    def __call__(
        self, x: Float[Array, "B T D"], span: Span, cache: PyTree | None
    ) -> tuple[Float[Array, "B T D"], PyTree | None]: ...


@dataclasses.dataclass(frozen=True)
class Core:
    """A layer's attention alone, without projections, and the shapes of its inputs."""

    function: Callable[..., Array]
    inputs: tuple[jax.ShapeDtypeStruct, ...]


@dataclasses.dataclass(frozen=True)
class Variant:
    """Subclass as a frozen dataclass whose fields are the settings. Only `build` is required.

    Costs are for one layer and one sequence. One that is not declared stays empty in every result.
    """

    # What a user's layer did when its model was loaded. It is no setting: it only tells two loads apart.
    layer_trace: Any = dataclasses.field(default=None, init=False, repr=False)
    # For built-in variants. What a user's layer uses is found by tracing it.
    uses_kv_heads: ClassVar[bool] = True
    ignored_positions: ClassVar[tuple[str, ...]] = ()
    is_recurrent: ClassVar[bool] = False  # which kind of kernel its time is predicted as
    rotates_heads: ClassVar[bool] = True  # False if RoPE applies to vectors of another size
    weights_prefix: ClassVar[str] = "attention"  # of its weights' names in a family's weight map

    @property
    def definitions(self) -> tuple[Any, ...]:
        """The class or functions that its author wrote."""
        return (type(self),)

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def is_built_in(self) -> bool:
        return all((one.__module__ or "").startswith(BUILT_IN) for one in self.definitions)

    @property
    def is_opaque(self) -> bool:
        """Whether its layer runs a user's code, which only tracing the layer can tell anything about."""
        return not self.is_built_in and type(self).build is not Variant.build

    @property
    def is_plain(self) -> bool:
        """Whether it is the standard layer under a mask, and no more."""
        return False

    @property
    def can_share_cache(self) -> bool:
        """Whether another layer of its kind can read its keys and values."""
        return False

    @property
    def mask_rule(self) -> "MaskRule | None":
        """Its mask, if it has one."""
        return None

    def with_mask_pinned(self) -> Self:
        """With its mask as it is now, for good."""
        return self

    def refusal_for(self, use: str) -> str | None:
        """Why it cannot serve for `training`, `a prefix cache` or `decoding without a cache`."""
        return None

    @property
    def settings(self) -> dict[str, Any]:
        names = (field.name for field in dataclasses.fields(self))
        return {name: getattr(self, name) for name in names if name != "layer_trace"}

    def __call__(self, *unnamed: Any, **settings: Any) -> Self:
        """The same variant with other settings."""
        if unnamed:
            raise UserError(f"attention {self.name} takes its settings by name: {', '.join(self.settings)}")
        return self.with_settings(settings)

    def with_settings(self, settings: dict[str, Any]) -> Self:
        return dataclasses.replace(self, **settings)

    def __and__(self, other: Any) -> Any:
        name = getattr(other, "name", repr(other))
        raise UserError(f"attention {self.name} and {name} cannot share a layer: list them, to mix by layer")

    def with_layer_trace(self, trace: Any) -> Self:
        traced = copy.copy(self)
        object.__setattr__(traced, "layer_trace", trace)
        return traced

    def build(self, config: ModelConfig, rngs: nnx.Rngs) -> Mixer:
        raise NotImplementedError(f"{type(self).__name__} must define build(config, rngs)")

    def matrices(self, config: ModelConfig) -> Matrices:
        """What a weight format applies to. By default, one matrix that has its projections' FLOPs."""
        flops = self.projection_flops(config)
        return {"q": Matrix(int(flops) // (2 * config.d_model), config.d_model)} if flops else {}

    def params(self, config: ModelConfig) -> int | None:
        return None

    def projection_flops(self, config: ModelConfig) -> int | None:
        """FLOPs for each token that do not depend on the context."""
        return None

    def cache_bytes(self, config: ModelConfig, context: int) -> int | None:
        return None

    def cache_heads(self, config: ModelConfig) -> int:
        """The parts into which devices can divide its cache."""
        return config.kv_heads if self.uses_kv_heads else config.heads

    def cache_traffic_bytes(self, config: ModelConfig, start: int, stop: int) -> int | None:
        """The part of the cache that the tokens at start..stop-1 must read or write. By default, all."""
        return self.cache_bytes(config, stop)

    def stored_dtype(self, config: ModelConfig) -> str:
        """The dtype of its cache. That of a user's layer is read from the cache itself instead."""
        return config.stored_dtype

    def flops(self, config: ModelConfig, start: int, stop: int) -> int | None:
        """FLOPs of mixing the tokens at start..stop-1 with their past."""
        return None

    def choosing(self, config: ModelConfig, start: int, stop: int) -> Choosing | None:
        """The part of that which goes into choosing keys, if it does choose."""
        return None

    def summed_flops(self, config: ModelConfig, contexts: range, cached: bool) -> int | None:
        """`flops` of one decode step at each of these consecutive contexts."""
        total = 0
        for context in contexts:
            step = self.flops(config, context - 1 if cached else 0, context)
            if step is None:
                return None
            total += int(step)
        return total

    def scratch_bytes(self, config: ModelConfig, context: int) -> int | None:
        """What its attention adds to its inputs, output included. A `workload` makes it needless."""
        return None

    def layer_bytes(self, config: ModelConfig, context: int, batch: int, chip: Chip) -> int | None:
        """All that it holds in a prefill, if that is not its projections and then its attention alone."""
        return None

    def token_entries(self, config: ModelConfig) -> tuple[int, int]:
        """For each token of a prompt: those that its projections write, and those of Q, K and V."""
        return config.qkv_dim, config.qkv_dim

    def workload(self, config: ModelConfig, context: int) -> kernels.Workload | None:
        """What a prefill asks of a softmax kernel, if it uses one. The three methods below follow from it."""
        return None

    def kernel(self, config: ModelConfig, context: int, chip: Chip = CPU) -> str | None:
        workload = self.workload(config, context)
        return kernels.choose(config.kernel, workload, chip) if workload else None

    def scores_bytes(self, config: ModelConfig, context: int, chip: Chip = CPU) -> int | None:
        """The textbook figure: the scores that exist at one time, in the model's dtype."""
        if (workload := self.workload(config, context)) is None:
            return None
        return _costed_kernel(config, workload, chip).scores_held(workload) * config.item_bytes

    def attention_bytes(self, config: ModelConfig, context: int, batch: int, chip: Chip) -> int | None:
        """What attention adds to its inputs on that chip, for the whole batch: its scratch and its output."""
        if (declared := self.scratch_bytes(config, context)) is not None:
            return batch * declared
        if (workload := self.workload(config, context)) is None:
            return None
        scratch = _costed_kernel(config, workload, chip).scratch_bytes(workload, chip)
        return batch * (scratch + workload.output_bytes)

    def core(self, config: ModelConfig, batch: int, context: int) -> Core | None:
        return None


@dataclasses.dataclass(frozen=True)
class Projected(Variant):
    """A variant whose only weights are the usual projections: queries, keys, values and output."""

    def matrices(self, config: ModelConfig) -> Matrices:
        return blocks.projections(config)

    def params(self, config: ModelConfig) -> int:
        return blocks.projection_params(config)

    def projection_flops(self, config: ModelConfig) -> int:
        return token_flops(self.matrices(config))


def _costed_kernel(config: ModelConfig, workload: kernels.Workload, chip: Chip) -> kernels.Kernel:
    """One that is named has its formula even where it cannot run."""
    return kernels.get(kernels.choose("auto", workload, chip) if config.kernel == "auto" else config.kernel)
