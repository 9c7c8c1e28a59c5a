"""Sweeps with a `target`, as users run them."""

from pathlib import Path

import pandas as pd
import pytest
from support import MICRO_MODEL, RECORDED, ROOT, cli

import tokattn

pytestmark = pytest.mark.target
SMALL = [*MICRO_MODEL, "model.layers=1"]


def assert_nothing_is_measured(results):
    table = results.table
    times = [column for column in table if column.endswith("_s") and not column.endswith("_compile_s")]
    measured = [column for column in table if "_measured_" in column]
    assert table[times + measured].isna().all(axis=None)
    assert "and not run" in results.report.findings[0]
    assert "compiled only" in results.description["environment"]["device"]


def test_a_sweep_to_128k_says_what_fits(tmp_path):
    settings = ["model.layers=1", "sweep.context=[32768,131072]", "sweep.kernel=[naive,auto]"]
    done = cli("+experiment=context_sweep", "target=h100", *settings, "hydra.run.dir=run", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    results = tokattn.read_results(tmp_path / "run")
    assert_nothing_is_measured(results)
    table = results.table.set_index(["kernel", "context"])
    assert set(table.status) == {"ok"}
    assert set(zip(table.target, table["dtype"], table.auto_kernel, strict=True)) == {
        ("h100", "bfloat16", "cudnn")
    }
    assert table.fits.to_dict() == {key: key != ("naive", 131072) for key in table.index}
    assert table.attention_compiled_bytes["naive", 32768] == pytest.approx(6 * 4 * 32768**2, rel=0.01)
    assert table.attention_compiled_bytes["cudnn", 131072] == pytest.approx(2 * 256 * 131072, rel=0.01)
    assert (table.kv_compiled_bytes == table.kv_predicted_bytes).all()
    assert set(table.device_memory_bytes) == {round(0.75 * 84_942_979_072)}
    assert 49_000 < table.longest_context_tokens["naive", 32768] < 51_600


@pytest.mark.parametrize(
    ("experiment", "settings"),
    [
        ("memory_table", ["context=16000"]),
        ("kv_cache", ["sweep.context=[256,16777216]", "batch=64", "kv_heads=1"]),
        ("variants", [*SMALL, "context=64", "attention=linear"]),
        ("decoding", [*SMALL, "context=64", "decoding=naive"]),
        ("prefill_decode", [*SMALL, "context=64", "batch=2", "training=true"]),
        ("d_model_sweep", ["model.layers=1", "context=64", "d_model=128", "position=rope"]),
    ],
)
def test_every_cost_sweep_compiles_for_a_t4(run, experiment, settings):
    results = run(experiment, "target=t4", *settings)
    assert set(zip(results.table.status, results.table["dtype"], strict=True)) == {("ok", "float16")}
    assert results.table.fits.notna().all()
    assert results.report.charts
    assert_nothing_is_measured(results)


def test_a_mesh_compiles_for_devices_that_are_not_there(run):
    mesh = ["mesh.data=2", "mesh.tensor=2", "mesh.sequence=2"]
    (row,) = run("context_sweep", "target=h200", *SMALL, "context=512", "batch=2", "kernel=auto", *mesh).rows
    assert (row["status"], row["devices"], row["kernel"], row["fits"]) == ("ok", 8, "blockwise", True)
    assert row["kv_per_device_bytes"] * 8 == row["kv_predicted_bytes"]
    assert row["weights_bytes"] / 2 <= row["weights_per_device_bytes"] < 0.6 * row["weights_bytes"]
    assert row["prefill_communication_bytes"] > row["decode_communication_bytes"] > 0


def test_a_decode_step_on_a_mesh_never_gathers_the_embedding_table(run):
    settings = [*SMALL[1:], "model.vocab_size=32000", "context=64", "kernel=blockwise", "mesh.tensor=4"]
    (row,) = run("context_sweep", "target=h100", *settings).rows
    assert row["decode_communication_bytes"] < 32000 * 32 * 2 / 100


def test_targets_are_compared_by_their_compiled_sizes_and_keep_their_limit(run):
    settings = [*SMALL, "context=64", "attention=linear", "mesh.data=2", "batch=2"]
    first, second = (run("variants", f"target={name}", *settings, folder=name) for name in ("t4", "l4"))
    table = run("compare", f"folders=[{first.folder},{second.folder}]").table
    assert {"peak_compiled_bytes", "decode_compiled_bytes", "kv_compiled_bytes"} <= set(table.quantity)
    with pytest.raises(tokattn.UserError, match="target_memory_bytes was None"):
        run("variants", "target=t4", *settings, "limits.memory_bytes=1e3", folder="t4")


def test_a_users_variants_and_a_checkpoints_shapes_compile(run):
    own = ["sweep.attention=[dilated,running_mean]", "context=64", *SMALL]
    results = run("variants", "target=l4", *own, config_dir=ROOT / "experiments/my_variant")
    assert results.table.status.tolist() == ["ok", "ok"]
    stored = ["model=hub", f"model.source={RECORDED / 'llama'}", "context=32"]
    assert (
        run("memory_table", "target=a100", *stored, "kernel=auto", folder="stored").rows[0]["status"] == "ok"
    )


def test_without_the_driver_library_cudnn_says_how_to_get_it(run, monkeypatch):
    settings = ["target=h100", "context=1000", "sweep.kernel=[auto,blockwise]"]
    with monkeypatch.context() as without:
        without.delenv("LD_LIBRARY_PATH", raising=False)
        table = run("memory_table", *settings).table.set_index("kernel")
    if table.status.cudnn == "ok" and any(Path("/dev").glob("nvidia*")):
        pytest.skip("this machine has a real driver")
    assert table.status.to_dict() == {"cudnn": "unsupported", "blockwise": "ok"}
    assert "cuda-compat" in table.reason.cudnn
    assert pd.isna(table.attention_compiled_bytes.cudnn)
    assert set(run("memory_table", *settings).table.status) == {"ok"}
