"""StableLM."""

from typing import Any

from tokattn.families.family import Family, Fields
from tokattn.families.pieces import like_llama


def stablelm(config: Any) -> Fields:
    return like_llama(
        config,
        norm="layer",
        qkv_bias=config.use_qkv_bias,
        wide_qk_norm=config.qk_layernorm,
        norms_per_layer=1 if config.use_parallel_residual else 2,
    )


FAMILIES = {"stablelm": Family(stablelm)}
