"""Runs the README and docs/*.md: each Python block, and each `python -m tokattn.run` command.

A command goes through the real command line, in this process. Its run is planned, which checks every
setting, exactly as typed; then it is shrunk and run. A page's commands run in order, in one folder,
and then its Python, which is not shrunk.
"""

import dataclasses
import json
import re
import shlex
import shutil
import sys
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import tiktoken
from matplotlib.figure import Figure
from omegaconf import OmegaConf
from safetensors.numpy import load_file, save_file
from support import MICRO, RECORDED, ROOT

import tokattn
from tokattn.devices.device import ANY_CPU
from tokattn.measure import capacity, ceilings
from tokattn.prompt_cache.billing import example
from tokattn.runner import command_line
from tokattn.runner import run as runner
from tokattn.runner.request import typed as typed_settings
from tokattn.runner.sweep import Sweep
from tokattn.tokens import corpus
from tokattn.tokens.text import SAMPLES

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
RUN = "python -m tokattn.run"

# All that is not run to the end, by a pattern in the command.
NOT_A_COMMAND = {r"\+experiment=NAME\b": "NAME stands for any experiment"}
ONLY_CHECKED = {
    r"\+experiment=claims\b": "it runs other experiments, for minutes",
    r"\bprocesses\.": "it waits for another process",
    r"\btarget=": "it needs the GPU compiler; tests/target runs such sweeps",
    r"experiment=(?!estimate)\w+ .*\bmesh\.": "a process's devices are fixed; test_sharding.py runs meshes",
}
# There is no cluster here, so the jobs run one after another once the launcher's settings have composed.
LAUNCHER = ("hydra/launcher=", "hydra.launcher.")

# Wherever an experiment has the setting.
SHRUNK = {
    "context": 64,
    "sweep.context": [64],
    "new_tokens": 2,
    "timing": {"repeats": 1, "seconds": 0, "rounds": 1, "threads": None},
    "limits.isolate": False,
    "train.steps": 2,
    "train.eval_batches": 1,
    "fact.context": [192],
    "fact.depth": [0.5],
    "fact.trials": 1,
    "cache.min_tokens": 16,
    "vocab_size": 300,
    "scale": 0.05,
}
SHRUNK_MODEL = MICRO | {"head_dim": 8, "vocab_size": 256}


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands(text):
    """Those in code blocks, and those between backticks."""
    joined = re.sub(r"\\\n", "", text)
    fenced = r"^```.*?^```"
    found = [
        line if piece.startswith("```") else line.strip("`").replace("\n", " ")
        for piece in re.findall(rf"{fenced}|`[^`]+`", joined, re.DOTALL | re.MULTILINE)
        for line in (piece.splitlines() if piece.startswith("```") else [piece])
        if RUN in line
    ]
    assert len(found) == text.count(RUN), "a command stands outside code, or two share a line"
    return [command for command in found if not matches(command, NOT_A_COMMAND)]


def matches(command, rules):
    return any(re.search(pattern, command) for pattern in rules)


def shrunk(experiment, request):
    config = request.config.copy()
    for key, value in SHRUNK.items():
        parent, _, name = key.rpartition(".")
        if name in (config.get(parent, {}) if parent else config):
            OmegaConf.update(config, key, value)
    if "source" not in config.get("model", {"source": None}):
        layers = {"layers": len(config.attention.get("layers", [None]))}  # one turn of the pattern
        config.model = OmegaConf.to_container(config.model) | SHRUNK_MODEL | layers
    # What the command lists is run. Of the experiment's own lists, the first value is.
    for key in ["shares", "scenarios", *(f"sweep.{axis}" for axis in config.get("sweep", ()))]:
        if not request.set_by_user(key) and (values := OmegaConf.select(config, key)):
            OmegaConf.update(config, key, values[:1])
    return dataclasses.replace(request, config=config, settings=typed_settings(config, experiment.settings))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Stands in for every hub id: the recorded Qwen3, with room for a vocabulary of bytes."""
    folder = shutil.copytree(RECORDED / "qwen3", tmp_path_factory.mktemp("hub") / "model")
    config, weights = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    for name in weights.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        weights[name] = np.resize(weights[name], (260, config["hidden_size"]))
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 260}))
    tokattn.train_bpe(SAMPLES / "story.txt", 260, progress=False).save(folder / "tokenizer.json")
    return folder


@pytest.fixture
def reader(tmp_path, monkeypatch, checkpoint):
    """A folder with the files that the pages take a reader to have, and stand-ins for every download."""
    monkeypatch.chdir(tmp_path)
    for name in ("README.md", "experiments"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "book.txt").write_bytes(4 * (SAMPLES / "story.txt").read_bytes())
    shutil.copy(RECORDED / "llama/config.json", "config.json")
    shutil.copytree(SAMPLES / "parallel", "my/folder")
    (tmp_path / "calls.jsonl").write_text("".join(json.dumps(call) + "\n" for call in example.conversation()))

    encoding = tokattn.load_tokenizer("bytes").backend
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: encoding)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: checkpoint)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: checkpoint / name)
    monkeypatch.setattr(corpus, "download_ntrex", lambda: SAMPLES / "parallel")
    # These would be half of the time, and are the same for every command. Other tests run them.
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    monkeypatch.setattr(ceilings, "measure", lambda *_: ceilings.Ceilings(1e11, 1e10))
    monkeypatch.setattr(capacity, "longest_context", lambda *_: 1000)


@pytest.fixture
def typed(reader, monkeypatch, capsys):
    """Types a command, and fails unless it succeeds."""
    run = runner.run
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")  # `main` sets it for good

    def enter(words):
        monkeypatch.setattr(sys, "argv", ["tokattn.run", *words])
        try:
            status = command_line.main()
        except SystemExit as exit:  # as after --help
            status = exit.code
        printed = capsys.readouterr()
        assert not status, f"{shlex.join(words)}\n{printed.err}"

    def typed(command):
        def check_then_run(experiment, request):
            experiment.executor(request, experiment.points(request, ANY_CPU))
            if matches(command, ONLY_CHECKED):
                return SimpleNamespace(show=lambda console: None, failed=False)
            quick = isinstance(experiment, Sweep) or request.config.keys() & {"vocab_size", "scale"}
            results = run(experiment, shrunk(experiment, request) if quick else request)
            assert set(results.table.status) == {"ok"}, f"{command}\n{set(results.table.reason)}"
            assert (results.folder / "report.html").exists()
            return results

        monkeypatch.setattr(runner, "run", check_then_run)
        words = [word for word in shlex.split(command.partition(RUN)[2], comments=True) if word != "&"]
        if any(word.startswith(LAUNCHER) for word in words):
            pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
            enter([*(word for word in words if word.startswith(LAUNCHER)), "--cfg", "hydra"])
        enter([word for word in words if not word.startswith(LAUNCHER)])
        monkeypatch.setattr(runner, "run", run)

    return typed


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.slow
def test_a_page_runs(page, typed):
    text = PAGES[page].read_text("utf-8")
    if "out/before" in text:  # the two runs that a reader has to compare
        typed(f"{RUN} +experiment=context_sweep hydra.run.dir=out/before")
        shutil.copytree("out/before", "out/after")
    for command in commands(text):
        typed(command)
    exec(compile("\n".join(blocks(text, "python")), page, "exec"), {"__name__": "docs"})


@pytest.mark.slow
def test_the_experiment_of_ones_own_runs(run, tmp_path):
    page = PAGES["architecture.md"].read_text("utf-8")
    (tmp_path / "experiment").mkdir()
    (tmp_path / "first_token.py").write_text(*blocks(page, "python"))
    (tmp_path / "experiment/first_token.yaml").write_text(*blocks(page, "yaml"))
    results = run("first_token", "model=micro", "context=8", "timing.seconds=0", config_dir=tmp_path)
    assert results.table[["status", "rounds"]].values.tolist() == [["ok", 6]]
    assert "time" in (results.folder / "first_token.md").read_text()
    with pytest.raises(tokattn.UserError, match="run its own command again"):
        run("compare", f"folders={results.folder}", folder="redraw")
    (tmp_path / "first_token.py").write_text(blocks(page, "python")[0].replace("timing}", "timing, 'n': 1}"))
    with pytest.raises(tokattn.UserError, match="holds another run"):
        run("first_token", "model=micro", "context=8", "timing.seconds=0", config_dir=tmp_path)


def test_a_command_that_is_wrong_only_before_shrinking_fails(typed):
    with pytest.raises(AssertionError, match="context"):
        typed(f"{RUN} +experiment=context_sweep sweep.context=[0]")


def test_commands_are_found_wherever_they_stand():
    page = f"Run `{RUN} a=1\nb=2`.\n\n```sh\nls\nN=8 {RUN} c=3 \\\n  d=4\n```\n| `{RUN}` |"
    assert commands(page) == [f"{RUN} a=1 b=2", f"N=8 {RUN} c=3   d=4", RUN]


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"\]\(.*?\)|[^\w -]", "", one.lower()).replace(" ", "-") for one in headings}

    links = [
        (page.name, page.parent / path if path else page, anchor)
        for page in PAGES.values()
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    ]
    assert links
    assert not [
        link for link in links if not link[1].exists() or (link[2] and link[2] not in anchors(link[1]))
    ]
