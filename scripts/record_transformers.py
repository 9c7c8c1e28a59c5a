"""Records transformers' logits under tests/model/recorded, so that the tests need no PyTorch.

    python scripts/record_transformers.py [NAME ...]

Needs the `bench` extra. The small models are random, and are stored with their weights.
"""

import copy
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

FOLDER = Path(__file__).parents[1] / "tests/model/recorded"
REAL = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
# Model-written prose. On one sentence repeated, GPT-2 is so ill-conditioned that transformers' own eager
# and SDPA paths differ by 3e-3 in float32, so a tolerance of 1e-3 would say nothing there.
TEXT = """The lighthouse keeper counted the ships that passed and wrote each name in a green book. In winter
there were few, so he mended nets, oiled the brass and read whatever the supply boat had left behind. One
January it left a manual on bookkeeping, and by March he had worked out what every flash of his lamp cost:
so much for paraffin, so much for wicks, and a surprising amount for the stairs, which wore out a pair of
boots a year. He sent the figures to the harbour board, who thanked him and asked whether the light could be
made to turn more slowly. It could not. The board then proposed that ships pay by the flash, and a clerk was
sent out with a stopwatch to see how many each vessel used. The clerk was sick on the crossing, stayed for
six weeks, and married the keeper's sister. His report, when it finally arrived, ran to ninety pages and
concluded that the first ship of the night was ruinously expensive while all the others were nearly free.
Nobody knew what to do about this. The fishermen began to wait behind the headland until somebody else had
gone past, and for one foggy autumn no boat came home before midnight. In the end the charge was dropped,
the stopwatch was given to the school, and the keeper went back to his green book, where he noted, under the
date, that the weather was fair and the wind had moved round to the west.""".replace("\n", " ")
SIZES = {"vocab_size": 48, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"bos_token_id": 0, "eos_token_id": 0}
GROUPED = SIZES | {"num_key_value_heads": 2, "intermediate_size": 24}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 48}
SMALL = {
    "gpt2": SIZES | {"n_positions": 64},
    "llama": GROUPED | {"head_dim": 16, "rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "mistral": GROUPED | {"sliding_window": 7, "num_key_value_heads": 1},
    "qwen2": GROUPED | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": GROUPED | {"head_dim": 8, "tie_word_embeddings": True},
}
WINDOWED = GROUPED | {"sliding_window": 7, "head_dim": 8, "pad_token_id": 0}
MIXED = ["sliding_attention", "full_attention"]
ROUTED = {"moe_intermediate_size": 6, "num_experts": 5, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 32}
GEMMA3 = WINDOWED | {"layer_types": MIXED, "query_pre_attn_scalar": 11, "final_logit_softcapping": 3.0}
GEMMA4 = WINDOWED | {"layer_types": MIXED, "global_head_dim": 16, "final_logit_softcapping": 3.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.3], "long_factor": [1.2, 3.0, 7.0]}
DELTA = {"linear_key_head_dim": 6, "linear_value_head_dim": 4, "linear_num_key_heads": 2}
DELTA |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
LATENT = GROUPED | {"num_key_value_heads": 4, "kv_lora_rank": 6, "qk_rope_head_dim": 8, "qk_nope_head_dim": 5}
LATENT |= {"v_head_dim": 3, "moe_intermediate_size": 4, "first_k_dense_replace": 1, "num_experts_per_tok": 3}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
# A name is a family's, and then what sets the case apart.
SMALL |= {
    "gemma3_text": GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma3": {
        "text_config": GEMMA3,
        "vision_config": VISION | {"image_size": 4, "patch_size": 2},
        "mm_tokens_per_image": 1,
    },
    "gemma4_text-experts": GEMMA4
    | {"moe_intermediate_size": 6, "num_experts": 5}
    | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4_text-shared": GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": 2 * MIXED,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    }
    | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 48},
    "phi3": GROUPED
    | {"hidden_size": 32, "sliding_window": 9, "pad_token_id": 0, "partial_rotary_factor": 0.75}
    | {"rope_scaling": LONGROPE, "original_max_position_embeddings": 24, "max_position_embeddings": 96},
    "mixtral": GROUPED | {"intermediate_size": 6, "num_local_experts": 4, "sliding_window": 7},
    "qwen3_moe": GROUPED | ROUTED | {"head_dim": 8, "mlp_only_layers": [0], "rope_parameters": YARN},
    "qwen3_5_text": GROUPED | DELTA,
    "qwen3_5_moe_text": GROUPED | DELTA | ROUTED | {"shared_expert_intermediate_size": 10},
    "gpt_oss": WINDOWED
    | {"hidden_size": 32, "intermediate_size": 32, "num_local_experts": 3, "num_experts_per_tok": 2}
    | {"swiglu_limit": 1.5, "rope_parameters": YARN | {"truncate": False}},
    "deepseek_v3": LATENT
    | {"q_lora_rank": 10, "n_routed_experts": 12, "n_group": 4, "topk_group": 2, "rms_norm_eps": 0.01}
    | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}},
    "deepseek_v3-plain": LATENT
    | {"q_lora_rank": None, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "n_shared_experts": 2}
    | {"rope_interleave": False, "norm_topk_prob": False},
}


def record_small(name: str) -> None:
    torch.manual_seed(0)
    family = name.partition("-")[0]
    config = AutoConfig.for_model(family, **copy.deepcopy(SMALL[name]))
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    ).eval()
    stored = [buffer for key, buffer in model.named_buffers() if key in model.state_dict()]
    for weight in (*model.parameters(), *stored):
        # Biases start at 0 and norms at 1, which would hide a mistake in either.
        weight += 0.3 * torch.randn_like(weight)
    folder = FOLDER / name
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder, max_shard_size="16KB" if family == "llama" else "1GB")
    (folder / "generation_config.json").unlink()
    tokens = torch.randint(0, SIZES["vocab_size"], (2, 41))
    np.savez(folder / "logits.npz", tokens=tokens.numpy(), logits=model(tokens).logits.numpy())


def record_real(name: str) -> None:
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    logits = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(tokens).logits.numpy()
    columns = np.arange(0, logits.shape[-1], 1000)  # all of them would take 60 MB
    path = FOLDER / f"{name.split('/')[1]}.npz"
    np.savez(path, tokens=tokens.numpy(), columns=columns, logits=logits[..., columns], best=logits.max(-1))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or [*SMALL, *REAL]:
        (record_small if name in SMALL else record_real)(name)
