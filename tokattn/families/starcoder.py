"""StarCoder 1 and 2."""

from typing import Any

from tokattn.families import gpt2
from tokattn.families.family import Family, Fields, mlp_names
from tokattn.families.pieces import attention_biases, like_gpt, like_llama, one_window


def gpt_bigcode(config: Any) -> Fields:
    return like_gpt(
        config, config.n_inner, kv_heads=1 if config.multi_query else config.n_head, position="learned"
    )


def starcoder2(config: Any) -> Fields:
    biases = attention_biases(config.use_bias) | {"mlp_bias": config.use_bias}
    return like_llama(config, one_window(config), mlp="gelu", norm="layer", **biases)


FAMILIES = {
    "gpt_bigcode": Family(gpt_bigcode, gpt2.NAMES, layers="h"),
    "starcoder2": Family(starcoder2, mlp_names("mlp", "mlp", "c_fc c_fc c_proj")),
}
