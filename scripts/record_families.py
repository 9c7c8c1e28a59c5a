"""Records what transformers builds from each family's config, so that the tests need no PyTorch.

Needs the `bench` extra. Each family is built at its default size on the meta device, and then small, with
each flag that changes its layout. The small ones also run, to show their cache and their matmuls.
"""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tokattn.families import FAMILIES, WRAPPERS

RECORD = Path(__file__).parents[1] / "tests/model/recorded/families.jsonl"
TOKENS, LONG_TOKENS = 9, 27
Config = dict[str, Any]

SIZES = {"vocab_size": 101, "hidden_size": 48, "num_hidden_layers": 7, "num_attention_heads": 6}
# Given to the families that have them. No two are equal, so that reading the wrong one shows.
SMALL = {
    "intermediate_size": 72,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 28,
    "num_experts": 5,
    "num_local_experts": 5,
    "n_routed_experts": 5,
    "num_experts_per_tok": 3,
    "n_group": 1,
    "topk_group": 1,
    "kv_lora_rank": 14,
    "q_lora_rank": 22,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 10,
    "v_head_dim": 12,
    "head_dim": 8,
    "ffn_dim": 72,
    "window_size": 5,
    "attention_types": [[["global", "local", "local"], 2], [["global"], 1]],
    "rotary_dim": 4,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
    **{"linear_key_head_dim": 6, "linear_value_head_dim": 10, "linear_num_key_heads": 2},
    **{"linear_num_value_heads": 4, "linear_head_dim": 10, "linear_num_heads": 3},
    **{"mamba_num_heads": 4, "mamba_head_dim": 10, "ssm_state_size": 6, "n_groups": 2, "chunk_size": 4},
    **{
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_topk": 3,
        "index_block_size": 2,
        "index_topk_blocks": 2,
    },
    **{"moe_shared_expert_intermediate_size": 28, "shared_intermediate_size": 28, "share_expert_dim": 28},
    **{"dense_intermediate_size": 56, "intermediate_size_mlp": 56, "o_groups": 3, "o_lora_rank": 5},
    **{"vocab_size_per_layer_input": 101, "hidden_size_per_layer_input": 10, "attention_chunk_size": 4},
}
FLIPPED = ["tie_word_embeddings", "attention_bias", "mlp_bias", "qkv_bias", "use_bias", "bias", "use_qk_norm"]
FLIPPED += ["multi_query", "parallel_attn", "use_parallel_residual", "alibi", "enable_bias"]
FLIPPED += ["use_qkv_bias", "qk_layernorm", "lm_head_bias"]
MIXED = ["full_attention", "sliding_attention", "sliding_attention", *["full_attention"] * 4]
# Tried on the families that have the first key.
CHANGES = [
    {"sliding_window": 5},
    {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 4},
    {"layer_types": MIXED, "sliding_window": 5, "use_sliding_window": True},
    {"n_inner": 56},
    {"ffn_hidden_size": 56},
    {"new_decoder_architecture": True, "num_kv_heads": 2},
    {"new_decoder_architecture": True, "num_kv_heads": 3, "num_ln_in_parallel_attn": 1},
    {"decoder_sparse_step": 2, "mlp_only_layers": [3]},
    {"first_k_dense_replace": 2, "n_shared_experts": 3},
    {"q_lora_rank": None},
]
FULL, LINEAR, SPARSE = "full_attention", "linear_attention", "indexed_attention"
CONVOLVED = ["conv", "conv", FULL, "conv", FULL, "conv", "conv"]
# The first is part of a family's small config. The others are tried in place of CHANGES.
OWN_CHANGES = {
    "deepseek_v32": [{}, {"first_k_dense_replace": 2, "n_shared_experts": 3}],
    "glm_moe_dsa": [{}, {"index_topk_freq": 3}, {"index_topk_pattern": "FSFFSSF"}],
    "deepseek_v4": [
        {
            "num_key_value_heads": 1,
            "head_dim": 32,
            "sliding_window": 5,
            "compress_rate_hca": 6,
            "qk_rope_head_dim": 4,
        },
        {"compress_ratios": [0, 0, 4, 128, 4, 128, 4, 0], "hc_mult": 3, "num_hash_layers": 1},
    ],
    "gemma4_text": [
        {"global_head_dim": 16, "sliding_window": 5},
        {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
        {"enable_moe_block": True, "top_k_experts": 3},
        {"layer_types": [*MIXED[:4], *MIXED[1:4]], "num_kv_shared_layers": 3, "use_double_wide_mlp": True},
    ],
    "kimi_linear": [
        {},
        {"q_lora_rank": None, "first_k_dense_replace": 2, "n_shared_experts": 2},
        {"linear_attn_config": {"full_attn_layers": [3, 7], "kda_layers": [1, 2, 4, 5, 6], "head_dim": 4}},
    ],
    "lfm2": [
        {"layer_types": CONVOLVED, "block_multiple_of": 20},
        {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False},
        {"block_ff_dim": 100, "block_ffn_dim_multiplier": 1.3},
    ],
    "lfm2_moe": [{"layer_types": CONVOLVED}, {"num_dense_layers": 0}],
    "llama4_text": [{}, {"interleave_moe_layer_step": 2}, {"attention_chunk_size": None}],
    "mimo_v2_flash": [
        {"num_key_value_heads": 1, "head_dim": 18, "sliding_window": 5},
        {"layer_types": MIXED},
    ],
    "minimax_m3_vl_text": [
        {"layer_types": [FULL, *6 * [SPARSE]], "moe_layer_freq": [0, 0, 1, 1, 1, 1, 1]},
        {"index_head_dim": 10},
    ],
    "nemotron_h": [
        {"hybrid_override_pattern": "M-M*-ME"},
        {"hybrid_override_pattern": "M-EE**E", "moe_latent_size": 16, "conv_kernel": 3},
    ],
    "qwen3_next": [{}, {"full_attention_interval": 2, "decoder_sparse_step": 2, "mlp_only_layers": [3]}],
    "qwen3_5_text": [{}, {"full_attention_interval": 3, "linear_conv_kernel_dim": 3}],
    "qwen3_5_moe_text": [{}, {"full_attention_interval": 3}],
    "step3p5": [
        {"layer_types": MIXED, "sliding_window": 5},
        {"attention_other_setting": {"num_attention_heads": 10}, "moe_layers_enum": "1,4,5"},
    ],
}
REFUSED = {"phi": ["qk_layernorm"], "deepseek_v2": ["attention_bias", "mlp_bias"]}
REFUSED |= dict.fromkeys(
    ("deepseek_v3", "deepseek_v32", "deepseek_v4", "glm4_moe_lite", "glm_moe_dsa", "kimi_linear", "step3p5"),
    ("attention_bias", "mlp_bias"),
)
REFUSED |= {"minicpm3": ["attention_bias"], "nemotron_h": ["attention_bias", "mlp_bias", "use_bias"]}
# transformers never ties these two, whatever their config says.
REFUSED |= {name: [*REFUSED[name], "tie_word_embeddings"] for name in ("kimi_linear", "nemotron_h")}
VISION = ("vision", "visual", "multi_modal_projector", "image_newline", "mm_projector", "audio")
# These text models exist only inside their wrappers.
WRAPPED = {"step3p5": "step3p7", "minimax_m3_vl_text": "minimax_m3_vl"}


def declares(family: str, key: str) -> bool:
    return key in CONFIG_MAPPING[family].__dataclass_fields__


def small(family: str) -> Config:
    sizes = SIZES | {key: value for key, value in SMALL.items() if declares(family, key)}
    latent = {"num_key_value_heads": SIZES["num_attention_heads"]} if "kv_lora_rank" in sizes else {}
    routed = {"num_experts_per_tok": 2} if family == "phimoe" else {}
    return {"model_type": family} | sizes | latent | routed | OWN_CHANGES.get(family, [{}])[0]


def cases(family: str) -> Iterator[Config]:
    yield {}
    defaults = AutoConfig.for_model(family)
    flags = [key for key in FLIPPED if declares(family, key) and key not in REFUSED.get(family, ())]
    yield from ({key: not getattr(defaults, key)} for key in flags)
    if family in OWN_CHANGES:
        yield from OWN_CHANGES[family][1:]
        return
    yield from (change for change in CHANGES if declares(family, next(iter(change))))
    if declares(family, "num_key_value_heads") and not declares(family, "kv_lora_rank"):
        yield {"num_key_value_heads": 1}
        if family not in ("olmoe", "cohere2", "stablelm"):  # these have no head size of their own
            yield {"head_dim": 16}
    if family == "gemma3_text":
        yield {"sliding_window": 5, "sliding_window_pattern": 3}


def build(stated: Config) -> torch.nn.Module:
    if (family := stated["model_type"]) in WRAPPED:
        tied = stated.get("tie_word_embeddings", False)
        stated = {"model_type": WRAPPED[family], "text_config": stated, "tie_word_embeddings": tied}
        stated["vision_config"] = {"num_hidden_layers": 1, "hidden_size": 96, "num_attention_heads": 2}
    config = AutoConfig.for_model(**copy.deepcopy(stated))
    auto = AutoModelForImageTextToText if config.model_type in WRAPPERS else AutoModelForCausalLM
    return auto.from_config(config, attn_implementation="eager", experts_implementation="eager")


def params(stated: Config) -> Config:
    with torch.device("meta"):
        named = build(stated).named_parameters()
    return {"params": sum(p.numel() for name, p in named if not any(part in name for part in VISION))}


def behaviour(stated: Config) -> Config:
    """One token's cached values and FLOPs, and how many keys the last of several sees in each layer."""
    model = build(stated).eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        layers = model(torch.ones(1, 1, dtype=torch.long), use_cache=True).past_key_values.layers
    # The rotary angles are an outer product that transformers writes as a matmul.
    counts = counter.get_flop_counts()
    angles = sum(sum(ops.values()) for name, ops in counts.items() if name.endswith("rotary_emb"))
    with torch.no_grad():
        weights = model(torch.arange(1, TOKENS + 1)[None], output_attentions=True).attentions
    return {
        "cached_values": sum(layer.keys.numel() + layer.values.numel() for layer in layers),
        "keys_seen": [int((layer[0, 0, -1] > 0).sum()) for layer in weights],
        "token_flops": counter.get_total_flops() - angles,
    }


def _held_values(layer: Any) -> int:
    """transformers also keeps a convolution's newest input, and leaves a window's newest token out."""
    held = {name: value for name, value in vars(layer).items() if isinstance(value, torch.Tensor | dict)}
    total = 0
    for name, value in held.items():
        for tensor in value.values() if isinstance(value, dict) else [value]:
            if not isinstance(tensor, torch.Tensor) or tensor.ndim < 2:
                continue
            if name == "conv_states":
                tensor = tensor[..., 1:]
            elif name == "values" and tensor.shape == layer.keys.shape and tensor.equal(layer.keys):
                continue  # DeepSeek-V4's keys are its values
            if name in ("keys", "values") and tensor.shape[-2] < LONG_TOKENS:
                total += tensor[..., 0, :].numel()
            total += tensor.numel()
    return total


def long_behaviour(stated: Config) -> Config:
    """The cache and state, past every window."""
    if stated["model_type"] == "gpt_neo":  # transformers keeps the tokens that its windows have passed
        return {}
    model = build(stated).eval()
    with torch.no_grad():
        cache = model(torch.arange(1, LONG_TOKENS + 1)[None], use_cache=True).past_key_values
    return {"held_values": sum(map(_held_values, cache.layers))}


def matmul_flops(stated: Config) -> Config:
    """Of one token through the matrices, counted from the shapes of those that are not tables."""
    with torch.device("meta"):
        model = build(stated)
    config = model.config.get_text_config()
    active = getattr(config, "top_k_experts", None) or getattr(config, "num_experts_per_tok", None)
    total = model.get_output_embeddings().weight.numel()
    for name, module in model.named_modules():
        is_skipped = module is model.get_output_embeddings() or isinstance(
            module, torch.nn.Embedding | torch.nn.Conv1d
        )
        if not is_skipped and not any(part in name for part in (*VISION, "norm")):
            for key, weight in module.named_parameters(recurse=False):
                if weight.ndim in (2, 3) and "bias" not in key:
                    total += weight[0].numel() * active if weight.ndim == 3 else weight.numel()
    return {"matmul_flops": 2 * total}


def full_size(family: str) -> Config:
    defaults = AutoConfig.for_model(family).per_layer_config[0]
    sizes = {key: getattr(defaults, key) for key in (*SIZES, "intermediate_size") if hasattr(defaults, key)}
    needed = {"deepseek_v2": {"num_experts_per_tok": 6}, "ministral": {"head_dim": 128}}
    needed["lfm2_moe"] = {"layer_types": 8 * ["conv", "conv", FULL, "conv"]}
    return {"model_type": family} | sizes | needed.get(family, {})


def records() -> Iterator[Config]:
    for family in FAMILIES:
        if not family.startswith(
            ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
        ):  # those exist only inside their wrappers
            yield {"config": full_size(family)} | params(full_size(family))
            for change in cases(family):
                stated = small(family) | change
                short = {} if family in OWN_CHANGES else behaviour(stated)
                yield (
                    {"config": stated}
                    | params(stated)
                    | short
                    | long_behaviour(stated)
                    | matmul_flops(stated)
                )
    for wrapper in WRAPPERS:
        family = AutoConfig.for_model(wrapper).text_config.model_type
        for tied in (False, True):
            stated = {"model_type": wrapper, "text_config": small(family), "tie_word_embeddings": tied}
            yield {"config": stated} | params(stated)
    flat = small("qwen2_5_vl_text") | {"model_type": "qwen2_5_vl", "tie_word_embeddings": True}
    yield {"config": flat} | params(flat)


if __name__ == "__main__":
    torch.manual_seed(0)
    RECORD.write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records()))
