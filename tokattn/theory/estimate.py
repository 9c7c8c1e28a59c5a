"""Every formula, evaluated for one model at one context and batch on one accelerator."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from tokattn.errors import UserError, require_count
from tokattn.theory import costs
from tokattn.theory.config import ModelConfig
from tokattn.theory.hardware import Hardware


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Bytes, FLOPs and times are for the whole batch. What no formula gives is None."""

    model: str
    hardware: str
    context: int
    batch: int
    dtype: str
    cache_dtype: str | None  # as stored; where layers differ, joined with "+"
    params: int | None
    active_params: int | None
    weights_bytes: int | None
    kv_bytes: int | None
    peak_bytes: int | None  # during prefill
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
    fits: bool | None  # in the whole device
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
        prefill_flops, prefill_traffic = _work(config, 0, context, batch)
        decode_flops, decode_traffic = _work(config, context - 1, context, batch)
        prefill_s, prefill_bound = hardware.roofline(prefill_flops, prefill_traffic, config.dtype)
        decode_s, decode_bound = hardware.roofline(decode_flops, decode_traffic, config.dtype)
        return cls(
            model=config.name,
            hardware=hardware.name,
            context=context,
            batch=batch,
            dtype=config.dtype,
            cache_dtype="+".join(dict.fromkeys(variant.stored_dtype(config) for variant in config.attention)),
            params=costs.params(config),
            active_params=costs.active_params(config),
            weights_bytes=costs.weight_bytes(config),
            kv_bytes=costs.kv_bytes(config, context, batch),
            peak_bytes=peak,
            prefill_flops=prefill_flops,
            prefill_traffic_bytes=prefill_traffic,
            prefill_roofline_s=prefill_s,
            prefill_bound=prefill_bound,
            decode_flops=decode_flops,
            decode_traffic_bytes=decode_traffic,
            decode_per_token_roofline_s=decode_s,
            decode_bound=decode_bound,
            device_memory_bytes=memory,
            jax_memory_bytes=hardware.jax_memory_bytes,
            fits=None if peak is None else peak <= memory,
            longest_context_tokens=costs.longest_context(config, memory, batch, hardware.chip),
            largest_batch=costs.largest_batch(config, memory, context, hardware.chip),
            largest_decode_batch=costs.largest_decode_batch(config, memory, context),
            model_limit_tokens=config.max_context,
            past_model_limit=context > (config.max_context or context),
            notes=(*config.caveats.notes, *_assumptions(config, hardware)),
        )


def _work(config: ModelConfig, start: int, stop: int, batch: int) -> tuple[int | None, int | None]:
    flops = costs.forward_flops(config, start, stop, batch)
    return flops.total if flops else None, costs.forward_bytes(config, start, stop, batch)


def _assumptions(config: ModelConfig, hardware: Hardware) -> Iterator[str]:
    if config.caveats.quantization:
        yield (
            f"The checkpoint is quantised ({config.caveats.quantization}), "
            f"but bytes and times here assume that every weight is {config.dtype}."
        )
    if config.extras.experts:
        yield "Traffic for more than one token assumes that they choose experts evenly and independently."
    if config.dtype not in hardware.flops_per_s:
        yield (
            f"{hardware.name} states no {config.dtype} rate, so times are empty: "
            f"use dtype={hardware.usual_dtype}."
        )
    if config.dtype == "bfloat16" and hardware.chip.is_before_ampere:
        yield f"{hardware.name} emulates bfloat16 with float32 copies, which the peak here leaves out."
