"""Qwen2 and Qwen3, dense and with experts."""

from typing import Any

from tokattn.errors import require_count
from tokattn.families.family import Family, Fields, mlp_names
from tokattn.families.llama import arithmetic
from tokattn.families.pieces import attention_biases, by_layer_type, like_llama, one_window
from tokattn.theory.layers import Experts

SHARED_NAMES = mlp_names("mlp.shared", "mlp.shared_expert") | {"mlp.shared_gate": "mlp.shared_expert_gate"}


def experts_of(config: Any, **differences: Any) -> Experts | None:
    if config.num_experts == 0:
        return None
    require_count(decoder_sparse_step=config.decoder_sparse_step)
    layers = range(config.num_hidden_layers)
    return Experts(
        count=config.num_experts,
        active=config.num_experts_per_tok,
        dim=config.moe_intermediate_size,
        dense_layers=tuple(
            n for n in layers if n in config.mlp_only_layers or (n + 1) % config.decoder_sparse_step
        ),
        renormalised=bool(getattr(config, "norm_topk_prob", True)),
        **differences,
    )


def qwen2(config: Any) -> Fields:
    return like_llama(config, by_layer_type(config), qkv_bias=True, **arithmetic(config))


def qwen2_moe(config: Any) -> Fields:
    experts = experts_of(config, shared_dim=config.shared_expert_intermediate_size, shared_gate=True)
    return like_llama(config, by_layer_type(config), qkv_bias=config.qkv_bias, experts=experts)


def qwen3_vl_text(config: Any) -> Fields:
    return like_llama(config, **attention_biases(config.attention_bias), qk_norm=True)


def qwen3(config: Any) -> Fields:
    return qwen3_vl_text(config) | {"attention": by_layer_type(config)} | arithmetic(config)


def qwen3_moe(config: Any) -> Fields:
    own = {"attention": one_window(config), "experts": experts_of(config)}
    return qwen3_vl_text(config) | own | arithmetic(config)


FAMILIES = {
    "qwen2": Family(qwen2, runs=True),
    "qwen2_moe": Family(qwen2_moe, SHARED_NAMES),
    "qwen2_vl_text": Family(qwen2),
    "qwen2_5_vl_text": Family(qwen2),
    "qwen3": Family(qwen3, runs=True),
    "qwen3_moe": Family(qwen3_moe, runs=True),
    "qwen3_vl_text": Family(qwen3_vl_text),
    "qwen3_vl_moe_text": Family(qwen3_moe),
}
WRAPPERS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
