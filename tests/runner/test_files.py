"""A run touches only the files that it wrote itself."""

import os
import warnings

import pytest

import tokattn
from tokattn.report.outputs import WRITTEN

TABLE = ["model=tiny", "kernel=naive", "context=8", "limits.isolate=false"]


@pytest.mark.slow
def test_a_users_files_are_neither_overwritten_nor_deleted(run, tmp_path):
    names = [
        "memory_table.tex",
        "memory_table.png",
        "not_measured.txt",
        "not_measured.md",
        "worker.log",
        ".lock",
    ]
    for name in names:
        (tmp_path / name).write_text("mine")
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"memory_table\.(tex|png) in .* is yours"):
            run("memory_table", *TABLE[:-1], folder=".")
    assert {(tmp_path / name).read_text() for name in names} == {"mine"}
    ours = {path.name for path in tmp_path.glob("tokattn-*")}
    assert ours == {"tokattn-memory_table.tex", "tokattn-memory_table.png", "tokattn-worker.log"}


@pytest.mark.parametrize("listed", [True, False], ids=["this release", "an earlier release"])
@pytest.mark.slow
def test_a_redraw_replaces_its_own_files_and_keeps_an_edited_one(run, listed):
    folder = run("memory_table", *TABLE).folder
    if not listed:
        (folder / WRITTEN).unlink()
    edited = folder / "memory_table.tex"
    edited.write_text("% tuned for the paper")
    os.utime(edited, (edited.stat().st_mtime + 0.1,) * 2)
    with pytest.warns(UserWarning, match="memory_table.tex"):
        run("compare", f"folders={folder}", folder="redraw")
    assert edited.read_text() == "% tuned for the paper"
    assert [path.name for path in folder.glob("tokattn-*")] == ["tokattn-memory_table.tex"]


def test_a_resume_that_mends_its_rows_removes_its_own_list_of_them(run):
    folder = run("memory_table", *TABLE, "limits.memory_bytes=1").folder
    assert (folder / "not_measured.md").exists()
    with warnings.catch_warnings(action="error", category=UserWarning):
        run("memory_table", *TABLE)
    assert not list(folder.glob("*not_measured*"))


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("bpe", "run.json"),
        ("bpe", "results.csv"),
        ("bpe", "tokenizer.json"),
        ("train", "checkpoints/tokattn.json"),
    ],
)
def test_a_file_that_cannot_go_under_another_name_stops_the_run(run, tmp_path, name, path):
    (tmp_path / path).parent.mkdir(exist_ok=True)
    (tmp_path / path).write_text("{}")
    with pytest.raises(tokattn.UserError, match=r"set another hydra.run.dir"):
        run(name, folder=".")
    assert [(found, found.read_text()) for found in tmp_path.rglob("*.*")] == [(tmp_path / path, "{}")]
