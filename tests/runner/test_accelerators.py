"""What a sweep does on a GPU or TPU, as far as a CPU can stand in for one."""

import dataclasses
import sys

import jax
import pytest
from support import IN_PROCESS

import tokattn
from tokattn.attention.kernels import cudnn, naive
from tokattn.attention.mask import Mask
from tokattn.devices import local, platform, target
from tokattn.devices.device import Device
from tokattn.measure import ceilings, program
from tokattn.runner import run as runner
from tokattn.theory.chip import Chip

T4, H100, TPU = Chip("gpu", 75), Chip("gpu", 90), Chip("tpu")
GPU_IS_FULL = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 68719476736 bytes."
TUNING_FAILED = "INTERNAL: Autotuning failed for HLO: %gemm_fusion_dot: NOT_FOUND: No valid config found!"
TPU_IS_FULL = (
    "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space hbm. "
    "Used 32.06G of 15.75G hbm. Exceeded hbm capacity by 16.31G."
)


@pytest.fixture
def on(monkeypatch):
    """Makes this process's CPU pass for another chip, with `naive` in cuDNN's place."""

    def become(chip, memory_bytes=10**9, fused=naive.attend):
        monkeypatch.setattr(platform, "attached", lambda: chip)
        monkeypatch.setattr(local, "describe", lambda: Device(chip, "stand-in", memory_bytes))
        monkeypatch.setattr(cudnn, "KERNEL", dataclasses.replace(cudnn.KERNEL, attend=fused))
        monkeypatch.setattr(ceilings, "measure", lambda *arguments: ceilings.Ceilings(1e15, 1e13))

    yield become
    jax.clear_caches()


@pytest.mark.parametrize("experiment", ["context_sweep", "memory_table", "prefix_cache"])
@pytest.mark.parametrize(
    ("chip", "expected"),
    [(H100, ("cudnn", "bfloat16")), (T4, ("blockwise", "float16")), (TPU, ("splash", "bfloat16"))],
)
def test_auto_and_the_dtype_follow_the_device(run, monkeypatch, experiment, chip, expected):
    plans, device = [], Device(chip, "not here", 80 * 10**9)
    monkeypatch.setattr(runner, "run", lambda one, request: plans.append(one.points(request, device)))
    run(experiment, "kernel=auto")
    assert {(point.axes["kernel"], point.axes["dtype"]) for point in plans[0].points} == {expected}


@pytest.mark.slow
def test_a_hit_in_the_prefix_cache_is_not_pinned_to_the_fused_kernel(run, on):
    on(H100)
    results = run(
        "prefix_cache", *IN_PROCESS, "model.layers=1", "context=160", "shares=[0.5]", "scenarios=[]"
    )
    (row,) = results.table.itertuples()
    assert (row.status, row.kernel, row.hit_kernel, row.cache_read_tokens) == ("ok", "cudnn", "blockwise", 80)
    assert any("cudnn takes only whole prompts" in finding for finding in results.report.findings)


def off_after_the_first_block(q, k, v, scoring):
    return naive.attend(q, k, v, scoring) * (1 + 0.1 * (scoring.queries >= 256))[..., None, None].astype(
        q.dtype
    )


def without_its_window(q, k, v, scoring):
    return naive.attend(q, k, v, dataclasses.replace(scoring, mask=Mask()))


def crashing(q, k, v, scoring):
    raise RuntimeError("CUDNN_STATUS_NOT_SUPPORTED")


def without_a_gradient_for_keys(q, k, v, scoring):
    return naive.attend(q, jax.lax.stop_gradient(k), v, scoring)


@pytest.mark.parametrize(
    ("fused", "reason"),
    [
        (off_after_the_first_block, "output is 10% away"),
        (without_its_window, "away from naive"),
        (crashing, "CUDNN_STATUS_NOT_SUPPORTED"),
    ],
)
@pytest.mark.slow
def test_a_kernel_that_fails_its_check_costs_only_its_own_rows(run, on, fused, reason):
    settings = ["model=micro", "context=8", "sweep.kernel=[auto,naive]", "limits.isolate=false"]
    settings += ["attention=sliding", "window=4096"]
    on(H100, fused=fused)
    results = run("memory_table", *settings)
    table = results.table.set_index("kernel")
    assert table.status.to_dict() == {"cudnn": "unsupported", "naive": "ok"}
    assert reason in table.reason.cudnn
    assert not results.failed
    on(H100)
    assert set(run("memory_table", *settings).table.status) == {"ok"}  # a resume tries it again


def test_the_cache_is_weighed_whatever_the_fused_kernel_does(run, on):
    on(H100, fused=crashing)
    settings = ["context=8", "batch=1", "kv_heads=1", "cache_dtype=int8", "checkpoint=null"]
    (row,) = run("kv_cache", *settings, "limits.isolate=false").table.itertuples()
    assert (row.status, row.kernel) == ("ok", "blockwise")


@pytest.mark.slow
def test_gradients_are_checked_where_they_will_be_used(run, on):
    on(H100, fused=without_a_gradient_for_keys)
    (row,) = run("context_sweep", *IN_PROCESS, "context=8", "kernel=auto", "training=true").table.itertuples()
    assert row.status == "unsupported"
    assert "gradient of K" in row.reason


def fail_to_compile(monkeypatch, message, unless_untuned):
    real = jax.stages.Lowered.compile

    def compile_(lowered, options=None):
        if unless_untuned and program.UNTUNED.items() <= options.items():
            return real(lowered, options)
        raise jax.errors.JaxRuntimeError(message)

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_)


LONG = [*IN_PROCESS, "model.layers=1", "context=4096", "kernel=naive"]


@pytest.mark.parametrize("message", [GPU_IS_FULL, TUNING_FAILED])
@pytest.mark.slow
def test_a_point_that_a_gpu_cannot_tune_is_skipped_with_its_sizes(run, on, monkeypatch, message):
    on(H100, memory_bytes=10**8)
    fail_to_compile(monkeypatch, message, unless_untuned=True)
    (row,) = run("context_sweep", *LONG).table.itertuples()
    assert row.status == "skipped"
    assert "and the device has 100 MB free" in row.reason
    assert row.peak_compiled_bytes > row.attention_compiled_bytes > 4 * 4 * 4096**2
    assert row.peak_predicted_bytes > row.attention_predicted_bytes > 4 * 4 * 4096**2


@pytest.mark.parametrize(
    ("message", "status", "reason"),
    [(GPU_IS_FULL, "skipped", "autotune_level=0"), (TUNING_FAILED, "error", "Autotuning failed")],
)
@pytest.mark.slow
def test_a_point_that_fits_is_never_timed_untuned(run, on, monkeypatch, message, status, reason):
    on(H100)
    fail_to_compile(monkeypatch, message, unless_untuned=True)
    (row,) = run("context_sweep", *IN_PROCESS, "context=8", "kernel=naive").table.itertuples()
    assert row.status == status
    assert reason in row.reason


def test_its_memory_may_still_be_measured(run, on, monkeypatch):
    on(H100)
    fail_to_compile(monkeypatch, GPU_IS_FULL, unless_untuned=True)
    settings = ["model=micro", "context=8", "kernel=naive", "limits.isolate=false"]
    assert run("memory_table", *settings).table.status.tolist() == ["ok"]


@pytest.mark.parametrize(("space", "status"), [("hbm", "skipped"), ("smem", "oom")])
def test_a_point_too_large_for_a_tpu_is_skipped_with_its_formulas(run, on, monkeypatch, space, status):
    on(TPU)
    fail_to_compile(monkeypatch, TPU_IS_FULL.replace("hbm", space), unless_untuned=False)
    (row,) = run("context_sweep", *LONG).table.itertuples()
    assert row.status == status
    assert "Used 32.06G" in row.reason
    assert row.scores_predicted_bytes == 4 * 2 * 4096**2


def test_a_gpu_says_what_share_of_its_memory_jax_may_use(monkeypatch):
    class Gpu:
        platform, device_kind, compute_capability = "gpu", "Tesla T4", "7.5"

        def memory_stats(self):
            return {"bytes_limit": 11_727_814_656, "bytes_in_use": 256}

    monkeypatch.setattr(jax, "local_devices", lambda: [Gpu()])
    for name in local.GPU_SHARE_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    device = local.describe()
    assert (device.chip, device.memory_bytes, device.jax_memory_share) == (T4, 11_727_814_400, 0.75)
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", ".9")
    assert local.describe().jax_memory_share == 0.9


@pytest.mark.parametrize(
    ("experiment", "settings", "message"),
    [
        ("context_sweep", ["target=rtx"], "choose from a100, b200, h100, h200, l4, t4$"),
        ("context_sweep", ["target=tpu-v5e"], "with a gpu block"),
        ("context_sweep", ["target=[h100,t4]"], "-m target=h100,t4"),
        ("context_sweep", ["target=h100", "timing.rounds=2"], "timing.rounds has no effect with a target"),
        ("context_sweep", ["target=h100", "limits.isolate=false"], "drop limits.isolate=false"),
        ("train", ["target=h100"], "cannot take a target"),
        ("prefix_cache", ["target=h100"], "cannot take a target"),
    ],
)
def test_a_target_that_cannot_be_compiled_for_is_refused(run, tmp_path, experiment, settings, message):
    with pytest.raises(tokattn.UserError, match=message):
        run(experiment, *settings)
    assert not (tmp_path / "run").exists()


def test_a_target_says_what_it_needs(run, monkeypatch):
    monkeypatch.setattr(target.importlib.metadata, "entry_points", lambda group: [])
    with pytest.raises(tokattn.UserError, match=r'pip install "\.\[target\]"'):
        run("context_sweep", "target=h100")
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(tokattn.UserError, match="needs Linux"):
        target.require_compiler()
