"""OPT."""

from typing import Any

from tokattn.families.family import Family, Fields
from tokattn.families.pieces import like_gpt, refuse


def opt(config: Any) -> Fields:
    refuse(
        word_embed_proj_dim=config.word_embed_proj_dim != config.hidden_size,
        _remove_final_layer_norm=config._remove_final_layer_norm,
        **{
            f"{key}=false": not getattr(config, key)
            for key in ("do_layer_norm_before", "layer_norm_elementwise_affine")
        },
    )
    return like_gpt(config, config.ffn_dim, config.enable_bias, position="learned", spare_positions=2)


FAMILIES = {"opt": Family(opt, {"attention.out": "self_attn.out_proj", "mlp.up": "fc1", "mlp.down": "fc2"})}
