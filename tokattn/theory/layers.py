"""What one layer is made of. The formulas sum over these specs, and the engine builds a block from each."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from tokattn.errors import UserError, require_count
from tokattn.theory.chip import Chip

if TYPE_CHECKING:
    from tokattn.theory.config import ModelConfig

GATED_MLPS = ("swiglu", "geglu")
MLPS = (*GATED_MLPS, "gelu", "gelu_exact", "relu")
NORMS = ("rms", "layer")


class MixerCosts(Protocol):
    """What a variant declares about one layer and one sequence. None means not declared."""

    def params(self, config: "ModelConfig") -> int | None: ...
    def projection_flops(self, config: "ModelConfig") -> int | None: ...
    def cache_bytes(self, config: "ModelConfig", context: int) -> int | None: ...
    def cache_traffic_bytes(self, config: "ModelConfig", start: int, stop: int) -> int | None: ...
    def stored_dtype(self, config: "ModelConfig") -> str: ...
    def flops(self, config: "ModelConfig", start: int, stop: int) -> int | None: ...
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

    @property
    def weights(self) -> int:
        return self.width * self.hidden * (self.inputs + 1)

    @property
    def params(self) -> int:
        biases = self.inputs * self.hidden + self.width if self.bias and self.hidden else 0
        return self.weights + biases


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


@dataclass(frozen=True)
class FeedForward:
    """An MLP that every token passes through, and any experts beside it."""

    shared: Mlp
    experts: Experts | None = None

    def _of_size(self, hidden: int) -> Mlp:
        return Mlp(self.shared.kind, self.shared.width, hidden, self.shared.bias)

    @property
    def _router_weights(self) -> int:
        return (self.experts.count + self.experts.shared_gate) * self.shared.width if self.experts else 0

    @property
    def params(self) -> int:
        if not (experts := self.experts):
            return self.shared.params
        router = self._router_weights + experts.router_bias * experts.count
        return self.shared.params + router + experts.count * self._of_size(experts.dim).params

    @property
    def active(self) -> Mlp:
        """All the hidden units that one token fills, as one MLP."""
        routed = self.experts.active * self.experts.dim if self.experts else 0
        return self._of_size(self.shared.hidden + routed)

    @property
    def token_flops(self) -> int:
        return 2 * (self._router_weights + self.active.weights)

    def idle_params(self, tokens: int) -> float:
        """Those of the experts that none of these tokens is sent to.

        Exact for one token. For more, it is the mean if tokens choose evenly and independently.
        """
        if not (experts := self.experts):
            return 0
        passed_over = experts.count - experts.active
        by_the_first = passed_over * self._of_size(experts.dim).params
        return by_the_first * (passed_over / experts.count) ** (tokens - 1)


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerCosts
    config: "ModelConfig"  # the heads, positions and run-time settings that its mixer is given
    feed_forward: FeedForward
    norm: Norm
    norm_count: int
