"""Granite, dense and with experts."""

from typing import Any

from tokattn.families.family import Family, Fields, mlp_names
from tokattn.families.llama import llama
from tokattn.families.pieces import attention_biases, like_llama, on_every_layer


def granitemoe(config: Any) -> Fields:
    return like_llama(config, **attention_biases(config.attention_bias), experts=on_every_layer(config))


NAMES = {
    **mlp_names("mlp.experts", "block_sparse_moe", "input_linear input_linear output_linear"),
    "mlp.router": "block_sparse_moe.router.layer",
}
FAMILIES = {"granite": Family(llama), "granitemoe": Family(granitemoe, NAMES)}
