"""What several families share."""

from collections.abc import Sequence
from typing import Any

from tokattn.attention.pattern import Pattern
from tokattn.attention.variants.full import full
from tokattn.attention.variants.latent import Latent
from tokattn.attention.variants.sliding import sliding
from tokattn.errors import Unsupported, UserError, require_count

Fields = dict[str, Any]
FULL, SLIDING = "full_attention", "sliding_attention"


def present(**features: Any) -> tuple[str, ...]:
    return tuple(name for name, used in features.items() if used)


def refuse(**features: Any) -> None:
    if used := present(**features):
        raise Unsupported(f"it sets {used[0]}, for which tokattn has no formulas")


def pattern_of(kinds: Sequence[str], window: Any) -> Pattern:
    refuse(**{f"layer type {kind}": kind not in (FULL, SLIDING) for kind in kinds})
    if SLIDING not in kinds:
        return (full,)
    require_count(sliding_window=window)
    windowed = sliding(window=window)
    return tuple(full if kind == FULL else windowed for kind in kinds)


def by_layer_type(config: Any) -> Pattern:
    return pattern_of(config.layer_types, config.sliding_window)


def one_window(config: Any) -> Pattern:
    """The window on every layer, if there is one."""
    return pattern_of([FULL if config.sliding_window is None else SLIDING], config.sliding_window)


def attention_biases(bias: bool) -> Fields:
    return {"qkv_bias": bias, "out_bias": bias}


def like_llama(config: Any, attention: Pattern = (full,), **differences: Any) -> Fields:
    """Grouped KV heads, a gated MLP, norms with a scale only, and no biases."""
    heads = config.num_attention_heads
    kv_heads, head_dim = config.num_key_value_heads, getattr(config, "head_dim", None)
    return {
        "kv_heads": heads if kv_heads is None else kv_heads,
        "head_dim": config.hidden_size // heads if head_dim is None else head_dim,
        "mlp_dim": config.intermediate_size,
        "attention": attention,
    } | differences


def with_latent(config: Any, **differences: Any) -> Fields:
    refuse(attention_bias=config.attention_bias)
    sizes = {"rope_dim": config.qk_rope_head_dim, "key_dim": config.qk_nope_head_dim}
    sizes |= {"kv_rank": config.kv_lora_rank, "value_dim": config.v_head_dim}
    require_count(**sizes)
    latent = Latent(**sizes, q_rank=config.q_lora_rank)
    return like_llama(config, (latent,), head_dim=config.qk_nope_head_dim, **differences)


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
