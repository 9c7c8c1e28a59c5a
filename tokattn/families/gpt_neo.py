"""EleutherAI's GPT-Neo, GPT-J and GPT-NeoX, which Pythia is too."""

from typing import Any

from tokattn.families.family import Family, Fields, attention_names, mlp_names
from tokattn.families.pieces import FULL, SLIDING, like_gpt, pattern_of


def gpt_neo(config: Any) -> Fields:
    kinds = [{"global": FULL, "local": SLIDING}.get(kind, kind) for kind in config.attention_layers]
    attention = pattern_of(kinds, config.window_size)
    return like_gpt(config, config.intermediate_size, attention=attention, qkv_bias=False, position="learned")


def gpt_neox(config: Any) -> Fields:
    return like_gpt(config, config.intermediate_size, config.attention_bias, mlp_bias=True)


def gptj(config: Any) -> Fields:
    return like_gpt(config, config.n_inner, False, mlp_bias=True, norms_per_layer=1, head_bias=True)


APART = "q_proj k_proj v_proj out_proj"
NEO_NAMES = attention_names("attn.attention", APART) | mlp_names("mlp", "mlp", "c_fc c_fc c_proj")
J_NAMES = attention_names("attn", APART) | mlp_names("mlp", "mlp", "fc_in fc_in fc_out")
NEOX_NAMES = {
    "embedding": "embed_in",
    "head": "embed_out|lm_head",
    **attention_names("attention", "query_key_value query_key_value query_key_value dense"),
    **mlp_names("mlp", "mlp", "dense_h_to_4h dense_h_to_4h dense_4h_to_h"),
}
FAMILIES = {
    "gpt_neo": Family(gpt_neo, NEO_NAMES | {"embedding": "wte"}, layers="h"),
    "gptj": Family(gptj, J_NAMES | {"embedding": "wte"}, layers="h"),
    "gpt_neox": Family(gpt_neox, NEOX_NAMES),
}
