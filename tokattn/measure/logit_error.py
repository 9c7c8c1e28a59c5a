"""What storing the cache in fewer bits does to a trained model's logits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from tokattn.attention.softmax_variant import Softmax
from tokattn.attention.variants.full import full
from tokattn.measure.bench import Bench
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.quantities import Row
from tokattn.model.generation import generate, require_finite
from tokattn.model.loading import materialise
from tokattn.model.source import Source
from tokattn.model.transformer import Transformer, reconfigured

ROWS, TOKENS = 2, 192


def _sample(source: Source, seed: int) -> tuple[Transformer, Int[Array, "B T"]]:
    """The model, and text that it wrote itself, so that no tokenizer is needed."""
    model, length = materialise(source), min(TOKENS, source.config.position_limit or TOKENS)
    first = np.random.default_rng(seed).integers(source.config.vocab_size, size=(ROWS, 1))
    return model, generate(model, first, length, temperature=0.8, seed=seed, stop_tokens=[])


def _why_not(trained: Source, point: ModelPoint) -> str | None:
    """An error is given only if it is that of the point's own attention."""
    name, own = point.axes["attention"], point.pattern == trained.config.attention
    if own and point.source.location:
        return None
    # Other layers might fit the weights, but were not what the weights learned.
    variants: list[Any] = [*point.pattern, *trained.config.attention]
    is_standard = all(type(one) is Softmax and not one.part_params(point.config) for one in variants)
    if not is_standard or len(point.pattern) > trained.config.layers:
        return f"{name}, which {trained.config.name} cannot run"
    every_pair = full.flops(point.config, 0, TOKENS)
    narrowing = [
        one
        for one in variants[: len(point.pattern)]
        if one != full and (one.mask_rule or one.selection or one.eviction)
    ]
    if narrowing and all(one.flops(point.config, 0, TOKENS) == every_pair for one in point.pattern):
        return f"{name}, which over the sample's {TOKENS} tokens is still full attention"
    return None


def _measure(trained: Source, point: ModelPoint, bench: Bench) -> Row:
    if reason := _why_not(trained, point):
        return {"checkpoint_left_out": reason}
    trained = trained.changed(dtype="float32")
    wide = trained.changed(
        attention=[one.unrounded() if isinstance(one, Softmax) else one for one in point.pattern]
    )
    narrow = trained.changed(attention=point.pattern, cache_dtype=point.config.stored_dtype)
    with jax.default_matmul_precision("highest"):
        model, tokens = bench.keep_last("sample", point.seed, lambda: _sample(trained, point.seed))
        exact = reconfigured(model, wide.config)(tokens)
        logits = reconfigured(model, narrow.config)(tokens)
    require_finite(narrow.config, jnp.isfinite(logits).all())
    error, truth = abs(logits - exact), jax.nn.log_softmax(exact)
    divergence = (jnp.exp(truth) * (truth - jax.nn.log_softmax(logits))).sum(-1).mean()
    return {
        "checkpoint": trained.config.name,
        "checkpoint_max_error_logits": float(error.max()),
        "checkpoint_mean_error_logits": float(error.mean()),
        "checkpoint_kl_nats": max(float(divergence), 0.0),
        "checkpoint_same_top_share": float((logits.argmax(-1) == exact.argmax(-1)).mean()),
    }


def logit_error(trained: Source, point: ModelPoint, bench: Bench) -> Row:
    """Against a float32 cache, with the point's attention on both sides."""
    key = ("logit error", point.axes["attention"], repr(point.pattern), point.axes["cache_dtype"], point.seed)
    return bench.once(key, lambda: _measure(trained, point, bench))
