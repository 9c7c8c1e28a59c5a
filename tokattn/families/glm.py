"""GLM-4, dense and with experts. GLM-5 has DeepSeek-V3.2's layout."""

from typing import Any

from tokattn.families.deepseek import deepseek_v2, experts_of
from tokattn.families.family import Family, Fields, mlp_names
from tokattn.families.pieces import like_llama


def glm(config: Any) -> Fields:
    return like_llama(config, qkv_bias=config.attention_bias)


def glm4(config: Any) -> Fields:
    return glm(config) | {"norms_per_layer": 4}


def glm4_moe(config: Any) -> Fields:
    return glm(config) | {"qk_norm": config.use_qk_norm, "experts": experts_of(config)}


NAMES = mlp_names("mlp", "mlp", "gate_up_proj gate_up_proj down_proj")
FAMILIES = {
    "glm": Family(glm, NAMES),
    "glm4": Family(glm4, NAMES),
    "glm4_moe": Family(glm4_moe),
    "glm4_moe_lite": Family(deepseek_v2),
}
