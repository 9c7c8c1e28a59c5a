"""Qwen3-Next and Qwen3.5: gated DeltaNet, with gated softmax attention on every fourth layer."""

from typing import Any

import numpy as np

from tokattn.attention.variants.full import full
from tokattn.attention.variants.gated_delta import GatedDelta
from tokattn.families.family import Arrange, Family, Fields
from tokattn.families.llama import arithmetic
from tokattn.families.pieces import (
    FULL,
    LINEAR,
    attention_biases,
    like_llama,
    pattern_from,
    plus_one,
    present,
    refuse,
)
from tokattn.families.qwen import SHARED_NAMES, experts_of
from tokattn.theory.layers import Experts


def qwen3_5(config: Any) -> Fields:
    refuse(**{"attn_output_gate=false": getattr(config, "attn_output_gate", True) is False})
    recurrent = GatedDelta(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
    )
    fields = like_llama(
        config,
        pattern_from(config.layer_types, {FULL: full, LINEAR: recurrent}),
        qk_norm=True,
        gate_dim=config.head_dim,
        **attention_biases(config.attention_bias),
        **arithmetic(config, rotates_part=True),
    )
    # The convolution has the MLP's activation too.
    fields["unimplemented"] += present(**{f"hidden_act={config.hidden_act}": fields["mlp"] != "swiglu"})
    return fields


def qwen3_5_moe(config: Any) -> Fields:
    experts = Experts(
        count=config.num_experts,
        active=config.num_experts_per_tok,
        dim=config.moe_intermediate_size,
        shared_dim=config.shared_expert_intermediate_size,
        shared_gate=True,
    )
    return qwen3_5(config) | {"experts": experts, "mlp_dim": experts.dim}


def qwen3_next(config: Any) -> Fields:
    experts = experts_of(config, shared_dim=config.shared_expert_intermediate_size, shared_gate=True)
    return qwen3_5(config) | {"experts": experts}


def _half_of_each_head(half: int) -> Arrange:
    """`q_proj` holds each head's query, and then its gate."""
    return lambda rows, spec: np.concatenate(np.split(rows, 2 * spec.config.heads)[half::2])


NAMES = SHARED_NAMES | {
    "attention.gate": "self_attn.q_proj",
    "recurrent.convolution": "linear_attn.conv1d",
    "recurrent.decay.step_bias": "linear_attn.dt_bias",
    "recurrent.decay.log_rate": "linear_attn.A_log",
    "recurrent.norm_scale": "linear_attn.norm",
}
NEXT_NAMES = {
    **dict.fromkeys(("recurrent.qkv", "recurrent.gate"), "linear_attn.in_proj_qkvz"),
    **dict.fromkeys(("recurrent.beta", "recurrent.decay.step"), "linear_attn.in_proj_ba"),
}
NORMS = ("attention_norm", "mlp_norm", "final_norm", "attention.q_norm", "attention.k_norm")
ARRANGE: dict[str, Arrange] = {
    **dict.fromkeys(NORMS, plus_one),
    "attention.q": _half_of_each_head(0),
    "attention.gate": _half_of_each_head(1),
    "recurrent.convolution": lambda taps, spec: taps[:, 0],
}
FAMILIES = {
    "qwen3_5_text": Family(qwen3_5, NAMES, runs=True, arrange=ARRANGE),
    "qwen3_5_moe_text": Family(qwen3_5_moe, NAMES, runs=True, arrange=ARRANGE),
    "qwen3_next": Family(qwen3_next, NAMES | NEXT_NAMES),
}
WRAPPERS = ("qwen3_5", "qwen3_5_moe")
