"""W&B, offline or against a mock on localhost. Nothing here reaches the real service."""

import getpass
import json
import os
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pandas as pd
import pytest
import yaml
from matplotlib.figure import Figure
from matplotlib.text import Text
from mock_wandb import SWEEP, MockWandb
from support import IN_PROCESS, MICRO_MODEL, RECORDED, ROOT, cli, wandb_bytes

import tokattn
from tokattn import UserError, configs
from tokattn.report.content import Chart, Report
from tokattn.report.tracking import Tracker, WandbSettings

OFFLINE = "wandb.mode=offline"
ESTIMATE = ["model=tiny", "sweep.context=[8,16]"]  # it needs no device, so it is the quickest experiment
BYTE_MODEL = [*MICRO_MODEL, "model.vocab_size=256"]
SECRET = "zebra"  # in every private name and text below
KEY = "k" * 40
DESCRIPTION = {"experiment": "estimate", "commit": None, "environment": {}, "settings": {}, "notes": {}}

# Scripts open their own runs with these, so that W&B asks nothing about the machine.
PRELUDE = """
import os, sys, tokattn
QUIET = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True, "console": "off"}
"""


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """W&B is pointed at the mock, and the developer's own login and settings are out of sight."""
    server = MockWandb()
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    variables = {
        "WANDB_BASE_URL": server.url,
        "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": server.url,
        "WANDB_API_KEY": KEY,
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_DOCKER": f"{SECRET}-image",  # unset, W&B would ask Kubernetes for it
        "PYTHONPATH": str(ROOT),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        variables[name] = str(tmp_path / f"{SECRET}-home" / name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def drawn(monkeypatch):
    """The words in each figure that is saved, by the number that its one pixel then holds."""
    from PIL import Image

    words = []

    def save(figure, file, **_):
        words.append(" ".join(text.get_text() for text in figure.findobj(Text)))
        Image.new("L", (1, 1), len(words) - 1).save(file, "png")

    def sent_figures(folder):
        images = Path(folder).glob("wandb/offline-run-*/files/media/images/**/*.png")
        return [words[Image.open(path).getpixel((0, 0))] for path in images]

    monkeypatch.setattr(Figure, "savefig", save)
    sent_figures.anywhere = words
    return sent_figures


@pytest.fixture
def trial(tmp_path, monkeypatch):
    """Leaves parameters in the environment, as an agent does."""

    def begin(parameters, run_id="trial1"):
        path = tmp_path / f"{run_id}.yaml"
        values = {key: {"value": value} for key, value in parameters.items()}
        path.write_text(yaml.safe_dump({"wandb_version": 1} | values))
        monkeypatch.setenv("WANDB_SWEEP_ID", SWEEP)
        monkeypatch.setenv("WANDB_RUN_ID", run_id)
        monkeypatch.setenv("WANDB_SWEEP_PARAM_PATH", str(path))

    return begin


def records(folder, kind):
    """The records of one kind in the one offline run under a folder, read from its LevelDB-style log."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    data, at, pending, found = path.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        if (left := -at % 32768) in range(1, 7):  # too little of the block is left for a header
            at += left
            continue
        length, part = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending += data[at + 7 : at + 7 + length]
        at += 7 + length
        if part in (1, 4):  # a whole record, or the last part of one
            found.append(Record.FromString(pending))
            pending = b""
    return [getattr(record, kind) for record in found if record.HasField(kind)]


def as_dict(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def config(folder):
    return as_dict(records(folder, "run")[0].config.update)


def steps(folder):
    return [as_dict(step.item) for step in records(folder, "history")]


def summary(folder):
    return as_dict(item for record in records(folder, "summary") for item in record.update)


def leaks(data, tmp_path):
    private = [SECRET, str(tmp_path), str(ROOT), sys.prefix, f"/{getpass.getuser()}/", "hydra.run.dir"]
    if len(host := socket.gethostname()) > 6:  # a shorter one could be there by chance
        private.append(host)
    return [word for word in private if word.encode() in data]


def script(code):
    Path(f"{SECRET}.py").write_text(PRELUDE + textwrap.dedent(code))
    result = subprocess.run([sys.executable, f"{SECRET}.py"], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return result


def tracker(folder, mode="offline"):
    settings = WandbSettings(mode, "tokattn", None, None, [])
    return Tracker(settings, folder, DESCRIPTION, {}, ["kernel"])


def log_one_row(folder, mode):
    one = tracker(folder, mode)
    one.step({"status": "ok", "context": 8})
    one.finish(failed=False)


# What is sent


@pytest.mark.slow
def test_a_run_has_its_config_steps_table_figures_and_fits(run, drawn):
    settings = [*IN_PROCESS, "model.layers=1", "timing.rounds=1", "sweep.context=[8,16,32]", "kernel=naive"]
    results = run("context_sweep", *settings, OFFLINE)
    folder, table = results.folder, results.table
    assert config(folder)["model"]["d_model"] == 32
    assert config(folder)["model"]["norm"] == "rms"
    assert config(folder)["sweep"]["context"] == [8, 16, 32]
    assert config(folder)["environment"]["versions"] == results.description["environment"]["versions"]
    logged = [(step["kernel"], step["attention"], step["prefill_s"]) for step in steps(folder)]
    assert logged == [("naive", "full", seconds) for seconds in table.prefill_s]
    final = summary(folder)
    assert final["exponent/kv_measured_bytes"] == pytest.approx(1)
    assert final["last/prefill_s"] == table.prefill_s.iloc[-1]
    assert final["mean/prefill_s"] == pytest.approx(table.prefill_s.mean())
    assert final["fits"]["nrows"] == len(results.report.fits)
    (files,) = folder.glob("wandb/offline-run-*/files")
    assert len(json.loads((files / final["results"]["path"]).read_text())["data"]) == 3
    assert {"figures/memory", "figures/time"} <= final.keys()
    assert sorted(drawn(folder)) == sorted(set(drawn.anywhere))


@pytest.mark.slow
def test_each_job_of_a_multirun_is_one_run_and_a_bad_one_stops_no_other(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "shared")
    result = cli("-m", "+experiment=estimate", *ESTIMATE, "batch=1,0,2", "hydra.run.dir=résumé", cwd=tmp_path)
    assert (result.returncode, result.stderr.count("batch=0")) == (1, 1)
    first, last = tmp_path / "résumé/0", tmp_path / "résumé/2"
    assert [(step["context"], step["batch"]) for step in steps(first)] == [(8, 1), (16, 1)]
    assert [(step["context"], step["batch"]) for step in steps(last)] == [(8, 2), (16, 2)]
    assert records(first, "run")[0].run_id != records(last, "run")[0].run_id
    assert leaks(wandb_bytes(first), tmp_path) == []


@pytest.mark.slow
def test_a_resumed_run_holds_all_the_rows(run, drawn):
    run("estimate", *ESTIMATE, "wandb.mode=disabled")
    folder = run("estimate", *ESTIMATE, OFFLINE).folder
    assert [step["context"] for step in steps(folder)] == [8, 16]


def test_a_run_with_an_unmeasured_row_has_no_metric_to_win_a_sweep_with(tmp_path):
    table = pd.DataFrame({"status": ["ok", "error"], "prefill_s": [1.0, None]})
    one = tracker(tmp_path)
    one.summarise(table, None)
    one.finish(failed=True)
    assert [key for key in summary(tmp_path) if not key.startswith("_")] == ["results"]
    assert records(tmp_path, "exit")[0].exit_code == 1


# What is not


@pytest.mark.parametrize("mode", ["offline", "online"])
@pytest.mark.slow
def test_nothing_about_the_machine_is_sent(run, server, drawn, tmp_path, monkeypatch, mode):
    (tmp_path / "config-defaults.yaml").write_text(f"data: {{value: {SECRET}}}")
    (tmp_path / "more.yaml").write_text(f"more: {{value: {SECRET}}}")
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", "remote", "add", "origin", f"{tmp_path}/{SECRET}.git"], check=True)
    for name in ("USERNAME", "USER_EMAIL", "GIT_REMOTE_URL", "GIT_COMMIT", "PROGRAM", "NOTEBOOK_NAME"):
        monkeypatch.setenv(f"WANDB_{name}", SECRET)
    monkeypatch.setenv("WANDB_SAVE_CODE", "true")
    monkeypatch.setenv("WANDB_CODE_DIR", str(tmp_path))
    folder = run("estimate", *ESTIMATE, f"wandb.mode={mode}").folder
    if mode == "offline":
        assert records(folder, "run")[0].host == ""
        assert leaks(wandb_bytes(folder), tmp_path) == []
        assert server.requests == []
        command = [sys.executable, "-m", "wandb", "sync", *folder.glob("wandb/offline-run-*")]
        clean = {name: value for name, value in os.environ.items() if value != SECRET}
        subprocess.run(command, check=True, env=clean, timeout=100)
    (uploaded,) = server.runs.values()
    assert "host" not in uploaded
    assert len(uploaded["history"]) == 2
    assert uploaded["summary"]["figures/estimate"]["path"] in uploaded["files"]
    assert uploaded["summary"]["results"]["path"] in uploaded["files"]
    assert leaks(b"".join(data for _, data in server.requests), tmp_path) == []


@pytest.mark.parametrize("source", [f"{SECRET}/config.json", f"{SECRET}.json"])
@pytest.mark.slow
def test_a_local_models_name_is_only_in_the_local_figure(run, drawn, tmp_path, source):
    (tmp_path / source).parent.mkdir(exist_ok=True)
    shutil.copy(RECORDED / "llama/config.json", source)
    folder = run("estimate", "model=hub", f"model.source={source}", "context=8", OFFLINE).folder
    (figure,) = drawn(folder)
    assert "private-1 on one H100 SXM" in figure
    assert any(f"{SECRET} on one H100 SXM" in words for words in drawn.anywhere)
    assert leaks(figure.encode() + wandb_bytes(folder), tmp_path) == []


@pytest.mark.slow
def test_the_names_of_a_users_config_files_are_sent_only_if_listed(run, drawn, tmp_path):
    files = {
        f"experiment/{SECRET}_study": "# @package _global_\ndefaults: [variants, _self_]",
        f"attention/{SECRET}_mask": "layers: [sliding, full]",
        "attention/shown_mask": "layers: [sinks]",
    }
    for name, text in files.items():
        (tmp_path / "own" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "own" / f"{name}.yaml").write_text(text)

    def zebra_stripes(query, key):
        return (query - key) % 2 == 0

    attention = [f"{SECRET}_mask", "shown_mask", zebra_stripes]
    settings = [*IN_PROCESS, "timing.rounds=1", "context=8", f"model.name={SECRET}", OFFLINE]
    settings.append("wandb.public_names=[shown_mask]")
    folder = run(f"{SECRET}_study", *settings, attention=attention, config_dir="own").folder
    figures = " ".join(drawn(folder))
    assert leaks(figures.encode() + wandb_bytes(folder), tmp_path) == []
    assert [step["attention"] for step in steps(folder)] == config(folder)["sweep"]["attention"]
    assert "shown_mask" in figures
    assert "sliding(window=" in figures


def test_a_report_is_given_no_private_name_wherever_it_was_kept(tmp_path):
    given = []

    def report(table, description):
        given.append(repr(table.to_dict()) + repr(description))
        return Report(charts=[Chart("shown", "", Figure()), Chart("text", "", Figure(), private=True)])

    row = {"status": "ok", "kernel": "own", "new_column": SECRET, "nested": [{SECRET: (SECRET, 2)}]}
    description = DESCRIPTION | {"notes": {"new_note": {SECRET: [Path(SECRET), f"full+{SECRET}(window=2)"]}}}
    settings = WandbSettings("offline", "tokattn", None, None, [])
    one = Tracker(settings, tmp_path, description, {"new_setting": {"file": SECRET}}, ["kernel"])
    one.step(row)
    one.summarise(pd.DataFrame([row]), report)
    one.finish(failed=False)
    assert "'own'" in given[0]
    assert leaks(given[0].encode() + wandb_bytes(tmp_path), tmp_path) == []
    assert [key for key in summary(tmp_path) if key.startswith("figures/")] == ["figures/shown"]


def test_every_built_in_name_is_public(tmp_path):
    names = [*configs.options("model"), *configs.options("attention"), "sliding+full"]
    one = tracker(tmp_path)
    for name in names:
        one.step({"model": name})
    one.finish(failed=False)
    assert [step["model"] for step in steps(tmp_path)] == names


def text_file():
    Path(f"{SECRET}.txt").write_text(f"{SECRET} {SECRET} stripes " * 200)
    return f"{SECRET}.txt"


def bpe():
    return [f"text_file={text_file()}", "vocab_size=262", f"text={SECRET}"]


def train():
    steps = ["train.steps=1", "train.eval_batches=1"]
    return [*BYTE_MODEL, f"data={text_file()}", "context=8", "batch=1", *steps, "limits.isolate=false"]


def tokenizers():
    Path(SECRET).mkdir()
    for language in ("en", SECRET):
        Path(SECRET, f"{language}.txt").write_text(f"{SECRET} stripes")
    tokattn.train_bpe(text_file(), 260, progress=False).save(Path(f"{SECRET}.json"))
    return [f"corpus={SECRET}", f"tokenizers=[bytes,{SECRET}.json]"]


def bill():
    request = {"model": f"{SECRET}-gpt", "messages": [{"role": "user", "content": f"{SECRET} " * 1000}]}
    calls = [{"time": time, "provider": "openai", "request": request} for time in (0, 1)]
    Path(f"{SECRET}.jsonl").write_text("\n".join(map(json.dumps, calls)))
    prices = f"+prices={{{SECRET}-gpt:{{input:4,output:8,cache_read:1}}}}"
    return [f"trace={SECRET}.jsonl", "tokenizer=four_bytes", prices, f"other_model={SECRET}-gpt"]


def compare():
    for batch in (1, 2):
        settings = [*ESTIMATE, f"batch={batch}", f"hydra.run.dir={SECRET}{batch}", "wandb.mode=disabled"]
        tokattn.run_experiment("estimate", settings)
    return [f"folders=[{SECRET}1,{SECRET}2]", "quantities=[kv_predicted_bytes]"]


@pytest.mark.filterwarnings("error:W&B")
@pytest.mark.parametrize(
    ("experiment", "number", "figures"),
    [
        (bpe, "bytes_per_token", 1),
        (train, "held_out_loss_nats", 1),
        (tokenizers, "english_ratio", 0),
        (bill, "cost_usd", 2),
        (compare, "to_baseline_ratio", 0),
    ],
)
@pytest.mark.slow
def test_users_text_and_file_names_stay_here(run, drawn, tmp_path, experiment, number, figures):
    folder = run(experiment.__name__, *experiment(), OFFLINE).folder
    assert number in steps(folder)[-1]
    assert len(drawn(folder)) == figures
    assert leaks(" ".join(drawn(folder)).encode() + wandb_bytes(folder), tmp_path) == []


def test_numbers_that_would_spell_a_text_stay_here(run, drawn, tmp_path):
    folder = run("embedding", "model=tiny", *BYTE_MODEL, f"text={SECRET}", OFFLINE).folder
    logged = {key for step in steps(folder) for key in step if not key.startswith("_")}
    assert logged == {"token_index", "status"}
    assert summary(folder)["results"]["ncols"] == 3  # those two, and the empty `reason`
    assert drawn(folder) == []
    assert leaks(wandb_bytes(folder), tmp_path) == []


# Modes


@pytest.mark.parametrize(
    ("mode", "offline_runs", "online_runs"),
    [("", 1, 0), ("dryrun", 1, 0), ("disabled", 0, 0), ("run", 0, 1), ("shared", 0, 1)],
)
@pytest.mark.slow
def test_every_mode_of_wandb_is_understood(run, server, drawn, monkeypatch, mode, offline_runs, online_runs):
    monkeypatch.setenv("WANDB_MODE", mode)
    folder = run("estimate", *ESTIMATE).folder
    assert len(list(folder.glob("wandb/offline-run-*"))) == offline_runs
    assert [len(one["history"]) for one in server.runs.values()] == [2] * online_runs
    assert bool(server.requests) == bool(online_runs)


def test_no_mode_of_wandb_is_refused():
    import wandb

    modes = wandb.Settings.model_fields["mode"].annotation.__args__
    assert [WandbSettings(mode, "tokattn", None, None, []).mode for mode in modes] == list(modes)


def test_an_unknown_mode_is_refused(run, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "loud")
    with pytest.raises(UserError, match=r"unknown wandb.mode \(or WANDB_MODE\) 'loud': choose from offline"):
        run("estimate", *ESTIMATE)


@pytest.mark.parametrize(("variable", "setting"), [("online", "offline"), ("disabled", "online")])
def test_the_setting_wins_over_the_variable(server, tmp_path, monkeypatch, variable, setting):
    monkeypatch.setenv("WANDB_MODE", variable)
    log_one_row(tmp_path, setting)
    assert len(server.runs) == (setting == "online")
    assert bool(server.requests) == (setting == "online")


# Failures


def test_without_a_login_it_warns_once_and_loses_nothing(run, drawn, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    with pytest.warns(UserWarning, match=r"W&B logging stopped \(not logged in") as caught:
        results = run("estimate", *ESTIMATE, "wandb.mode=online")
    assert sum("W&B" in str(warning.message) for warning in caught) == 1
    assert results.table.status.tolist() == ["ok", "ok"]
    assert (results.folder / "report.html").exists()


def test_a_logging_process_that_dies_stops_only_the_logging(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with pytest.warns(UserWarning, match=r"W&B logging stopped \(its process ended"):
        log_one_row(tmp_path, "offline")


def test_a_killed_caller_leaves_a_failed_run(server):
    Path("killed.py").write_text(
        "import os, pathlib\n"
        "from tokattn.report.tracking import Tracker, WandbSettings\n"
        "settings = WandbSettings('online', 'tokattn', None, None, [])\n"
        f"tracker = Tracker(settings, pathlib.Path(), {DESCRIPTION}, {{}}, [])\n"
        "tracker.step({'context': 8})\n"
        "os._exit(9)\n"
    )
    # The logging process shares the captured output, so this also waits for it to end.
    subprocess.run([sys.executable, "killed.py"], capture_output=True, timeout=100)
    (logged,) = server.runs.values()
    assert (len(logged["history"]), logged["exitcode"]) == (1, 1)


def test_a_report_that_cannot_be_drawn_loses_only_the_figures(tmp_path):
    one = tracker(tmp_path)
    with pytest.warns(UserWarning, match="W&B gets no figures or fits"):
        one.summarise(pd.DataFrame({"status": ["ok"], "context": [8]}), lambda *_: 1 / 0)
    one.finish(failed=False)
    assert summary(tmp_path)["last/context"] == 8


# The caller's process


@pytest.mark.slow
def test_the_callers_process_is_left_as_it_was(monkeypatch):
    monkeypatch.delenv("WANDB_ERROR_REPORTING")
    script(f"""
        import logging, warnings

        def state():
            root = logging.getLogger()
            logs = logging.raiseExceptions, root.level, list(root.handlers), logging.getLogger("wandb").level
            return dict(os.environ), logs, list(warnings.filters), warnings.showwarning, sys.stdout.write

        tokattn.run_experiment("estimate", {ESTIMATE} + ["wandb.mode=disabled"])  # libraries set their own
        before = state()
        tokattn.run_experiment("estimate", {ESTIMATE} + ["hydra.run.dir=out"])
        assert state() == before
    """)
    assert len(steps("out")) == 2


@pytest.mark.slow
def test_an_open_run_stays_open_and_gets_nothing_of_ours(server, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")  # the open run is the only one to know it
    monkeypatch.setenv("WANDB_RUN_ID", "theirs")
    result = script(f"""
        import wandb

        with wandb.init(project="own", settings=QUIET | {{"api_key": "{KEY}"}}) as theirs:
            wandb.log({{"loss": 2}})
            tokattn.run_experiment("estimate", {ESTIMATE} + ["wandb.mode=online"])
            assert wandb.run is theirs
            wandb.log({{"loss": 1}})
    """)
    assert "W&B logging stopped" not in result.stderr
    theirs = server.runs.pop("theirs")
    assert [step["loss"] for step in theirs["history"]] == [2, 1]
    (ours,) = server.runs.values()
    assert (ours["project"], len(ours["history"]), ours["exitcode"]) == ("tokattn", 2, 0)


# Sweeps


@pytest.mark.slow
def test_an_agent_runs_the_example_sweep(server, tmp_path):
    sweep = yaml.safe_load((ROOT / "experiments/wandb_sweep.yaml").read_text())
    quick = ["context=32", "train.steps=1", "train.eval_batches=1", "limits.isolate=false"]
    sweep["command"] += [*quick, "hydra.run.dir=out"]
    server.sweep_yaml = yaml.safe_dump(sweep)
    parameters = {key: entry["values"][-1] for key, entry in sweep["parameters"].items()}
    # The agent writes these as Python does, which Hydra would misread.
    parameters |= {"model": "micro", "dtype": None, "sweep": {"batch": [2]}}
    server.trials = [parameters]
    command = [sys.executable, "-m", "wandb", "agent", "--count=1", f"team/study/{SWEEP}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert list(server.runs) == ["trial1"], result.stderr
    logged, table = server.runs["trial1"], tokattn.read_results(tmp_path / "out/trial1").table
    assert (logged["sweep"], logged["project"], logged["exitcode"]) == (SWEEP, "study", 0)
    assert logged["summary"][sweep["metric"]["name"]] == table.held_out_loss_nats.iloc[-1]
    assert parameters.items() <= server.config("trial1").items()
    assert server.config("trial1")["tokattn"]["train"]["learning_rate"] == parameters["train.learning_rate"]
    assert (set(table.batch), set(table.attention)) == ({2}, {parameters["attention"]})


@pytest.mark.slow
def test_an_agent_calls_a_function_with_or_without_a_run_of_its_own(server, tmp_path):
    server.trials = [{"batch": 2, "model": "micro"}, {"doubled": 2, "model": "micro"}]
    script(f"""
        import wandb

        def trial():
            if os.environ["WANDB_RUN_ID"] == "trial1":
                tokattn.run_experiment("estimate", ["context=8", "hydra.run.dir=out"])
                return
            with wandb.init(settings=QUIET) as run:
                settings = [f"batch={{2 * run.config['doubled']}}", "context=8", "hydra.run.dir=out"]
                tokattn.run_experiment("estimate", settings)
                run.log({{"afterwards": 1}})

        wandb.agent("team/study/{SWEEP}", function=trial, count=2)
    """)
    assert list(server.runs) == ["trial1", "trial2"]
    for name, batch in [("trial1", 2), ("trial2", 4)]:
        logged = server.runs[name]
        assert (logged["sweep"], logged["exitcode"], logged["summary"]["last/batch"]) == (SWEEP, 0, batch)
        assert logged["summary"]["figures/estimate"]["path"] in logged["files"]
        assert server.config(name)["model"] == "micro"
        assert server.config(name)["tokattn"]["experiment"] == "estimate"
        assert tokattn.read_results(tmp_path / "out" / name).table.batch.tolist() == [batch]
    assert server.runs["trial2"]["summary"]["afterwards"] == 1


def test_a_trial_that_is_told_to_stay_offline_does(run, server, trial, drawn):
    trial({"batch": 2})
    folder = run("estimate", *ESTIMATE, OFFLINE).folder
    started = records(folder, "run")[0]
    assert (started.sweep_id, started.run_id, started.project) == (SWEEP, "trial1", "tokattn")
    assert server.requests == []


def test_a_run_without_wandb_is_no_part_of_a_trial(run, trial, drawn, tmp_path):
    trial({"batch": 2})
    results = run("estimate", *ESTIMATE, "wandb.mode=disabled")
    assert (results.folder, set(results.table.batch)) == (tmp_path / "run", {1})


def test_a_setting_that_the_sweep_also_sets_is_refused(run, trial):
    trial({"batch": 2})
    with pytest.raises(UserError, match="the W&B sweep sets batch=2, and so does batch=3"):
        run("estimate", *ESTIMATE, "batch=3")


def test_a_sweeps_id_alone_asks_for_no_upload(server, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", SWEEP)
    log_one_row(tmp_path, None)
    assert records(tmp_path, "run")[0].sweep_id == SWEEP
    assert server.requests == []
