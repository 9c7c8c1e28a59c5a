"""Phi-2, Phi-3 (which Phi-4 is too) and PhiMoE."""

from typing import Any

from tokattn.families.family import Family, Fields, attention_names, mlp_names
from tokattn.families.llama import arithmetic
from tokattn.families.mistral import EXPERT_NAMES
from tokattn.families.pieces import attention_biases, like_llama, on_every_layer, one_window, refuse


def phi(config: Any) -> Fields:
    refuse(qk_layernorm=config.qk_layernorm)
    plain = like_llama(config, mlp="gelu", norm="layer", mlp_bias=True, **attention_biases(True))
    return plain | {"norms_per_layer": 1, "head_bias": True}


def phi3(config: Any) -> Fields:
    return like_llama(config, one_window(config), **arithmetic(config, rotates_part=True))


def phimoe(config: Any) -> Fields:
    refuse(num_experts_per_tok=config.num_experts_per_tok != 2)  # its router picks two whatever this says
    biases = attention_biases(config.attention_bias) | {"head_bias": config.lm_head_bias}
    return like_llama(config, one_window(config), experts=on_every_layer(config), norm="layer", **biases)


FUSED_NAMES = {
    **attention_names("self_attn", "qkv_proj qkv_proj qkv_proj o_proj"),
    **mlp_names("mlp", "mlp", "gate_up_proj gate_up_proj down_proj"),
}
FAMILIES = {
    "phi": Family(phi, {"attention.out": "self_attn.dense", **mlp_names("mlp", "mlp", "fc1 fc1 fc2")}),
    "phi3": Family(phi3, FUSED_NAMES, runs=True),
    "phimoe": Family(phimoe, EXPERT_NAMES),
}
