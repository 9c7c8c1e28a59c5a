"""scripts/check_accelerator.py, rehearsed. Its steps against peers need PyTorch, and are not run here."""

import json
import runpy
import subprocess
import sys
import tarfile
from types import SimpleNamespace

import pytest
from support import ROOT

SCRIPT = ROOT / "scripts/check_accelerator.py"
script = SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def call(*arguments, cwd):
    command = [sys.executable, SCRIPT, "--rehearsal", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_a_rehearsal_checks_and_records(tmp_path):
    done = call("--only", "memory", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = json.loads((tmp_path / "accelerator.json").read_text())["steps"]["memory"]["rows"]
    assert [(row["context"], row["status"]) for row in rows] == [(64, "ok"), (128, "ok")]

    done = call("--record", "kept", "--only", "memory_table kernel=naive", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    with tarfile.open(tmp_path / "kept.tar.gz") as archive:
        assert "kept/runs/memory_table/results.jsonl" in archive.getnames()
        assert b"kernel=naive" in archive.extractfile("kept/recorded/cpu/memory_table/README.md").read()


def test_the_tests_that_it_runs_exist():
    assert [name for name in script.TESTS if not (ROOT / name).is_file()] == []


@pytest.mark.slow
def test_a_step_that_runs_out_of_time_keeps_its_output():
    outcome = script.run_step(script.Step(["-c", "import time; print('so far'); time.sleep(60)"]), 2)
    assert outcome["status"] == "timeout"
    assert outcome["output"].startswith("so far")
    assert outcome["seconds"] < 30


def test_every_missing_package_is_named_at_once(monkeypatch):
    monkeypatch.setitem(script.ALSO_NEEDED, "engine", ("no-such-one", "nor-this"))
    with pytest.raises(SystemExit, match=r"lacks no-such-one \(for engine\), nor-this \(for engine\):"):
        script.require_packages(["engine"])


def test_a_wheel_may_not_displace_the_hosts_numpy(tmp_path):
    (tmp_path / "numpy-2.0.0-py3-none-any.whl").touch()
    with pytest.raises(SystemExit, match="the host's own JAX and NumPy"):
        script.install(tmp_path, tmp_path / "site")


def test_a_t4s_peers_get_its_dtype_and_a_length_that_it_can_hold(tmp_path):
    t4 = {"platform": "gpu", "half_dtype": "float16", "memory_bytes": 11.7e9}
    steps = script.check_steps(t4, tmp_path, rehearsal=False)
    assert {"--dtype=float16", "--tokens=8192"} <= set(steps["attention"].arguments)
    assert "--dtype=float16" in steps["engine"].arguments
