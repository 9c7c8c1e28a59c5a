"""Most folders here are written directly, so that their numbers are known and nothing is measured."""

import json

import pytest
from matplotlib.figure import Figure
from support import IN_PROCESS, cli, wandb_bytes

import tokattn

AXES = {
    "context": 128,
    "kernel": "blockwise",
    "seed": 0,
    "d_model": 256,
    "kv_heads": 4,
    "position": "rope",
    "dtype": "float32",
    "attention": "full",
    "window": None,
    "cache_dtype": "float32",
    "decoding": "cached",
    "batch": 1,
}
KV = "quantities=kv_predicted_bytes"


@pytest.fixture(autouse=True)
def quick_figures(monkeypatch):
    """Rendering would be most of the time. The test of the command line renders."""
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)


def store(folder, description, rows):
    folder.mkdir(parents=True)
    common = {"format_version": 1, "about": "", "commit": "abc", "environment": {}, "notes": {}}
    (folder / "run.json").write_text(json.dumps(common | description))
    lines = [json.dumps({"format_version": 1, "status": "ok"} | row) + "\n" for row in rows]
    (folder / "results.jsonl").write_text("".join(lines))
    return folder


@pytest.fixture
def write(tmp_path):
    """Writes a sweep's folder. A row gives only what differs from `AXES`."""

    def write(name, rows, settings=None, own_keys=(), **description):
        description |= {"experiment": "sweep", "keys": [*AXES, *own_keys], "settings": settings or {}}
        return store(tmp_path / name, description, [AXES | row for row in rows])

    return write


@pytest.fixture
def estimate(run):
    def estimate(name, *settings):
        model = [] if any(word.startswith("model=") for word in settings) else ["model=tiny"]
        return run("estimate", *model, *settings, folder=name).folder

    return estimate


@pytest.fixture
def compare(run):
    def compare(folders, *settings):
        return run("compare", f"folders={[str(folder) for folder in folders]}", *settings, folder="compared")

    return compare


def size(value, **axes):
    return {"kv_measured_bytes": value, **axes}


def timed(median, error=0.1, **axes):
    low, high = median * (1 - error), median * (1 + error)
    bars = {"prefill_low_s": low, "prefill_high_s": high, "prefill_samples_s": [low, median, high]}
    return {"prefill_s": median, "prefill_rounds_s": [low, high], **bars, **axes}


def losses(by_step, **axes):
    return [{"step": step, "held_out_loss_nats": loss, **axes} for step, loss in by_step.items()]


def ratios(results):
    paired = results.table.dropna(subset="to_baseline_ratio")
    return dict(zip(paired.point, paired.to_baseline_ratio, strict=True))


def finding(results, words):
    (found,) = [text for text in results.report.findings if words in text]
    return found


def labels(results):
    return list(results.description["notes"]["labels"].values())


# Pairing


def test_a_window_that_touches_one_series_pairs_and_is_not_hidden(estimate, compare):
    sweep = ["sweep.attention=[full,sliding]", "sweep.context=[1024,4096]"]
    results = compare([estimate(str(window), *sweep, f"window={window}") for window in (128, 512)], KV)
    assert results.table.to_baseline_ratio.tolist() == [1, 1, 4, 4]
    assert results.table.changed.dropna().tolist() == ["window 128 to 512"] * 2
    assert "4.00×" in finding(results, "attention sliding")
    assert "the same" in finding(results, "attention full")


@pytest.mark.parametrize(
    ("sweep", "first", "second"),
    [
        ("sweep.attention=[full,linear]", "cache_dtype=float32", "cache_dtype=int8"),
        ("sweep.attention=[full,linear]", "kernel=naive", "kernel=blockwise"),
        ("sweep.attention=[full,latent]", "kv_heads=4", "kv_heads=1"),
        ("sweep.attention=[full,latent]", *(f"attention_settings.latent.kv_rank={n}" for n in (32, 64))),
        ("sweep.attention=[full,sliding,sinks]", "window=16", "window=32"),
        ("sweep.d_model=[128,256]", "kv_heads=2", "kv_heads=1"),
        ("sweep.dtype=[float32,bfloat16]", "cache_dtype=float16", "cache_dtype=int8"),
        ("sweep.batch=[1,2]", "attention=full", "attention=sliding"),
        ("sweep.batch=[1,2]", "model=tiny", "model=small"),
        ("sweep.batch=[1,2]", "model.layers=2", "model.layers=4"),
        ("sweep.batch=[1,2]", "dtype=float32", "dtype=bfloat16"),
    ],
)
def test_every_row_pairs_and_the_label_is_the_setting(estimate, compare, sweep, first, second):
    folders = [estimate(name, sweep, "context=1024", one) for name, one in [("a", first), ("b", second)]]
    results = compare(folders, "quantities=peak_predicted_bytes")
    before, after = (tokattn.read_results(folder).table.peak_predicted_bytes for folder in folders)
    assert results.table.to_baseline_ratio.tolist() == pytest.approx((after / before).tolist())
    assert labels(results) == [first, second]
    assert set(results.table.label) == {second}
    assert set(results.table.folder) == {"b"}


def test_a_kernel_that_follows_the_context_does_not_part_rows(write, compare):
    first = write("a", [size(1, context=8, kernel="naive"), size(1, context=16, kernel="xla")])
    second = write("b", [size(2, context=8, kernel="cudnn"), size(3, context=16, kernel="cudnn")])
    assert ratios(compare([first, second])) == {"context 8": 2, "context 16": 3}


def test_swept_values_pair_only_with_their_equals_and_the_rest_are_counted(write, compare):
    def rows(*windows):
        return [size(1), *(size(window, attention="sliding", window=window) for window in windows)]

    results = compare([write("a", rows(16, 32, 48)), write("b", rows(16, 64))])
    assert list(ratios(results).values()) == [1, 1]
    assert "1 of 5" in finding(results, "no partner in the baseline")
    assert "2 of 5" in finding(results, "no partner in this folder")


def test_an_axis_that_did_not_apply_pairs_with_each_value(write, compare):
    first = write("a", [size(2, kernel="naive"), size(4, kernel="xla")])
    second = write("b", [size(8, attention="linear", kernel="own")])
    expected = {"context 128, kernel naive": 4, "context 128, kernel xla": 2}
    assert ratios(compare([first, second])) == expected


def test_runs_of_one_context_each_are_compared_across_it(estimate, compare):
    results = compare([estimate(str(n), f"context={n}") for n in (128, 256)], KV)
    assert results.table[["label", "to_baseline_ratio"]].values.tolist() == [["context=256", 2]]


def test_a_run_whose_rows_all_failed_is_said_to_have(write, compare):
    results = compare([write("a", [timed(1)]), write("b", [{"status": "oom"}]), write("c", [timed(2)])])
    assert results.table.status.tolist() == ["skipped", "ok"]
    assert "1 of 1" in finding(results, "oom in this folder")


def test_a_baseline_of_zero_keeps_both_values(write, compare):
    results = compare([write("a", [{"recall_share": 0.0}]), write("b", [{"recall_share": 0.5}])])
    assert results.table[["value", "baseline"]].values.tolist() == [[0.5, 0]]
    assert finding(results, "the baseline is 0")


# Findings


def test_unchanged_points_do_not_hide_a_changed_one(write, compare):
    first = write("a", [size(100, context=n) for n in (1, 2, 3)])
    second = write("b", [size(100, context=1), size(100, context=2), size(400, context=3)])
    text = finding(compare([first, second]), "kv_measured_bytes")
    assert "1.00× to 4.00×" in text
    assert "context 3: 400 B against 100 B" in text


@pytest.mark.parametrize(("value", "shown"), [(100_100, "1.001×"), (200, "0.002×")])
def test_a_ratio_is_not_rounded_to_one_or_to_zero(write, compare, value, shown):
    assert finding(compare([write("a", [size(100_000)]), write("b", [size(value)])]), shown)


def test_a_ratio_carries_both_spreads(write, compare):
    table = compare([write("a", [timed(3, 1 / 3)]), write("b", [timed(9, 1 / 9)])]).table
    assert table.loc[0, ["low_ratio", "to_baseline_ratio", "high_ratio"]].tolist() == pytest.approx([2, 3, 5])


def test_only_a_difference_beyond_the_error_bars_is_faster_or_slower(write, compare):
    names = ("full", "sliding", "sinks")
    first = write("a", [timed(1, attention=name) for name in names])
    second = write("b", [timed(t, attention=name) for t, name in zip((1.15, 0.5, 2), names, strict=True)])
    results = compare([first, second])
    unclear = finding(results, "attention full")
    assert "within the error bars" in unclear
    assert "0.94× to 1.41×" in unclear
    assert not any(words in unclear for words in ("faster", "slower", "1.15"))
    assert "faster" in finding(results, "attention sliding")
    assert "slower" in finding(results, "attention sinks")


def test_a_series_counts_its_clear_points_apart(write, compare):
    first = write("a", [timed(1, context=n) for n in (1, 2, 3)])
    second = write("b", [timed(time, context=n) for n, time in [(1, 0.9), (2, 1.1), (3, 2)]])
    text = finding(compare([first, second]), "prefill_s")
    assert "slower at 1 of 3 points (2.00×" in text
    assert "within the error bars at 2" in text
    assert "faster" not in text


def test_a_single_sample_settles_nothing(write, compare):
    text = finding(compare([write("a", [timed(1, 0)]), write("b", [timed(2, 0)])]), "prefill_s")
    assert "no error bars" in text
    assert "slower" not in text


def test_times_of_one_round_carry_a_warning(write, compare):
    once = timed(2) | {"prefill_rounds_s": [2]}
    assert finding(compare([write("a", [timed(1)]), write("b", [once])]), "one round")


# Losses


def test_training_runs_are_compared_at_their_ends(write, compare):
    first = write("a", losses({0: 6, 100: 3, 200: 2}), {"train": {"steps": 200}}, ["step"])
    second = write("b", losses({0: 6, 100: 3, 200: 2, 300: 1}), {"train": {"steps": 300}}, ["step"])
    results = compare([first, second])
    shown = results.table[["label", "changed", "value", "baseline"]].values.tolist()
    assert shown == [["train.steps=300", "step 200 to 300", 1, 2]]
    assert "1.000 against 2.000" in finding(results, "held_out_loss_nats")


def test_a_stopped_training_run_has_no_final_loss(write, compare):
    settings = {"train": {"steps": 200}}
    first = write("a", losses({0: 6, 200: 2}) + losses({0: 6, 200: 2}, seed=1), settings, ["step"])
    second = write("b", losses({0: 6, 200: 1}) + losses({0: 6}, seed=1), settings, ["step"])
    results = compare([first, second])
    assert list(ratios(results).values()) == [0.5]
    assert finding(results, "stopped at step 0 of 200")


def test_losses_on_other_data_carry_a_warning(write, compare):
    folders = [write(name, losses({1: 2}), {"data": name}, ["step"]) for name in "ab"]
    assert finding(compare(folders), "different data")


def test_recall_is_averaged_over_seeds(write, compare):
    first = write("a", [{"recall_share": share, "seed": seed} for seed, share in enumerate([0.2, 0.4])])
    second = write("b", [{"recall_share": share, "seed": seed} for seed, share in enumerate([0.8, 0.4])])
    assert "60% against 30%" in finding(compare([first, second]), "2 seeds")


@pytest.mark.slow
def test_real_training_runs_give_their_final_losses(run, compare):
    model = [word for word in IN_PROCESS if not word.startswith(("timing", "model.vocab"))]
    settings = [*model, "model.layers=1", "batch=2", "context=32", "train.eval_batches=1"]
    runs = [run("train", *settings, f"train.steps={steps}", folder=str(steps)) for steps in (1, 2)]
    table = compare([results.folder for results in runs]).table
    finals = [results.table.held_out_loss_nats.iloc[-1] for results in runs]
    assert table[["label", "baseline", "value"]].values.tolist() == [["train.steps=2", *finals]]


# Folders and labels


@pytest.mark.slow
def test_a_multirun_is_compared_by_its_parent_folder(tmp_path):
    sweep = ["+experiment=estimate", "model=tiny", "sweep.attention=[full,sliding]", "context=1024"]
    assert cli("-m", *sweep, "window=128,512", "hydra.sweep.dir=jobs", cwd=tmp_path).returncode == 0
    result = cli("+experiment=compare", "folders=jobs", "hydra.run.dir=jobs/compared", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    results = tokattn.read_results(tmp_path / "jobs/compared")
    cache = results.table[results.table.quantity == "kv_predicted_bytes"]
    assert cache[["folder", "label", "to_baseline_ratio"]].values.tolist() == [
        ["1", "window=512", 1],
        ["1", "window=512", 4],
    ]
    assert (results.folder / "compare.png").stat().st_size


def test_jobs_come_in_the_order_of_their_numbers(tmp_path, write, compare):
    for job in range(11):
        write(f"jobs/{job}", [size(job + 1)])
    assert compare([tmp_path / "jobs"]).table.to_baseline_ratio.tolist() == list(range(2, 12))


def test_a_label_holds_every_setting_that_differs(estimate, compare):
    first = estimate("a", "attention=sliding", "context=64", "window=8", "batch=1")
    second = estimate("b", "attention=sliding", "context=64", "window=16", "batch=2")
    assert labels(compare([first, second])) == ["batch=1, window=8", "batch=2, window=16"]


def test_a_setting_that_one_run_left_alone_is_labelled(estimate, compare):
    common, rank = ["sweep.attention=[full,latent]", "context=64"], "attention_settings.latent.kv_rank"
    results = compare([estimate("a", *common), estimate("b", *common, f"{rank}=64")])
    assert labels(results) == [f"{rank}=default", f"{rank}=64"]


def test_runs_that_nothing_tells_apart_go_by_their_folders(write, compare):
    assert labels(compare([write(name, [size(1)]) for name in "ab"])) == ["a", "b"]


def test_circumstances_that_the_labels_leave_out_are_said(write, compare):
    first = write("a", [size(1)], {"new_tokens": 1}, commit="abc")
    second = write("b", [size(1)], {"new_tokens": 2}, commit="def")
    results = compare([first, second])
    assert labels(results) == ["new_tokens=1", "new_tokens=2"]
    assert "commit" in finding(results, "also differ")


@pytest.mark.parametrize("order", [1, -1])
def test_folders_of_release_0_1_pair_with_later_ones(write, compare, order):
    full = [timed(1, kv_heads=heads) for heads in (1, 2)]
    old = write(
        "old",
        [*full, *(timed(1, attention="latent", kv_heads=heads) for heads in (1, 2))],
        {"_target_": "tokattn.experiments.variants.Variants", "timing": {"drift": None}, "new_tokens": 1},
    )
    blank = {"attention": "latent", "kv_heads": None, "position": None, "cache_dtype": None}
    new = write(
        "new",
        [row | {"threads": 1} for row in [*full, timed(9, **blank), timed(1, **blank)]],
        {"_target_": "tokattn.experiments.variants.EXPERIMENT", "timing": {"threads": 1}, "new_tokens": 2},
        digest="0123",
    )
    results = compare([old, new][::order])
    assert results.table.to_baseline_ratio.tolist() == [1] * 4
    assert results.table.changed.isna().all()
    assert labels(results) == ["new_tokens=1", "new_tokens=2"][::order]
    assert "threads" in finding(results, "also differ")


def test_a_comparison_stored_by_release_0_1_is_redrawn(tmp_path, compare):
    description = {
        "experiment": "compare",
        "keys": ["quantity", "point", "folder"],
        "settings": {"_target_": "tokattn.experiments.compare.Compare", "folders": ["a", "b"]},
        "notes": {"folders": {"a": {"commit": "abc"}, "b": {"commit": "def"}}},
    }
    place = {"quantity": "kv_measured_bytes", "folder": "b"}
    rows = [
        place | {"point": "attention full", "value": 4, "baseline": 2, "to_baseline_ratio": 2.0},
        place | {"point": "attention sliding", "status": "skipped", "reason": "not in both folders"},
    ]
    stored = store(tmp_path / "stored", description, rows)
    compare([stored])
    page = (stored / "report.html").read_text()
    assert "2.00×" in page
    assert "1 of 2" in page


def test_measured_rows_pair_and_one_folder_is_redrawn(run):
    settings = ["model=tiny", "sweep.context=[1024,2048]", "limits.isolate=false", "max_measured_flops=0"]
    first, second = (
        run("memory_table", *settings, f"kernel={name}", folder=name) for name in ("naive", "blockwise")
    )
    results = run("compare", f"folders=[{first.folder},{second.folder}]")
    expected = second.table.attention_compiled_bytes / first.table.attention_compiled_bytes
    assert results.table.to_baseline_ratio.tolist() == pytest.approx(expected.tolist())
    assert results.report.tables[0].cells() == (["folder", "kernel"], [["naive", "naive"], ["blockwise"] * 2])
    (first.folder / "memory_table.png").unlink()
    run("compare", f"folders={first.folder}", folder="again")
    assert (first.folder / "memory_table.png").exists()


def test_users_text_stays_text_and_never_goes_to_wandb(tmp_path, write):
    write("secret_a", [size(1), size(1, context=2)], {"note": "=secret<b>$x^$"})
    write("secret_b", [size(2)], {"note": "secret<i>$y_$"})
    folders = "folders=[secret_a,secret_b]"
    result = cli("+experiment=compare", folders, "wandb.mode=offline", "hydra.run.dir=out", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    page, sent = (tmp_path / "out/report.html").read_text(), wandb_bytes(tmp_path / "out")
    assert "secret&lt;i&gt;" in page
    assert "<i>" not in page
    assert b"to_baseline_ratio" in sent
    assert b"secret" not in sent


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [
        ([], [], "needs folders="),
        (["nowhere"], [], "not a run's folder"),
        (["a", "empty"], [], "empty holds no rows"),
        (["a", "far"], [], "far shares no point"),
        (["a", "lines"], [], "only one has the column line"),
        (["a", "compared"], [], "is being compared"),
        (["a", "b"], ["quantities=[speed]"], "speed is not.*kv_measured_bytes"),
        (["a", "b"], ["quantities=[]"], "set quantities="),
    ],
)
def test_bad_input_gets_its_cause(tmp_path, write, compare, names, settings, message):
    for name, contexts in {"a": [1, 2], "b": [1, 2], "far": [3, 4], "empty": []}.items():
        write(name, [size(1, context=n) for n in contexts])
    write("lines", [size(1, line=n) for n in (1, 2)], own_keys=["line"])
    with pytest.raises(tokattn.UserError, match=message):
        compare([tmp_path / name for name in names], *settings)
