"""Llama 4: experts, and attention within chunks on three layers of four."""

from typing import Any

from jaxtyping import Array, Bool, Int

from tokattn.attention.decorators import mask_variant
from tokattn.attention.mask import Keep
from tokattn.attention.variant import Variant
from tokattn.attention.variants.full import full
from tokattn.families.family import Family, Fields, expert_names, mlp_names
from tokattn.families.pieces import (
    FULL,
    attention_biases,
    like_llama,
    on_every_layer,
    pattern_from,
)
from tokattn.theory import blocks


def _chunk_pairs(length: int, window: int) -> int:
    whole, rest = divmod(length, window)
    return whole * blocks.causal_pairs(0, window) + blocks.causal_pairs(0, rest)


@mask_variant(keep=lambda window: Keep(last=window), pairs=_chunk_pairs)
def chunked(query: Int[Array, "..."], key: Int[Array, "..."], window: int = 8192) -> Bool[Array, "..."]:
    return query // window == key // window


def llama4(config: Any) -> Fields:
    variants: dict[str, Variant] = {FULL: full}
    if config.attention_chunk_size is not None:
        variants["chunked_attention"] = chunked(window=config.attention_chunk_size)
    dense = tuple(layer for layer in range(config.num_hidden_layers) if layer not in config.moe_layers)
    experts = on_every_layer(config, shared_dim=config.intermediate_size, dense_layers=dense)
    return like_llama(
        config,
        pattern_from(config.layer_types, variants),
        **attention_biases(config.attention_bias),
        mlp_dim=config.intermediate_size_mlp,
        experts=experts if config.moe_layers else None,
    )


NAMES = {
    **mlp_names("mlp", "feed_forward"),
    **mlp_names("mlp.shared", "feed_forward.shared_expert"),
    **expert_names("feed_forward.experts"),
    "mlp.router": "feed_forward.router",
}
FAMILIES = {"llama4_text": Family(llama4, NAMES)}
WRAPPERS = ("llama4",)
