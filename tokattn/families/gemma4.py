"""Gemma 4: wider heads on its global layers, and by size shared caches, per-layer embeddings or experts."""

import re
from typing import Any

from tokattn.families.family import Family, Fields, expert_names, mlp_names
from tokattn.families.gemma import SANDWICH_NAMES
from tokattn.families.pieces import FULL, attention_biases, by_layer_type, each_layer, gated_mlp, refuse
from tokattn.families.rope import rope_of
from tokattn.theory.config import ModelConfig
from tokattn.theory.layers import Experts


def _experts(config: Any) -> Experts | None:
    if not config.enable_moe_block:
        return None
    refuse(use_double_wide_mlp=config.use_double_wide_mlp and config.num_kv_shared_layers)
    return Experts(
        count=config.num_experts,
        active=config.top_k_experts,
        dim=config.moe_intermediate_size,
        shared_dim=config.intermediate_size,
        normed_apart=True,
    )


def _layer(config: Any, layer: int) -> Fields:
    kinds, modes, own = config.layer_types, config.kv_sharing_modes, config.per_layer_config[layer]
    lenders = {kinds[n]: n for n, mode in enumerate(modes) if mode == "store" and config.num_kv_shared_layers}
    borrows = modes[layer] == "reuse"
    refuse(num_kv_shared_layers=borrows and not lenders)  # a draft model, which reads another model's cache
    return rope_of(config, kinds[layer]) | {
        "head_dim": own.head_dim,
        "kv_heads": own.num_key_value_heads,
        "keys_as_values": config.attention_k_eq_v and kinds[layer] == FULL,
        "mlp_dim": config.intermediate_size * (2 if borrows and config.use_double_wide_mlp else 1),
        "lends_kv": layer in lenders.values(),
        "kv_from": lenders[kinds[layer]] if borrows else None,
    }


def gemma4(config: Any) -> Fields:
    input_dim = config.hidden_size_per_layer_input or 0
    refuse(vocab_size_per_layer_input=input_dim and config.vocab_size_per_layer_input != config.vocab_size)
    layers = each_layer([_layer(config, layer) for layer in range(config.num_hidden_layers)])
    return gated_mlp(config.hidden_activation, config.rms_norm_eps, layers) | {
        **attention_biases(config.attention_bias),
        "attention": by_layer_type(config),
        "experts": _experts(config),
        "norms_per_layer": 4,
        "qk_norm": True,
        "value_norm": True,
        "score_scale": 1.0,
        "scaled_embedding": True,
        "scaled_layers": True,
        "logit_cap": config.final_logit_softcapping,
        "layer_input_dim": input_dim,
    }


def _is_spare(name: str, config: ModelConfig) -> bool:
    """Layers that borrow a cache were published with key and value weights all the same."""
    found = re.match(r"layers\.(\d+)\.self_attn\.[kv]_", name)
    specs = config.layer_specs[int(found[1]) :] if found else ()
    return bool(specs) and specs[0].config.details.kv_from is not None


NAMES = {
    **SANDWICH_NAMES,
    "output_scale": "layer_scalar",
    "layer_inputs.table": "embed_tokens_per_layer",
    "layer_inputs.projection": "per_layer_model_projection",
    "layer_inputs.norm": "per_layer_projection_norm",
    "layer_input.gate": "per_layer_input_gate",
    "layer_input.out": "per_layer_projection",
    "layer_input.norm": "post_per_layer_input_norm",
    **expert_names("experts"),
    **mlp_names("mlp.shared", "mlp"),
    "mlp.router": "router.proj",
    "mlp.router_norm": "router.scale",
    "mlp.expert_scales": "router.per_expert_scale",
    "mlp.shared_norm": "pre_feedforward_layernorm",
    "mlp.after_shared": "post_feedforward_layernorm_1",
    "mlp.experts_norm": "pre_feedforward_layernorm_2",
    "mlp.after_experts": "post_feedforward_layernorm_2",
}
FAMILIES = {
    "gemma4_text": Family(
        gemma4, NAMES, runs=True, is_spare=_is_spare, layer_keys=("head_dim", "num_key_value_heads")
    )
}
WRAPPERS = ("gemma4",)
