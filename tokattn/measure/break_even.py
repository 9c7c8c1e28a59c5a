"""The length from which a variant's FLOPs are fewer than full attention's, in an otherwise equal model."""

from tokattn.attention.variants.full import full
from tokattn.measure.bench import Bench
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.quantities import Row
from tokattn.theory import costs
from tokattn.theory.config import ModelConfig

SEARCHED_TOKENS = 2**20


def fewer_flops_from(config: ModelConfig, decoding: bool, longest: int) -> int | None:
    """From there up to `longest`, the whole model has fewer. None if not even there, or if undeclared."""
    baseline = config.changed(attention=(full,))

    def is_fewer(context: int) -> bool:
        start = context - 1 if decoding else 0
        ours, theirs = (costs.forward_flops(one, start, context) for one in (config, baseline))
        return bool(ours and theirs and ours.total < theirs.total)

    if not is_fewer(longest):
        return None
    # Downwards, since smaller projections can make a variant cheaper at first and dearer later.
    high = longest
    while high > 1 and is_fewer(high // 2):
        high //= 2
    low = high // 2
    return low + costs.largest(lambda more: not is_fewer(low + more), high - low) + 1


def columns(point: ModelPoint, bench: Bench) -> Row:
    # A user's mask may have to be counted pair by pair, so it is searched no further than the row itself.
    is_counted = any(
        one.mask_rule and not (one.mask_rule.is_built_in or one.mask_rule.sees_all_kept)
        for one in point.pattern
    )
    longest = point.context if is_counted else max(point.context, SEARCHED_TOKENS)

    def search() -> Row:
        return {
            "prefill_fewer_flops_tokens": fewer_flops_from(point.config, False, longest),
            "decode_fewer_flops_tokens": fewer_flops_from(point.config, point.cached, longest),
            "flops_searched_tokens": longest,
        }

    return bench.once(("break even", point.model_key, point.decoding, longest), search)
