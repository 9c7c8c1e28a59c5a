"""A family of models: how to read its config, and what its checkpoints call each weight."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tokattn.theory.layers import LayerSpec

Fields = dict[str, Any]
Names = dict[str, str]
Arrange = Callable[[np.ndarray, LayerSpec], np.ndarray]  # from their layout of a tensor to ours


def mlp_names(ours: str, theirs: str, parts: str = "gate_proj up_proj down_proj") -> Names:
    """`theirs` may give several spellings, joined with "|"."""
    return {
        f"{ours}.{role}": "|".join(f"{module}.{part}" for module in theirs.split("|"))
        for role, part in zip(("gate", "up", "down"), parts.split(), strict=True)
    }


def expert_names(module: str, parts: str = "gate_proj up_proj down_proj", stack: str | None = None) -> Names:
    """Checkpoints hold a matrix for each expert, or one stack of them all with the gate fused in."""
    each = mlp_names("mlp.experts", f"{module}.{{expert}}", parts)
    stacked = mlp_names("mlp.experts", stack or module, "gate_up_proj gate_up_proj down_proj")
    return {name: f"{each[name]}|{stacked[name]}" for name in each}


def attention_names(module: str, parts: str = "q_proj k_proj v_proj o_proj") -> Names:
    roles = ("q", "k", "v", "out")
    return {f"attention.{role}": f"{module}.{part}" for role, part in zip(roles, parts.split(), strict=True)}


OUTSIDE_LAYERS = (
    *("embedding", "position_table", "final_norm", "head"),
    *("layer_inputs.table", "layer_inputs.projection", "layer_inputs.norm"),
)
# Ours, and theirs in most families. Those of a layer are within its module.
NAMES: Names = {
    "embedding": "embed_tokens",
    "final_norm": "norm",
    "head": "lm_head",
    "attention_norm": "input_layernorm",
    **attention_names("self_attn"),
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "attention.q_down": "self_attn.q_a_proj",
    "attention.q_down_norm": "self_attn.q_a_layernorm",
    "attention.q_up": "self_attn.q_b_proj|self_attn.q_proj",
    "attention.kv_down": "self_attn.kv_a_proj_with_mqa",
    "attention.kv_norm": "self_attn.kv_a_layernorm",
    "attention.k_up": "self_attn.kv_b_proj",
    "attention.v_up": "self_attn.kv_b_proj",
    "attention.index_queries": "self_attn.indexer.wq_b",
    "attention.index_key": "self_attn.indexer.wk",
    "attention.index_shares": "self_attn.indexer.weights_proj",
    "recurrent.qkv": "linear_attn.in_proj_qkv",
    "recurrent.gate": "linear_attn.in_proj_z",
    "recurrent.beta": "linear_attn.in_proj_b",
    "recurrent.decay.step": "linear_attn.in_proj_a",
    "recurrent.out": "linear_attn.out_proj",
    "mlp_norm": "post_attention_layernorm",
    **mlp_names("mlp", "mlp"),
    "mlp.router": "mlp.gate",
    **expert_names("mlp.experts"),
    **mlp_names("mlp.shared", "mlp.shared_experts"),
}


@dataclass(frozen=True)
class Family:
    """One that is only costed needs just the names of its matrices, to tell which are quantised."""

    read: Callable[[Any], Fields]  # from transformers' config to `ModelConfig`'s settings
    names: Names = field(default_factory=dict)  # where they differ from `NAMES`
    layers: str = "layers"  # the module that lists them
    runs: bool = False  # then `read` must follow all that changes a logit, not only what changes a cost
    arrange: Mapping[str, Arrange] = field(default_factory=dict)
    is_spare: Callable[[str, Any], bool] = lambda name, config: False  # a stored tensor that text never uses
    layer_keys: tuple[str, ...] = ()  # what `read` follows of a `per_layer_config`

    def spellings(self, name: str, layer: int | None) -> list[str]:
        """What a checkpoint may call one of our modules, less any prefix such as `model.`."""
        theirs = self.names.get(name) or NAMES.get(name)
        prefix = "" if layer is None else f"{self.layers}.{layer}."
        return [prefix + spelling for spelling in theirs.split("|")] if theirs else []
