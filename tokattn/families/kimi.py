"""Kimi K2 and K2.5, which have DeepSeek-V3's layout, and Kimi Linear."""

from dataclasses import dataclass
from typing import Any

from tokattn.attention.variants.gated_delta import GatedDelta
from tokattn.families.deepseek import experts_of
from tokattn.families.family import Family, Fields, mlp_names
from tokattn.families.mistral import EXPERT_NAMES
from tokattn.families.pieces import FULL, LINEAR, latent_of, pattern_from, refuse, with_latent
from tokattn.theory.config import ModelConfig
from tokattn.theory.layers import Matrices, Matrix

# What Kimi K3 adds to Kimi Linear. transformers would pass over these, and build another model.
K3_KEYS = ("attn_res_block_size", "routed_expert_hidden_size", "mla_use_output_gate")


@dataclass(frozen=True)
class KimiDelta(GatedDelta):
    """Gated DeltaNet with a decay for each channel, and gates of low rank. It is costed, not run."""

    @property
    def name(self) -> str:
        return "kimi_delta"

    def matrices(self, config: ModelConfig) -> Matrices:
        heads, size = self.output(config).shape
        narrow, wide = Matrix(size, config.d_model), Matrix(heads * size, size)
        gates = {"decay.step_down": narrow, "decay.step": wide, "gate_down": narrow, "gate": wide}
        return super().matrices(config) | gates

    def params(self, config: ModelConfig) -> int:
        heads, size = self.output(config).shape
        return super().params(config) + heads * (size - 1)  # the step's bias is for each channel


def kimi_linear(config: Any) -> Fields:
    refuse(**{key: getattr(config, key, None) for key in K3_KEYS})
    refuse(use_full_rank_gate=getattr(config, "linear_attn_config", {}).get("use_full_rank_gate"))
    size = config.linear_head_dim
    recurrent = KimiDelta(
        value_heads=config.linear_num_heads, key_dim=size, value_dim=size, taps=config.linear_conv_kernel_dim
    )
    attention = pattern_from(config.layer_types, {FULL: latent_of(config), LINEAR: recurrent})
    return with_latent(config, attention=attention, experts=experts_of(config), position="none")


NAMES = {
    **EXPERT_NAMES,
    **mlp_names("mlp.shared", "block_sparse_moe.shared_experts|mlp.shared_experts"),
    "recurrent.qkv": "self_attn.q_proj",
    "recurrent.beta": "self_attn.b_proj",
    "recurrent.decay.step_down": "self_attn.f_a_proj",
    "recurrent.decay.step": "self_attn.f_b_proj",
    "recurrent.gate_down": "self_attn.g_a_proj",
    "recurrent.gate": "self_attn.g_b_proj",
    "recurrent.out": "self_attn.o_proj",
}
FAMILIES = {"kimi_linear": Family(kimi_linear, NAMES)}
WRAPPERS = ("kimi_k25",)
RESTATED = {"kimi_k2": lambda stated: stated | {"model_type": "deepseek_v3"}}
