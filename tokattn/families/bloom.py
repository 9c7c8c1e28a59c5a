"""BLOOM, and Falcon, which grew from it."""

from typing import Any

from tokattn.families.family import Family, Fields, attention_names, mlp_names
from tokattn.families.pieces import like_gpt


def bloom(config: Any) -> Fields:
    return like_gpt(config, None, position="alibi", embedding_norm=True)


def falcon(config: Any) -> Fields:
    new, norms = config.new_decoder_architecture, config.num_ln_in_parallel_attn
    # The first Falcons state a KV head for every head, even where all share one.
    kv_heads = config.num_kv_heads if new else 1 if config.multi_query else config.num_attention_heads
    two_norms = not config.parallel_attn or norms == 2 or (new and norms is None)
    return like_gpt(
        config,
        config.ffn_hidden_size,
        bool(config.bias),
        kv_heads=kv_heads,
        norms_per_layer=2 if two_norms else 1,
        position="alibi" if config.alibi else "rope",
    )


NAMES = {
    "embedding": "word_embeddings",
    **attention_names("self_attention", "query_key_value query_key_value query_key_value dense"),
    **mlp_names("mlp", "mlp", "dense_h_to_4h dense_h_to_4h dense_4h_to_h"),
}
FAMILIES = {"bloom": Family(bloom, NAMES, layers="h"), "falcon": Family(falcon, NAMES, layers="h")}
