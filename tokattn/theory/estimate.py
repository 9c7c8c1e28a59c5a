"""Every formula, evaluated for one model at one context and batch on one accelerator."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from tokattn.errors import UserError, require_count
from tokattn.theory import costs, weights
from tokattn.theory.config import ModelConfig
from tokattn.theory.hardware import Hardware
from tokattn.theory.times.floor import floor
from tokattn.theory.times.passes import Pass, unmeasured_formats
from tokattn.theory.times.prediction import Deployment, Prediction, predict


@dataclass(frozen=True, kw_only=True)
class Estimate(Prediction):
    """Bytes, FLOPs and times are for the whole batch. What no formula gives is None.

    On several devices, `serving_bytes`, `peak_bytes` and what follows from them are those of each one.
    """

    model: str
    hardware: str
    context: int
    batch: int
    tensor: int
    expert: int
    concurrency: int | None
    new_tokens: int
    hourly_price_usd: float | None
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
    def of(cls, config: ModelConfig, hardware: Hardware, context: int, batch: int, use: Deployment) -> Self:
        """It takes each variant at its word. `estimating.estimate_config` looks into users' code too."""
        require_count(context=context, batch=batch)
        if max(context, batch) > costs.MAX_CONTEXT:
            raise UserError(f"context and batch may each be at most {costs.MAX_CONTEXT:,}")
        context, batch = int(context), int(batch)  # NumPy's integers would overflow
        node, memory, chip = use.node, int(hardware.memory_bytes), hardware.chip
        longest = context + (use.new_tokens if use.concurrency else 0)
        node.require_fit_for(config)
        if use.concurrency and batch > 1:
            raise UserError(
                "concurrency or new_tokens asks for a server, which makes its own batches: leave out batch"
            )
        if node.tensor > 1 and hardware.link_bytes_per_s is None:
            raise UserError(
                f"tensor={node.tensor} needs the rate between devices: set hardware.link_bytes_per_s"
            )
        prefill, decode = (
            floor(config, hardware, node, Pass(start, context, batch)) for start in (0, context - 1)
        )
        serving = functools.partial(costs.serving_bytes, config, chip=chip, node=node)
        at_peak = functools.partial(costs.peak_bytes, config, chip=chip, node=node)
        served, peak = serving(context, batch), at_peak(context, batch)
        mixers = dict.fromkeys(config.attention)
        predicted = predict(config, hardware, context, batch, use)
        return cls(
            **vars(predicted),
            tensor=node.tensor,
            expert=node.expert,
            concurrency=use.concurrency,
            new_tokens=use.new_tokens,
            hourly_price_usd=use.hourly_price_usd,
            model=config.name,
            hardware=hardware.name,
            context=context,
            batch=batch,
            dtype=config.dtype,
            weight_format=weights.label(config),
            cache_dtype="+".join(dict.fromkeys(variant.stored_dtype(config) for variant in mixers)),
            params=costs.params(config),
            active_params=costs.active_params(config),
            weights_bytes=costs.weight_bytes(config),
            kv_bytes=costs.kv_bytes(config, context, batch),
            serving_bytes=served,
            peak_bytes=peak,
            prefill_flops=prefill.flops,
            prefill_traffic_bytes=prefill.traffic_bytes,
            prefill_roofline_s=prefill.seconds,
            prefill_bound=prefill.bound,
            decode_flops=decode.flops,
            decode_traffic_bytes=decode.traffic_bytes,
            decode_per_token_roofline_s=decode.seconds,
            decode_bound=decode.bound,
            device_memory_bytes=memory,
            jax_memory_bytes=hardware.jax_memory_bytes,
            serves=None if served is None else served <= memory,
            longest_served_context_tokens=costs.most_within(memory, lambda tokens: serving(tokens, batch)),
            largest_served_batch=costs.most_within(memory, lambda sequences: serving(context, sequences)),
            fits=None if peak is None else peak <= memory,
            longest_context_tokens=costs.most_within(memory, lambda tokens: at_peak(tokens, batch)),
            largest_batch=costs.most_within(memory, lambda sequences: at_peak(context, sequences)),
            largest_decode_batch=costs.largest_decode_batch(config, memory, context, node),
            model_limit_tokens=config.max_context,
            past_model_limit=longest > (config.max_context or longest),
            notes=(
                *config.caveats.notes,
                *_assumptions(config, hardware),
                *_prediction_notes(config, hardware, predicted, use),
            ),
        )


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


def _prediction_notes(
    config: ModelConfig, hardware: Hardware, predicted: Prediction, use: Deployment
) -> Iterator[str]:
    if predicted.prefill_predicted_s is None:
        return
    if hardware.timing.caveat:
        yield hardware.timing.caveat
    if formats := " and ".join(sorted(unmeasured_formats(config, hardware))):
        yield f"No kernel in {formats} was measured: predictions give it another format's efficiency."
    if predicted.largest_concurrency == 0:
        yield "Not one request fits, so the server has no prices, and its times suppose enough memory."
    elif (predicted.running_requests or use.concurrency) != use.concurrency:
        yield "Some requests wait for memory, which is counted in their time to the first token."
    if not use.concurrency and predicted.output_to_input_ratio is None:
        yield "A batch whose weights and caches do not fit has no prices."
    if predicted.million_cached_tokens_usd is not None:
        yield "A cached token's price is that of attending to it. The memory that keeps it is not priced."
    if predicted.running_requests:
        yield "One node prefills and decodes: no pipeline, separate prefill server or speculation is counted."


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
