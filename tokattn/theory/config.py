"""The one description of a model that both the formulas and the engine read."""

import dataclasses
import functools
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from tokattn.errors import UserError, require_choice, require_count
from tokattn.theory.formats import WEIGHT_FORMATS, Quantization
from tokattn.theory.layers import (
    MLPS,
    NORMS,
    Experts,
    FeedForward,
    LayerSpec,
    Matrices,
    Matrix,
    MixerCosts,
    Mlp,
    Norm,
)
from tokattn.theory.rope import RopeScaling

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
CACHE_DTYPES = (*ITEM_BYTES, "int8", "fp8", "int4")
POSITIONS = ("rope", "sinusoidal", "learned", "alibi", "none")


Changes = tuple[tuple[str, Any], ...]  # settings, with their values


@dataclass(frozen=True, kw_only=True)
class Extras:
    """Parts that several published families have, and that a plain Transformer lacks."""

    experts: Experts | None = None
    norms_per_layer: int = 2  # with 4, each half of a layer also normalises its output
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
class Details:
    """What single families do their own way. A family's reader sets these."""

    by_layer: tuple[Changes, ...] = ()  # what differs from one layer to the next; repeated down the layers
    has_mixer: bool = True
    has_mlp: bool = True
    score_scale: float | None = None  # None: one over the root of a key's size
    rope_share: float = 1.0  # of a head's entries, from the first
    value_dim: int | None = None  # None: the size of a key
    gate_dim: int = 0  # entries of a gate on each head's output
    keys_as_values: bool = False  # one projection makes both, before their norms and RoPE
    value_norm: bool = False
    latent_norm_eps: float | None = None
    kv_from: int | None = None  # the layer whose keys and values it reads, having none of its own
    lends_kv: bool = False
    swiglu_limit: float | None = None  # gpt-oss's clipped form
    scaled_embedding: bool = False  # by the root of the width
    scaled_layers: bool = False  # each layer's output, by a stored number
    logit_cap: float | None = None
    layer_input_dim: int = 0  # each layer looks up one more small embedding of the token
    residual_streams: int = 1  # DeepSeek-V4's hyper-connections


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What a checkpoint brings beside its shape."""

    family: str | None = None  # whose weight map reads it
    adjacent_rope_pairs: bool = False  # as they are stored
    has_draft_layer: bool = False  # one more is stored, for multi-token prediction
    tokenizer: str | None = None
    stop_tokens: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """How a model is run. None of this changes what a weight means."""

    dtype: str = "float32"
    cache_dtype: str | None = None  # None follows dtype
    kernel: str = "auto"
    weight_format: str | None = None  # costed, never run; None: every weight is in dtype

    def __post_init__(self) -> None:
        if self.dtype in WEIGHT_FORMATS:
            raise UserError(
                f"unknown dtype {self.dtype!r}: to cost weights in it, give estimate a weight_format"
            )
        if self.weight_format in list(ITEM_BYTES):
            raise UserError(f"weight_format is for narrow formats: write dtype={self.weight_format}")
        if self.weight_format is not None:
            require_choice("weight_format", self.weight_format, WEIGHT_FORMATS)
        require_choice("dtype", self.dtype, ITEM_BYTES)
        require_choice("cache_dtype", self.cache_dtype or self.dtype, CACHE_DTYPES)


@dataclass(frozen=True, kw_only=True)
class Caveats:
    """What a checkpoint's config says that the engine does not follow."""

    unimplemented: tuple[str, ...] = ()  # features that cost nothing, but change the logits
    quantization: Quantization | None = None  # what `weight_format="native"` counts
    notes: tuple[str, ...] = ()  # what the counts leave out or assume


GROUPS = {"extras": Extras, "runtime": Runtime, "caveats": Caveats, "details": Details, "origin": Origin}
COUNTED_ONLY = ("wide_qk_norm", "embedding_norm", "head_bias", "spare_positions")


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
    rope_scaling: RopeScaling | None = None
    max_context: int | None = None  # a hard limit only for learned positions
    tied_embeddings: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    extras: Extras = dataclasses.field(default_factory=Extras)
    runtime: Runtime = dataclasses.field(default_factory=Runtime)
    caveats: Caveats = dataclasses.field(default_factory=Caveats)
    details: Details = dataclasses.field(default_factory=Details)
    origin: Origin = dataclasses.field(default_factory=Origin)

    def __post_init__(self) -> None:
        sizes = ("vocab_size", "d_model", "layers", "heads", "kv_heads", "head_dim", "mlp_dim")
        require_count(**{size: getattr(self, size) for size in sizes})
        require_choice("mlp", self.mlp, MLPS)
        require_choice("norm", self.norm, NORMS)
        require_choice("position", self.position, POSITIONS)
        if self.heads % self.kv_heads:
            raise UserError(f"kv_heads={self.kv_heads} must divide heads={self.heads}")
        if self.position == "rope" and self.head_dim % 2 and any(one.rotates_heads for one in self.attention):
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

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(tuple(self.__getstate__().values()))  # once, since every layer's spec asks for it

    @property
    def description(self) -> dict[str, Any]:
        """Runs are told apart by these settings, so a detail that a model does not use is left out."""
        unset = vars(Details()) | {"weight_format": None} | vars(self.origin)
        return {name: value for name, value in self.settings.items() if (name, value) not in unset.items()}

    def __repr__(self) -> str:
        return f"ModelConfig({', '.join(f'{name}={value!r}' for name, value in self.description.items())})"

    @property
    def norm_spec(self) -> Norm:
        return Norm(self.norm, self.d_model, self.norm_eps)

    @functools.cached_property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        by_layer = self.details.by_layer or ((),)
        configs = {changes: self.changed(**dict(changes), by_layer=()) for changes in self.details.by_layer}

        @functools.cache
        def spec(mixer: MixerCosts, changes: Changes, has_experts: bool) -> LayerSpec:
            config = configs.get(changes, self)
            experts = config.extras.experts if has_experts and config.details.has_mlp else None
            hidden = experts.shared_dim if experts else config.mlp_dim * config.details.has_mlp
            feed_forward = FeedForward(Mlp(config.mlp, config.d_model, hidden, config.mlp_bias), experts)
            own = mixer if config.details.has_mixer else None
            return LayerSpec(own, config, feed_forward, config.norm_spec, config.extras.norms_per_layer)

        dense = self.extras.experts.dense_layers if self.extras.experts else ()
        return tuple(
            spec(
                self.attention[layer % len(self.attention)],
                by_layer[layer % len(by_layer)],
                layer not in dense,
            )
            for layer in range(self.layers)
        )

    @functools.cached_property
    def matrices(self) -> Matrices:
        """Those outside the layers. A tied embedding is read whole, as the head."""
        rows, width, details = self.vocab_size, self.d_model, self.details
        found = {"embedding": Matrix(rows, width, active=int(self.tied_embeddings))}
        if not self.tied_embeddings:
            found["head"] = Matrix(rows, width)
        if size := self.layers * details.layer_input_dim:
            found["layer_inputs.table"] = Matrix(rows, size, active=0)
            found["layer_inputs.projection"] = Matrix(size, width)
        if (streams := details.residual_streams) > 1:
            found["streams"] = Matrix(streams, streams * width)
        return found

    @functools.cached_property
    def layer_counts(self) -> dict[LayerSpec, int]:
        """Each kind of layer, and how many there are of it."""
        return Counter(self.layer_specs)

    @property
    def mixers(self) -> list[tuple[Any, "ModelConfig"]]:
        """Each kind of mixer, with the config that it is given."""
        return list(dict.fromkeys((spec.mixer, spec.config) for spec in self.layer_counts if spec.mixer))

    @property
    def unimplemented(self) -> tuple[str, ...]:
        """All that keeps the engine from running it."""
        counted = [name for name in COUNTED_ONLY if getattr(self.extras, name)]
        if self.extras.norms_per_layer not in (2, 4):
            counted.append("norms_per_layer")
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
    def value_dim(self) -> int:
        return self.details.value_dim or self.head_dim

    @property
    def qkv_dim(self) -> int:
        return self.heads * self.head_dim + self.kv_heads * (self.head_dim + self.value_dim)

    def score_scale(self, key_dim: int) -> float:
        return self.details.score_scale or key_dim**-0.5

    @property
    def position_limit(self) -> int | None:
        """The most tokens that the model can number at all."""
        return self.max_context if self.position == "learned" else None

    def require_uniform(self, asked: str, *following: str) -> None:
        """Refuses to change what only some layers would follow."""
        if {asked, *following} & {name for changes in self.details.by_layer for name, _ in changes}:
            raise UserError(
                f"the layers of {self.name} are not all alike, so {asked} cannot be set: edit its config.json"
            )

    def with_width(self, d_model: int) -> Self:
        """The same model at another width: head size, MLP ratio and heads per KV head stay fixed."""
        require_count(d_model=d_model)
        self.require_uniform("d_model", "heads", "kv_heads", "mlp_dim")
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


# Those that users may set.
SETTINGS = [*_names(ModelConfig), *_names(Extras), "dtype", "cache_dtype", "kernel", "tokenizer"]
