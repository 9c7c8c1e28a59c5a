"""A kernel's time from its work. Any number here may be an array, so that a fit uses the same formulas."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

QUERY_TILE = 128  # query rows that one thread block takes


class Work(NamedTuple):
    flops: Any
    traffic_bytes: Any
    depth: Any = 0  # steps that must follow one another: a dot product's length, or the keys of a query
    tasks: Any = 0  # pieces that are each set up and finished by themselves
    scores: Any = 0  # exponentials, which the matrix units do not compute
    gathers: Any = 0  # fetches from scattered places
    inputs: Any = 0  # entries of the activations, which a matmul in fp8 or fp4 must first quantise


@dataclass(frozen=True)
class KernelModel:
    fixed_s: float  # of any call, however small
    compute_share: float  # of the datasheet's rate, which it reaches at best
    bandwidth_share: float
    sharpness: float  # 1: computing and reading take turns. Large: they overlap, as in a roofline
    depth_s: float = 0  # for each step of the depth...
    depth_limit: float = 0  # ...up to this many, beyond which the kernel splits them among its cores
    task_s: float = 0
    score_s: float = 0
    gather_s: float = 0
    input_s: float = 0

    def seconds(self, work: Work, flops_per_s: float, bytes_per_s: float) -> Any:
        computing = work.flops / (self.compute_share * flops_per_s) + self.score_s * work.scores
        reading = work.traffic_bytes / (self.bandwidth_share * bytes_per_s)
        longer = np.maximum(np.maximum(computing, reading), 1e-30)
        ratio = np.minimum(computing, reading) / longer
        both = longer * (1 + ratio**self.sharpness) ** (1 / self.sharpness)
        waiting = self.depth_s * np.minimum(work.depth, self.depth_limit) + self.task_s * work.tasks
        beforehand = self.gather_s * work.gathers + self.input_s * work.inputs
        return self.fixed_s + beforehand + both + waiting


def matmul(tokens: Any, rows: Any, columns: Any, weight_bytes: Any, item_bytes: int) -> Work:
    activations = tokens * (rows + columns) * item_bytes
    flops = 2 * tokens * rows * columns
    return Work(flops, weight_bytes + activations, depth=columns, tasks=tokens, inputs=tokens * columns)


def mixing(
    flops: Any, cache_bytes: Any, batch: Any, tokens: Any, heads: Any, kv_heads: Any, head_dim: Any, keys: Any
) -> Work:
    """Attention or a recurrence, over `tokens` new ones in each sequence."""
    # Queries are read and outputs written. Keys and values are read too, and copied into the cache.
    activations = batch * tokens * (2 * heads + 4 * kv_heads) * head_dim * 2
    tasks = batch * kv_heads * np.ceil(tokens * heads / kv_heads / QUERY_TILE)
    return Work(flops, cache_bytes + activations, keys, tasks, scores=flops / (4 * head_dim))


def busiest_share(items: Any, devices: Any) -> Any:
    """Of items that fall on devices at random, about the most that one gets. The others wait for it."""
    mean = items / devices
    return np.minimum(mean + np.sqrt(mean * np.log(devices)), items)


def experts(
    tokens: Any,
    reached: Any,
    count: Any,
    active: Any,
    groups: Any,
    width: Any,
    entries: Any,
    weight_bytes: Any,
) -> Work:
    """On the busiest of `groups` that divide the experts. `entries` and bytes are one expert's there."""
    own = np.minimum(busiest_share(reached, groups), count / groups)
    rows = busiest_share(tokens * active, groups)
    moved = 2 * (rows + tokens * active) * width * 2  # tokens are copied out to the experts, and summed back
    return Work(2 * rows * entries, own * weight_bytes + moved, depth=width, tasks=own)


def all_reduce(message_bytes: Any, devices: Any) -> Work:
    """Each device sends all but its own part, to be summed, and then gets the sums back."""
    return Work(0, 2 * (devices - 1) / devices * message_bytes, depth=devices * message_bytes)
