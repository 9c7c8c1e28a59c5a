"""Nemotron-H and Nemotron 3. A layer is one thing only: Mamba-2, attention, an MLP or experts."""

from typing import Any

from tokattn.attention.variants.full import full
from tokattn.attention.variants.mamba2 import Mamba2
from tokattn.families.family import Family, Fields, attention_names, expert_names, mlp_names
from tokattn.families.pieces import (
    FULL,
    LINEAR,
    each_layer,
    like_llama,
    on_every_layer,
    pattern_from,
    refuse,
)


def nemotron_h(config: Any) -> Fields:
    flags = ("use_bias", "mamba_proj_bias", "mlp_bias", "attention_bias", "sliding_window")
    refuse(
        **{key: getattr(config, key) for key in flags}, **{"use_conv_bias=false": not config.use_conv_bias}
    )
    recurrent = Mamba2(
        value_heads=config.mamba_num_heads,
        value_dim=config.mamba_head_dim,
        state_dim=config.ssm_state_size,
        groups=config.n_groups,
        taps=config.conv_kernel,
    )
    kinds, mixers = config.layer_types, {FULL: full, LINEAR: recurrent}
    experts = None
    if "moe" in kinds:
        experts = on_every_layer(
            config,
            dim=config.moe_intermediate_size,
            shared_dim=config.moe_shared_expert_intermediate_size,
            width=config.moe_latent_size,
            dense_layers=tuple(layer for layer, kind in enumerate(kinds) if kind != "moe"),
        )
    unused = next((kind for kind in kinds if kind in mixers), FULL)  # in the place of a layer that has none
    return like_llama(
        config,
        pattern_from([kind if kind in mixers else unused for kind in kinds], mixers),
        **each_layer([{"has_mixer": kind in mixers, "has_mlp": kind not in mixers} for kind in kinds]),
        mlp="relu",  # squared, which costs the same
        position="none",
        norms_per_layer=1,
        experts=experts,
    )


def _restated(stated: Fields) -> Fields:
    return {"head_dim": stated["attention_head_dim"]} | stated if "attention_head_dim" in stated else stated


NAMES = {
    "embedding": "embeddings",
    **attention_names("mixer"),
    **dict.fromkeys(("recurrent.qkv", "recurrent.gate", "recurrent.decay.step"), "mixer.in_proj"),
    "recurrent.out": "mixer.out_proj",
    **mlp_names("mlp", "mixer"),
    **mlp_names("mlp.shared", "mixer.shared_experts"),
    **expert_names("mixer.experts"),
    "mlp.router": "mixer.gate",
    "mlp.narrow": "mixer.fc1_latent_proj",
    "mlp.widen": "mixer.fc2_latent_proj",
}
FAMILIES = {"nemotron_h": Family(nemotron_h, NAMES)}
RESTATED = {"nemotron_h": _restated}
