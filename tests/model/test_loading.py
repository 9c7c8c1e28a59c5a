import json
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import MICRO, RECORDED

import tokattn
from tokattn.model.source import find
from tokattn.model.transformer import abstract_model
from tokattn.theory import costs


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@pytest.mark.slow
def test_real_checkpoints_match_transformers(name):
    recorded = np.load(RECORDED / f"{name.split('/')[1]}.npz")
    logits = np.asarray(tokattn.load(from_hub(name))(recorded["tokens"]))
    np.testing.assert_allclose(logits[..., recorded["columns"]], recorded["logits"], atol=1e-3, rtol=0)
    np.testing.assert_allclose(logits.max(-1), recorded["best"], atol=1e-3, rtol=0)


def from_hub(name):
    try:
        find(name).downloaded()
    except tokattn.UserError as error:
        if "the hub did not serve it" not in str(error):
            raise
        pytest.skip(str(error))
    return name


@pytest.mark.parametrize(
    ("preset", "params"),
    [
        ("gpt2", 124_439_808),
        ("llama-2-7b", 6_738_415_616),
        ("llama-2-13b", 13_015_864_320),
        ("llama-3.2-1b", 1_235_814_400),
        ("llama-3.1-8b", 8_030_261_248),
        ("qwen3-32b", 32_762_123_264),
        pytest.param("qwen3.5-27b", 26_895_998_464, marks=pytest.mark.slow),
        pytest.param("gpt-oss-120b", 116_829_156_672, marks=pytest.mark.slow),
    ],
)
def test_presets_have_the_published_sizes(preset, params):
    config = find(preset).config
    assert (
        costs.params(config) == sum(leaf.size for leaf in jax.tree.leaves(abstract_model(config))) == params
    )


def test_width_keeps_head_size_and_ratios():
    wide = find("llama-3.2-1b").config.with_width(4096)
    assert (wide.heads, wide.kv_heads, wide.head_dim, wide.mlp_dim) == (64, 16, 64, 16384)


def edited(tmp_path, family, **changes):
    folder = shutil.copytree(RECORDED / family, tmp_path / family)
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )
    return folder


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
        ("llama", {"hidden_act": "mish"}, "mish"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, r"quantised \(awq\)"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("llama", {"model_type": "mamba"}, "mamba"),
        ("llama", {"num_hidden_layers": 3}, "lacks the tensor layers.2"),
        ("llama", {"mlp_bias": False}, "holds layers.0.mlp.down_proj.bias"),
        ("llama", {"intermediate_size": 25}, "config.json implies"),
        ("llama", {"tie_word_embeddings": True}, "lm_head.weight differs"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_named(tmp_path, family, changes, message):
    with pytest.raises(tokattn.UserError, match=message):
        tokattn.load(edited(tmp_path, family, **changes))


def test_tied_weights_saved_as_the_head_and_a_stale_index(tmp_path):
    folder = edited(tmp_path, "qwen3")
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, folder / "model.safetensors")
    shutil.copy(RECORDED / "llama/model.safetensors.index.json", folder)
    np.testing.assert_array_equal(tokattn.load(folder).embedding[...], tensors["lm_head.weight"])


@pytest.mark.parametrize("is_declared", [True, False])
def test_fp8_weights_are_refused_by_name(tmp_path, is_declared):
    folder = edited(tmp_path, "qwen3")
    tensors = load_file(folder / "model.safetensors")
    name = "model.layers.0.mlp.up_proj.weight"
    save_file(tensors | {name: tensors[name].astype(jnp.float8_e4m3fn)}, folder / "model.safetensors")
    if is_declared:
        (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    with pytest.raises(tokattn.Unsupported, match="modelopt" if is_declared else "F8_E4M3"):
        tokattn.load(folder)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_loading_holds_the_weights_once(tmp_path):
    """The embedding is nearly all of this model, so even one more copy of one tensor would show."""
    folder = edited(tmp_path, "qwen3", vocab_size=8_000_000)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"] = np.ones((8_000_000, 16), jnp.bfloat16)
    save_file(tensors, folder / "model.safetensors")
    code = f"""
import pathlib, re, tokattn
peak = lambda: 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
tokattn.load({str(RECORDED / "qwen3")!r}, dtype="bfloat16")
before = peak()
model = tokattn.load({str(folder)!r}, dtype="bfloat16")
print((peak() - before) / model.embedding[...].nbytes)
"""
    assert 0.8 < float(subprocess.check_output([sys.executable, "-c", code])) < 1.15


def test_missing_or_cut_weights_are_never_replaced_by_random_ones(tmp_path):
    weights = edited(tmp_path, "qwen3") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(tokattn.UserError, match="is damaged"):
        tokattn.load(weights.parent)
    weights.unlink()
    with pytest.raises(tokattn.UserError, match=r"has no model\.safetensors"):
        tokattn.load(weights.parent)
    assert find(weights.parent / "config.json", layers=3).config.layers == 3


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("tiny", {"heads": 3}, "heads=3 must divide d_model=256"),
        ("tiny", {"kv_heads": 3}, "kv_heads=3 must divide heads=4"),
        ("tiny", {"hedas": 3}, "no setting 'hedas': try heads"),
        ("tiny", {"dtype": "int4"}, "unknown dtype"),
        ("./nowhere", {}, "not a preset"),
        (RECORDED / "llama", {"d_model": 64}, "d_model is fixed by the weights"),
        (RECORDED / "llama", {"attention": "latent"}, "needs other weights"),
    ],
)
def test_bad_settings_are_named(source, settings, message):
    with pytest.raises(tokattn.UserError, match=message):
        tokattn.load(source, **settings)


def test_seeds_give_different_weights():
    first, again, other = (tokattn.load("tiny", **MICRO, seed=seed).embedding[...] for seed in (0, 0, 1))
    assert (first == again).all()
    assert (first != other).any()
