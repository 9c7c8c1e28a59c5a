"""What a model's variants really are and use. Built-in ones answer at once; a user's code is traced."""

import dataclasses
from dataclasses import dataclass
from typing import Any, cast

from tokattn.attention import pattern
from tokattn.attention.digests import digest
from tokattn.attention.softmax_variant import Softmax
from tokattn.attention.variant import Variant
from tokattn.errors import Unsupported
from tokattn.model.layer_trace import behaviour, cache_dtypes, trace_layer, whole_digest
from tokattn.theory.config import ModelConfig

IN_EMBEDDING = ("learned", "sinusoidal")
IN_ATTENTION = ("rope", "alibi")
FORMULA_LENGTHS = (1, 2, 7, 301, 4099)  # at which a fingerprint reads declared costs


@dataclass(frozen=True)
class Applied:
    """The settings that a model's layers really use, and None for one that they do not."""

    kv_heads: int | None
    position: str | None
    cache_dtype: str | None  # as stored; where layers differ, joined with "+"


def pinned(config: ModelConfig) -> ModelConfig:
    """The config with its users' variants as they are now, so that it equals none from before a change."""

    def pin(variant: Variant) -> Variant:
        variant = variant.with_mask_pinned()
        if variant.mask_rule:
            variant.mask_rule.require_sound()
        return variant.with_layer_trace(trace_layer(variant, config)) if variant.is_opaque else variant

    pins = {variant: pin(variant) for variant in _variants(config)}
    return dataclasses.replace(config, attention=tuple(pins[cast(Variant, one)] for one in config.attention))


def fingerprint(variant: Variant, config: ModelConfig, context: int = 1) -> str | None:
    """A digest of what a user's variant computes and declares, equal in every process. None if built in.

    It runs the user's code. A module is traced at a few fixed lengths, and at `context`.
    """
    if variant.is_built_in:
        return None
    lengths = (*FORMULA_LENGTHS, context)
    variant = variant.with_mask_pinned()
    if rule := variant.mask_rule:
        pairs = [rule.pairs(0, length) for length in lengths] if rule.has_pairs_formula else None
        parts: list[Any] = [rule.trace, rule.sees_all_kept, pairs]
    else:
        parts = [_declared_costs(variant, config, lengths)]
    if variant.is_opaque:
        parts.append(whole_digest(variant, config, context))
    return digest(*parts)


def applied(config: ModelConfig) -> Applied:
    """It runs users' modules, but never the parts of the softmax layer."""
    variants = _variants(config)
    grouped = any(_uses_kv_heads(variant, config) for variant in variants)
    grouped &= all(own.kv_heads == config.kv_heads for _, own in config.mixers)  # or no one count is true
    placed = config.position in IN_EMBEDDING or any(_uses_position(variant, config) for variant in variants)
    return Applied(
        config.kv_heads if grouped else None, config.position if placed else None, stored_dtype(config)
    )


def stored_dtype(config: ModelConfig) -> str | None:
    dtypes = [dtype for variant in _variants(config) for dtype in _stored_dtypes(variant, config)]
    return "+".join(dict.fromkeys(dtypes)) or None


def require_cache_dtype_matters(config: ModelConfig) -> None:
    """Refuses a chosen `cache_dtype` that every layer ignores."""

    def ignores(variant: Variant) -> bool:
        if not (variant.is_opaque or _has_known_layer(variant)) or config.cache_dtype in _stored_dtypes(
            variant, config
        ):
            return False
        if _has_known_layer(variant):
            return True
        other = "int8" if config.cache_dtype == "float32" else "float32"
        return not _reacts(variant, config, cache_dtype=other)

    if config.cache_dtype and all(map(ignores, _variants(config))):
        label = pattern.label(_variants(config))
        raise Unsupported(f"attention {label} ignores cache_dtype={config.cache_dtype}: leave it out")


def _variants(config: ModelConfig) -> pattern.Pattern:
    return cast(pattern.Pattern, tuple(dict.fromkeys(config.attention)))


def _declared_costs(variant: Variant, config: ModelConfig, lengths: tuple[int, ...]) -> list[Any]:
    costs = [variant.params(config), variant.projection_flops(config)]
    for length in lengths:
        costs.append(variant.cache_bytes(config, length))
        costs.append(variant.scores_bytes(config, length))
        costs.append(variant.scratch_bytes(config, length))
        for start in (0, length - 1):
            costs.append(variant.flops(config, start, length))
            costs.append(variant.cache_traffic_bytes(config, start, length))
    return costs


def _has_known_layer(variant: Variant) -> bool:
    return variant.is_built_in or isinstance(variant, Softmax)


def _reacts(variant: Variant, config: ModelConfig, **changes: Any) -> bool:
    """Whether a user's layer changes with these settings. Without a layer, whether its formulas do."""
    other = config.changed(**changes)
    if not variant.is_opaque:
        return _declared_costs(variant, config, FORMULA_LENGTHS) != _declared_costs(
            variant, other, FORMULA_LENGTHS
        )
    return behaviour(variant, config) != behaviour(variant, other)


def _uses_kv_heads(variant: Variant, config: ModelConfig) -> bool:
    if _has_known_layer(variant):
        return variant.uses_kv_heads
    if config.heads == 1:  # one head allows no other count
        config = dataclasses.replace(config, heads=2)
    return _reacts(variant, config, kv_heads=config.heads if config.kv_heads == 1 else 1)


def _uses_position(variant: Variant, config: ModelConfig) -> bool:
    if _has_known_layer(variant):
        return config.position not in variant.ignored_positions
    if config.position != "none":
        return _reacts(variant, config, position="none")
    # To have no positions is a choice only for a layer that could have some.
    possible = ("alibi",) if config.head_dim % 2 else IN_ATTENTION
    return any(_reacts(variant, config, position=position) for position in possible)


def _stored_dtypes(variant: Variant, config: ModelConfig) -> list[str]:
    if variant.is_opaque and not _has_known_layer(variant):
        return cache_dtypes(variant, config)
    other = "float32" if config.stored_dtype == "int8" else "int8"
    known = _has_known_layer(variant) or _reacts(variant, config, cache_dtype=other)
    return [variant.stored_dtype(config)] if known else []
