"""Weights as they are stored. Sizes are worked out tensor by tensor, or are those of published files."""

import json
import re

import pytest
from support import RECORDED, outside_data

import tokattn
from tokattn.families import FAMILIES
from tokattn.model.source import find
from tokattn.theory import weights

MODEL = {"model_type": "llama", "vocab_size": 512, "hidden_size": 256, "num_hidden_layers": 2}
MODEL |= {"num_attention_heads": 2, "intermediate_size": 256}
ENTRIES, MATRICES = 256 * 256, 14  # every matrix in a layer has one shape
TABLE, NORMS = 512 * 256, 5 * 256


def tensors(weights, activations=None, **others):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"0": group},
        "ignore": ["lm_head"],
    } | others


@pytest.fixture
def cost(tmp_path):
    def cost(stated, beside=None, **settings):
        (tmp_path / "config.json").write_text(json.dumps(MODEL | stated))
        if beside:
            (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": beside}), "utf-8-sig")
        return tokattn.estimate(tmp_path, **settings)

    return cost


def total(each, matrices=MATRICES):
    return matrices * each + 2 * ((MATRICES - matrices) * ENTRIES + 2 * TABLE + NORMS)


@pytest.mark.parametrize(
    ("stated", "name", "each"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8", ENTRIES + 4 * 4),
        ({"quant_method": "fp8"}, "fp8", ENTRIES + 4),
        ({"quant_method": "fbgemm_fp8"}, "fp8", ENTRIES + 256 * 4),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, "int4", ENTRIES // 2 + 1024 * 2 + 1024 // 2),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, "int8", ENTRIES + 256 * 3 + 256 * 4),
        ({"quant_algo": "NVFP4", "group_size": 16}, "nvfp4", ENTRIES // 2 + ENTRIES // 16 + 4),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "fp4", ENTRIES // 2 + 1024 * 4),
        (tensors({"num_bits": 4, "type": "int", "group_size": 32}), "int4", ENTRIES // 2 + 2048 * 2),
        (tensors({"num_bits": 4, "group_size": 128, "symmetric": False}), "int4", ENTRIES // 2 + 512 * 2.5),
        (tensors({"num_bits": 8, "type": "float", "strategy": "channel"}), "fp8", ENTRIES + 256 * 2),
        (tensors({"num_bits": 4, "type": "float", "group_size": 32}), "mxfp4", ENTRIES // 2 + 2048),
    ],
)
def test_each_method_with_its_scales(cost, stated, name, each):
    found = cost({"quantization_config": stated})
    assert (found.weight_format, found.weights_bytes) == (name, total(each))
    assert found.decode_traffic_bytes == found.weights_bytes + found.kv_bytes - 2 * (TABLE - 256)


@pytest.mark.parametrize(
    ("skipped", "left"),
    [
        (["gate"], 0),  # a router's name, which is not gate_proj's
        (["model.layers.1"], 7),
        (["model.layers.0."], 7),
        (["model.layers.10", "visual", "mtp*", "mtp.layers.0.mlp"], 0),
        (["model.layers.*.self_attn"], 8),
        (["down_proj"], 2),
        (["*mlp*"], 6),
        ([r"re:.*mlp\.(gate|up)_proj$"], 4),
        (["language_model.model.layers.0.self_attn.o_proj"], 1),
    ],
)
def test_modules_that_are_left_out(cost, skipped, left):
    stated = {"quant_method": "fp8", "modules_to_not_convert": skipped}
    assert cost({"quantization_config": stated}).weights_bytes == total(ENTRIES + 4, MATRICES - left)


def test_wherever_it_is_declared(cost):
    int8 = tensors({"num_bits": 8, "strategy": "channel"})
    assert cost({"compression_config": int8}).weights_bytes == total(ENTRIES + 512)
    mlx = cost({"quantization": {"bits": 4, "group_size": 64, "model.layers.0.mlp.up_proj": False}})
    assert mlx.weights_bytes == (13 * ENTRIES + 2 * TABLE) * 4.5 / 8 + 2 * (ENTRIES + NORMS)
    beside = cost({}, {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"})
    assert beside.weights_bytes == total(ENTRIES + 4)
    assert beside.cache_dtype == "bfloat16" and "cache_dtype=fp8" in beside.notes[-1]


MIXTRAL = {"model_type": "mixtral", "num_local_experts": 4, "num_key_value_heads": 2}


@pytest.mark.parametrize("stack", ["block_sparse_moe.switch_mlp", "mlp.experts", "experts.switch_glu"])
def test_mlx_gives_experts_their_own_width_under_its_own_names(cost, stack):
    usual = {"bits": 4, "group_size": 64}
    own = {f"model.layers.1.{stack}.{part}_proj": usual | {"bits": 8} for part in ("gate", "up", "down")}
    narrow, mixed = (cost(MIXTRAL | {"quantization": usual | more}).weights_bytes for more in ({}, own))
    assert mixed - narrow == 4 * 3 * ENTRIES // 2


def test_compressed_tensors_multiplies_in_the_activations_type_and_may_be_saved_wide(cost):
    int4, fp8 = {"num_bits": 4, "group_size": 128}, {"num_bits": 8, "type": "float"}
    assert "fp8 rate" in " ".join(cost({"quantization_config": tensors(int4, fp8)}).notes)
    assert cost({"quantization_config": tensors(int4, format="dense")}).weights_bytes == total(2 * ENTRIES)


def test_gptqs_exceptions(cost):
    stated = {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": -1,
        "dynamic": {"-:.*mlp.*": {}, "+:.*": {"bits": 8}},
    }
    assert cost({"quantization_config": stated}).weights_bytes == total(ENTRIES + 256 * 7, 8)


@pytest.mark.parametrize(
    "stated",
    [
        {"compression_config": {"format": "int-quantized"}},
        {"quantization_config": {"quant_method": "hqq"}},
        {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 0}},
        {"quantization_config": {"quant_method": "fp8", "ignore": ["re:("]}},
        {"quantization_config": {"quant_algo": "NEW"}},
        {"quantization": {"bits": 4, "model.layers.0.mlp.other": {"bits": 8}}},
    ],
)
def test_a_format_that_cannot_be_read_is_not_guessed(cost, stated):
    with pytest.raises(tokattn.Unsupported, match="set weight_format"):
        cost(stated)
    assert cost(stated, weight_format="int8").weights_bytes == total(ENTRIES + 512)
    assert cost(stated, dtype="float16").weights_bytes == total(2 * ENTRIES)


def test_nor_is_what_bitsandbytes_did_to_experts(cost):
    with pytest.raises(tokattn.Unsupported, match="took the experts"):
        cost(MIXTRAL | {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}})


def test_serving_takes_a_fused_kernel_and_chunks_where_it_can():
    def working(**settings):
        found = tokattn.estimate("llama-3.1-8b", context=65536, **settings)
        return found.serving_bytes - found.weights_bytes - found.kv_bytes

    assert working(kernel="naive") == working() < working(attention="snapkv") / 20


def test_an_estimate_says_when_attention_makes_another_model():
    assert "another model" in " ".join(tokattn.estimate("qwen3.5-27b", attention="top_blocks").notes)
    assert (
        not tokattn.estimate("qwen3.5-27b").notes + tokattn.estimate("qwen3-32b", attention="sliding").notes
    )


@pytest.mark.parametrize("name", ["native", "gated_delta"])
def test_a_hybrids_recurrent_layers_can_be_kept(name):
    own = tokattn.estimate("qwen3.5-27b", context=4096)
    windowed = tokattn.estimate("qwen3.5-27b", context=4096, attention=[*3 * [name], "sliding"], window=96)
    assert (windowed.params, windowed.notes) == (own.params, ())
    assert own.kv_bytes - windowed.kv_bytes == 4000 * 65536


def test_what_fits_in_one_pass_can_be_served():
    found = tokattn.estimate("qwen3.5-27b", context=2100)
    assert found.serving_bytes <= found.peak_bytes


def test_a_dtype_beside_a_format_is_that_of_the_rest(cost):
    found = cost({"quantization_config": {"quant_method": "fp8"}}, weight_format="native", dtype="float32")
    assert found.weights_bytes == MATRICES * (ENTRIES + 4) + 4 * (2 * TABLE + NORMS)


def test_the_floor_takes_the_narrow_rate_only_where_it_exists():
    def prefill_s(hardware, weight_format):
        return tokattn.estimate(
            "llama-3.1-8b", hardware=hardware, weight_format=weight_format
        ).prefill_roofline_s

    assert prefill_s("h100", "fp8") / prefill_s("h100", None) == pytest.approx(0.51, abs=0.005)
    assert prefill_s("h100", "int4") == prefill_s("h100", None)
    assert prefill_s("a100", "fp8") == prefill_s("a100", None)


def test_gpt_oss_120b_is_served_by_one_h100():
    found = tokattn.estimate("gpt-oss-120b", context=131072, batch=3)
    assert found.weights_bytes == pytest.approx(65e9, rel=0.01)
    assert (found.weight_format, found.serves, found.fits) == ("mxfp4", True, False)
    assert tokattn.estimate("gpt-oss-120b", dtype="bfloat16").weights_bytes == 2 * 116_829_156_672


@pytest.mark.parametrize(
    ("preset", "name"),
    [
        ("gpt-oss-120b", "openai--gpt-oss-120b"),
        ("qwen3.5-27b", "Qwen--Qwen3.5-27B"),
        ("deepseek-v3.2", "deepseek-ai--DeepSeek-V3.2"),
    ],
)
def test_presets_cost_what_the_published_configs_do(preset, name):
    ours, theirs = (
        vars(tokattn.estimate(one, context=50_000))
        for one in (preset, outside_data(f"model-configs-2026/{name}.json"))
    )
    assert ours | {"model": "", "notes": ()} == theirs | {"model": "", "notes": ()}


@pytest.mark.parametrize("name", ["nvidia--MiniMax-M3-NVFP4", "nvidia--Qwen3.6-35B-A3B-NVFP4"])
def test_every_module_that_a_published_list_names_is_one_of_ours(name):
    path = outside_data(f"model-configs-2026/{name}.json")
    listed = json.loads(path.read_text())["quantization_config"]["quantized_layers"]
    expected = sum(
        3 if one.endswith("experts") else 1 for one in listed if not re.search(r"experts\.[1-9]", one)
    )
    stored = weights.stored(find(path).config.changed(weight_format="native"))
    # Qwen's q_proj is two of our matrices: the queries and their gate.
    assert sum(n for one, n in stored.items() if one.format and one.name != "attention.gate") == expected


def test_every_matrix_of_every_family_has_a_name_in_its_map(tmp_path):
    records = map(json.loads, (RECORDED / "families.jsonl").read_text().splitlines())
    for stated in {record["config"]["model_type"]: record["config"] for record in records}.values():
        (tmp_path / "model.json").write_text(json.dumps(stated))
        config = find(tmp_path / "model.json").config
        names = {one.name for one in weights.stored(config)} - set(weights.USUALLY_PLAIN)
        assert all(FAMILIES[config.origin.family].spellings(name, 0) for name in names), stated["model_type"]
