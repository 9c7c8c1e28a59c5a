import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import IN_PROCESS

import tokattn
from tokattn.errors import Failure
from tokattn.experiments import context_sweep
from tokattn.measure import capacity
from tokattn.measure.quantities import Timing, flattened
from tokattn.report import summary


def timing(rounds):
    return Timing(tuple(rounds), tuple(rounds))


@pytest.mark.parametrize(("bursts", "widest"), [(0, 1.12), (0.1, 1.2)])
def test_error_bars_hold_another_runs_median(bursts, widest):
    random = np.random.default_rng(0)

    def one_run():
        return timing(random.lognormal(0, 0.05, 6) * np.where(random.random(6) < bursts, 1.5, 1)).interval

    pairs = [(one_run(), one_run()) for _ in range(2000)]
    assert np.mean([ours.low <= other.middle <= ours.high for ours, other in pairs]) > 0.9
    assert np.median([ours.high / ours.middle for ours, _ in pairs]) < widest


@given(st.lists(st.floats(1e-6, 1e3), min_size=2, max_size=2))
def test_two_rounds_never_give_bars_that_are_orders_of_magnitude_wide(rounds):
    middle, low, high = timing(rounds).interval
    assert middle / 5 <= low <= middle <= high <= 5 * middle


def test_bars_come_from_samples_alone_unless_the_user_allows_for_drift():
    steady = {"t": timing([2, 2, 2])}
    assert (flattened(steady)["t_low_s"], flattened(steady)["t_high_s"]) == (2, 2)
    assert flattened(steady, drift=0.1)["t_high_s"] == pytest.approx(2.2)


def test_what_slows_a_whole_round_leaves_a_ratio_alone():
    assert timing([2, 6, 3]).over(timing([1, 3, 1.5]), in_turns=True) == (2, 2, 2)


@pytest.fixture
def scripted(monkeypatch):
    """Points whose times follow a script, with None for a failure. Gives the order in which they ran."""
    times, order = {8: [1, 1, 1], 16: [2, 4, 3], 32: [5, None, 5]}, []

    def measure(point, bench):
        order.append(point.context)
        if order.count("stop") and len(order) == 5:
            raise KeyboardInterrupt
        if (seconds := times[point.context][bench.round]) is None:
            raise Failure("oom", "no room")
        for name, sample in [("prefill", seconds), ("decode_per_token", 1)]:
            yield {name: bench.earlier.get(name, Timing()).with_round([sample])}

    scripted = dataclasses.replace(context_sweep.EXPERIMENT, measure=measure)
    monkeypatch.setattr(context_sweep, "EXPERIMENT", scripted)
    monkeypatch.setattr("tokattn.runner.rounds.GROUP_POINTS", 2)
    return order


SWEEP = [*IN_PROCESS, "sweep.context=[8,16,32]", "kernel=naive", "timing.rounds=3"]


def test_points_take_turns_and_each_keeps_one_line(run, scripted):
    results = run("context_sweep", *SWEEP)
    assert scripted == [8, 16, 8, 16, 8, 16, 32, 32]
    steady, drifting, failed = map(json.loads, (results.folder / "results.jsonl").read_text().splitlines())
    assert (steady["prefill_low_s"], steady["prefill_high_s"]) == (1, 1)
    assert (drifting["prefill_s"], drifting["prefill_rounds_s"]) == (3, [2, 4, 3])
    assert (failed["status"], failed["rounds"], failed["reason"]) == ("ok", 1, "round 2 failed: no room")
    assert results.table.noisy.fillna("").tolist() == ["", "prefill", ""]
    assert results.report.tables[1].cells()[1][1][-1] == "prefill"
    assert "1 rows were timed in one round" in " ".join(results.report.findings)


def test_a_stopped_run_keeps_its_rounds_and_a_resume_takes_the_rest(run, scripted, tmp_path):
    scripted.append("stop")
    with pytest.raises(KeyboardInterrupt):
        run("context_sweep", *SWEEP)
    assert [row["rounds"] for row in tokattn.read_results(tmp_path / "run").rows] == [2, 1]
    scripted.clear()
    results = run("context_sweep", *SWEEP)
    assert scripted == [16, 8, 16, 32, 32]
    assert results.table.prefill_rounds_s.tolist() == [[1, 1, 1], [2, 4, 3], [5]]
    assert results.rows == tokattn.read_results(results.folder).rows


def test_rows_that_are_compared_take_turns_in_a_sweep_of_several_groups(run, scripted):
    settings = [*IN_PROCESS, "sweep.context=[8,16]", "sweep.attention=[full,sliding]", "timing.rounds=2"]
    table = run("context_sweep", *settings, "kernel=naive").table
    assert scripted == [8] * 4 + [16] * 4
    assert table.groupby("context").timing_group.nunique().tolist() == [1, 1]
    same, other = (summary.ratio("prefill_s", table.iloc[2], table.iloc[index]) for index in (3, 0))
    assert same == (1, 1, 1)
    assert (other.low, other.high) == (table.prefill_low_s[2], table.prefill_high_s[2])


@pytest.mark.capacity
def test_a_search_that_fails_costs_only_its_column_and_is_made_once(run, scripted, monkeypatch):
    tried = []
    monkeypatch.setattr(capacity, "longest_context", lambda point, bench: tried.append(point) or 1 / 0)
    results = run("context_sweep", *SWEEP)
    assert (len(tried), set(results.table.status)) == (1, {"ok"})
    assert results.table.longest_context_tokens.isna().all()
    assert "left out: ZeroDivisionError" in " ".join(results.report.findings)


def test_a_row_that_is_mended_keeps_its_place(run, monkeypatch):
    def measure(point, bench):
        bench.require_room(point.context)
        for name in ("prefill", "decode_per_token"):
            yield {name: bench.earlier.get(name, Timing()).with_round([1])}

    monkeypatch.setattr(
        context_sweep, "EXPERIMENT", dataclasses.replace(context_sweep.EXPERIMENT, measure=measure)
    )
    run("context_sweep", *SWEEP, "limits.memory_bytes=20")
    folder = run("context_sweep", *SWEEP).folder
    assert tokattn.read_results(folder).table.context.tolist() == [8, 16, 32]
