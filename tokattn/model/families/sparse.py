"""Families with experts. They are costed but not run."""

from typing import Any

from tokattn.errors import require_count
from tokattn.model.families.pieces import (
    Fields,
    attention_biases,
    by_layer_type,
    like_llama,
    one_window,
    refuse,
    with_latent,
)
from tokattn.theory.layers import Experts


def _on_every_layer(config: Any, **differences: Any) -> Experts:
    return Experts(
        count=config.num_local_experts,
        active=config.num_experts_per_tok,
        dim=config.intermediate_size,
        **differences,
    )


def _like_qwen(config: Any, **differences: Any) -> Experts | None:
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
        **differences,
    )


def _like_deepseek(config: Any) -> Experts | None:
    # DeepSeek's own code skips layers by this key and transformers does not, so its meaning is in doubt.
    refuse(moe_layer_freq=getattr(config, "moe_layer_freq", 1) != 1)
    require_count(
        0, first_k_dense_replace=config.first_k_dense_replace, n_shared_experts=config.n_shared_experts
    )
    if config.first_k_dense_replace >= config.num_hidden_layers:
        return None
    return Experts(
        count=config.n_routed_experts,
        active=config.num_experts_per_tok,
        dim=config.moe_intermediate_size,
        shared_dim=config.n_shared_experts * config.moe_intermediate_size,
        dense_layers=tuple(range(config.first_k_dense_replace)),
    )


def deepseek_v2(config: Any) -> Fields:
    refuse(mlp_bias=getattr(config, "mlp_bias", False))
    return with_latent(config, experts=_like_deepseek(config))


def glm4_moe(config: Any) -> Fields:
    experts = _like_deepseek(config)
    return like_llama(config, qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm, experts=experts)


def gpt_oss(config: Any) -> Fields:
    biases = attention_biases(config.attention_bias) | {"mlp_bias": True}
    experts = _on_every_layer(config, router_bias=True)
    return like_llama(config, by_layer_type(config), **biases, sink_logits=True, experts=experts)


def granitemoe(config: Any) -> Fields:
    return like_llama(config, **attention_biases(config.attention_bias), experts=_on_every_layer(config))


def mixtral(config: Any) -> Fields:
    return like_llama(config, one_window(config), experts=_on_every_layer(config))


def olmoe(config: Any) -> Fields:
    return granitemoe(config) | {"wide_qk_norm": True}


def phimoe(config: Any) -> Fields:
    refuse(num_experts_per_tok=config.num_experts_per_tok != 2)  # its router picks two whatever this says
    biases = attention_biases(config.attention_bias) | {"head_bias": config.lm_head_bias}
    return mixtral(config) | biases | {"norm": "layer"}


def qwen2_moe(config: Any) -> Fields:
    experts = _like_qwen(config, shared_dim=config.shared_expert_intermediate_size, shared_gate=True)
    return like_llama(config, by_layer_type(config), qkv_bias=config.qkv_bias, experts=experts)


def qwen3_moe(config: Any) -> Fields:
    biases = attention_biases(config.attention_bias)
    return like_llama(config, one_window(config), **biases, qk_norm=True, experts=_like_qwen(config))


FAMILIES = {
    family.__name__: family
    for family in (deepseek_v2, glm4_moe, gpt_oss, granitemoe, mixtral, olmoe, phimoe, qwen2_moe, qwen3_moe)
} | {"deepseek_v3": deepseek_v2, "qwen3_vl_moe_text": qwen3_moe}
