"""What one layer is made of. The formulas sum over these specs, and the engine builds a block from each."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from tokattn.errors import UserError, require_count
from tokattn.theory.chip import Chip

if TYPE_CHECKING:
    from tokattn.theory.config import ModelConfig

GATED_MLPS = ("swiglu", "geglu")
MLPS = (*GATED_MLPS, "gelu", "gelu_exact", "relu")
NORMS = ("rms", "layer")


class Matrix(NamedTuple):
    rows: int
    columns: int
    copies: int = 1  # one for each expert
    active: int = 1  # those that a token is multiplied by; 0 for a table, of which it reads one row

    @property
    def size(self) -> int:
        return self.rows * self.columns


Matrices = dict[str, Matrix]


def total_size(matrices: Matrices) -> int:
    return sum(matrix.copies * matrix.size for matrix in matrices.values())


def token_flops(matrices: Matrices) -> int:
    return 2 * sum(matrix.active * matrix.size for matrix in matrices.values())


def prefixed(prefix: str, matrices: Matrices) -> Matrices:
    return {f"{prefix}.{name}": matrix for name, matrix in matrices.items()}


class Choosing(NamedTuple):
    """A selection's part of a pass. Devices divide it as they do the cache, so an index is not divided."""

    flops: int
    ranked: int
    gathered: int  # runs of neighbouring keys that are fetched for one query


class MixerCosts(Protocol):
    """What a variant declares about one layer and one sequence. None means not declared."""

    @property
    def weights_prefix(self) -> str: ...
    @property
    def rotates_heads(self) -> bool: ...
    def refusal_for(self, use: str) -> str | None: ...
    @property
    def is_recurrent(self) -> bool: ...
    def cache_heads(self, config: "ModelConfig") -> int: ...
    def __hash__(self) -> int: ...
    def matrices(self, config: "ModelConfig") -> Matrices: ...
    def params(self, config: "ModelConfig") -> int | None: ...
    def projection_flops(self, config: "ModelConfig") -> int | None: ...
    def cache_bytes(self, config: "ModelConfig", context: int) -> int | None: ...
    def cache_traffic_bytes(self, config: "ModelConfig", start: int, stop: int) -> int | None: ...
    def stored_dtype(self, config: "ModelConfig") -> str: ...
    def flops(self, config: "ModelConfig", start: int, stop: int) -> int | None: ...
    def choosing(self, config: "ModelConfig", start: int, stop: int) -> Choosing | None: ...
    def summed_flops(self, config: "ModelConfig", contexts: range, cached: bool) -> int | None: ...
    def layer_bytes(self, config: "ModelConfig", context: int, batch: int, chip: Chip) -> int | None: ...
    def token_entries(self, config: "ModelConfig") -> tuple[int, int]: ...
    def attention_bytes(self, config: "ModelConfig", context: int, batch: int, chip: Chip) -> int | None: ...


@dataclass(frozen=True)
class Norm:
    kind: str
    width: int
    eps: float

    @property
    def params(self) -> int:
        return self.width * (2 if self.kind == "layer" else 1)


@dataclass(frozen=True)
class Mlp:
    kind: str
    width: int
    hidden: int
    bias: bool

    @property
    def inputs(self) -> int:
        """The matrices that lead into it: a gated one has two."""
        return 2 if self.kind in GATED_MLPS else 1

    def matrices(self, count: int = 1, active: int = 1) -> Matrices:
        up = Matrix(self.hidden, self.width, count, active)
        gate = {"gate": up} if self.kind in GATED_MLPS else {}
        return (
            gate | {"up": up, "down": Matrix(self.width, self.hidden, count, active)} if self.hidden else {}
        )

    @property
    def biases(self) -> int:
        return self.inputs * self.hidden + self.width if self.bias and self.hidden else 0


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
    width: int | None = None  # if they work on a narrower projection of the token
    normed_apart: bool = False  # Gemma 4: the router, the experts and the shared MLP have their own norms
    # How the router chooses, which costs nothing.
    sigmoid: bool = False  # DeepSeek-V3: in place of softmax, with a bias that only the choice sees
    groups: int = 1
    top_groups: int = 1
    renormalised: bool = True
    scale: float = 1.0

    def __post_init__(self) -> None:
        require_count(experts=self.count, experts_per_token=self.active, expert_dim=self.dim)
        require_count(0, shared_expert_dim=self.shared_dim)
        if self.active > self.count:
            raise UserError(f"a token cannot use {self.active} experts of {self.count}: lower the first")


@dataclass(frozen=True)
class FeedForward:
    """An MLP that every token passes through, and any experts beside it."""

    shared: Mlp
    experts: Experts | None = None

    @property
    def expert(self) -> Mlp:
        assert self.experts
        return Mlp(
            self.shared.kind, self.experts.width or self.shared.width, self.experts.dim, self.shared.bias
        )

    @property
    def matrices(self) -> Matrices:
        if not (experts := self.experts):
            return self.shared.matrices()
        width = self.shared.width
        found = prefixed("shared", self.shared.matrices())
        found |= prefixed("experts", self.expert.matrices(experts.count, experts.active))
        found["router"] = Matrix(experts.count, width)
        if experts.shared_gate:
            found["shared_gate"] = Matrix(1, width)
        if experts.width:
            found |= {"narrow": Matrix(experts.width, width), "widen": Matrix(width, experts.width)}
        return found

    @property
    def params(self) -> int:
        vectors = self.shared.biases
        if experts := self.experts:
            vectors += experts.count * (self.expert.biases + experts.router_bias)
            vectors += experts.normed_apart * (4 * self.shared.width + experts.count)
        return total_size(self.matrices) + vectors

    def idle_experts(self, tokens: int) -> float:
        """Those that none of these tokens is sent to.

        Exact for one token. For more, it is the mean if tokens choose evenly and independently.
        """
        if not (experts := self.experts):
            return 0
        passed_over = experts.count - experts.active
        return passed_over * (passed_over / experts.count) ** (tokens - 1)

    def idle_params(self, tokens: int) -> float:
        each = total_size(self.expert.matrices()) + self.expert.biases if self.experts else 0
        return self.idle_experts(tokens) * each


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerCosts | None  # Nemotron-H has layers that are only an MLP
    config: "ModelConfig"  # the heads, positions and run-time settings that its mixer is given
    feed_forward: FeedForward
    norm: Norm
    norm_count: int

    @functools.cached_property
    def other_matrices(self) -> Matrices:
        """All but the mixer's."""
        found, details, width = (
            prefixed("mlp", self.feed_forward.matrices),
            self.config.details,
            self.norm.width,
        )
        if size := details.layer_input_dim:
            found |= {"layer_input.gate": Matrix(size, width), "layer_input.out": Matrix(width, size)}
        if (streams := details.residual_streams) > 1:
            # Before each half of the layer: how much of each stream is read, written and kept.
            found["streams"] = Matrix(2 * (2 + streams) * streams, streams * width)
        return found

    @functools.cached_property
    def matrices(self) -> Matrices:
        own = prefixed(self.mixer.weights_prefix, self.mixer.matrices(self.config)) if self.mixer else {}
        return own | self.other_matrices

    @functools.cached_property
    def mixer_params(self) -> int | None:
        return self.mixer.params(self.config) if self.mixer else 0

    @functools.cached_property
    def other_params(self) -> int:
        """All but the mixer's."""
        beside = {name: one for name, one in self.other_matrices.items() if not name.startswith("mlp.")}
        norms = self.norm_count + bool(self.config.details.layer_input_dim)
        stream_vectors = beside["streams"].rows + 2 * 3 if "streams" in beside else 0
        return self.feed_forward.params + total_size(beside) + norms * self.norm.params + stream_vectors

    def first_needed(self, start: int, stop: int) -> int:
        """The first of these tokens that must pass through it for the last one's logits.

        The layers that end a model and write no cache, since they borrow one, need only that token.
        """
        return stop - 1 if self.config.details.kv_from is not None else start
