"""DeepSeek-V2 and V3: latent attention, and many small experts beside a shared one."""

from typing import Any, cast

import numpy as np

from tokattn.attention.variants.latent import Latent
from tokattn.errors import require_count
from tokattn.families.family import Arrange, Family, Fields
from tokattn.families.llama import arithmetic
from tokattn.families.pieces import dense_layers, present, refuse, with_latent
from tokattn.families.rope import yarn_magnitude
from tokattn.theory.config import ModelConfig
from tokattn.theory.layers import Experts, LayerSpec


def experts_of(config: Any, **differences: Any) -> Experts | None:
    # DeepSeek's own code skips layers by this key and transformers does not, so its meaning is in doubt.
    refuse(
        moe_layer_freq=getattr(config, "moe_layer_freq", 1) != 1, mlp_bias=getattr(config, "mlp_bias", False)
    )
    require_count(0, n_shared_experts=config.n_shared_experts)
    if getattr(config, "mlp_layer_types", None):
        dense = dense_layers(config.mlp_layer_types)
    else:
        require_count(0, first_k_dense_replace=config.first_k_dense_replace)
        dense = tuple(range(min(config.first_k_dense_replace, config.num_hidden_layers)))
    if len(dense) == config.num_hidden_layers:
        return None
    return Experts(
        count=getattr(config, "n_routed_experts", None) or config.num_local_experts,
        active=config.num_experts_per_tok,
        dim=config.moe_intermediate_size,
        shared_dim=config.n_shared_experts * config.moe_intermediate_size,
        dense_layers=dense,
        **differences,
    )


def deepseek_v2(config: Any) -> Fields:
    return with_latent(config, experts=experts_of(config))


def deepseek_v3(config: Any) -> Fields:
    groups, top_groups = config.n_group or 1, config.topk_group or 1
    experts = experts_of(
        config,
        sigmoid=True,
        groups=groups,
        top_groups=top_groups,
        renormalised=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
    )
    fields, rope = arithmetic(config), config.rope_parameters
    if experts and top_groups < groups:
        each, rest = divmod(experts.count, groups)
        fields["unimplemented"] += present(**{f"n_group={groups}": rest or each < 2})
    # Under YaRN the scores grow in place of the vectors, so that their unrotated part does too.
    weight = rope.get("mscale_all_dim") if rope["rope_type"] != "default" else None
    growth = yarn_magnitude(rope["factor"], weight) ** 2 if weight else 1
    return with_latent(
        config,
        **fields,
        experts=experts,
        score_scale=growth * (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5,
        latent_norm_eps=1e-6,
        adjacent_rope_pairs=bool(config.rope_interleave),
        has_draft_layer=bool(config.num_mtp_layers),
    )


def _pairs_apart(rows: np.ndarray, spec: LayerSpec) -> np.ndarray:
    """Of one head. Their RoPE pairs neighbours, and ours an entry with the one half a vector on."""
    if not spec.config.origin.adjacent_rope_pairs:
        return rows
    plain, rotated = np.split(rows, [len(rows) - cast(Latent, spec.mixer).rope_dim])
    return np.concatenate([plain, rotated[0::2], rotated[1::2]])


def _each_head(arrange: Arrange) -> Arrange:
    return lambda rows, spec: np.concatenate(
        [arrange(head, spec) for head in np.split(rows, spec.config.heads)]
    )


def _is_spare(name: str, config: ModelConfig) -> bool:
    """The layer for multi-token prediction is stored after the others."""
    return config.origin.has_draft_layer and name.startswith(f"layers.{config.layers}.")


ARRANGE: dict[str, Arrange] = {
    "attention.q_up": _each_head(_pairs_apart),
    "attention.kv_down": _pairs_apart,
    "attention.k_up": _each_head(lambda rows, spec: rows[: spec.config.head_dim]),
    "attention.v_up": _each_head(lambda rows, spec: rows[spec.config.head_dim :]),
}
NAMES = {"mlp.choice_bias": "mlp.gate.e_score_correction_bias"}
FAMILIES = {
    "deepseek_v2": Family(deepseek_v2),
    "deepseek_v3": Family(deepseek_v3, NAMES, runs=True, arrange=ARRANGE, is_spare=_is_spare),
}
