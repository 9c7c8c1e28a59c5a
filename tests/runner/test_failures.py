"""A full disk, a damaged file or no network: one message with the mend, and nothing lost."""

import contextlib
import io
import json
import os
import resource
import shutil
import socket

import pytest
from support import MICRO_MODEL, RECORDED, ROOT, cli

import tokattn
from tokattn import UserError
from tokattn.runner import record
from tokattn.tokens import languages
from tokattn.tokens.text import SAMPLES

STORY = SAMPLES / "story.txt"
SHAPE = [*MICRO_MODEL[1:], "model.layers=1"]
TRAIN = ["limits.isolate=false", "batch=2", "context=8", f"data={STORY}"]
TRAIN += ["train.steps=2", "train.eval_batches=1", "kernel=naive"]


@contextlib.contextmanager
def files_limited_to(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # pytest captures it in a file
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/experiments/format_1", tmp_path / "stored")


def test_a_disk_that_fills_at_any_file_loses_nothing(run, tmp_path):
    whole = run("bpe", "vocab_size=330", folder="whole")
    for name in ("run.json", "results.jsonl", "compression.png"):
        size = (whole.folder / name).stat().st_size - 20
        with files_limited_to(size), pytest.raises(UserError, match="File too large: make room"):
            run("bpe", "vocab_size=330")
        if name != "results.jsonl":  # whose last line may be cut short
            assert not (tmp_path / "run" / name).exists()
    assert run("bpe", "vocab_size=330").rows == whole.rows


@pytest.mark.slow
def test_a_checkpoint_that_does_not_fit_is_retried_and_keeps_its_tokenizer(run, tmp_path):
    trained = tokattn.train_bpe(STORY, 300, progress=False)
    trained.save(path := tmp_path / "mine.json")
    with files_limited_to(100_000):
        failed = run("train", *SHAPE, *TRAIN, f"tokenizer={path}")
    assert failed.table.status.tolist() == ["ok", "error"]
    assert "(File too large): make room" in failed.table.reason[1]
    assert names(failed.folder / "checkpoints") == ["tokattn.json", "tokenizer.json"]
    assert run("train", *SHAPE, *TRAIN, f"tokenizer={path}").table.status.tolist() == ["ok", "ok"]

    path.unlink()
    assert tokattn.embed_text("the mill", failed.folder).ids == trained.encode("the mill")
    loaded = ["model=hub", f"model.source={failed.folder}", "limits.memory_bytes=1", *TRAIN]
    data = [one.description["settings"]["data"] for one in (failed, run("train", *loaded, folder="more"))]
    assert data[0] == data[1]


def test_a_refused_run_leaves_nothing_behind(run, tmp_path):
    (tmp_path / "notes.txt").touch()
    for folder in ("new/run", "."):
        with pytest.raises(UserError, match="cannot hold the bytes"):
            run("bpe", "vocab_size=9", folder=folder)
    assert names(tmp_path) == ["notes.txt"]


def test_a_folder_that_cannot_be_made_gets_its_mend(tmp_path):
    (tmp_path / "file").touch()
    result = cli("+experiment=bpe", "hydra.run.dir=file/out", cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "set another hydra.run.dir" in result.stderr


def test_a_checkpoint_that_is_cut_short_is_refused(stored):
    path = stored / "checkpoints/2/_METADATA"
    path.write_bytes(path.read_bytes()[:99])
    with pytest.raises(UserError, match=r"is damaged .*: copy it again"):
        tokattn.load(stored)


def test_a_checkpoints_missing_setting_takes_no_default(stored):
    path = stored / "checkpoints/tokattn.json"
    contents = json.loads(path.read_text())
    del contents["model"]["position"]
    path.write_text(json.dumps(contents))
    with pytest.raises(UserError, match="lacks 'position'"):
        tokattn.load(stored)


def test_a_record_with_old_mac_line_ends_is_not_dropped_as_torn(stored):
    path = stored / record.RESULTS
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r"))
    with pytest.raises(UserError, match="line 1 of"):
        tokattn.read_results(stored)


@pytest.mark.slow
def test_with_no_hub_and_no_cache_a_run_fails_without_retrying(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        hub |= {"HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
        result = cli("+experiment=tokenizers", "tokenizers=gpt2", cwd=tmp_path, env=os.environ | hub)
    (line,) = result.stderr.strip().splitlines()
    assert result.returncode == 1
    assert "could not be downloaded" in line


def test_a_tokenizer_that_loads_on_a_resume_gives_the_next_its_gain(run, monkeypatch):
    available = {"bytes": tokattn.load_tokenizer("bytes")}
    monkeypatch.setattr(
        languages, "load_tokenizer", lambda name: available.get(name) or tokattn.load_tokenizer("no such")
    )
    assert run("tokenizers", "tokenizers=[gpt2,bytes]").table.gain_ratio.isna().all()
    available["gpt2"] = available["bytes"]
    table = run("tokenizers", "tokenizers=[gpt2,bytes]").table.query("tokenizer == 'bytes'")
    assert set(zip(table.gain_ratio, table.gain_over, strict=True)) == {(1, "gpt2")}


def test_a_last_step_that_diverges_is_an_error_and_is_not_saved(run):
    results = run("train", *SHAPE, *TRAIN, "train.steps=1", "train.learning_rate=1e6", "dtype=float16")
    assert results.table.status.tolist() == ["ok", "error"]
    assert "not finite by step 1" in results.table.reason[1]
    assert names(results.folder / "checkpoints") == ["tokattn.json"]


def test_a_float32_state_is_not_given_a_16_bit_caches_error(run):
    settings = [
        "model=micro",
        "limits.isolate=false",
        "context=8",
        "batch=1",
        "kv_heads=1",
        "attention=linear",
    ]
    settings += ["dtype=bfloat16", "cache_dtype=null", f"checkpoint={RECORDED / 'llama'}"]
    (row,) = run("kv_cache", *settings).rows
    assert (row["status"], row["cache_dtype"], row.get("checkpoint_max_error_logits")) == (
        "ok",
        "float32",
        None,
    )
