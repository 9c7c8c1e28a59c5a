"""gpt-oss: experts, a short window on every other layer, and a learned sink logit for each head."""

from typing import Any

from tokattn.families.family import Arrange, Family, Fields
from tokattn.families.pieces import attention_biases, by_layer_type, like_llama, on_every_layer, present
from tokattn.families.rope import rope_of


def gpt_oss(config: Any) -> Fields:
    rope, slope = rope_of(config), config.swiglu_alpha
    rope["unimplemented"] += present(**{f"swiglu_alpha={slope}": slope != 1.702})
    return like_llama(
        config,
        by_layer_type(config),
        **attention_biases(config.attention_bias),
        **rope,
        mlp_bias=True,
        norm_eps=config.rms_norm_eps,
        sink_logits=True,
        swiglu_limit=config.swiglu_limit,
        experts=on_every_layer(config, router_bias=True),
    )


NAMES = {"attention.attend.sink_logits": "self_attn.sinks", "mlp.router": "mlp.router"}
# An expert's matrices are stored [in, out], and its gate's outputs alternate with the others.
ARRANGE: dict[str, Arrange] = {
    "mlp.experts.gate": lambda both, spec: both.T[0::2],
    "mlp.experts.up": lambda both, spec: both.T[1::2],
    "mlp.experts.down": lambda matrix, spec: matrix.T,
}
FAMILIES = {"gpt_oss": Family(gpt_oss, NAMES, runs=True, arrange=ARRANGE)}
