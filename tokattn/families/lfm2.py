"""LFM2: most layers mix tokens by a gated convolution over the last three."""

from dataclasses import dataclass
from typing import Any

from tokattn.attention.variant import Variant
from tokattn.attention.variants.full import full
from tokattn.errors import require_count
from tokattn.families.family import Family, Fields, expert_names, mlp_names
from tokattn.families.pieces import FULL, like_llama, pattern_from
from tokattn.theory.config import ModelConfig
from tokattn.theory.layers import Experts, Matrices, Matrix, token_flops, total_size


@dataclass(frozen=True, kw_only=True)
class ShortConvolution(Variant):
    """It is costed, not run."""

    taps: int
    bias: bool

    uses_kv_heads = False
    is_recurrent = True
    ignored_positions = ("rope", "alibi", "none")
    weights_prefix = "recurrent"

    def __post_init__(self) -> None:
        require_count(conv_L_cache=self.taps)

    @property
    def name(self) -> str:
        return "convolution"

    def matrices(self, config: ModelConfig) -> Matrices:
        return {
            "qkv": Matrix(3 * config.d_model, config.d_model),
            "out": Matrix(config.d_model, config.d_model),
        }

    def params(self, config: ModelConfig) -> int:
        return total_size(self.matrices(config)) + (self.taps + 5 * self.bias) * config.d_model

    def projection_flops(self, config: ModelConfig) -> int:
        return token_flops(self.matrices(config))

    def cache_bytes(self, config: ModelConfig, context: int) -> int:
        return (self.taps - 1) * config.d_model * config.item_bytes

    def stored_dtype(self, config: ModelConfig) -> str:
        return config.dtype

    def flops(self, config: ModelConfig, start: int, stop: int) -> int:
        return 0  # it has no matmul

    def token_entries(self, config: ModelConfig) -> tuple[int, int]:
        return 3 * config.d_model, config.d_model

    def scratch_bytes(self, config: ModelConfig, context: int) -> int:
        return context * config.d_model * config.item_bytes


def _mixers(config: Any) -> Fields:
    variants = {FULL: full, "conv": ShortConvolution(taps=config.conv_L_cache, bias=config.conv_bias)}
    return like_llama(config, pattern_from(config.layer_types, variants), qk_norm=True)


def lfm2(config: Any) -> Fields:
    hidden = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        hidden = 2 * hidden // 3
        if config.block_ffn_dim_multiplier is not None:
            hidden = int(config.block_ffn_dim_multiplier * hidden)
            hidden += -hidden % config.block_multiple_of
    return _mixers(config) | {"mlp_dim": hidden}


def lfm2_moe(config: Any) -> Fields:
    experts = Experts(
        count=config.num_experts,
        active=config.num_experts_per_tok,
        dim=config.moe_intermediate_size,
        dense_layers=tuple(range(min(config.num_dense_layers, config.num_hidden_layers))),
    )
    return _mixers(config) | {"experts": experts}


NAMES = {
    "attention.out": "self_attn.out_proj",
    "recurrent.qkv": "conv.in_proj",
    "recurrent.out": "conv.out_proj",
    **mlp_names("mlp", "feed_forward", "w1 w3 w2"),
    **expert_names("feed_forward.experts", "w1 w3 w2"),
    "mlp.router": "feed_forward.gate",
}
FAMILIES = {"lfm2": Family(lfm2, NAMES), "lfm2_moe": Family(lfm2_moe, NAMES)}
