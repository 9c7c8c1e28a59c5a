"""Gemma 1 to 3."""

from typing import Any

from tokattn.families.family import Family, Fields
from tokattn.families.pieces import (
    attention_biases,
    by_layer_type,
    each_layer,
    gated_mlp,
    like_llama,
    plus_one,
)
from tokattn.families.rope import rope_of


def gemma(config: Any) -> Fields:
    return like_llama(config, **attention_biases(config.attention_bias))


def gemma2(config: Any) -> Fields:
    return gemma(config) | {"attention": by_layer_type(config), "norms_per_layer": 4}


def gemma3(config: Any) -> Fields:
    fields = gemma2(config) | {
        "qk_norm": True,
        "score_scale": config.query_pre_attn_scalar**-0.5,
        "scaled_embedding": True,
        "logit_cap": config.final_logit_softcapping,
    }
    rope = each_layer([rope_of(config, kind) for kind in config.layer_types])
    return fields | gated_mlp(config.hidden_activation, config.rms_norm_eps, rope)


def _restated(stated: Fields) -> Fields:
    """transformers caps the logits of the text model alone, not of one that also takes images."""
    return stated | {"text_config": (stated.get("text_config") or {}) | {"final_logit_softcapping": None}}


SANDWICH_NAMES = {
    "after_attention": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "after_mlp": "post_feedforward_layernorm",
}
NORMS = (*SANDWICH_NAMES, "attention_norm", "final_norm", "attention.q_norm", "attention.k_norm")
FAMILIES = {
    "gemma": Family(gemma),
    "gemma2": Family(gemma2),
    "gemma3_text": Family(gemma3, SANDWICH_NAMES, runs=True, arrange=dict.fromkeys(NORMS, plus_one)),
}
WRAPPERS = ("gemma3",)
RESTATED = {"gemma3": _restated}
