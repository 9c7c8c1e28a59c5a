"""MiMo-V2-Flash: values narrower than keys, and windowed layers with sink logits and more KV heads."""

from typing import Any

from tokattn.families.family import Family, Fields
from tokattn.families.pieces import (
    FULL,
    SLIDING,
    by_layer_type,
    dense_layers,
    each_layer,
    like_llama,
    on_every_layer,
    refuse,
)


def mimo_v2_flash(config: Any) -> Fields:
    refuse(n_shared_experts=getattr(config, "n_shared_experts", None))
    for key in ("num_attention_heads", "head_dim", "v_head_dim"):
        refuse(**{f"swa_{key}": getattr(config, f"swa_{key}", None) not in (None, getattr(config, key))})
    layers = {
        FULL: {
            "kv_heads": config.num_key_value_heads,
            "sink_logits": getattr(config, "add_full_attention_sink_bias", False),
        },
        SLIDING: {
            "kv_heads": getattr(config, "swa_num_key_value_heads", 2 * config.num_key_value_heads),
            "sink_logits": getattr(config, "add_swa_attention_sink_bias", True),
        },
    }
    dense = dense_layers(config.mlp_layer_types)
    return like_llama(
        config,
        by_layer_type(config),
        **each_layer([layers[kind] for kind in config.layer_types]),
        qkv_bias=config.attention_bias,
        value_dim=config.v_head_dim,
        experts=on_every_layer(config, dim=config.moe_intermediate_size, dense_layers=dense),
    )


def _restated(stated: Fields) -> Fields:
    """transformers passes over Xiaomi's lists of layers, and takes those of the first release."""
    lists = {}
    if isinstance(windowed := stated.get("hybrid_layer_pattern"), list):
        lists["layer_types"] = [SLIDING if flag else FULL for flag in windowed]
    if isinstance(routed := stated.get("moe_layer_freq"), list):
        lists["mlp_layer_types"] = ["sparse" if flag else "dense" for flag in routed]
    return lists | stated | {"attention_chunk_size": None}  # which only repeats the window


FAMILIES = {"mimo_v2_flash": Family(mimo_v2_flash)}
RESTATED = {"mimo_v2_flash": _restated}
