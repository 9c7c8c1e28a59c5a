"""The times and prices that `estimate` predicts: of one static batch, and of a server."""

import contextlib
import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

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
NEXT_TURN_TOKENS = 256  # that are taken to follow a cached prompt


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
    output_to_input_low_ratio: float | None = None
    output_to_input_high_ratio: float | None = None
    million_input_tokens_usd: float | None = None
    million_input_tokens_low_usd: float | None = None
    million_input_tokens_high_usd: float | None = None
    million_cached_tokens_usd: float | None = None
    million_cached_tokens_low_usd: float | None = None
    million_cached_tokens_high_usd: float | None = None
    million_output_tokens_usd: float | None = None
    million_output_tokens_low_usd: float | None = None
    million_output_tokens_high_usd: float | None = None


class Shares(NamedTuple):
    """The node's time for each token."""

    input_s: float
    output_s: float
    input_floor_s: float
    output_floor_s: float


def _ranged(name: str, unit: str, value: float, ends: Range, least: float = 0) -> Columns:
    low, high = (float(value * end) for end in ends)
    return {
        f"{name}_{unit}": float(value),
        f"{name}_low_{unit}": min(max(low, least), float(value)),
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

    def floor_s(self, start: int, stop: int, batch: int) -> float:
        """0 if it has none."""
        return floor(self.config, self.hardware, self.node, Pass(start, stop, batch)).seconds or 0

    def static(self, context: int, batch: int) -> tuple[Columns, Shares]:
        timing = self.hardware.timing
        prefill, decode = (self.parts_s(start, context, batch) for start in (0, context - 1))
        prefill_floor, decode_floor = (self.floor_s(start, context, batch) for start in (0, context - 1))
        found = {
            **_ranged("prefill_predicted", "s", prefill.sum(), timing.prefill_range, prefill_floor),
            **_split("prefill", prefill),
            **_ranged("decode_per_token_predicted", "s", decode.sum(), timing.token_range, decode_floor),
            **_split("decode", decode),
        }
        tokens = batch * context
        return found, Shares(
            prefill.sum() / tokens, decode.sum() / batch, prefill_floor / tokens, decode_floor / batch
        )

    def serving(self, load: server.Load) -> tuple[Columns, Shares]:
        timing, (prompt, new, _) = self.hardware.timing, load
        steps = server.steps(self.config, self.hardware, self.node, load)
        served = server.served(load, steps, timing.engine, timing.scheduler)
        prefill, decode = (one.parts_s(timing.engine) for one in (steps.prefill, steps.decode))
        stalls = (served.per_output_token_s - decode.sum()) / prefill.sum()
        prefill_floor = self.floor_s(0, prompt, 1)
        token_floor = self.floor_s(server.middle(load) - 1, server.middle(load), steps.running)
        rate, (low, high) = served.output_tokens_per_s, timing.token_range
        fastest = 1 / (prefill_floor / new + (new - 1) / new * token_floor / steps.running)
        # A server that has a little more memory than is supposed here has no queue.
        soonest, latest = timing.first_token_range
        first_ends = (soonest * (1 - served.queue_s / served.first_token_s), latest)
        found = {
            "largest_concurrency": server.largest_concurrency(self.config, self.hardware, self.node, load),
            "running_requests": steps.running,
            "per_output_token_roofline_s": token_floor,
            **_ranged("per_output_token", "s", served.per_output_token_s, timing.token_range, token_floor),
            **_split("per_output_token", decode + stalls * prefill),
            **_ranged("first_token", "s", served.first_token_s, first_ends, prefill_floor),
            **_ranged("output_tokens", "per_s", rate, (1 / high, min(1 / low, fastest / rate))),
        }
        input_s, output_s = prefill.sum() / prompt, decode.sum() / steps.running
        scale = new / rate / (prompt * input_s + new * output_s)  # so that the two add up to all its time
        return found, Shares(
            scale * input_s, scale * output_s, prefill_floor / prompt, token_floor / steps.running
        )

    def cached_share(self, context: int) -> float:
        """Of its prefill, what a cached prompt still costs: the attention that the next turn pays to it."""
        after, alone = (self.parts_s(start, start + NEXT_TURN_TOKENS, 1).sum() for start in (context, 0))
        return max(after - alone, 0) / self.parts_s(0, context, 1).sum()

    def prices(self, shares: Shares, context: int, hourly_price_usd: float | None) -> Columns:
        prefill, token = self.hardware.timing.prefill_range, self.hardware.timing.token_range
        apart = (token[0] / prefill[1], token[1] / prefill[0])
        found = _ranged("output_to_input", "ratio", shares.output_s / shares.input_s, apart)
        if hourly_price_usd:
            usd = 1e6 * self.node.tensor * hourly_price_usd / 3600
            for name, seconds, ends, least in (
                ("input", shares.input_s, prefill, shares.input_floor_s),
                ("cached", shares.input_s * self.cached_share(context), prefill, 0),
                ("output", shares.output_s, token, shares.output_floor_s),
            ):
                found |= _ranged(f"million_{name}_tokens", "usd", usd * seconds, ends, usd * least)
        return found


def predict(config: ModelConfig, hardware: Hardware, context: int, batch: int, use: Deployment) -> Prediction:
    """Empty where a variant does not declare its costs, or if the hardware has no rate for the dtype.

    What does not fit has no price, since the memory that it supposes would make it look cheap.
    """
    predictor = Predictor(config, hardware, use.node)
    found: Columns = {}
    if config.dtype in hardware.flops_per_s:
        with contextlib.suppress(passes.Undeclared):
            found, shares = predictor.static(context, batch)
            if use.concurrency:
                load = server.Load(context, int(use.new_tokens), int(use.concurrency))
                of_server, shares = predictor.serving(load)
                found |= of_server
                fits = of_server["largest_concurrency"] > 0
            else:
                room = costs.largest_decode_batch(config, hardware.memory_bytes, context, use.node)
                fits = room is None or room >= batch
            if fits:
                found |= predictor.prices(shares, context, use.hourly_price_usd)
    return Prediction(**found)
