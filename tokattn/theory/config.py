"""The one description of a model that both the formulas and the engine read."""

import dataclasses
from dataclasses import dataclass
from typing import Protocol, Self

from tokattn.errors import UserError, require_choice, require_count
from tokattn.theory.chip import Chip

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
CACHE_DTYPES = (*ITEM_BYTES, "int8")
POSITIONS = ("rope", "sinusoidal", "learned", "alibi", "none")
GATED_MLPS = ("swiglu", "geglu")
MLPS = (*GATED_MLPS, "gelu", "gelu_exact", "relu")
NORMS = ("rms", "layer")
# Fields that only the formulas read. Any but its default makes a model one that the engine refuses.
COUNTED_ONLY = (
    "experts",
    "norms_per_layer",
    "wide_qk_norm",
    "sink_logits",
    "embedding_norm",
    "head_bias",
    "spare_positions",
)


class AttentionCosts(Protocol):
    """What a variant declares about one layer and one sequence. None means not declared."""

    def params(self, config: "ModelConfig") -> int | None: ...
    def projection_flops(self, config: "ModelConfig") -> int | None: ...
    def cache_bytes(self, config: "ModelConfig", context: int) -> int | None: ...
    def cache_traffic_bytes(self, config: "ModelConfig", start: int, stop: int) -> int | None: ...
    def stored_dtype(self, config: "ModelConfig") -> str: ...
    def flops(self, config: "ModelConfig", start: int, stop: int) -> int | None: ...
    def summed_flops(self, config: "ModelConfig", contexts: range, cached: bool) -> int | None: ...
    def token_entries(self, config: "ModelConfig") -> tuple[int, int]: ...
    def attention_bytes(self, config: "ModelConfig", context: int, batch: int, chip: Chip) -> int | None: ...


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True, kw_only=True)
class Experts:
    """A router that sends each token through `active` of `count` small MLPs, in place of a layer's one."""

    count: int
    active: int
    dim: int
    shared_dim: int = 0  # one more MLP, which every token passes through
    shared_gate: bool = False
    router_bias: bool = False
    dense_layers: tuple[int, ...] = ()  # the layers that keep a plain MLP

    def __post_init__(self) -> None:
        require_count(experts=self.count, experts_per_token=self.active, expert_dim=self.dim)
        require_count(0, shared_expert_dim=self.shared_dim)
        if self.active > self.count:
            raise UserError(f"a token cannot use {self.active} experts of {self.count}: lower the first")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    name: str
    vocab_size: int
    d_model: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_dim: int
    attention: tuple[AttentionCosts, ...]  # repeated down the layers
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
    experts: Experts | None = None
    norms_per_layer: int = 2
    wide_qk_norm: bool = False  # a scale for every head's Q and K, where `qk_norm` shares one
    sink_logits: bool = False  # a learned score for each head, which takes attention away from the keys
    embedding_norm: bool = False
    head_bias: bool = False
    spare_positions: int = 0  # rows of a learned table that no position uses
    dtype: str = "float32"
    cache_dtype: str | None = None  # None follows dtype
    kernel: str = "auto"
    unimplemented: tuple[str, ...] = ()  # features that the formulas count but the engine cannot run
    quantization: str | None = None  # how the checkpoint is stored; bytes are counted in `dtype` regardless
    notes: tuple[str, ...] = ()  # what the counts leave out or assume

    def __post_init__(self) -> None:
        sizes = ("vocab_size", "d_model", "layers", "heads", "kv_heads", "head_dim", "mlp_dim")
        require_count(**{size: getattr(self, size) for size in sizes})
        require_choice("mlp", self.mlp, MLPS)
        require_choice("norm", self.norm, NORMS)
        require_choice("position", self.position, POSITIONS)
        require_choice("dtype", self.dtype, ITEM_BYTES)
        require_choice("cache_dtype", self.stored_dtype, CACHE_DTYPES)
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
        require_count(0, norms_per_layer=self.norms_per_layer, spare_positions=self.spare_positions)
        if not isinstance(self.experts, Experts | None):
            raise UserError("experts is not a setting: name the config.json of a model that has them")
        counted = [name for name in COUNTED_ONLY if getattr(self, name) != getattr(ModelConfig, name)]
        object.__setattr__(self, "unimplemented", tuple(dict.fromkeys([*self.unimplemented, *counted])))

    @property
    def stored_dtype(self) -> str:
        return self.cache_dtype or self.dtype

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def mlp_inputs(self) -> int:
        """The matrices that lead into an MLP: a gated one has two."""
        return 2 if self.mlp in GATED_MLPS else 1

    @property
    def mlp_in_dim(self) -> int:
        """Width of the MLP's first matmul, which holds the gate too."""
        return self.mlp_dim * self.mlp_inputs

    @property
    def qkv_dim(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def position_limit(self) -> int | None:
        """The most tokens that the model can number at all."""
        return self.max_context if self.position == "learned" else None

    @property
    def layer_variants(self) -> list[AttentionCosts]:
        return [self.attention[layer % len(self.attention)] for layer in range(self.layers)]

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

        if experts := self.experts:
            experts = dataclasses.replace(
                experts, dim=scaled(experts.dim), shared_dim=scaled(experts.shared_dim)
            )
        return dataclasses.replace(
            self,
            d_model=d_model,
            heads=heads,
            kv_heads=1 if multi_query else heads // group,
            mlp_dim=scaled(self.mlp_dim),
            experts=experts,
        )
