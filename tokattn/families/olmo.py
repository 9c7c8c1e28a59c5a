"""OLMo 2 and 3, and OLMoE."""

from typing import Any

from tokattn.families.family import Family, Fields
from tokattn.families.pieces import attention_biases, by_layer_type, like_llama, on_every_layer


def olmo2(config: Any) -> Fields:
    return like_llama(config, **attention_biases(config.attention_bias), wide_qk_norm=True)


def olmo3(config: Any) -> Fields:
    return olmo2(config) | {"attention": by_layer_type(config)}


def olmoe(config: Any) -> Fields:
    return olmo2(config) | {"experts": on_every_layer(config)}


FAMILIES = {"olmo2": Family(olmo2), "olmo3": Family(olmo3), "olmoe": Family(olmoe)}
