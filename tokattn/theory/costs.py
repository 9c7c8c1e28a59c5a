"""Whole-model costs, summed from each layer's. A cost that a variant does not declare is None."""

from collections.abc import Callable
from dataclasses import dataclass

from tokattn.errors import require_count
from tokattn.theory import activations
from tokattn.theory.chip import CPU, Chip
from tokattn.theory.config import ModelConfig
from tokattn.theory.layers import LayerSpec

MAX_CONTEXT = 2**24  # float32 angles cannot tell later positions apart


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


def over_layers(config: ModelConfig, cost: Callable[[LayerSpec], int | None]) -> int | None:
    total = 0
    for spec, layers in config.layer_counts.items():
        if (one := cost(spec)) is None:
            return None
        total += layers * one
    return total


def lookup_params(config: ModelConfig) -> int:
    """Tables of which a token reads one row. A tied embedding is read whole, as the head."""
    rows = (0 if config.tied_embeddings else config.vocab_size) + (config.position_limit or 0)
    return (rows + config.extras.spare_positions) * config.d_model


def params(config: ModelConfig) -> int | None:
    if (attention := over_layers(config, lambda spec: spec.mixer.params(spec.config))) is None:
        return None
    rest = sum(spec.feed_forward.params + spec.norm_count * spec.norm.params for spec in config.layer_specs)
    outer_norms = (1 + config.extras.embedding_norm) * config.norm_spec.params
    head = config.vocab_size * (config.d_model + config.extras.head_bias)
    return attention + rest + outer_norms + head + lookup_params(config)


def idle_params(config: ModelConfig, tokens: int) -> int:
    return round(sum(spec.feed_forward.idle_params(tokens) for spec in config.layer_specs))


def mlp_flops(config: ModelConfig) -> int:
    """One token through the MLPs of all layers."""
    return sum(spec.feed_forward.token_flops for spec in config.layer_specs)


def active_params(config: ModelConfig) -> int | None:
    """All but the experts that a token is not sent to. Embeddings count whole, as in model cards."""
    count = params(config)
    return None if count is None else count - idle_params(config, tokens=1)


def weight_bytes(config: ModelConfig) -> int | None:
    count = params(config)
    return None if count is None else count * config.item_bytes


def kv_bytes(config: ModelConfig, context: int, batch: int = 1) -> int | None:
    one = over_layers(config, lambda spec: spec.mixer.cache_bytes(spec.config, context))
    return None if one is None else batch * one


def head_flops(config: ModelConfig) -> int:
    """The logits of one position."""
    return 2 * config.vocab_size * config.d_model


def forward_flops(config: ModelConfig, start: int, stop: int, batch: int = 1) -> Flops | None:
    """Running the tokens at start..stop-1, with logits for the last one only."""
    attention = over_layers(config, lambda spec: spec.mixer.flops(spec.config, start, stop))
    projections = over_layers(config, lambda spec: spec.mixer.projection_flops(spec.config))
    if attention is None or projections is None:
        return None
    tokens = batch * (stop - start)
    return Flops(
        attention=batch * attention,
        projections=tokens * projections,
        mlp=tokens * mlp_flops(config),
        head=batch * head_flops(config),
    )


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
    attention = over_layers(config, lambda spec: spec.mixer.summed_flops(spec.config, contexts, cached))
    projections = over_layers(config, lambda spec: spec.mixer.projection_flops(spec.config))
    if attention is None or projections is None:
        return None
    steps = len(contexts)
    tokens = steps if cached else steps * (contexts[0] + contexts[-1]) // 2
    each_token = projections + mlp_flops(config)
    return int(batch) * (attention + tokens * each_token + steps * head_flops(config))


def forward_bytes(
    config: ModelConfig, start: int, stop: int, batch: int = 1, cached: bool = True
) -> int | None:
    """The least memory traffic of the pass over start..stop-1: each weight and cache entry it uses, once.

    Without a cache, a decode step is the pass that starts at 0.
    """
    weights = weight_bytes(config)
    cache = (
        over_layers(config, lambda spec: spec.mixer.cache_traffic_bytes(spec.config, start, stop))
        if cached
        else 0
    )
    if weights is None or cache is None:
        return None
    tokens, tables = batch * (stop - start), (not config.tied_embeddings) + (config.position == "learned")
    rows_read = min(tokens * tables * config.d_model, lookup_params(config))
    unread = lookup_params(config) - rows_read + idle_params(config, tokens)
    return weights + batch * cache - unread * config.item_bytes


def peak_bytes(
    config: ModelConfig, context: int, batch: int = 1, cached: bool = True, chip: Chip = CPU
) -> int | None:
    """Memory at the height of a prefill: weights, any cache, and what a layer holds as it works."""
    weights = weight_bytes(config)
    cache = kv_bytes(config, context, batch) if cached else 0
    working = activations.prefill_bytes(config, context, batch, cached, chip)
    if weights is None or cache is None or working is None:
        return None
    return weights + cache + working


def largest(holds: Callable[[int], bool], limit: int = MAX_CONTEXT) -> int:
    """The largest n in 1..limit for which a condition that fails from some n on still holds, or 0."""
    low, high = 0, limit
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if holds(middle) else (low, middle - 1)
    return low


def longest_context(config: ModelConfig, memory_bytes: float, batch: int = 1, chip: Chip = CPU) -> int | None:
    """The longest prompt whose prefill fits in that much memory, whatever the model's own limit."""
    if peak_bytes(config, 1, batch, chip=chip) is None:
        return None
    return largest(lambda context: (peak_bytes(config, context, batch, chip=chip) or 0) <= memory_bytes)


def largest_batch(config: ModelConfig, memory_bytes: float, context: int, chip: Chip = CPU) -> int | None:
    """The most prompts of that length that can be prefilled together in that much memory."""
    return _sequences(memory_bytes, weight_bytes(config), peak_bytes(config, context, chip=chip))


def largest_decode_batch(config: ModelConfig, memory_bytes: float, context: int) -> int | None:
    """The most caches of that length that fit beside the weights, if prefill is done in small pieces."""
    weights, cache = weight_bytes(config), kv_bytes(config, context)
    return _sequences(memory_bytes, weights, weights + cache if weights and cache else None)


def _sequences(memory_bytes: float, weights: int | None, with_one: int | None) -> int | None:
    if weights is None or with_one is None:
        return None
    return max(int(memory_bytes) - weights, 0) // (with_one - weights)
