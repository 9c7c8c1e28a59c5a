"""A model over the devices of one node: what each holds of its matrices and its cache."""

import math
from dataclasses import dataclass

from tokattn.errors import UserError, require_count
from tokattn.theory import weights
from tokattn.theory.config import ModelConfig
from tokattn.theory.layers import LayerSpec, Matrix

MOST_DEVICES = 8
# Every device has all of these, since all its heads or experts need their results.
WHOLE = (
    *("attention.q_down", "attention.kv_down", "mlp.router", "mlp.shared_gate", "mlp.narrow", "mlp.widen"),
    *("attention.index_queries", "attention.index_key", "attention.index_shares", "attention.compressor"),
    *("attention.index_compressor", "streams", "layer_input.gate", "layer_input.out"),
)


@dataclass(frozen=True)
class Node:
    tensor: int = 1  # the number of devices, which divide each layer's heads and matrices
    expert: int = 1  # the groups that they form, each with its own experts

    def __post_init__(self) -> None:
        require_count(tensor=self.tensor, expert=self.expert)
        if self.tensor > MOST_DEVICES:
            raise UserError(
                f"tensor={self.tensor} is more than one node: give at most {MOST_DEVICES} devices"
            )
        if self.tensor % self.expert:
            raise UserError(f"expert={self.expert} must divide tensor={self.tensor}, the number of devices")

    def require_fit_for(self, config: ModelConfig) -> None:
        experts = config.extras.experts
        if self.expert > (experts.count if experts else 1):
            count = experts.count if experts else "no"
            raise UserError(f"{config.name} has {count} experts: leave out expert={self.expert}")
        for _, own in config.mixers:
            if own.heads % self.tensor:
                raise UserError(f"tensor={self.tensor} must divide the {own.heads} heads of {config.name}")

    def cache_share(self, spec: LayerSpec) -> float:
        """A head's cache is not divided, so with fewer KV heads than devices, several hold each."""
        heads = spec.mixer.cache_heads(spec.config) if spec.mixer else 1
        return math.ceil(heads / self.tensor) / heads

    def part_of(self, one: weights.Stored) -> tuple[float, float]:
        """The rows and columns that a device has of a matrix, or of each of its own experts."""
        matrix: Matrix = one.matrix
        share = 1 / self.tensor
        if one.name in WHOLE:
            share = 1
        elif one.name.startswith("mlp.experts."):
            share = self.expert / self.tensor
        elif one.name in ("attention.k", "attention.v") and one.spec:
            share = self.cache_share(one.spec)
        if one.name.endswith((".out", ".down")):  # its inputs are divided, and its results are summed
            return matrix.rows, share * matrix.columns
        return share * matrix.rows, matrix.columns

    def elsewhere_bytes(self, config: ModelConfig) -> int:
        """The weights that one device does not hold."""
        total = 0.0
        for one, layers in weights.stored(config).items():
            held = math.prod(self.part_of(one)) / one.matrix.size
            held /= self.expert if one.name.startswith("mlp.experts.") else 1
            total += layers * one.matrix.copies * weights.each_bytes(one, config) * (1 - held)
        return round(total)


ONE_DEVICE = Node()
