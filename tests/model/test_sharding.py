import gzip
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from support import IN_PROCESS, cli, command

from tokattn.measure.distributed import communication_bytes


def on_cpus(count):
    return os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}


@pytest.mark.slow
def test_eight_devices_give_the_logits_and_gradients_of_one():
    script = Path(__file__).with_name("sharded_logits.py")
    errors = json.loads(subprocess.check_output([sys.executable, script], env=on_cpus(8), timeout=200))
    assert len(errors) == 4
    assert all(error < 1e-4 for error in errors.values()), errors


@pytest.mark.slow
def test_rows_give_bytes_per_device_and_communication(tmp_path):
    settings = [
        *IN_PROCESS,
        "model.layers=1",
        "context=64",
        "kernel=auto",
        "mesh.sequence=2",
        "training=true",
    ]
    result = cli("+experiment=context_sweep", *settings, "hydra.run.dir=out", cwd=tmp_path, env=on_cpus(2))
    assert result.returncode == 0, result.stderr
    (row,) = pd.read_csv(tmp_path / "out/results.csv").itertuples()
    assert (row.status, row.kernel, row.devices) == ("ok", "blockwise", 2)
    assert row.kv_per_device_bytes == row.kv_predicted_bytes / 2
    # In a ring of two, each device receives the other's keys and values once.
    assert row.kv_per_device_bytes <= row.prefill_communication_bytes < 1.1 * row.kv_per_device_bytes


def on_two_processes(folder, *settings, second=()):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"processes.coordinator=127.0.0.1:{free.getsockname()[1]}"
    shared = [
        "+experiment=context_sweep",
        *IN_PROCESS,
        "model.layers=1",
        "processes.count=2",
        address,
        *settings,
    ]
    processes = [
        subprocess.Popen(
            command(*shared, *own, f"processes.index={index}", f"hydra.run.dir={index}"),
            cwd=folder,
            env=on_cpus(1),
            stderr=subprocess.PIPE,
            text=True,
        )
        for index, own in enumerate([(), second])
    ]
    try:
        return [(process.communicate(timeout=150)[1], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
def test_two_processes_share_a_mesh_and_one_writes(tmp_path):
    ends = on_two_processes(tmp_path, "context=64", "mesh.sequence=2", "timing.rounds=2")
    assert [code for _, code in ends] == [0, 0], ends
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
    naive, ring = pd.read_csv(tmp_path / "0/results.csv").itertuples()
    assert (naive.status, ring.status, ring.devices, ring.rounds) == ("unsupported", "ok", 2, 2)
    assert ring.kv_measured_bytes == ring.kv_predicted_bytes == 2 * ring.kv_per_device_bytes


@pytest.mark.slow
def test_processes_with_different_settings_refuse_to_run(tmp_path):
    ends = on_two_processes(tmp_path, "mesh.tensor=2", second=["seed=1"])
    assert all(code == 1 and "different settings" in errors for errors, code in ends), ends


def test_collectives_are_counted_by_their_results():
    text = """%a = (bf16[2,3]{1,0}, f32[]) all-reduce(%x, %y), to_apply=%add
    %b = (f32[8]{0}, f32[16]{0}) all-gather-start(%z)
    %c = f32[16]{0} all-gather-done(%b)
    %d = f32[99]{0} add(%all-reduce.1, %c)"""
    assert communication_bytes(text) == 12 + 4 + 64


@pytest.mark.slow
def test_submitit_fans_out_and_compare_joins(tmp_path, run):
    settings = ["-m", "+experiment=memory_table", "model=tiny", "context=8", "kernel=naive", "batch=1,2"]
    result = cli(
        *settings,
        "limits.isolate=false",
        "hydra/launcher=submitit_local",
        "hydra.sweep.dir=jobs",
        cwd=tmp_path,
    )
    assert result.returncode == 0, result.stderr
    joined = run(
        "compare", f"folders=[{tmp_path}/jobs/0,{tmp_path}/jobs/1]", "quantities=scores_predicted_bytes"
    )
    assert joined.table.to_baseline_ratio.tolist() == [2]


@pytest.mark.slow
def test_a_profile_names_its_stages(run):
    folder = run("context_sweep", *IN_PROCESS, "context=8", "kernel=naive", "profile=true").folder
    (trace,), (planes,) = (
        folder.glob("traces/**/perfetto_trace.json.gz"),
        folder.glob("traces/**/*.xplane.pb"),
    )
    assert {"prefill", "decode"} <= {
        event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    }
    assert all(stage in planes.read_bytes() for stage in (b"/attention/naive/", b"/mlp/", b"/head/"))
