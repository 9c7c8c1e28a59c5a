import json

import pytest

import tokattn


def write_trace(path, words, **fields):
    request = {"model": "gpt-5.5", "messages": [{"role": "user", "content": words * 1000}]}
    path.write_text("\n".join(json.dumps({"time": time, "request": request, **fields}) for time in (0, 1)))
    return path


def test_the_generated_conversation_shows_each_miss_and_resumes(run):
    results = run("bill")
    missed = results.table.dropna(subset="miss")
    assert dict(zip(missed.line, missed.miss, strict=True)) == {
        1: "first",
        12: "expired",
        18: "changed",
        24: "changed",
        29: "out_of_reach",
        33: "expired",
        40: "too_short",
    }
    assert results.table.better_breakpoints_usd.sum() < results.table.cost_usd.sum()
    worst = missed[missed.miss == "expired"]
    assert (
        f"“expired”: 2 of 40 requests, which cost ${worst.cost_usd.sum():.3g}" in results.report.findings[1]
    )
    assert "line 12: unused for" in results.report.findings[1]
    record = results.folder / "results.jsonl"
    whole = record.read_text()
    record.write_text("".join(whole.splitlines(keepends=True)[:20]))
    assert run("bill").table.cost_usd.tolist() == results.table.cost_usd.tolist()


def test_an_inflated_replay_is_not_set_against_the_log(run, tmp_path):
    path = write_trace(
        tmp_path / "trace.jsonl", "words ", usage={"prompt_tokens": 2000, "completion_tokens": 0}
    )
    results = run("bill", f"trace={path}", "token_inflation=1.5", "other_model=null")
    assert results.table.cost_usd.sum() == pytest.approx(0.02)
    assert results.table.no_cache_usd.sum() == pytest.approx(0.03)
    assert "no caching" not in results.report.findings[0]


def test_a_changed_trace_is_refused(run, tmp_path):
    path = write_trace(tmp_path / "private-name.jsonl", "secret-prompt ")
    settings = [f"trace={path}", "tokenizer=four_bytes", "+prices={gpt-5.5:{input:4}}"]
    results = run("bill", *settings)
    assert results.table.cost_usd.tolist() == pytest.approx([3500 * 4e-6, 44 * 4e-6 + 3456 * 0.5e-6])
    assert any("Not counted" in finding and "output in 2" in finding for finding in results.report.findings)
    write_trace(path, "something else ")
    with pytest.raises(tokattn.UserError, match="trace_digest"):
        run("bill", *settings)
