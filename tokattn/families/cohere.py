"""Command R. Its layer norms have no bias, so they count as RMS norms do."""

from typing import Any

from tokattn.families.family import Family, Fields
from tokattn.families.pieces import attention_biases, by_layer_type, like_llama


def cohere(config: Any) -> Fields:
    biases = attention_biases(config.attention_bias)
    return like_llama(config, **biases, norms_per_layer=1, wide_qk_norm=bool(config.use_qk_norm))


def cohere2(config: Any) -> Fields:
    return like_llama(
        config, by_layer_type(config), **attention_biases(config.attention_bias), norms_per_layer=1
    )


FAMILIES = {"cohere": Family(cohere), "cohere2": Family(cohere2)}
