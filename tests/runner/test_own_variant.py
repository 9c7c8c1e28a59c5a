import os
import shutil
import subprocess
import sys
import zipfile

import pandas as pd
import pytest
from support import IN_PROCESS, QUICK, ROOT, cli

import tokattn


@pytest.mark.slow
def test_the_worked_example_runs_against_a_wheel_in_another_folder(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    shutil.copytree(ROOT / "experiments/my_variant", tmp_path / "mine")
    installed = {"env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "cwd": tmp_path}
    home = subprocess.check_output(
        [sys.executable, "-c", "import tokattn; print(tokattn.__file__)"], **installed
    )
    assert b"site/tokattn" in home
    settings = ["sweep.attention=[dilated,running_mean]", "window=10", "context=30", "hydra.run.dir=out"]
    result = cli("--config-dir", "mine", "+experiment=variants", *QUICK, *settings, **installed)
    assert result.returncode == 0, result.stderr
    dilated, mean = pd.read_csv(tmp_path / "out/results.csv").itertuples()
    assert dilated.kv_measured_bytes == dilated.kv_predicted_bytes == 2 * 2 * 10 * 32 * 4
    assert dilated.attention_flops == 4 * 32 * (20 * 5 + 30)
    assert mean.kv_measured_bytes == mean.kv_predicted_bytes == 2 * 32 * 4
    assert pd.isna([mean.prefill_flops, mean.peak_predicted_bytes, mean.scores_predicted_bytes]).all()
    assert (tmp_path / "out/masks.png").exists()


@pytest.mark.slow
def test_a_variant_from_a_notebook_cell_reaches_the_worker_and_is_checked_first(run):
    cell = {"__name__": "__main__", "tokattn": tokattn}
    exec("@tokattn.mask_variant(keep=lambda: tokattn.Keep(last=4))\ndef leaky(q, k): return q - k < 5", cell)
    with pytest.raises(tokattn.UserError, match=r"leaky fails.*mask: the query at 4 sees the key at 0"):
        run("variants", *QUICK, "context=8", attention=["full", cell["leaky"]])


@pytest.mark.slow
def test_layers_mix_variants(run):
    (row,) = run(
        "variants", *IN_PROCESS, "attention=local_global", "attention.window=4", "context=20"
    ).table.itertuples()
    assert (row.attention, row.window, row.kv_measured_bytes) == ("local_global", 4, (4 + 20) * 2 * 32 * 4)
