"""GPT-2."""

from typing import Any

from tokattn.families.family import Arrange, Family, Fields, attention_names, mlp_names
from tokattn.families.pieces import like_gpt, present

MLPS = {"gelu_new": "gelu", "gelu_pytorch_tanh": "gelu", "gelu": "gelu_exact", "relu": "relu"}


def gpt2(config: Any) -> Fields:
    activation = config.activation_function
    return like_gpt(
        config,
        config.n_inner,
        mlp=MLPS.get(activation, "gelu"),
        norm_eps=config.layer_norm_epsilon,
        position="learned",
        unimplemented=present(
            scale_attn_by_inverse_layer_idx=config.scale_attn_by_inverse_layer_idx,
            **{"scale_attn_weights=false": not config.scale_attn_weights},
            **{f"activation_function={activation}": activation not in MLPS},
        ),
    )


MATRICES = attention_names("attn", "c_attn c_attn c_attn c_proj") | mlp_names(
    "mlp", "mlp", "c_fc c_fc c_proj"
)
NAMES = MATRICES | {
    "embedding": "wte",
    "position_table": "wpe",
    "final_norm": "ln_f",
    "attention_norm": "ln_1",
    "mlp_norm": "ln_2",
}
ARRANGE: dict[str, Arrange] = dict.fromkeys(MATRICES, lambda matrix, spec: matrix.T)  # stored [in, out]
FAMILIES = {"gpt2": Family(gpt2, NAMES, layers="h", runs=True, arrange=ARRANGE)}
