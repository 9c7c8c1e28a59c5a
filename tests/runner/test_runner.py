import functools
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import time

import pandas as pd
import psutil
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from support import RECORDED, ROOT, cli, command

import tokattn
from tokattn import configs
from tokattn.runner.overrides import normalise

# Compiles attention alone, so it is the quickest way through the runner.
TABLE = ["model=tiny", "sweep.kernel=[naive]", "limits.isolate=false", "max_measured_flops=1e9"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.heads=3"], "heads=3 must divide d_model=256"),
        (["sweep.kernel=[flash]"], "unknown kernel 'flash'"),
        (["sweep.context=[0]"], "context=0"),
        (["sweep.context=[]"], "at least one value"),
        (["sweep.context=[1e12]"], "context=1"),
        (["model=huge"], "unknown model 'huge'"),
        (["model=hub"], "needs model.source"),
        (["model=hub", "model.source=./modèle à moi"], "'./modèle à moi' is not a preset"),
        (["model.source=gpt2"], "model.source needs model=hub"),
        (["model=hub", f"model.source={RECORDED / 'llama'}", "sweep.d_model=[64]"], "fixed by the weights"),
        (["sweep.d_model=[100]"], "multiple of 64"),
        (["sweep.colour=[red]"], "sweep.colour is not a setting"),
        (["+colour=red"], "colour: is not a setting"),
        (["batch=many"], "batch: .*'many'"),
        (["kernel=xla", "sweep.kernel=[naive]"], "both set kernel"),
        (["sweep.window=[8]"], "no attention here has one"),
        (["attention=sliding", "attention.widow=8"], "no setting 'widow'"),
        (["attention=linear", "kernel=naive"], "brings its own"),
        (["attention_settings.latent.kv_rank=8"], "not in this run"),
        (["attention.window=8"], "add attention=NAME"),
        (["attention=sliding", "attention.window=8", "window=9"], "both set window"),
        (["model.tied_embeddings=no"], "true or false"),
        (["model.rope_scaling.factor=4"], "rope_scaling needs"),
        (["model.kernel=xla"], "write kernel=xla"),
        (["timing.threads=0"], "must be all, or a whole number"),
        (["timing.threads=9999"], "more than the"),
        (["timing.threads=1", "limits.isolate=false"], "needs a worker process"),
        (["limits.timeout_s=5", "limits.isolate=false"], "needs a worker process"),
        (["model.rope_theta=10k"], "rope_theta='10k'"),
        (["sweep.position=[rope,learned]"], "set the model's max_context"),
    ],
)
def test_a_bad_setting_gets_one_line_before_any_work(run, tmp_path, overrides, message):
    with pytest.raises(tokattn.UserError, match=message) as caught:
        run("context_sweep", *overrides)
    assert "\n" not in str(caught.value)
    assert not list(tmp_path.iterdir())


@given(st.text(st.sampled_from("a ,'\"\\${}[]=¿語"), max_size=12))
def test_text_reaches_the_config_as_typed(text):
    (parsed,) = OverridesParser.create().parse_overrides([normalise(f"text={text}")])
    assert OmegaConf.create({"text": parsed.value()}).text == text


def test_axes_multiply_and_plain_settings_pin_them(run):
    table = run(
        "memory_table", *TABLE, "context=8", "sweep.attention=[full,sliding]", "sweep.window=[2,4]"
    ).table
    assert table[["attention", "window"]].fillna(0).values.tolist() == [
        ["full", 0],
        ["sliding", 2],
        ["sliding", 4],
    ]
    pinned = run(
        "memory_table",
        *TABLE[::2],
        "context=8",
        "kernel=auto",
        "attention=sinks",
        "attention.window=3",
        folder="b",
    )
    assert pinned.table[["kernel", "attention", "window"]].values.tolist() == [["blockwise", "sinks", 3]]


def test_pinned_kv_heads_do_not_grow_with_the_width(run):
    table = run("memory_table", *TABLE, "context=8", "model.kv_heads=2", "sweep.d_model=[128,512]").table
    assert table[["heads", "kv_heads"]].values.tolist() == [[2, 2], [8, 2]]


def test_a_folder_resumes_but_never_mixes(run, tmp_path):
    first = run("memory_table", *TABLE, "sweep.context=[8,16]")
    before = {
        path: path.read_bytes()
        for path in first.folder.glob("*")
        if path.suffix in (".jsonl", ".json", ".yaml")
    }
    assert run("memory_table", *TABLE, "sweep.context=[8,16]").rows == first.rows
    with pytest.raises(tokattn.UserError, match=r"holds another run \(sweep.dtype was"):
        run("memory_table", *TABLE, "sweep.context=[8,16]", "dtype=float32")
    assert {path: path.read_bytes() for path in before} == before
    pd.testing.assert_frame_equal(tokattn.read_results(first.folder).table, first.table)
    assert "<img" in first._repr_html_()


def test_a_stored_folder_never_names_code_to_import(run):
    folder = run("memory_table", *TABLE, "context=8").folder
    text = (folder / "run.json").read_text()
    (folder / "run.json").write_text(text.replace("tokattn.experiments.memory_table.EXPERIMENT", "this.s"))
    assert len(tokattn.read_results(folder).table) == 1
    assert "this" not in sys.modules


@pytest.mark.slow
def test_the_command_lists_experiments_and_words_errors(tmp_path):
    listing = cli(cwd=tmp_path).stdout
    assert all(f"  {name} " in listing for name in configs.options("experiment"))
    for arguments in (["+experiment=nothing"], ["+experiment=context_sweep", "context=0"]):
        result = cli(*arguments, cwd=tmp_path)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_a_stopped_run_leaves_no_worker_and_resumes(tmp_path, stop):
    arguments = [
        "+experiment=memory_table",
        "model=tiny",
        f"sweep.context={list(range(1, 6))}",
        "hydra.run.dir=out",
    ]
    path = tmp_path / "out/results.jsonl"
    # A shell's background job ignores SIGINT, and so would its children.
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command(*arguments), cwd=tmp_path, stderr=subprocess.PIPE, preexec_fn=heed
    ) as driver:
        while driver.poll() is None and not (path.exists() and path.stat().st_size):
            time.sleep(0.01)
        workers = psutil.Process(driver.pid).children()
        driver.send_signal(stop)
        assert b"Traceback" not in driver.communicate()[1]
    deadline = time.monotonic() + 20
    while (
        alive := [w for w in workers if w.is_running() and w.status() != "zombie"]
    ) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert workers
    assert not alive
    kept = path.read_text()
    assert driver.returncode != 0
    assert 0 < kept.count("\n") < 15
    if stop == signal.SIGKILL:
        assert cli(*arguments, cwd=tmp_path).returncode == 0
        assert path.read_text().startswith(kept)
        assert path.read_text().count("\n") == 15


CRASHING = """
import dataclasses, os, pathlib
from tokattn.experiments import memory_table

def measure(point, bench):
    yield {"scores_predicted_bytes": point.context}
    if point.context == 2 and not pathlib.Path("mended").exists():
        os.abort()

CRASHING = dataclasses.replace(memory_table.EXPERIMENT, measure=measure)
"""


@pytest.mark.slow
def test_a_crash_is_a_row_and_the_sweep_goes_on(tmp_path):
    (tmp_path / "crashing.py").write_text(CRASHING)
    arguments = [
        "+experiment=memory_table",
        "_target_=crashing.CRASHING",
        "sweep.context=[2,3]",
        "kernel=naive",
    ]
    assert cli(*arguments, "hydra.run.dir=out", cwd=tmp_path).returncode == 1
    crashed, next_one = map(json.loads, (tmp_path / "out/results.jsonl").read_text().splitlines())
    assert (crashed["status"], crashed["scores_predicted_bytes"], next_one["status"]) == ("error", 2, "ok")
    assert "Abort" in crashed["reason"]
    (tmp_path / "mended").touch()
    assert cli(*arguments, "hydra.run.dir=out", cwd=tmp_path).returncode == 0
    assert pd.read_csv(tmp_path / "out/results.csv").status.tolist() == ["ok", "ok"]


@pytest.mark.parametrize(
    "code",
    [
        "from tokattn.experiments.runner.sweep import Sweep",
        "from tokattn.experiments.memory_table import MemoryTable",
        "class Mine: pass",
    ],
)
def test_an_experiment_written_as_a_class_is_told_its_upgrade_step(run, tmp_path, code):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(tokattn.UserError, match="see 'To upgrade' in CHANGELOG"):
        run("memory_table", "_target_=mine.Mine", config_dir=tmp_path)


@pytest.mark.slow
def test_a_run_leaves_the_callers_process_as_it_was(run, tmp_path):
    mine = shutil.copytree(ROOT / "experiments/my_variant", tmp_path / "mine")

    def state():
        handlers = list(logging.root.handlers)
        return list(sys.path), dict(os.environ), handlers, logging.raiseExceptions, os.sched_getaffinity(0)

    before = state()
    run("memory_table", *TABLE, "context=8", "attention=dilated", "wandb.mode=offline", config_dir=mine)
    assert state() == before
    assert "dilated" not in sys.modules
