"""Every formula, evaluated for one model at one context and batch on one accelerator."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from tokattn.errors import UserError, require_count
from tokattn.theory import costs, weights
from tokattn.theory.config import ModelConfig
from tokattn.theory.formats import ARITHMETIC
from tokattn.theory.hardware import Hardware


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Bytes, FLOPs and times are for the whole batch. What no formula gives is None."""

    model: str
    hardware: str
    context: int
    batch: int
    dtype: str
    weight_format: str  # the narrow formats, joined with "+"; without any, the dtype
    cache_dtype: str | None  # as stored; where layers differ, joined with "+"
    params: int | None
    active_params: int | None
    weights_bytes: int | None
    kv_bytes: int | None
    serving_bytes: int | None  # with prompts prefilled in chunks
    peak_bytes: int | None  # with the whole batch prefilled in one pass
    prefill_flops: int | None
    prefill_traffic_bytes: int | None
    prefill_roofline_s: float | None
    prefill_bound: str | None  # "compute" or "bandwidth"
    decode_flops: int | None  # the step that ends with `context` tokens in each sequence
    decode_traffic_bytes: int | None
    decode_per_token_roofline_s: float | None
    decode_bound: str | None
    device_memory_bytes: int
    jax_memory_bytes: int | None  # the part of it that JAX may use by default
    serves: bool | None  # whether `serving_bytes` fit in the whole device
    longest_served_context_tokens: int | None
    largest_served_batch: int | None
    fits: bool | None  # the same for `peak_bytes`
    longest_context_tokens: int | None  # at this batch, by memory alone
    largest_batch: int | None  # at this context, prefilled together
    largest_decode_batch: int | None  # at this context, counting weights and caches only
    model_limit_tokens: int | None
    past_model_limit: bool
    notes: tuple[str, ...]  # what the numbers assume or leave out

    @classmethod
    def of(cls, config: ModelConfig, hardware: Hardware, context: int, batch: int) -> Self:
        """It takes each variant at its word. `estimating.estimate_config` looks into users' code too."""
        require_count(context=context, batch=batch)
        if max(context, batch) > costs.MAX_CONTEXT:
            raise UserError(f"context and batch may each be at most {costs.MAX_CONTEXT:,}")
        context, batch = int(context), int(batch)  # NumPy's integers would overflow
        memory, peak = (
            int(hardware.memory_bytes),
            costs.peak_bytes(config, context, batch, chip=hardware.chip),
        )
        prefill_flops, prefill_traffic = _work(config, hardware, 0, context, batch)
        decode_flops, decode_traffic = _work(config, hardware, context - 1, context, batch)
        prefill_s, prefill_bound = hardware.roofline(prefill_flops, prefill_traffic)
        decode_s, decode_bound = hardware.roofline(decode_flops, decode_traffic)
        serving = functools.partial(costs.serving_bytes, config, chip=hardware.chip)
        served = serving(context, batch)
        return cls(
            model=config.name,
            hardware=hardware.name,
            context=context,
            batch=batch,
            dtype=config.dtype,
            weight_format=weights.label(config),
            cache_dtype="+".join(dict.fromkeys(variant.stored_dtype(config) for variant in config.attention)),
            params=costs.params(config),
            active_params=costs.active_params(config),
            weights_bytes=costs.weight_bytes(config),
            kv_bytes=costs.kv_bytes(config, context, batch),
            serving_bytes=served,
            peak_bytes=peak,
            prefill_flops=sum(prefill_flops.values()) if prefill_flops else None,
            prefill_traffic_bytes=prefill_traffic,
            prefill_roofline_s=prefill_s,
            prefill_bound=prefill_bound,
            decode_flops=sum(decode_flops.values()) if decode_flops else None,
            decode_traffic_bytes=decode_traffic,
            decode_per_token_roofline_s=decode_s,
            decode_bound=decode_bound,
            device_memory_bytes=memory,
            jax_memory_bytes=hardware.jax_memory_bytes,
            serves=None if served is None else served <= memory,
            longest_served_context_tokens=costs.most_within(memory, lambda tokens: serving(tokens, batch)),
            largest_served_batch=costs.most_within(memory, lambda sequences: serving(context, sequences)),
            fits=None if peak is None else peak <= memory,
            longest_context_tokens=costs.longest_context(config, memory, batch, hardware.chip),
            largest_batch=costs.largest_batch(config, memory, context, hardware.chip),
            largest_decode_batch=costs.largest_decode_batch(config, memory, context),
            model_limit_tokens=config.max_context,
            past_model_limit=context > (config.max_context or context),
            notes=(*config.caveats.notes, *_assumptions(config, hardware)),
        )


def _work(
    config: ModelConfig, hardware: Hardware, start: int, stop: int, batch: int
) -> tuple[dict[str, int] | None, int | None]:
    """FLOPs by the fastest type that the hardware could run them in, and traffic."""

    def flops_in(kind: str) -> int:
        def counts(one: weights.Stored) -> bool:
            return one.format is not None and one.format.arithmetic == kind

        return batch * costs.matmul_flops(config, start, stop, counts)

    flops, traffic = (
        costs.forward_flops(config, start, stop, batch),
        costs.forward_bytes(config, start, stop, batch),
    )
    if flops is None:
        return None, traffic
    narrow = {kind: flops_in(kind) for kind in ARITHMETIC if kind in hardware.flops_per_s}
    return narrow | {config.dtype: flops.total - sum(narrow.values())}, traffic


def _format_notes(config: ModelConfig, hardware: Hardware) -> Iterator[str]:
    asked, declared = config.runtime.weight_format, config.caveats.quantization
    narrow = {one.format for one in weights.stored(config) if one.format}
    if declared and asked is None:
        yield (
            f"The checkpoint is quantised ({declared.method}), "
            f"but bytes and times here assume that every weight is {config.dtype}."
        )
    elif declared and asked == "native":
        yield (
            f"Weights are counted as the checkpoint stores them ({declared.method}), scales included. "
            f"What it leaves unquantised is counted in {config.dtype}."
        )
    elif narrow:
        yield f"Matrices are counted in {asked}, but routers, embeddings and the head in {config.dtype}."
    if fast := sorted({one.arithmetic or "" for one in narrow} & hardware.flops_per_s.keys()):
        yield f"Times suppose that quantised matmuls run at the device's {' and '.join(fast)} rate."
    if declared and declared.cache and not config.cache_dtype:
        yield (
            f"The checkpoint is calibrated for a cache in {declared.cache}, which servers may use: "
            f"cache_dtype={declared.cache} counts that."
        )


def _assumptions(config: ModelConfig, hardware: Hardware) -> Iterator[str]:
    yield from _format_notes(config, hardware)
    if config.extras.experts:
        yield "Traffic for more than one token assumes that they choose experts evenly and independently."
    if config.dtype not in hardware.flops_per_s:
        yield (
            f"{hardware.name} states no {config.dtype} rate, so times are empty: "
            f"use dtype={hardware.usual_dtype}."
        )
    if config.dtype == "bfloat16" and hardware.chip.is_before_ampere:
        yield f"{hardware.name} emulates bfloat16 with float32 copies, which the peak here leaves out."
