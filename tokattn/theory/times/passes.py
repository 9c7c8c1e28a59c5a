"""One pass through a model, as the kernels that each device calls."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from tokattn.theory import blocks, weights
from tokattn.theory.config import ModelConfig
from tokattn.theory.hardware import Hardware
from tokattn.theory.layers import LayerSpec, total_size
from tokattn.theory.node import Node
from tokattn.theory.times import kernels
from tokattn.theory.times.constants import Engine
from tokattn.theory.times.kernels import Work

PARTS = ("weights", "attention", "experts", "communication", "other")
# Matrices that read the same input are multiplied in one call.
JOINED = {
    **dict.fromkeys(("attention.k", "attention.v", "attention.gate"), "attention.q"),
    **dict.fromkeys(
        ("attention.kv_down", "attention.index_key", "attention.index_shares"), "attention.q_down"
    ),
    "attention.v_up": "attention.k_up",
    "recurrent.gate": "recurrent.qkv",
    "recurrent.beta": "recurrent.decay.step",
    "mlp.gate": "mlp.up",
    "mlp.shared.gate": "mlp.shared.up",
    "mlp.shared_gate": "mlp.router",
}


class Pass(NamedTuple):
    """The tokens at start..stop-1 of each sequence."""

    start: int
    stop: int
    batch: int

    def tokens_in(self, spec: LayerSpec) -> int:
        return self.stop - spec.first_needed(self.start, self.stop)


class Call(NamedTuple):
    part: str
    kind: str
    variety: str | None  # a narrow format or a selection, for which the kind may have other constants
    work: Work
    repeats: int


class Undeclared(Exception):
    """A variant does not say what it costs."""


def _variety(one: weights.Stored, hardware: Hardware) -> str | None:
    if one.format is None:
        return None
    return one.format.arithmetic if one.format.arithmetic in hardware.flops_per_s else "widened"


def _matmuls(config: ModelConfig, hardware: Hardware, node: Node, step: Pass) -> Iterator[Call]:
    joined: dict[Any, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for one, layers in weights.stored(config).items():
        if one.matrix.active and not one.name.startswith("mlp.experts."):
            rows, columns = node.part_of(one)
            tokens = step.batch * one.tokens_through(step.start, step.stop)
            sums = joined[
                one.spec, JOINED.get(one.name, one.name), _variety(one, hardware), tokens, columns, layers
            ]
            sums[0] += rows
            sums[1] += weights.each_bytes(one, config) * rows * columns / one.matrix.size
    for (_, _, variety, tokens, columns, layers), (rows, weight_bytes) in joined.items():
        work = kernels.matmul(tokens, rows, columns, weight_bytes, config.item_bytes)
        yield Call("weights", "matmul", variety or ("vector" if tokens == 1 else None), work, layers)


def _experts(config: ModelConfig, hardware: Hardware, node: Node, step: Pass) -> Iterator[Call]:
    by_layer: dict[Any, list[weights.Stored]] = defaultdict(list)
    for one, layers in weights.stored(config).items():
        if one.name.startswith("mlp.experts."):
            by_layer[one.spec, _variety(one, hardware), layers].append(one)
    share = node.expert / node.tensor
    for (spec, variety, layers), matrices in by_layer.items():
        experts, tokens = spec.feed_forward.experts, step.batch * step.tokens_in(spec)
        work = kernels.experts(
            tokens,
            experts.count - spec.feed_forward.idle_experts(tokens),
            experts.count,
            experts.active,
            node.expert,
            spec.feed_forward.expert.width,
            share * sum(one.matrix.size for one in matrices),
            share * sum(weights.each_bytes(one, config) for one in matrices),
        )
        yield Call("experts", "experts", variety, work, layers)


def mixing(spec: LayerSpec, layers: int, node: Node, step: Pass) -> Iterator[Call]:
    mixer, config, tokens = spec.mixer, spec.config, step.tokens_in(spec)
    assert mixer
    start, share = step.stop - tokens, node.cache_share(spec)
    flops = mixer.flops(config, start, step.stop)
    traffic = mixer.cache_traffic_bytes(config, start, step.stop)
    last_flops = mixer.flops(config, step.stop - 1, step.stop)
    if flops is None or traffic is None or last_flops is None or mixer.projection_flops(config) is None:
        raise Undeclared
    kind = f"{'recurrence' if mixer.is_recurrent else 'attention'}_{'decode' if tokens == 1 else 'prefill'}"
    if choosing := mixer.choosing(config, start, step.stop):
        flops -= choosing.flops
        ranking, ranked, gathered = (step.batch * share * count for count in choosing)
        yield Call("attention", kind, "selection", Work(ranking, 0, scores=ranked, gathers=gathered), layers)
    keys = last_flops / blocks.pair_flops(config.heads, config.head_dim, config.value_dim)
    # Nothing says how to divide the parameters that are in no matrix, so each device reads them all.
    loose = max((spec.mixer_params or 0) - total_size(mixer.matrices(config)), 0)
    work = kernels.mixing(
        step.batch * flops / node.tensor,
        step.batch * traffic * share + loose * config.item_bytes,
        step.batch,
        tokens,
        config.heads / node.tensor,
        mixer.cache_heads(config) * share,
        config.head_dim,
        tokens if mixer.is_recurrent else keys,
    )
    yield Call("attention", kind, None, work, layers)


def unmeasured_formats(config: ModelConfig, hardware: Hardware) -> set[str]:
    """Those that have no constants of their own on this hardware."""
    return {
        one.format.name
        for one in weights.stored(config)
        if one.format
        and f"{'experts' if one.name.startswith('mlp.experts.') else 'matmul'}_{_variety(one, hardware)}"
        not in hardware.timing.kernels
    }


def calls(config: ModelConfig, hardware: Hardware, node: Node, step: Pass) -> Iterator[Call]:
    yield from _matmuls(config, hardware, node, step)
    yield from _experts(config, hardware, node, step)
    for spec, layers in config.layer_counts.items():
        if spec.mixer:
            yield from mixing(spec, layers, node, step)
        if node.tensor > 1:  # each half of a layer ends by summing the devices' results
            message = step.batch * step.tokens_in(spec) * config.d_model * config.item_bytes
            halves = bool(spec.mixer) + spec.config.details.has_mlp
            yield Call(
                "communication", "all_reduce", None, kernels.all_reduce(message, node.tensor), halves * layers
            )


class Totals(NamedTuple):
    """A pass's kernels, summed. A fit stacks those of many passes."""

    fixed_s: Float[np.ndarray, "*B parts"]
    working_s: Float[np.ndarray, "*B parts"]
    layers: Any
    sequences: Any
    activations_s: Any  # of moving each token's vector once in each layer

    @classmethod
    def stacked(cls, each: Iterable["Totals"]) -> "Totals":
        return cls(*map(np.array, zip(*each, strict=True)))

    def parts_s(self, engine: Engine) -> Float[np.ndarray, "*B parts"]:
        other = engine.step_s + engine.layer_s * self.layers + engine.sequence_s * self.sequences
        other += engine.activation_passes * self.activations_s
        return (
            engine.launch_share * self.fixed_s
            + self.working_s
            + np.multiply.outer(other, np.eye(len(PARTS))[-1])
        )


def totals(config: ModelConfig, hardware: Hardware, node: Node, step: Pass) -> Totals:
    fixed, working = np.zeros(len(PARTS)), np.zeros(len(PARTS))
    for call in calls(config, hardware, node, step):
        kernel, part = hardware.timing.kernel(call.kind, call.variety), PARTS.index(call.part)
        rate = hardware.flops_per_s.get(call.variety or "", hardware.flops_per_s[config.dtype])
        bandwidth = hardware.link_bytes_per_s if call.kind == "all_reduce" else hardware.bytes_per_s
        fixed[part] += call.repeats * kernel.fixed_s
        working[part] += call.repeats * (
            kernel.seconds(call.work, rate, bandwidth or math.nan) - kernel.fixed_s
        )
    vectors = sum(layers * step.tokens_in(spec) for spec, layers in config.layer_counts.items())
    activations_s = step.batch * vectors * config.d_model * config.item_bytes / hardware.bytes_per_s
    return Totals(fixed, working, config.layers, step.batch, activations_s)
