"""Config files, against what transformers builds from them (scripts/record_families.py)."""

import json
import re
import subprocess
import sys
from functools import partial

import pytest
from support import RECORDED, outside_data

import tokattn
from tokattn.families import FAMILIES, WRAPPERS
from tokattn.model.hub_config import read_config
from tokattn.theory import costs

RECORDS = [json.loads(line) for line in (RECORDED / "families.jsonl").read_text().splitlines()]
SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {"model_type": "llama", **SIZES, "intermediate_size": 48, "num_key_value_heads": 2}


@pytest.fixture
def write(tmp_path):
    def write(stated, encoding="utf-8"):
        (tmp_path / "model.json").write_text(json.dumps(stated), encoding)
        return tmp_path / "model.json"

    return write


@pytest.mark.parametrize(
    "family", [*(name for name in FAMILIES if not re.match("qwen.*_vl", name)), *WRAPPERS]
)
def test_costs_equal_those_of_the_model_that_transformers_builds(family, write):
    records = [record for record in RECORDS if record["config"]["model_type"] == family]
    assert records, "run scripts/record_families.py"
    for record in records:
        config = read_config(write(record["config"]), family)
        flops = costs.forward_flops(config, 0, 1)
        ours = {
            "config": record["config"],
            "params": costs.params(config),
            "cached_values": costs.kv_bytes(config, 1) // config.item_bytes,
            "held_values": costs.kv_bytes(config, 27) // config.item_bytes,
            "token_flops": flops.total,
            "matmul_flops": flops.total - flops.attention,
        }
        if "keys_seen" in record:
            caches = [partial(spec.mixer.cache_bytes, config) for spec in config.layer_specs]
            ours["keys_seen"] = [cache(9) // cache(1) for cache in caches]
        assert {key: ours[key] for key in record} == record


def test_published_configs_are_exact():
    for name, expected in json.loads(outside_data("model-configs-expected.json").read_text()).items():
        path = outside_data(f"model-configs/{name}.json")
        one, many = (tokattn.estimate(path, context=context, dtype="bfloat16") for context in (1, 32768))
        ours = {"params": one.params, "kv_bytes_at_1": one.kv_bytes, "kv_bytes_at_32768": many.kv_bytes}
        assert expected | ours == expected


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "jamba"}, "'jamba'"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "'t5'"),
        ({"model_type": None}, "model_type None"),
        ({"model_type": ["llama"]}, "model_type"),
        ({"model_type": "llava", "text_config": {"model_type": "mamba"}}, "'mamba'"),
        ({"is_encoder_decoder": True}, "is_encoder_decoder"),
        ({"is_causal": False}, "is_causal=false"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "qwen3", "layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types, which a llama"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"num_local_experts": 8}, "num_local_experts"),
        ({"model_type": "gpt_neox"}, "num_key_value_heads, which a gpt_neox"),
        ({"model_type": "opt", "word_embed_proj_dim": 16}, "word_embed_proj_dim"),
        ({"kv_lora_rank": 8}, "kv_lora_rank"),
        ({"model_type": "deepseek_v3", "moe_layer_freq": 2}, "moe_layer_freq"),
        ({"model_type": "deepseek_v3", "attention_bias": True}, "attention_bias"),
        ({"model_type": "deepseek_v2"}, "experts_per_token=None"),
        ({"model_type": "phi", "qk_layernorm": True}, "qk_layernorm"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "9 experts of 8"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window=0"),
        ({"num_key_value_heads": 3}, "kv_heads=3"),
        ({"num_key_value_heads": 0}, "kv_heads=0"),
        ({"num_attention_heads": 0}, "not a valid llama"),
        ({"hidden_size": "32"}, "hidden_size"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(change, named, write):
    with pytest.raises(tokattn.UserError, match=named) as error:
        tokattn.estimate(write(LLAMA | change))
    assert "\n" not in str(error.value) and "model.json" in str(error.value)


@pytest.mark.parametrize("size", [*SIZES, "intermediate_size"])
def test_a_missing_size_is_not_guessed(size, write):
    with pytest.raises(tokattn.UserError, match=f"does not state {size}"):
        tokattn.estimate(write({key: value for key, value in LLAMA.items() if key != size}))


def test_an_inner_config_takes_its_familys_defaults_and_says_so(write):
    estimate = tokattn.estimate(write({"model_type": "llava", "text_config": {"model_type": "llama"}}))
    assert estimate.params == 6_738_415_616  # Llama-2-7B
    assert "vision encoder" in estimate.notes[0] and "hidden_size" in estimate.notes[1]


def test_a_default_that_changes_the_cache_is_noted(write):
    (note,) = tokattn.estimate(write(LLAMA | {"model_type": "mistral"})).notes
    assert "does not state sliding_window" in note
    assert tokattn.estimate(write(LLAMA)).notes == ()


def test_kimi_k2_is_a_deepseek_v3(write):
    record = next(record for record in RECORDS if record["config"]["model_type"] == "deepseek_v3")
    assert tokattn.estimate(write(record["config"] | {"model_type": "kimi_k2"})).params == record["params"]


def test_todays_models_have_transformers_parameters():
    folder = outside_data("model-configs-2026")
    for name, expected in json.loads(outside_data("model-configs-2026-expected.json").read_text()).items():
        path = folder / name if (folder / name).is_dir() else folder / f"{name}.json"
        if expected["params"] is None:
            with pytest.raises(tokattn.Unsupported, match=expected["model_type"]):
                tokattn.estimate(path)
            continue
        # transformers passes over this flat file's sizes, and its default vocabulary is 81 rows short.
        unread = 2 * 81 * 4096 if expected["model_type"] == "step3p7" else 0
        assert tokattn.estimate(path).params == expected["params"] + unread, name


def first_record(family):
    return next(one for one in RECORDS if one["config"]["model_type"] == family and "held_values" in one)


def test_publishers_keys_that_transformers_passes_over_are_followed(write):
    step, mimo = first_record("step3p5"), first_record("mimo_v2_flash")
    flat = {key: value for key, value in step["config"].items() if not key.endswith("_experts")}
    flat |= {"model_type": "step3p7", "num_experts": 5, "first_k_dense_replace": 3}
    assert tokattn.estimate(write(flat)).params == step["params"]
    listed = {"hybrid_layer_pattern": [1, 1, 0, 1, 0, 0, 0], "moe_layer_freq": [0, 0, 0, 1, 1, 1, 0]}
    specs = read_config(write(mimo["config"] | listed | {"swa_num_key_value_heads": 3}), "").layer_specs
    assert [spec.config.kv_heads for spec in specs] == [3, 3, 1, 3, 1, 1, 1]
    assert [bool(spec.feed_forward.experts) for spec in specs] == listed["moe_layer_freq"]


def test_kimi_k3_is_not_taken_for_kimi_linear(write):
    with pytest.raises(tokattn.Unsupported, match="attn_res_block_size"):
        tokattn.estimate(write(first_record("kimi_linear")["config"] | {"attn_res_block_size": 12}))


@pytest.mark.parametrize("context", [1, 3, 4, 5, 15, 16, 17, 40])
def test_compressed_and_indexed_layers_count_the_pairs_that_they_read(context, write):
    """By brute force. The small configs have windows of 5, groups of 4 and 6, and small indexes."""
    lengths = range(1, context + 1)
    heavy, sparse = (
        read_config(write(first_record("deepseek_v4")["config"]), "").layer_specs[n] for n in (0, 3)
    )
    blocks = read_config(write(first_record("minimax_m3_vl_text")["config"]), "").layer_specs[1]
    expected = {
        heavy: sum((min(n, 5) + n // 6) * 4 * 6 * 32 for n in lengths),
        sparse: sum(
            (min(n, 5) + min(n // 4, 3)) * 4 * 6 * 32 + (n // 4 > 3) * (n // 4) * 68 for n in lengths
        ),
        blocks: sum(min(n, 2 + (n - 1) % 2 + 1) * 4 * 6 * 8 + (n > 4) * n * 64 for n in lengths),
    }
    assert {spec: spec.mixer.flops(spec.config, 0, context) for spec in expected} == expected


def test_layers_that_borrow_a_cache_prefill_only_the_last_token():
    config = read_config(RECORDED / "gemma4_text-shared/config.json", "")
    lenders = config.changed(layers=2)
    more, fewer = (
        costs.forward_flops(one, 0, 9).projections - costs.forward_flops(one, 0, 8).projections
        for one in (config, lenders)
    )
    assert more == fewer > 0
    assert costs.summed_flops(config, 2, 9, cached=False) == sum(
        costs.forward_flops(config, 0, n).total for n in range(2, 10)
    )


def test_a_mistral3_that_does_not_say_is_not_tied(write):
    text = LLAMA | {"model_type": "mistral"}
    assert not read_config(write({"model_type": "mistral3", "text_config": text}), "").tied_embeddings


def test_a_window_that_is_switched_off_bounds_nothing(write):
    path = write(LLAMA | {"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": False})
    assert tokattn.estimate(path, context=100).kv_bytes == 100 * 2 * 2 * 2 * 8 * 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(encoding, write):
    assert read_config(write(LLAMA, encoding), "") == read_config(write(LLAMA), "")


@pytest.mark.parametrize(
    ("stated", "named"),
    [
        (LLAMA | {"model_type": "granite"}, "model_type=granite"),
        (LLAMA | {"model_type": "olmoe"}, "model_type=olmoe"),
        ({"model_type": "llava", "text_config": LLAMA}, "model_type=llava"),
    ],
)
def test_what_is_only_costed_does_not_load(stated, named, write):
    assert tokattn.estimate(write(stated)).params > 0
    with pytest.raises(tokattn.Unsupported, match=named):
        tokattn.load(write(stated))


def test_a_quantised_checkpoint_says_what_the_bytes_assume(write):
    estimate = tokattn.estimate(
        write(LLAMA | {"quantization_config": {"quant_method": "awq"}}), dtype="float16"
    )
    assert estimate.weights_bytes == 2 * estimate.params
    assert "(awq)" in estimate.notes[0] and "every weight is float16" in estimate.notes[0]


def test_a_config_is_read_without_pytorch_which_transformers_still_finds_afterwards(write, tmp_path):
    for name, text in {
        "torch/__init__.py": "raise SystemExit('PyTorch was imported')",
        "torch-2.13.0.dist-info/METADATA": "Name: torch\nVersion: 2.13.0",
        "torch-2.13.0.dist-info/top_level.txt": "torch",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    code = f"""
import tokattn
assert tokattn.estimate({str(write(LLAMA))!r}).params == tokattn.estimate("model.json").params
import transformers
assert transformers.is_torch_available()
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
