"""What several families share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tokattn.attention.pattern import Pattern
from tokattn.attention.variant import Variant
from tokattn.attention.variants.full import full
from tokattn.attention.variants.latent import Latent
from tokattn.attention.variants.sliding import sliding
from tokattn.errors import Unsupported, UserError, require_count
from tokattn.families.family import Fields
from tokattn.theory.layers import Experts, LayerSpec

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
GATED_MLPS = {"silu": "swiglu", "swish": "swiglu", "gelu_new": "geglu", "gelu_pytorch_tanh": "geglu"}


def present(**features: Any) -> tuple[str, ...]:
    return tuple(name for name, used in features.items() if used)


def refuse(**features: Any) -> None:
    if used := present(**features):
        raise Unsupported(f"it sets {used[0]}, for which tokattn has no formulas")


def repeating[Item](layers: Sequence[Item]) -> tuple[Item, ...]:
    """The shortest start that repeats down these layers, so that a shallower model has the same mix."""
    periods = range(1, len(layers) + 1)
    return tuple(layers[: next(n for n in periods if list(layers[n:]) == list(layers[: len(layers) - n]))])


def pattern_from(kinds: Sequence[str], variants: Mapping[str, Variant]) -> Pattern:
    refuse(**{f"layer type {kind}": kind not in variants for kind in kinds})
    return tuple(variants[kind] for kind in repeating(kinds))


def pattern_of(kinds: Sequence[str], window: Any) -> Pattern:
    if SLIDING not in kinds:
        return pattern_from(kinds, {FULL: full})
    require_count(sliding_window=window)
    return pattern_from(kinds, {FULL: full, SLIDING: sliding(window=window)})


def by_layer_type(config: Any) -> Pattern:
    return pattern_of(config.layer_types, config.sliding_window)


def one_window(config: Any) -> Pattern:
    """The window on every layer, if there is one."""
    return pattern_of([FULL if config.sliding_window is None else SLIDING], config.sliding_window)


def each_layer(layers: Sequence[Fields]) -> Fields:
    """The first layer's settings, and how each layer differs from those."""
    first = layers[0]
    changes = [tuple((key, value) for key, value in one.items() if value != first[key]) for one in layers]
    unimplemented = dict.fromkeys(name for one in layers for name in one.get("unimplemented", ()))
    return first | {
        "by_layer": repeating(changes) if any(changes) else (),
        "unimplemented": tuple(unimplemented),
    }


def dense_layers(mlp_layer_types: Sequence[str]) -> tuple[int, ...]:
    refuse(**{f"MLP type {kind}": kind not in ("dense", "sparse") for kind in mlp_layer_types})
    return tuple(layer for layer, kind in enumerate(mlp_layer_types) if kind == "dense")


def on_every_layer(config: Any, **differences: Any) -> Experts:
    sizes = {"count": config.num_local_experts, "active": config.num_experts_per_tok}
    return Experts(**sizes | {"dim": config.intermediate_size} | differences)


def gated_mlp(activation: str, eps: float, rope: Fields) -> Fields:
    """With `rope`, all that changes the logits of a Llama but not its costs."""
    unknown = present(**{f"hidden_act={activation}": activation not in GATED_MLPS})
    own = {"mlp": GATED_MLPS.get(activation, "swiglu"), "norm_eps": eps}
    return rope | own | {"unimplemented": (*rope.get("unimplemented", ()), *unknown)}


def plus_one(scale: np.ndarray, spec: LayerSpec) -> np.ndarray:
    """For a norm that stores its scale less one."""
    return 1 + scale.astype(np.float32)


def attention_biases(bias: bool) -> Fields:
    return {"qkv_bias": bias, "out_bias": bias}


def like_llama(config: Any, attention: Pattern = (full,), **differences: Any) -> Fields:
    """Grouped KV heads, a gated MLP, norms with a scale only, and no biases."""
    heads = config.num_attention_heads
    kv_heads, head_dim = config.num_key_value_heads, getattr(config, "head_dim", None)
    return {
        "kv_heads": heads if kv_heads is None else kv_heads,
        "head_dim": config.hidden_size // heads if head_dim is None else head_dim,
        "mlp_dim": getattr(config, "intermediate_size", None),
        "attention": attention,
    } | differences


def latent_of(config: Any) -> Latent:
    refuse(attention_bias=config.attention_bias)
    sizes = {"rope_dim": config.qk_rope_head_dim, "key_dim": config.qk_nope_head_dim}
    sizes |= {"kv_rank": config.kv_lora_rank, "value_dim": config.v_head_dim}
    require_count(**sizes)
    return Latent(**sizes, q_rank=config.q_lora_rank)


def with_latent(config: Any, **differences: Any) -> Fields:
    return like_llama(config, (latent_of(config),), head_dim=config.qk_nope_head_dim) | differences


def like_gpt(config: Any, mlp_dim: int | None, bias: bool = True, **differences: Any) -> Fields:
    """Heads that split the width, a plain MLP, layer norms, and biases."""
    width, heads = config.hidden_size, config.num_attention_heads
    if width % heads:
        raise UserError(f"its {heads} heads must divide its width, {width}")
    return {
        "kv_heads": heads,
        "head_dim": width // heads,
        "mlp_dim": 4 * width if mlp_dim is None else mlp_dim,
        "mlp": "gelu",
        "norm": "layer",
        "attention": (full,),
        "mlp_bias": bias,
        **attention_biases(bias),
    } | differences
