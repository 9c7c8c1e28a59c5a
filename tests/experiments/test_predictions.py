import dataclasses

import pytest
import yaml
from support import IN_PROCESS, ROOT, hardware, outside_data

import tokattn
from tokattn.experiments import calibrate
from tokattn.measure import calibration, probes
from tokattn.report import files
from tokattn.theory.hardware import Hardware
from tokattn.theory.times.prediction import Predictor

CPU = {
    "name": "Mine",
    "memory_bytes": 8e9,
    "bytes_per_s": 3e10,
    "flops_per_s": {"float32": 2e11},
    "threads": 1,
}


def test_a_servers_report(run):
    results = run("serving", "context=2048", "sweep.concurrency=[1,64]", "hourly_price_usd=2.5")
    asked = {"weight_format": "fp8", "cache_dtype": "fp8", "tensor": 4, "new_tokens": 1024}
    cost = tokattn.estimate("llama-3.1-70b", context=2048, concurrency=64, hourly_price_usd=2.5, **asked)
    for name in ("per_output_token_s", "first_token_s", "million_output_tokens_usd", "largest_concurrency"):
        assert results.rows[1][name] == getattr(cost, name)
    assert f"each gets {1 / cost.per_output_token_s:.3g} tokens a second" in results.report.findings[1]
    written = {path.name for path in results.folder.iterdir()}
    assert {"price.png", "output_to_input.png", "prices.tex", "split.md"} <= written


def test_servers_are_compared_by_their_predictions(run, monkeypatch):
    monkeypatch.setattr(files, "write", lambda *arguments: None)
    one, other = (
        run("serving", "context=512", "concurrency=4", f"hardware={name}", folder=name)
        for name in ("h100", "b200")
    )
    results = run("compare", f"folders=[{one.folder},{other.folder}]")
    ratios, said = results.table.set_index("quantity").to_baseline_ratio, " ".join(results.report.findings)
    assert (
        ratios.per_output_token_s == other.rows[0]["per_output_token_s"] / one.rows[0]["per_output_token_s"]
    )
    assert "not measurements" in said and "noise" not in said and "error bars" not in said
    assert list(results.report.tables[0].headers) == ["folder", "hardware"]


def invented_probes(device):
    """The rows that `calibrate` would measure on a device that has exactly these constants."""
    import pandas as pd

    rows = [
        {"probe": name, "batch": batch, "context": context, "status": "ok", "threads": 1}
        | {
            column: Predictor(probes.model(name, 1, "float32"), device).parts_s(start, context, batch).sum()
            for column, start in (("prefill_s", 0), ("decode_per_token_s", context - 1))
        }
        for name in probes.SHAPES
        for batch, context in probes.loads(name, 1)
    ]
    ceilings = {"ceiling_flops_per_s": 2e11, "ceiling_bytes_per_s": 3e10, "device_memory_bytes": 8e9}
    return pd.DataFrame(rows).assign(**ceilings, isolation="worker")


def test_calibrating_recovers_a_devices_times_for_other_models():
    slower = {
        kind: dataclasses.replace(one, fixed_s=3 * one.fixed_s, compute_share=0.6 * one.compute_share)
        for kind, one in calibration.KERNELS.items()
    }
    device = Hardware.of(CPU)
    timing = dataclasses.replace(
        device.timing, kernels={**device.timing.kernels, **slower}, engine=calibration.ENGINE
    )
    device = dataclasses.replace(device, timing=timing)
    description = {
        "settings": {"scale": 1, "dtype": "float32"},
        "environment": {"device": "Mine", "platform": "cpu"},
    }
    written = yaml.safe_load(calibrate.report(invented_probes(device), description).files[calibrate.FILE])
    config = tokattn.model.source.find("small").config.changed(dtype="float32")
    for batch in (1, 16, 64):
        cost = tokattn.estimate("small", hardware=written, context=256, batch=batch)
        true = [Predictor(config, device).parts_s(start, 256, batch).sum() for start in (0, 255)]
        assert [cost.prefill_predicted_s, cost.decode_per_token_predicted_s] == pytest.approx(true, rel=0.05)
        assert not any("borrow" in note for note in cost.notes)


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "hardware").mkdir()
    (tmp_path / "hardware/mine.yaml").write_text(yaml.safe_dump(CPU))
    return {"config_dir": tmp_path}


@pytest.mark.slow
def test_a_sweep_runs_on_the_calibrated_threads_and_says_how_far_off_it_is(run, mine):
    overrides = [one for one in IN_PROCESS if "isolate" not in one]
    results = run("prefill_decode", "hardware=mine", "context=16", "batch=2", *overrides, **mine)
    (row,) = results.rows
    error = abs(row["prefill_predicted_s"] / row["prefill_s"] - 1)
    assert row["threads"] == 1 and row["prefill_predicted_low_s"] < row["prefill_predicted_s"]
    assert (results.folder / "predicted.png").exists()
    assert any(f"prefill are {error:.0%} off" in finding for finding in results.report.findings)


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (["hardware=h100"], "is not a CPU"),
        (["hardware=mine", "dtype=bfloat16"], "calibrate with dtype=bfloat16"),
        (["hardware=mine", "timing.threads=2"], "calibrated with timing.threads=1"),
    ],
)
def test_a_sweep_refuses_predictions_of_something_else(run, mine, overrides, named):
    with pytest.raises(tokattn.UserError, match=named):
        run("context_sweep", *overrides, **mine)


@pytest.mark.slow
def test_the_shipped_constants_predict_real_servers(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import fit_gpu_times as fit

    runs = fit.read_runs(outside_data("gpu-timings"), outside_data("model-configs-2026"))
    steps, runs["is_possible"] = fit.steps_of(runs, {name: hardware(name) for name in fit.GPUS})
    found = fit.summary(runs, *fit.held_out(runs, steps))
    assert found.token["dense"] < 0.12 and 0.8 < found["token in range"]["all"] < 0.95
    # The public function takes the same path as the fit.
    for one in runs[runs.is_dense].sample(10, random_state=0).itertuples():
        asked = {name: getattr(one, name) for name in ("hardware", "tensor", "new_tokens", "concurrency")}
        formats = {"weight_format": one.config.runtime.weight_format, "cache_dtype": one.config.cache_dtype}
        path = outside_data(f"model-configs-2026/{one.model}.json")
        cost = tokattn.estimate(path, context=one.prompt_tokens, dtype="bfloat16", **asked, **formats)
        timing = hardware(one.hardware).timing
        fitted = fit.predict(runs, steps, timing.engine, timing.scheduler)[one.Index]
        assert [cost.per_output_token_s, cost.first_token_s] == pytest.approx(fitted)
