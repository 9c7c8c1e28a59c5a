"""The verdicts are fed made-up rows, in folders such as the experiments write."""

import json
import shutil

import pytest
from support import outside_data

import tokattn
from tokattn import configs
from tokattn.claims.claim import Claim
from tokattn.errors import Unreachable
from tokattn.experiments import claims as experiment
from tokattn.runner.axes import KEYS
from tokattn.tokens.text import SAMPLES

LENGTHS = [256, 1024, 4096, 16384]
OPUS, HAIKU = "claude-opus-4-7", "claude-haiku-4-5"
GAINS = {"en": 1.1, "zh": 1.4, "ja": 1.4, "ko": 1.7, "hi": 2.9}


def world(true):
    """Each folder's experiment, keys, rows and settings, where every claim is true or every one is false."""
    off, power = (1, 0) if true else (3, 0.8)
    full = {"attention": "full", "batch": 1}
    prices = {"output_usd": 5 * off, "cache_read_usd": 0.1 * off, "cache_write_usd": 1.25 * off}
    prices |= {"cache_write_1h_usd": 2 * off, "input_usd": 1}
    bill = {"trace": None, "tokenizer": "four_bytes", "prices": {}, "min_tokens": {}, "genai_prices": "0"}
    bill["price_list"] = [{"model": model, **prices} for model in (OPUS, HAIKU)]
    high, low = (0.8, 0.1) if true else (0.1, 0.8)
    bounds = {"prefill_compute_share": high, "prefill_bandwidth_share": low}
    bounds |= {"decode_bandwidth_share": high, "decode_compute_share": low}
    moved = [[0, 1, true, 1]] * 2
    return [
        ("memory_table", ["context"], [
            {"context": n, "scores_predicted_bytes": size * off, "heads": 40, "dtype": "bfloat16", "batch": 1,
             "kernel": "naive"} for n, size in [(1000, 50e6), (16000, 19e9), (100000, 1e12)]], {}),
        ("kv_cache", ["kv_heads"], [
            {"kv_heads": heads, "kv_predicted_bytes": 15e9 * off, "kv_measured_bytes": 3e8 * off, "batch": 1,
             "model": "octocoder", "context": 16000, "cache_dtype": "bfloat16"} for heads in (48, 1)], {}),
        ("context_sweep", ["context", "kernel"], [
            {**full, "context": n, "kernel": kernel, "attention_measured_bytes": n ** (2 - power),
             "attention_s": n ** (2 - power), "kv_measured_bytes": n ** (1 + power),
             "prefill_s": n * n + n * (4000 if true else 50)}
            for n in LENGTHS for kernel in ("naive", "blockwise")], {}),
        ("decoding", KEYS, [
            {**full, "context": n, "decoding": way, "decode_per_token_s": n ** (exponent + power),
             "decode_flops": n + 500, "decode_attention_flops": n}
            for n in LENGTHS for way, exponent in [("cached", 1), ("naive", 2)]], {}),
        ("prefill_decode", ["batch"], [
            {"batch": 1, "context": 256, "decoding": "cached", **bounds}], {}),
        ("serving", ["concurrency"], [
            {"concurrency": count, "context": 2048, "dtype": "bfloat16", "output_to_input_ratio": 5 * off}
            for count in (1, 64, 256)], {}),
        ("bill", ["line"], [{"line": 1, "cost_usd": 2}], bill | {"token_inflation": 1}),
        ("bill", ["line"], [{"line": 1, "cost_usd": 2.7 * off}], bill | {"token_inflation": 1.35}),
        ("prefix_cache", ["scenario"], [
            {**full, "scenario": "one_token", "changed_position": 1, "k_moved_shares": moved,
             "v_moved_shares": moved},
            {**full, "scenario": "timestamp_first", "cache_read_tokens": 16 * (not true)},
            {**full, "scenario": "timestamp_last", "cache_read_tokens": 64}], {}),
        ("embedding", ["token_id"], [
            {"token_id": token, "order_change": {"no positions and no mask": power,
             "no positions but a causal mask": power}} for token in (1, 2)], {}),
        ("tokenizers", ["language", "tokenizer"], [
            {"language": language, "tokenizer": name, "lines": 9, "tokens": tokens,
             "english_ratio": (11 if language == "my" else 5) / off}
            for language, gain in (GAINS | {"bn": 1, "my": 1}).items()
            for name, tokens in [("cl100k_base", 100 * gain * off), ("o200k_base", 100)]],
         {"corpus": "news", "corpus_sha256": {"en": "0"}}),
        ("context_quality", ["context", "depth_share"], [
            {**full, "test": "fact", "model": "m", "context": n, "depth_share": 0.5, "trials": 9,
             "model_limit_tokens": 1024, "recall_share": share}
            for n, share in [(128, 1), (1024, 0.5 if true else 1)]], {}),
    ]  # fmt: skip


def stored(root, folders):
    for index, (name, keys, rows, settings) in enumerate(folders):
        (folder := root / f"{index}: {name}").mkdir()
        settings = settings | {
            "_target_": configs.read("experiment", name.replace("serving", "estimate"))["_target_"]
        }
        description = {"experiment": name, "keys": keys, "settings": settings, "environment": {}}
        (folder / "run.json").write_text(json.dumps({"format_version": 1, **description}))
        lines = [json.dumps({"format_version": 1, "status": "ok", **row}) + "\n" for row in rows]
        (folder / "results.jsonl").write_text("".join(lines))
    return f"folders={[str(path) for path in sorted(root.glob('*: *'))]}"


@pytest.fixture
def nothing_runs(monkeypatch):
    def refuse(name, overrides):
        raise Unreachable(f"{name} cannot run here")

    monkeypatch.setattr(experiment, "run_experiment", refuse)


@pytest.mark.parametrize(("true", "verdict"), [(True, "holds"), (False, "differs")])
def test_every_verdict_turns_with_the_data(run, tmp_path, nothing_runs, true, verdict):
    results = run("claims", stored(tmp_path, world(true)))
    verdicts = results.table.set_index("name").verdict
    assert verdicts.pop("new_tokenizer") == "not_measurable"
    assert verdicts[verdicts != verdict].to_dict() == {}
    assert not results.failed
    assert (
        '<a href="../0%3A%20memory_table/memory_table.png">' in (results.folder / "report.html").read_text()
    )


def test_rows_that_cannot_settle_a_claim_are_not_used(run, tmp_path, nothing_runs):
    folders = world(True)
    for row in folders[0][2]:
        row["heads"] = 32
    folders[-1][2][-1]["context"] = 512  # nowhere near the limit
    table = run(
        "claims", stored(tmp_path, [folders[0], folders[-1]]), "only=[memory_table,context_quality]"
    ).table
    assert table.verdict.tolist() == ["not_measurable"] * 4
    assert table.ours.isna().all()
    assert table.reason[0] == "memory_table cannot run here"


@pytest.mark.parametrize(
    ("name", "index", "change"),
    [
        ("naive_step", 3, lambda row: {"decode_flops": 3 * row["context"]}),
        (
            "naive_step",
            3,
            lambda row: {"decode_per_token_s": row["context"] ** 1.5 * (1 + (row["context"] == 4096))},
        ),
        ("decode_bound", 4, lambda row: {"decode_bandwidth_share": 0.02, "decode_compute_share": 0.001}),
    ],
    ids=["attention is a minor part", "the fit is too loose", "no ceiling is near"],
)
def test_weak_evidence_settles_nothing(request, run, tmp_path, nothing_runs, name, index, change):
    folder = world(True)[index]
    for row in folder[2]:
        row |= change(row)
    table = run("claims", stored(tmp_path, [folder]), f"only={folder[0]}").table
    has_interval = request.node.callspec.id == "the fit is too loose"
    assert table.set_index("name").verdict[name] == ("inconclusive" if has_interval else "not_measurable")


@pytest.mark.slow
def test_real_runs_are_judged_linked_and_reused(run, monkeypatch, tmp_path):
    (tmp_path / "Smith, J").mkdir()
    monkeypatch.chdir(tmp_path / "Smith, J")
    quick = "runs.memory_table=memory_table limits.isolate=false max_measured_flops=0 kernel=naive"
    only = "only=[memory_table,bill,inflated_bill,embedding]"
    first = tokattn.run_experiment("claims", [only, quick, "hydra.run.dir=first"])
    table = first.table.set_index("name")
    assert (table.ours["scores_1k"], table.ours["new_tokenizer_bill"]) == pytest.approx((80e6, 1.35), 0.01)
    assert list(table.index[table.verdict != "holds"]) == ["scores_1k", "order_causal"]
    assert table.verdict["scores_1k"] == "differs"
    assert all((first.folder / figure).is_file() for figure in table.figure)
    monkeypatch.delattr(experiment, "run_experiment")
    again = run("claims", only, "folders=first", folder="again")
    assert again.table.ours.tolist() == table.ours.tolist()
    assert all((again.folder / figure).is_file() for figure in again.table.figure)


def test_languages_are_never_judged_on_the_built_in_sample(run, tmp_path):
    copy = shutil.copytree(SAMPLES / "parallel", tmp_path / "copy")
    for index, corpus in enumerate(["null", "sample", copy]):
        table = run("claims", "only=tokenizers", f"corpus={corpus}", folder=str(index)).table
        assert set(table.verdict) == {"not_measurable"}
        assert table.reason.str.contains("corpus=ntrex").all()


def test_languages_are_judged_on_public_text(run, tmp_path, monkeypatch):
    monkeypatch.setenv(
        "TIKTOKEN_CACHE_DIR", str(shutil.copytree(outside_data("tiktoken"), tmp_path / "cache"))
    )
    table = run("claims", "only=tokenizers", f"corpus={outside_data('parallel/ntrex')}").table.set_index(
        "name"
    )
    assert table.ours[["cl100k_hi", "cl100k_bn"]].round(1).tolist() == [5.0, 5.8]
    assert table.verdict[["o200k_en", "o200k_hi", "cl100k_my"]].tolist() == [
        "differs",
        "holds",
        "not_measurable",
    ]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("only=[speed]", "unknown run 'speed'"),
        ("corpus=nowhere", "is not a folder"),
        ("folders=[nowhere]", "not a run's folder"),
        ("claims.scores_1k.tolerance=-1", "tolerance of 0 or more"),
    ],
)
def test_bad_settings_are_refused_before_any_run(run, tmp_path, override, message):
    with pytest.raises(tokattn.UserError, match=message):
        run("claims", override)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("test", "low", "high", "verdict"),
    [
        ("near", 4.5, 5.5, "holds"),
        ("near", 4.5, 6.5, "inconclusive"),
        ("near", 1, 9, "inconclusive"),
        ("near", 6.5, 9, "differs"),
        ("over", 6.5, 9, "holds"),
        ("over", 5.5, 9, "inconclusive"),
        ("under", 4.5, 9, "differs"),
    ],
)
def test_a_verdict_needs_its_whole_interval(test, low, high, verdict):
    claim = Claim("it", "said", published=5, unit="ratio", tolerance=1, test=test)
    assert claim.verdict((low + high) / 2, low, high) == verdict
