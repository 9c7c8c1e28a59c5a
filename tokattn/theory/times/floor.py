"""The least time that a pass can take: the datasheet's roofline."""

from typing import NamedTuple

from tokattn.theory import costs, weights
from tokattn.theory.config import ModelConfig
from tokattn.theory.formats import ARITHMETIC
from tokattn.theory.hardware import Hardware
from tokattn.theory.node import Node
from tokattn.theory.times.passes import Pass


class Floor(NamedTuple):
    flops: int | None
    traffic_bytes: int | None
    seconds: float | None = None
    bound: str | None = None  # "compute" or "bandwidth"


def floor(config: ModelConfig, hardware: Hardware, node: Node, step: Pass) -> Floor:
    """Each matmul runs in the fastest type that it could, and the devices share all work evenly, for free."""

    def flops_in(kind: str) -> int:
        def counts(one: weights.Stored) -> bool:
            return one.format is not None and one.format.arithmetic == kind

        return step.batch * costs.matmul_flops(config, step.start, step.stop, counts)

    flops, traffic = costs.forward_flops(config, *step), costs.forward_bytes(config, *step)
    if flops is None or traffic is None or config.dtype not in hardware.flops_per_s:
        return Floor(flops.total if flops else None, traffic)
    by_type = {kind: flops_in(kind) for kind in ARITHMETIC if kind in hardware.flops_per_s}
    by_type[config.dtype] = flops.total - sum(by_type.values())
    compute_s = sum(count / hardware.flops_per_s[kind] for kind, count in by_type.items())
    seconds, bound = max((compute_s, "compute"), (traffic / hardware.bytes_per_s, "bandwidth"))
    return Floor(flops.total, traffic, seconds / node.tensor, bound)
