"""`tokattn.estimate`: a model's costs from its description, with no weights and no device."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from tokattn import configs
from tokattn.attention import pattern
from tokattn.errors import UserError, require_count
from tokattn.model import inspection
from tokattn.model.source import Source, find
from tokattn.model.trained_config import Absent
from tokattn.theory import costs
from tokattn.theory.config import ModelConfig
from tokattn.theory.estimate import Estimate
from tokattn.theory.hardware import Hardware
from tokattn.theory.node import Node
from tokattn.theory.times.prediction import Deployment


def estimate(
    source: str | Path,
    *,
    context: int = 1024,
    batch: int = 1,
    dtype: str | None = None,
    weight_format: str | None = None,
    cache_dtype: str | None = None,
    hardware: str | Mapping[str, Any] = "h100",
    tensor: int = 1,
    expert: int = 1,
    concurrency: int | None = None,
    new_tokens: int | None = None,
    hourly_price_usd: float | None = None,
    attention: Any = "native",
    window: int | None = None,
    kv_heads: int | None = None,
    kernel: str = "auto",
    **variant_settings: Any,
) -> Estimate:
    """The costs of a preset, a `config.json`, a folder or a hub id.

    `hardware` is a preset's name, or a dict with a preset's keys. Weights count as they are stored,
    unless `weight_format` or `dtype` says otherwise. `attention`, `window` and `kv_heads` ask what the model
    would cost if it were built with those. Other keywords are settings of the variant.

    `tensor` is the number of devices, and `expert` the groups of them that divide the experts. With
    `concurrency` or `new_tokens` it also predicts a server, for prompts of `context` tokens.
    """
    use = deployment(Node(tensor, expert), concurrency, new_tokens, hourly_price_usd)
    device = Hardware.of(hardware if isinstance(hardware, Mapping) else configs.read("hardware", hardware))
    own = find(source).config
    variants = pattern.resolve(attention or "native") or cast(pattern.Pattern, own.attention)
    if window is not None:
        require_count(window=window)
        variants = pattern.configure(variants, {"window": int(window)})
    variants = pattern.configure(variants, variant_settings)
    settings = {"dtype": device.usual_dtype if dtype is None else dtype, "cache_dtype": cache_dtype}
    config = Source(own).changed(**settings, attention=variants, kernel=kernel).config
    if kv_heads is not None:
        require_count(kv_heads=kv_heads)
        config.require_uniform("kv_heads")
        require_kv_heads_matter([config])
        config = Source(config).changed(kv_heads=int(kv_heads)).config
    return estimate_config(with_format(config, weight_format, dtype is not None), device, context, batch, use)


def deployment(
    node: Node, concurrency: int | None, new_tokens: int | None, price: float | None
) -> Deployment:
    if new_tokens is None:
        return Deployment(node, concurrency, hourly_price_usd=price)
    return Deployment(node, 1 if concurrency is None else concurrency, new_tokens, price)


def with_format(config: ModelConfig, weight_format: str | None, has_dtype: bool) -> ModelConfig:
    """A dtype that was asked for alone is that of every weight."""
    return config.changed(
        weight_format="native" if weight_format is None and not has_dtype else weight_format
    )


def estimate_config(
    config: ModelConfig, hardware: Hardware, context: int, batch: int, use: Deployment
) -> Estimate:
    """Every formula, with users' masks as they are now and the dtype that the cache really has."""
    variants = [one.with_mask_pinned() for one in cast(pattern.Pattern, config.attention)]
    config = dataclasses.replace(config, attention=tuple(variants))
    cost = Estimate.of(config, hardware, context, batch, use)
    stored, notes = inspection.stored_dtype(config), cost.notes
    if config.cache_dtype and config.cache_dtype not in (stored or "").split("+"):
        label = pattern.label(tuple(variants))
        notes += (f"No layer of attention {label} is known to store its cache in {config.cache_dtype}.",)
    if cost.prefill_predicted_s and not all(one.is_built_in for one in variants):
        notes += ("Your variant's predicted times suppose a tuned kernel that does only the declared work.",)
    if cost.prefill_flops is None:
        notes += ("A variant declares no FLOPs, so no time can be given for it.",)
    if absent := [one.description for one in variants if isinstance(one, Absent)]:
        notes += (f"It was trained with your own {absent[0]}: pass that as attention= for its costs.",)
    return dataclasses.replace(cost, cache_dtype=stored, notes=notes)


def require_kv_heads_matter(models: Sequence[ModelConfig]) -> None:
    """Refuses a chosen `kv_heads` that no cache depends on, as under latent attention."""

    def matters(config: ModelConfig) -> bool:
        one, two = (dataclasses.replace(config, heads=2, kv_heads=count) for count in (1, 2))
        return costs.kv_bytes(one, 1) != costs.kv_bytes(two, 1)

    if not any(map(matters, models)):
        label = pattern.label(cast(pattern.Pattern, models[0].attention))
        raise UserError(f"kv_heads has no effect on attention {label}: leave it out, or add attention=full")
