"""The times and prices that `estimate` predicts: of one static batch, and of a server."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from tokattn.errors import UserError, require_count
from tokattn.theory import costs
from tokattn.theory.config import ModelConfig
from tokattn.theory.hardware import Hardware
from tokattn.theory.node import ONE_DEVICE, Node
from tokattn.theory.times import passes, server
from tokattn.theory.times.constants import Range
from tokattn.theory.times.floor import floor
from tokattn.theory.times.passes import PARTS, Pass

Columns = dict[str, Any]


@dataclass(frozen=True)
class Deployment:
    """How a model is put to work."""

    node: Node = ONE_DEVICE
    concurrency: int | None = None  # None: one static batch, and no server
    new_tokens: int = 256  # of each answer
    hourly_price_usd: float | None = None  # of one device

    def __post_init__(self) -> None:
        require_count(
            new_tokens=self.new_tokens, concurrency=1 if self.concurrency is None else self.concurrency
        )
        if max(self.new_tokens, self.concurrency or 1) > costs.MAX_CONTEXT:
            raise UserError(f"new_tokens and concurrency may each be at most {costs.MAX_CONTEXT:,}")
        price = self.hourly_price_usd
        if price is not None and (
            isinstance(price, bool) or not isinstance(price, Real) or not 0 < price < math.inf
        ):
            raise UserError(f"hourly_price_usd={price!r} must be a number above 0: that of one device")


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """`low` and `high` come from the 5th and 95th percentiles of the errors on models left out of the fit."""

    prefill_predicted_s: float | None = None
    prefill_predicted_low_s: float | None = None
    prefill_predicted_high_s: float | None = None
    prefill_weights_s: float | None = None
    prefill_attention_s: float | None = None
    prefill_experts_s: float | None = None
    prefill_communication_s: float | None = None
    prefill_other_s: float | None = None
    decode_per_token_predicted_s: float | None = None
    decode_per_token_predicted_low_s: float | None = None
    decode_per_token_predicted_high_s: float | None = None
    decode_weights_s: float | None = None
    decode_attention_s: float | None = None
    decode_experts_s: float | None = None
    decode_communication_s: float | None = None
    decode_other_s: float | None = None
    # Of a server.
    largest_concurrency: int | None = None
    running_requests: int | None = None  # the others wait for memory
    per_output_token_s: float | None = None
    per_output_token_low_s: float | None = None
    per_output_token_high_s: float | None = None
    per_output_token_roofline_s: float | None = None
    per_output_token_weights_s: float | None = None
    per_output_token_attention_s: float | None = None
    per_output_token_experts_s: float | None = None
    per_output_token_communication_s: float | None = None
    per_output_token_other_s: float | None = None
    first_token_s: float | None = None
    first_token_low_s: float | None = None
    first_token_high_s: float | None = None
    output_tokens_per_s: float | None = None  # of all requests together
    output_tokens_low_per_s: float | None = None
    output_tokens_high_per_s: float | None = None
    # Of the server, or else of the static batch.
    output_to_input_ratio: float | None = None
    million_input_tokens_usd: float | None = None
    million_input_tokens_low_usd: float | None = None
    million_input_tokens_high_usd: float | None = None
    million_cached_tokens_usd: float | None = None
    million_cached_tokens_low_usd: float | None = None
    million_cached_tokens_high_usd: float | None = None
    million_output_tokens_usd: float | None = None
    million_output_tokens_low_usd: float | None = None
    million_output_tokens_high_usd: float | None = None


def _ranged(name: str, unit: str, value: float, ends: Range, least: float | None = None) -> Columns:
    low, high = (float(value * end) for end in ends)
    return {
        f"{name}_{unit}": float(value),
        f"{name}_low_{unit}": max(low, least or 0),
        f"{name}_high_{unit}": high,
    }


def _split(name: str, parts: Any) -> Columns:
    return {f"{name}_{part}_s": float(seconds) for part, seconds in zip(PARTS, parts, strict=True)}


@dataclass(frozen=True)
class Predictor:
    config: ModelConfig
    hardware: Hardware
    node: Node = ONE_DEVICE

    def parts_s(self, start: int, stop: int, batch: int) -> Any:
        totals = passes.totals(self.config, self.hardware, self.node, Pass(start, stop, batch))
        return totals.parts_s(self.hardware.timing.engine)

    def floor_s(self, start: int, stop: int, batch: int) -> float | None:
        return floor(self.config, self.hardware, self.node, Pass(start, stop, batch)).seconds

    def static(self, context: int, batch: int) -> Columns:
        timing = self.hardware.timing
        found: Columns = {}
        for name, whole, start, ends in (
            ("prefill", "prefill_predicted", 0, timing.prefill_range),
            ("decode", "decode_per_token_predicted", context - 1, timing.token_range),
        ):
            parts = self.parts_s(start, context, batch)
            found |= _ranged(whole, "s", parts.sum(), ends, self.floor_s(start, context, batch))
            found |= _split(name, parts)
        return found

    def serving(self, load: server.Load) -> tuple[Columns, float, float]:
        """Also the node's seconds for an input token and for an output token. They add up to its time."""
        timing, (prompt, new, _) = self.hardware.timing, load
        steps = server.steps(self.config, self.hardware, self.node, load)
        served = server.served(load, steps, timing.engine, timing.scheduler)
        prefill, decode = (one.parts_s(timing.engine) for one in (steps.prefill, steps.decode))
        stalls = (served.per_output_token_s - decode.sum()) / prefill.sum()
        token_floor = self.floor_s(server.middle(load) - 1, server.middle(load), steps.running)
        low, high = timing.token_range
        found = {
            "largest_concurrency": server.largest_concurrency(self.config, self.hardware, self.node, load),
            "running_requests": steps.running,
            "per_output_token_roofline_s": token_floor,
            **_ranged("per_output_token", "s", served.per_output_token_s, timing.token_range, token_floor),
            **_split("per_output_token", decode + stalls * prefill),
            **_ranged(
                "first_token", "s", served.first_token_s, timing.first_token_range, self.floor_s(0, prompt, 1)
            ),
            **_ranged("output_tokens", "per_s", served.output_tokens_per_s, (1 / high, 1 / low)),
        }
        input_s, output_s = prefill.sum() / prompt, decode.sum() / steps.running
        scale = new / served.output_tokens_per_s / (prompt * input_s + new * output_s)
        return found, scale * input_s, scale * output_s

    def cached_share(self, context: int, new_tokens: int) -> float:
        """Of its prefill, what a cached prompt still costs: the attention that the next turn pays to it."""
        after, alone = (self.parts_s(start, start + new_tokens, 1).sum() for start in (context, 0))
        return max(after - alone, 0) / self.parts_s(0, context, 1).sum()


def predict(config: ModelConfig, hardware: Hardware, context: int, batch: int, use: Deployment) -> Prediction:
    """Empty if a variant does not declare its costs, or the hardware has no rate for the dtype."""
    if config.dtype not in hardware.flops_per_s:
        return Prediction()
    predictor, new_tokens = Predictor(config, hardware, use.node), int(use.new_tokens)
    try:
        found = predictor.static(context, batch)
        input_s = found["prefill_predicted_s"] / (batch * context)
        output_s = found["decode_per_token_predicted_s"] / batch
        if use.concurrency:
            of_server, input_s, output_s = predictor.serving(
                server.Load(context, new_tokens, int(use.concurrency))
            )
            found |= of_server
        if use.hourly_price_usd:
            cached_s = input_s * predictor.cached_share(context, new_tokens)
            million_usd_per_s = 1e6 * use.node.tensor * use.hourly_price_usd / 3600
            for name, seconds in {"input": input_s, "cached": cached_s, "output": output_s}.items():
                found |= _ranged(
                    f"million_{name}_tokens", "usd", seconds * million_usd_per_s, hardware.timing.token_range
                )
    except passes.Undeclared:
        return Prediction()
    return Prediction(**found, output_to_input_ratio=float(output_s / input_s))
