import os
import shutil

import jax
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file
from support import IN_PROCESS, QUICK, RECORDED, cli

CONTEXTS = [1024, 2048, 4096]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    # Longest first, so that a peak which leaked from one point into the next would show.
    settings = [
        *QUICK,
        "model.layers=1",
        "timing.rounds=2",
        f"sweep.context={CONTEXTS[::-1]}",
        "dtype=float32",
    ]
    result = cli("+experiment=context_sweep", *settings, "hydra.run.dir=out", cwd=root)
    assert result.returncode == 0, result.stderr
    assert "naive: attention's compiled memory grows as n^2.00" in result.stdout
    assert "blockwise: attention's compiled memory grows no faster than linearly" in result.stdout
    return root / "out"


@pytest.mark.slow
@pytest.mark.xdist_group("sweep")
def test_formula_compiler_and_device_agree(folder):
    table = pd.read_csv(folder / "results.csv")
    assert (table.status == "ok").all()
    assert (table.kv_measured_bytes == table.kv_predicted_bytes).all()
    assert (table.kv_measured_bytes == 2 * 32 * 4 * table.context).all()
    assert (table.attention_flops == 4 * 32 * table.context * (table.context + 1) // 2).all()
    assert (table[["prefill_s", "decode_per_token_s", "prefill_compute_share"]] > 0).all(axis=None)
    naive = table[table.kernel == "naive"]
    assert (naive.scores_predicted_bytes == 4 * 4 * naive.context**2).all()
    if jax.default_backend() == "cpu" and naive.peak_method.notna().any():
        for part in ("attention", "peak"):
            compiled = naive[f"{part}_compiled_bytes"].tolist()
            assert naive[f"{part}_predicted_bytes"].tolist() == pytest.approx(compiled, rel=0.1)
            assert naive[f"{part}_measured_bytes"].tolist() == pytest.approx(compiled, rel=0.25)
        assert pd.isna(table.attention_measured_bytes.iloc[-1])  # under the noise floor
    assert (table.threads == 1).all()
    assert (table.rounds == 2).all()
    assert not (table.filter(like="_share") > 1).any(axis=None)
    exponents = pd.read_csv(folder / "fits.csv").set_index(["quantity", "series"]).exponent
    assert exponents["attention_compiled_bytes", "naive"] == pytest.approx(2, abs=0.05)
    assert exponents["attention_compiled_bytes", "blockwise"] <= 1.1
    for name in ("memory.png", "memory.pdf", "time.md", "time.tex", "report.html", "config.yaml"):
        assert (folder / name).stat().st_size > 100


@pytest.mark.capacity
def test_points_that_cannot_run_keep_their_predictions(run):
    settings = [
        "sweep.context=[200000]",
        "sweep.kernel=[naive,cudnn]",
        "dtype=float32",
        "limits.memory_bytes=1e9",
    ]
    naive, cudnn = run("context_sweep", *IN_PROCESS, *settings).table.itertuples()
    assert (naive.status, cudnn.status) == ("skipped", "unsupported")
    assert naive.peak_compiled_bytes >= naive.scores_predicted_bytes == 16 * 200_000**2
    assert pd.isna([naive.prefill_s, naive.peak_measured_bytes, cudnn.peak_compiled_bytes]).all()
    assert 5000 < naive.longest_context_tokens < (1e9 / 32) ** 0.5


@pytest.mark.slow
def test_a_checkpoint_with_a_training_step(run):
    settings = [
        "model=hub",
        f"model.source={RECORDED / 'gpt2'}",
        "sweep.context=[64,65]",
        "kernel=auto",
        "training=true",
    ]
    fits, past = run("context_sweep", *IN_PROCESS[-4:], *settings, "dtype=bfloat16").table.itertuples()
    assert (fits.status, fits.weights, fits.kv_measured_bytes) == ("ok", "checkpoint", 64 * 2 * 2 * 16 * 2)
    assert fits.train_step_s > 0
    assert fits.train_compiled_bytes > 3 * 4 * fits.params  # float32 weights and two moments
    assert (past.status, past.reason) == ("unsupported", "65 tokens run past gpt2's 64 learned positions")


@pytest.mark.parametrize(
    "settings",
    [["kernel=xla"], pytest.param(["kernel=blockwise", "dtype=bfloat16", "batch=3"], marks=pytest.mark.slow)],
)
@pytest.mark.capacity
@pytest.mark.slow
def test_the_longest_context_is_the_last_that_is_not_skipped(run, settings):
    settings = [*IN_PROCESS, *settings, "model.layers=1", "limits.memory_bytes=8e6"]
    (longest,) = run("context_sweep", *settings, "context=99999").table.longest_context_tokens
    table = run(
        "context_sweep", *settings, f"sweep.context=[{longest},{round(1.05 * longest)}]", folder="b"
    ).table
    assert table.status.tolist() == ["ok", "skipped"]


def test_naive_decoding_holds_no_cache(run):
    (row,) = run("context_sweep", *IN_PROCESS, "context=16", "kernel=naive", "decoding=naive").rows
    assert (row["status"], row["kv_predicted_bytes"], row["kv_measured_bytes"]) == ("ok", 0, 0)
    assert row["decode_traffic_bytes"] == row["prefill_traffic_bytes"] < row["weights_bytes"]


@pytest.mark.parametrize("name", ["context_sweep", "decoding", "prefix_cache", "kv_cache"])
@pytest.mark.slow
def test_logits_that_overflow_are_an_error(run, tmp_path, name):
    folder = shutil.copytree(RECORDED / "qwen3", tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    for key in weights:
        weights[key] = weights[key] * (1e5 if "v_proj" in key else 1)
    save_file(weights, folder / "model.safetensors")
    own = {
        "context_sweep": ["kernel=naive", "dtype=float16"],
        "decoding": ["decoding=cached", "dtype=float16"],
        "prefix_cache": ["shares=[0]", "scenarios=[one_token]", "dtype=float16"],
        "kv_cache": ["batch=1", "cache_dtype=float16"],
    }
    results = run(
        name, "model=hub", f"model.source={folder}", "context=8", "limits.isolate=false", *own[name]
    )
    assert set(results.table.status) == {"error"}
    assert results.table.reason.str.contains("NaN or infinite: float16 overflows").all()


@pytest.mark.slow
def test_all_cores_can_be_asked_for(run):
    (row,) = run(
        "context_sweep", *QUICK, "model.layers=1", "context=8", "kernel=naive", "timing.threads=all"
    ).rows
    assert row["threads"] == len(os.sched_getaffinity(0))
