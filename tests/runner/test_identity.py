"""A folder resumes only as the run that it holds, and a row names only what was applied."""

import json
import shutil
import time

import pandas as pd
import pytest
from support import IN_PROCESS, MICRO_MODEL, RECORDED, ROOT

import tokattn
from tokattn.experiments import train

CACHE = ["limits.isolate=false", "checkpoint=null", "context=64", "batch=1", "cache_dtype=null"]
DEEPSEEK = {
    **{"model_type": "deepseek_v3", "vocab_size": 64, "hidden_size": 32, "intermediate_size": 48},
    **{"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 512},
    **{"q_lora_rank": 16, "qk_rope_head_dim": 64, "qk_nope_head_dim": 8, "v_head_dim": 8},
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1, "moe_intermediate_size": 8},
    **{"first_k_dense_replace": 1, "max_position_embeddings": 128},
}


@pytest.fixture
def mine(tmp_path):
    return shutil.copytree(ROOT / "experiments/my_variant", tmp_path / "mine")


def test_a_changed_pattern_does_not_resume(run, mine):
    path = mine / "attention/pattern.yaml"
    settings = [*CACHE, "model=tiny", "kv_heads=1", "sweep.attention=[pattern]"]
    path.write_text("layers: [sliding, full]\nwindow: 8")
    assert (
        run("kv_cache", *settings, config_dir=mine).rows == run("kv_cache", *settings, config_dir=mine).rows
    )
    path.write_text("layers: [sliding, sliding, sliding, full]\nwindow: 8")
    with pytest.raises(tokattn.UserError, match="holds another run"):
        run("kv_cache", *settings, config_dir=mine)


def test_a_config_with_other_windowed_layers_does_not_resume(run, tmp_path):
    stated, path = json.loads((RECORDED / "qwen2/config.json").read_text()), tmp_path / "config.json"
    stated |= {"num_hidden_layers": 4, "use_sliding_window": True, "sliding_window": 8, "layer_types": None}
    settings = [*CACHE, "model=hub", f"model.source={path}", "kv_heads=1"]
    path.write_text(json.dumps(stated | {"max_window_layers": 1}))
    run("kv_cache", *settings)
    path.write_text(json.dumps(stated | {"max_window_layers": 3}))
    with pytest.raises(tokattn.UserError, match="holds another run"):
        run("kv_cache", *settings)


@pytest.mark.parametrize("names", ["native,latent", "latent,native"])
def test_a_models_own_attention_keeps_its_row_beside_a_namesake(run, tmp_path, names):
    (path := tmp_path / "config.json").write_text(json.dumps(DEEPSEEK))
    settings = ["model=hub", f"model.source={path}", "context=10", f"sweep.attention=[{names}]"]
    sizes = run("estimate", *settings).table.set_index("attention").kv_predicted_bytes
    assert sizes.to_dict() == {"native": 10 * 2 * 2 * (512 + 64), "latent": 10 * 2 * 2 * (128 + 32)}
    assert run(
        "estimate", "context=8", "sweep.attention=[native,full]", folder="b"
    ).table.attention.tolist() == ["full"]


@pytest.mark.parametrize("isolate", ["false", pytest.param("true", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_mask_follows_its_global_and_stops_a_resume(run, isolate):
    cell = {"__name__": "__main__", "tokattn": tokattn, "REACH": 4}
    exec("@tokattn.mask_variant()\ndef near(q, k): return q - k < REACH", cell)
    settings = ["model=micro", "context=16", "kernel=naive", f"limits.isolate={isolate}"]
    (before,) = run("memory_table", *settings, attention=cell["near"]).table.attention_flops
    cell["REACH"] = 2
    with pytest.raises(tokattn.UserError, match=r"holds another run \(variants"):
        run("memory_table", *settings, attention=cell["near"])
    (after,) = run("memory_table", *settings, attention=cell["near"], folder="b").table.attention_flops
    assert after / before == (16 * 2 - 1) / (16 * 4 - 6)


@pytest.mark.slow
def test_an_edit_to_a_variants_code_stops_a_resume_and_one_to_its_comments_does_not(run, mine):
    settings = ["model=micro", "limits.isolate=false", "context=8", "attention=running_mean"]
    first, path = run("memory_table", *settings, config_dir=mine), mine / "attention/running_mean.py"
    path.write_text(path.read_text().replace("padding adds nothing", "edited"))
    assert run("memory_table", *settings, config_dir=mine).rows == first.rows
    path.write_text(path.read_text().replace("means = sums /", "means = 2 * sums /"))
    with pytest.raises(tokattn.UserError, match=r"holds another run \(variants"):
        run("memory_table", *settings, config_dir=mine)


def test_a_training_run_of_format_1_resumes(run, tmp_path):
    settings = [*MICRO_MODEL[1:], "limits.isolate=false", "batch=2", "context=32", "train.steps=1"]
    first = run("train", *settings)
    stored = json.loads((first.folder / "run.json").read_text())
    del stored["digest"], stored["settings"]["timing"]
    stored["settings"]["_target_"] = "tokattn.experiments.train.Train"
    (first.folder / "run.json").write_text(json.dumps(stored))
    again = run("train", *settings)
    assert again.rows == first.rows
    assert tokattn.read_results(first.folder).experiment is train.EXPERIMENT


@pytest.mark.slow
def test_training_is_the_same_run_whether_its_kernel_was_named_or_chosen(run):
    settings = [*MICRO_MODEL[1:], "limits.isolate=false", "batch=2", "context=32", "train.steps=1"]
    chosen, named = (
        run("train", *settings, f"kernel={kernel}", folder=kernel) for kernel in ("auto", "blockwise")
    )
    assert chosen.description["digest"] == named.description["digest"]
    assert "programs_version" not in chosen.description["settings"]


def test_costs_of_earlier_programs_open_but_are_not_added_to(run):
    settings = ["model=micro", "context=8", "kernel=naive", "limits.isolate=false"]
    first = run("memory_table", *settings)
    stored = json.loads((first.folder / "run.json").read_text())
    del stored["settings"]["programs_version"]
    (first.folder / "run.json").write_text(json.dumps(stored))
    with pytest.raises(tokattn.UserError, match=r"holds another run \(programs_version"):
        run("memory_table", *settings)
    assert tokattn.read_results(first.folder).rows == first.rows


def test_a_row_names_only_what_its_layers_use(run, mine):
    settings = ["model=micro", *CACHE[:-1], "cache_dtype=int8", "position=alibi", "sweep.kv_heads=[1,2]"]
    table = run("kv_cache", *settings, "sweep.attention=[full,latent,running_mean]", config_dir=mine).table
    named = table[["attention", "kv_heads", "position", "cache_dtype"]].astype(object)
    assert sorted(named.where(pd.notna(named), "").values.tolist(), key=str) == [
        ["full", 1, "alibi", "int8"],
        ["full", 2, "alibi", "int8"],
        ["latent", "", "alibi", "int8"],
        ["running_mean", "", "", "float32"],
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["attention=latent", "kv_heads=1"], "kv_heads has no effect on attention latent"),
        (["attention=running_mean", "cache_dtype=int8"], "cache_dtype has no effect"),
        (["attention=running_mean", "position=alibi"], "position has no effect"),
        (["decoding=naive", "cache_dtype=int8"], "cache_dtype has no effect on decoding=naive"),
    ],
)
def test_a_setting_that_no_layer_uses_is_refused(run, mine, settings, message):
    with pytest.raises(tokattn.UserError, match=message):
        run("decoding", *IN_PROCESS, "context=8", *settings, config_dir=mine)


def test_null_asks_nothing_of_a_layer(run):
    (row,) = run("kv_cache", "model=micro", *CACHE, "attention=latent", "kv_heads=null").rows
    assert (row["status"], row["kv_heads"]) == ("ok", None)


def test_a_variant_that_hangs_in_its_check_is_stopped(run):
    def stuck(query, key):
        time.sleep(999)

    with pytest.raises(tokattn.UserError, match=r"check of stuck was not finished within limits.timeout_s=1"):
        run("variants", "model=micro", "context=8", "limits.timeout_s=1", attention=stuck)
