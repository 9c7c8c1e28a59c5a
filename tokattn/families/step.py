"""Step 3.5 and 3.7: a gate on each head, and more heads on the windowed layers."""

from typing import Any

from tokattn.families.family import Family, Fields, mlp_names
from tokattn.families.pieces import (
    by_layer_type,
    dense_layers,
    each_layer,
    like_llama,
    on_every_layer,
    refuse,
)


def step3p5(config: Any) -> Fields:
    refuse(attention_bias=config.attention_bias, mlp_bias=config.mlp_bias)
    first, dense = config.per_layer_config[0], dense_layers(config.mlp_layer_types)
    return like_llama(
        first,
        by_layer_type(config),
        **each_layer([{"heads": layer.num_attention_heads} for layer in config.per_layer_config]),
        qk_norm=True,
        gate_dim=1 if config.gating in (True, "per-head") else config.head_dim,
        experts=on_every_layer(
            config, dim=config.moe_intermediate_size, shared_dim=config.share_expert_dim, dense_layers=dense
        ),
    )


def _restated(stated: Fields) -> Fields:
    """transformers reads sizes from `text_config` alone, and would take defaults for those beside it."""
    if "text_config" in stated:
        return stated
    text: Fields = stated | {"model_type": "step3p5"}
    if "num_experts" in text:
        text["n_routed_experts"] = text.pop("num_experts")
    if "first_k_dense_replace" in text and not text.keys() & {"moe_layers_enum", "moe_layer_freq"}:
        text["moe_layers_enum"] = list(range(text["first_k_dense_replace"], text["num_hidden_layers"]))
    return text


NAMES = {
    "attention.gate": "self_attn.g_proj",
    "mlp.router": "moe.gate|mlp.gate",
    **mlp_names("mlp.experts", "moe|mlp.experts"),
    **mlp_names("mlp.shared", "share_expert|mlp.shared_experts"),
}
FAMILIES = {"step3p5": Family(step3p5, NAMES, layer_keys=("num_attention_heads",))}
WRAPPERS = ("step3p7",)
RESTATED = {"step3p7": _restated}
