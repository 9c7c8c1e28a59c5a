"""The one description of a model that both the formulas and the engine read."""

import dataclasses
import functools
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from tokattn.errors import UserError, require_choice, require_count
from tokattn.theory.layers import MLPS, NORMS, Experts, FeedForward, LayerSpec, MixerCosts, Mlp, Norm

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
CACHE_DTYPES = (*ITEM_BYTES, "int8", "fp8", "int4")
POSITIONS = ("rope", "sinusoidal", "learned", "alibi", "none")


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True, kw_only=True)
class Extras:
    """Parts of published models that the formulas count, and that the engine does not have."""

    experts: Experts | None = None
    norms_per_layer: int = 2
    wide_qk_norm: bool = False  # a scale for every head's Q and K, where `qk_norm` shares one
    sink_logits: bool = False  # a learned score for each head, which takes attention away from the keys
    embedding_norm: bool = False
    head_bias: bool = False
    spare_positions: int = 0  # rows of a learned table that no position uses

    def __post_init__(self) -> None:
        require_count(0, norms_per_layer=self.norms_per_layer, spare_positions=self.spare_positions)
        if not isinstance(self.experts, Experts | None):
            raise UserError("experts is not a setting: name the config.json of a model that has them")


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """How a model is run. None of this changes what a weight means."""

    dtype: str = "float32"
    cache_dtype: str | None = None  # None follows dtype
    kernel: str = "auto"

    def __post_init__(self) -> None:
        require_choice("dtype", self.dtype, ITEM_BYTES)
        require_choice("cache_dtype", self.cache_dtype or self.dtype, CACHE_DTYPES)


@dataclass(frozen=True, kw_only=True)
class Caveats:
    """What a checkpoint's config says that neither the formulas nor the engine follow."""

    unimplemented: tuple[str, ...] = ()  # features that cost nothing, but change the logits
    quantization: str | None = None  # how the checkpoint is stored; bytes are counted in `dtype` regardless
    notes: tuple[str, ...] = ()  # what the counts leave out or assume


GROUPS = {"extras": Extras, "runtime": Runtime, "caveats": Caveats}


def _names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.name not in GROUPS]


@dataclass(frozen=True, kw_only=True, repr=False)
class ModelConfig:
    """The settings that users write, from which `layer_specs` follow."""

    name: str
    vocab_size: int
    d_model: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_dim: int
    attention: tuple[MixerCosts, ...]  # repeated down the layers
    mlp: str = "swiglu"
    norm: str = "rms"
    norm_eps: float = 1e-5
    position: str = "rope"
    rope_theta: float = 10_000.0
    rope_scaling: Llama3Scaling | None = None
    max_context: int | None = None  # a hard limit only for learned positions
    tied_embeddings: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    extras: Extras = dataclasses.field(default_factory=Extras)
    runtime: Runtime = dataclasses.field(default_factory=Runtime)
    caveats: Caveats = dataclasses.field(default_factory=Caveats)

    def __post_init__(self) -> None:
        sizes = ("vocab_size", "d_model", "layers", "heads", "kv_heads", "head_dim", "mlp_dim")
        require_count(**{size: getattr(self, size) for size in sizes})
        require_choice("mlp", self.mlp, MLPS)
        require_choice("norm", self.norm, NORMS)
        require_choice("position", self.position, POSITIONS)
        if self.heads % self.kv_heads:
            raise UserError(f"kv_heads={self.kv_heads} must divide heads={self.heads}")
        if self.position == "rope" and self.head_dim % 2:
            raise UserError(f"rope rotates pairs, so head_dim={self.head_dim} must be even")
        if self.max_context is not None:
            require_count(max_context=self.max_context)
        elif self.position == "learned":
            raise UserError("learned positions need the size of their table: set the model's max_context")
        for name in ("norm_eps", "rope_theta"):
            if not (isinstance(value := getattr(self, name), int | float) and value > 0):
                raise UserError(f"{name}={value!r} must be a number above 0")
        if not 0 < len(self.attention) <= self.layers:
            raise UserError(f"a pattern of {len(self.attention)} variants does not fit layers={self.layers}")

    @classmethod
    def of(cls, **settings: Any) -> Self:
        """From flat settings, each of which goes to its group."""
        for group, kind in GROUPS.items():
            settings[group] = kind(**{name: settings.pop(name) for name in _names(kind) if name in settings})
        return cls(**settings)

    @property
    def settings(self) -> dict[str, Any]:
        owners = [self, *(getattr(self, group) for group in GROUPS)]
        return {name: getattr(owner, name) for owner in owners for name in _names(owner)}

    def changed(self, **settings: Any) -> Self:
        return self.of(**self.settings | settings)

    def __getstate__(self) -> dict[str, Any]:
        # The specs point back at this config, which could not be hashed while it is half unpickled.
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __repr__(self) -> str:
        return f"ModelConfig({', '.join(f'{name}={value!r}' for name, value in self.settings.items())})"

    @property
    def norm_spec(self) -> Norm:
        return Norm(self.norm, self.d_model, self.norm_eps)

    @functools.cached_property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        def spec(layer: int) -> LayerSpec:
            experts = self.extras.experts
            if experts and layer in experts.dense_layers:
                experts = None
            shared = Mlp(
                self.mlp, self.d_model, experts.shared_dim if experts else self.mlp_dim, self.mlp_bias
            )
            mixer = self.attention[layer % len(self.attention)]
            return LayerSpec(
                mixer, self, FeedForward(shared, experts), self.norm_spec, self.extras.norms_per_layer
            )

        return tuple(map(spec, range(self.layers)))

    @functools.cached_property
    def layer_counts(self) -> dict[LayerSpec, int]:
        """Each kind of layer, and how many there are of it."""
        return Counter(self.layer_specs)

    @property
    def unimplemented(self) -> tuple[str, ...]:
        """All that keeps the engine from running it."""
        plain = vars(Extras())
        counted = [name for name, value in vars(self.extras).items() if value != plain[name]]
        return (*self.caveats.unimplemented, *counted)

    @property
    def dtype(self) -> str:
        return self.runtime.dtype

    @property
    def cache_dtype(self) -> str | None:
        return self.runtime.cache_dtype

    @property
    def kernel(self) -> str:
        return self.runtime.kernel

    @property
    def stored_dtype(self) -> str:
        return self.cache_dtype or self.dtype

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def qkv_dim(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def position_limit(self) -> int | None:
        """The most tokens that the model can number at all."""
        return self.max_context if self.position == "learned" else None

    def with_width(self, d_model: int) -> Self:
        """The same model at another width: head size, MLP ratio and heads per KV head stay fixed."""
        require_count(d_model=d_model)
        heads, remainder = divmod(self.heads * d_model, self.d_model)
        if remainder:
            raise UserError(
                f"d_model={d_model} does not hold a whole number of heads: "
                f"use a multiple of {self.d_model / self.heads:g}"
            )
        group = self.heads // self.kv_heads
        multi_query = self.kv_heads == 1 and self.heads > 1
        if heads % group and not multi_query:
            raise UserError(
                f"d_model={d_model} gives {heads} heads, which do not split into groups of {group}: "
                f"use a multiple of {self.d_model / self.kv_heads:g}, or set kv_heads"
            )

        def scaled(dim: int) -> int:
            return round(dim * d_model / self.d_model)

        if experts := self.extras.experts:
            experts = dataclasses.replace(
                experts, dim=scaled(experts.dim), shared_dim=scaled(experts.shared_dim)
            )
        return self.changed(
            d_model=d_model,
            heads=heads,
            kv_heads=1 if multi_query else heads // group,
            mlp_dim=scaled(self.mlp_dim),
            experts=experts,
        )


SETTINGS = [name for kind in (ModelConfig, *GROUPS.values()) for name in _names(kind)]
