"""What a variant is: a layer that mixes tokens, its cache, and the costs that it declares."""

import copy
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from tokattn.attention import kernels
from tokattn.attention.mask import View
from tokattn.attention.positions import Span, alibi_slopes
from tokattn.theory import blocks
from tokattn.theory.chip import CPU, Chip
from tokattn.theory.config import ModelConfig

if TYPE_CHECKING:
    from flax import nnx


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
    refused_positions: ClassVar[tuple[str, ...]] = ()

    @property
    def definition(self) -> Any:
        """The class or function that its author wrote."""
        return type(self)

    @property
    def name(self) -> str:
        return self.definition.__name__.strip("<>").lower()

    @property
    def is_built_in(self) -> bool:
        return (self.definition.__module__ or "").startswith("tokattn.attention.variants.")

    @property
    def settings(self) -> dict[str, Any]:
        names = (field.name for field in dataclasses.fields(self))
        return {name: getattr(self, name) for name in names if name != "layer_trace"}

    def __call__(self, **settings: Any) -> Self:
        """The same variant with other settings."""
        return dataclasses.replace(self, **settings)

    def with_layer_trace(self, trace: Any) -> Self:
        traced = copy.copy(self)
        object.__setattr__(traced, "layer_trace", trace)
        return traced

    def build(self, config: ModelConfig, rngs: "nnx.Rngs") -> Mixer:
        raise NotImplementedError(f"{type(self).__name__} must define build(config, rngs)")

    def params(self, config: ModelConfig) -> int | None:
        return None

    def projection_flops(self, config: ModelConfig) -> int | None:
        """FLOPs for each token that do not depend on the context."""
        return None

    def cache_bytes(self, config: ModelConfig, context: int) -> int | None:
        return None

    def cache_traffic_bytes(self, config: ModelConfig, start: int, stop: int) -> int | None:
        """The part of the cache that the tokens at start..stop-1 must read or write. By default, all."""
        return self.cache_bytes(config, stop)

    def stored_dtype(self, config: ModelConfig) -> str:
        """The dtype of its cache. That of a user's layer is read from the cache itself instead."""
        return config.stored_dtype

    def flops(self, config: ModelConfig, start: int, stop: int) -> int | None:
        """FLOPs of mixing the tokens at start..stop-1 with their past."""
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

    def problem(self, config: ModelConfig, context: int) -> kernels.Problem | None:
        """What a prefill asks of a softmax kernel, if it uses one. The four methods below follow from it."""
        return None

    def kernel(self, config: ModelConfig, context: int, chip: Chip = CPU) -> str | None:
        problem = self.problem(config, context)
        return kernels.choose(config.kernel, problem, chip) if problem else None

    def scores_bytes(self, config: ModelConfig, context: int) -> int | None:
        """The textbook figure: the scores that exist at one time, in the model's dtype."""
        problem = self.problem(config, context)
        return _formula_kernel(config).scores_held(problem) * config.item_bytes if problem else None

    def scratch_bytes(self, config: ModelConfig, context: int) -> int | None:
        """What attention really adds to its inputs: float32 scores, and the output."""
        if (problem := self.problem(config, context)) is None:
            return None
        kernel = _formula_kernel(config)
        output = context * problem.heads * problem.value_dim * config.item_bytes
        return kernel.scores_held(problem) * kernel.score_copies * blocks.SCORE_BYTES + output

    def core(self, config: ModelConfig, batch: int, context: int) -> Core | None:
        if (problem := self.problem(config, context)) is None:
            return None

        def attend(q: Array, k: Array, v: Array) -> Array:
            positions = jnp.arange(context)[None]
            view = View(positions, positions, problem.mask, problem.key_dim**-0.5, alibi_slopes(config), True)
            return kernels.run(config.kernel, q, k, v, view)

        sizes = [
            (problem.heads, problem.key_dim),
            (problem.kv_heads, problem.key_dim),
            (problem.kv_heads, problem.value_dim),
        ]
        return Core(
            attend, tuple(jax.ShapeDtypeStruct((batch, context, *size), config.dtype) for size in sizes)
        )


@dataclasses.dataclass(frozen=True)
class Projected(Variant):
    """A variant whose only weights are the usual projections: queries, keys, values and output."""

    def params(self, config: ModelConfig) -> int:
        return blocks.projection_params(config)

    def projection_flops(self, config: ModelConfig) -> int:
        return 2 * blocks.projection_weights(config)


def _formula_kernel(config: ModelConfig) -> kernels.Kernel:
    # Formulas see no device. Whichever kernel `auto` takes holds no more than `blockwise` does.
    return kernels.get("blockwise" if config.kernel == "auto" else config.kernel)
