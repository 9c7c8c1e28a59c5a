"""Whole-model costs, summed from each layer's. A cost that a variant does not declare is None."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from tokattn.errors import require_count
from tokattn.theory import activations, weights
from tokattn.theory.chip import CPU, Chip
from tokattn.theory.config import ModelConfig
from tokattn.theory.layers import LayerSpec, MixerCosts, total_size
from tokattn.theory.node import ONE_DEVICE, Node

MAX_CONTEXT = 2**24  # float32 angles cannot tell later positions apart
SERVING_CHUNK = 2048  # the tokens of a prompt that a server prefills at a time


@dataclass(frozen=True)
class Flops:
    """Matmul FLOPs of one forward pass, two for each multiply-add, with masked work left out."""

    attention: int
    projections: int
    mlp: int
    head: int

    @property
    def total(self) -> int:
        return self.attention + self.projections + self.mlp + self.head


def over_layers(config: ModelConfig, cost: Callable[[MixerCosts, LayerSpec], int | None]) -> int | None:
    """The sum of a cost of each layer's mixer."""
    total = 0
    for spec, layers in config.layer_counts.items():
        if (one := cost(spec.mixer, spec) if spec.mixer else 0) is None:
            return None
        total += layers * one
    return total


def _position_params(config: ModelConfig) -> int:
    return ((config.position_limit or 0) + config.extras.spare_positions) * config.d_model


def params(config: ModelConfig) -> int | None:
    if (mixers := over_layers(config, lambda _, spec: spec.mixer_params)) is None:
        return None
    rest = sum(layers * spec.other_params for spec, layers in config.layer_counts.items())
    streams = config.details.residual_streams
    vectors = (
        (1 + config.extras.embedding_norm) * config.norm_spec.params
        + config.extras.head_bias * config.vocab_size
        + config.details.layer_input_dim
        + (streams + 1 if streams > 1 else 0)
    )
    return mixers + rest + total_size(config.matrices) + _position_params(config) + vectors


def active_params(config: ModelConfig) -> int | None:
    """All but the experts that a token is not sent to. Embeddings count whole, as in model cards."""
    count, idle = params(config), sum(spec.feed_forward.idle_params(1) for spec in config.layer_specs)
    return None if count is None else count - round(idle)


@functools.lru_cache(maxsize=32)
def _absent_bytes(config: ModelConfig, node: Node) -> int:
    """A search for what fits asks this many times."""
    return weights.saved_bytes(config) + node.elsewhere_bytes(config)


def weight_bytes(config: ModelConfig, node: Node = ONE_DEVICE) -> int | None:
    """On each of the node's devices, as for all that takes a node."""
    count = params(config)
    if count is None:
        return None
    return count * config.item_bytes - _absent_bytes(config, node)


def kv_bytes(config: ModelConfig, context: int, batch: int = 1, node: Node = ONE_DEVICE) -> int | None:
    def held(mixer: MixerCosts, spec: LayerSpec) -> int | None:
        whole = mixer.cache_bytes(spec.config, context)
        return whole and round(whole * node.cache_share(spec))

    one = over_layers(config, held)
    return None if one is None else batch * one


def matmul_flops(config: ModelConfig, start: int, stop: int, counts: Callable[[weights.Stored], bool]) -> int:
    """Of one sequence, through the matrices that count."""
    return sum(
        layers * one.tokens_through(start, stop) * 2 * one.matrix.active * one.matrix.size
        for one, layers in weights.stored(config).items()
        if counts(one)
    )


def forward_flops(config: ModelConfig, start: int, stop: int, batch: int = 1) -> Flops | None:
    """Running the tokens at start..stop-1, with logits for the last one only."""

    def mixing(mixer: MixerCosts, spec: LayerSpec) -> int | None:
        return mixer.flops(spec.config, spec.first_needed(start, stop), stop)

    def projecting(mixer: MixerCosts, spec: LayerSpec) -> int | None:
        each = mixer.projection_flops(spec.config)
        return None if each is None else each * (stop - spec.first_needed(start, stop))

    def is_head(one: weights.Stored) -> bool:
        return one.name in ("embedding", "head")

    def is_mlp(one: weights.Stored) -> bool:
        return one.name in one.spec.other_matrices if one.spec else not is_head(one)

    attention, projections = over_layers(config, mixing), over_layers(config, projecting)
    if attention is None or projections is None:
        return None
    mlp, head = (matmul_flops(config, start, stop, counts) for counts in (is_mlp, is_head))
    return Flops(batch * attention, batch * projections, batch * mlp, batch * head)


def summed_flops(
    config: ModelConfig, first: int, last: int, batch: int = 1, cached: bool = True
) -> int | None:
    """The FLOPs of one decode step at each context from `first` to `last`, both included.

    The step at context n ends with n tokens in each sequence. It is `forward_flops(n - 1, n)` with a cache
    and `forward_flops(0, n)` without one. The prefill of the tokens before `first` is not counted.
    """
    require_count(first=first, batch=batch)
    require_count(first, last=last)
    contexts = range(first, last + 1)

    def mixing(mixer: MixerCosts, spec: LayerSpec) -> int | None:
        return mixer.summed_flops(spec.config, contexts, cached or spec.first_needed(0, 2) > 0)

    attention = over_layers(config, mixing)
    one, two = (forward_flops(config, 0, tokens) for tokens in (1, 2))
    if attention is None or one is None or two is None:
        return None
    # All the rest is linear in the number of tokens.
    first_token = one.total - one.attention
    each_further = two.total - two.attention - first_token
    further = 0 if cached else len(contexts) * (contexts[0] + contexts[-1] - 2) // 2
    return int(batch) * (attention + len(contexts) * first_token + further * each_further)


def _unread_bytes(config: ModelConfig, tokens: int) -> int:
    """Tables' rows that these tokens do not look up, and experts that they are not sent to."""
    unread = max(_position_params(config) - tokens * config.d_model, 0) * float(config.item_bytes)
    for one, layers in weights.stored(config).items():
        if one.matrix.active == 0:
            unread += weights.each_bytes(one, config) * max(one.matrix.rows - tokens, 0) / one.matrix.rows
        elif one.spec and one.name.startswith("mlp.experts."):
            biases = one.spec.feed_forward.expert.bias * one.matrix.rows * config.item_bytes
            unread += (
                layers
                * one.spec.feed_forward.idle_experts(tokens)
                * (weights.each_bytes(one, config) + biases)
            )
    return round(unread)


def forward_bytes(
    config: ModelConfig, start: int, stop: int, batch: int = 1, cached: bool = True
) -> int | None:
    """The least memory traffic of the pass over start..stop-1: each weight and cache entry it uses, once.

    Without a cache, a decode step is the pass that starts at 0.
    """

    def traffic(mixer: MixerCosts, spec: LayerSpec) -> int | None:
        return mixer.cache_traffic_bytes(spec.config, spec.first_needed(start, stop), stop) if cached else 0

    held, cache = weight_bytes(config), over_layers(config, traffic)
    if held is None or cache is None:
        return None
    return held + batch * cache - _unread_bytes(config, batch * (stop - start))


def peak_bytes(
    config: ModelConfig,
    context: int,
    batch: int = 1,
    cached: bool = True,
    chip: Chip = CPU,
    node: Node = ONE_DEVICE,
) -> int | None:
    """Memory at the height of a prefill: weights, any cache, and what a layer holds as it works.

    That last is not divided among devices, which is a little more than they need.
    """
    cache = kv_bytes(config, context, batch, node) if cached else 0
    working = activations.prefill_bytes(config, context, batch, cached, chip)
    return _total(weight_bytes(config, node), cache, working)


def serving_bytes(config: ModelConfig, context: int, batch: int, chip: Chip, node: Node) -> int | None:
    """Weights, every sequence's cache, and the more of two steps: a chunk of one prompt, or a token each."""
    # A rule that acts once on a whole prompt must see all of it, and a server has a fused kernel.
    takes_chunks = not any(mixer.refusal_for("prefill in chunks") for mixer in config.attention)
    chunk = min(context, SERVING_CHUNK) if takes_chunks else context
    config = config if config.kernel == "auto" else config.changed(kernel="auto")
    prefill = activations.prefill_bytes(config, chunk, 1, True, chip)
    decode = activations.prefill_bytes(config, 1, batch, True, chip)
    working = None if prefill is None or decode is None else max(prefill, decode)
    chunked = _total(weight_bytes(config, node), kv_bytes(config, context, batch, node), working)
    return chunked and min(chunked, peak_bytes(config, context, batch, chip=chip, node=node) or chunked)


def _total(*parts: int | None) -> int | None:
    return None if None in parts else sum(part or 0 for part in parts)


def largest(holds: Callable[[int], bool], limit: int = MAX_CONTEXT) -> int:
    """The largest n in 1..limit for which a condition that fails from some n on still holds, or 0."""
    low, high = 0, limit
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if holds(middle) else (low, middle - 1)
    return low


def most_within(memory_bytes: float, needed: Callable[[int], int | None]) -> int | None:
    """The largest count up to MAX_CONTEXT whose bytes fit in that much memory."""
    low, high = 1, MAX_CONTEXT
    at_low, at_high = needed(low), needed(high)
    if at_low is None or at_high is None:
        return None
    if at_low > memory_bytes or at_high <= memory_bytes:
        return 0 if at_low > memory_bytes else high
    # Bytes are mostly linear, so a line finds the answer at once. Every third step halves, for the rest.
    steps = itertools.count(1)
    while high - low > 1:
        share = (memory_bytes - at_low) / (at_high - at_low) if next(steps) % 3 else 0.5
        count = min(max(low + int(share * (high - low)), low + 1), high - 1)
        if (held := needed(count) or 0) <= memory_bytes:
            low, at_low = count, held
        else:
            high, at_high = count, held
    return low


def longest_context(config: ModelConfig, memory_bytes: float, batch: int = 1, chip: Chip = CPU) -> int | None:
    """The longest prompt whose prefill fits in that much memory, whatever the model's own limit."""
    return most_within(memory_bytes, lambda context: peak_bytes(config, context, batch, chip=chip))


def largest_decode_batch(config: ModelConfig, memory_bytes: float, context: int, node: Node) -> int | None:
    """The most caches of that length that fit beside the weights."""
    held, cache = weight_bytes(config, node), kv_bytes(config, context, node=node)
    return max(int(memory_bytes) - held, 0) // cache if held and cache else None
