"""Mistral and Mixtral."""

from typing import Any

from tokattn.families.family import Family, Fields, expert_names
from tokattn.families.llama import arithmetic
from tokattn.families.pieces import by_layer_type, like_llama, on_every_layer, one_window

EXPERT_NAMES = expert_names("block_sparse_moe.experts", "w1 w3 w2", stack="mlp.experts") | {
    "mlp.router": "block_sparse_moe.gate|mlp.gate"
}


def mistral(config: Any) -> Fields:
    attention = by_layer_type(config) if getattr(config, "layer_types", None) else one_window(config)
    return like_llama(config, attention, **arithmetic(config))


def ministral3(config: Any) -> Fields:
    return like_llama(config, one_window(config))


def mixtral(config: Any) -> Fields:
    return like_llama(config, one_window(config), experts=on_every_layer(config), **arithmetic(config))


FAMILIES = {
    "mistral": Family(mistral, runs=True),
    "ministral": Family(mistral),
    "ministral3": Family(ministral3),
    "mixtral": Family(mixtral, EXPERT_NAMES, runs=True),
}
WRAPPERS = ("mistral3",)
