"""Llama 1 to 3, and the families that have its layout."""

from typing import Any

from tokattn.families.family import Family, Fields
from tokattn.families.pieces import attention_biases, by_layer_type, gated_mlp, like_llama
from tokattn.families.rope import rope_of


def arithmetic(config: Any, rotates_part: bool = False) -> Fields:
    return gated_mlp(config.hidden_act, config.rms_norm_eps, rope_of(config, rotates_part=rotates_part))


def llama(config: Any) -> Fields:
    biases = attention_biases(config.attention_bias)
    return like_llama(config, **biases, mlp_bias=config.mlp_bias, **arithmetic(config))


def smollm3(config: Any) -> Fields:
    return llama(config) | {"attention": by_layer_type(config)}


FAMILIES = {"llama": Family(llama, runs=True), "smollm3": Family(smollm3)}
WRAPPERS = ("llava", "llava_next")
