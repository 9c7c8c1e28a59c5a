import json

import numpy as np
import pytest
from support import IN_PROCESS

import tokattn
from tokattn.experiments.context_sweep import ContextSweep
from tokattn.measure import timing
from tokattn.measure.worker import Failure
from tokattn.report.record import Record


def test_the_interval_holds_another_runs_median_when_the_machine_drifts():
    random = np.random.default_rng(0)

    def one_run(count):
        drift = random.lognormal(0, 0.1, count)
        return timing.pooled("t", [[level] for level in drift])  # one sample a round, as a slow call gets

    def covered(count):
        pairs = [(one_run(count), one_run(count)) for _ in range(1000)]
        return np.mean([ours["t_low_s"] <= other["t_s"] <= ours["t_high_s"] for ours, other in pairs])

    assert covered(1) < 0.2
    assert covered(4) > 0.92


@pytest.fixture
def scripted(monkeypatch):
    """Points whose times follow a script, with None for a failure. Gives the order in which they ran."""
    times, order = {8: [1, 1, 1], 16: [2, 4, 3], 32: [5, None, 5]}, []

    def measure(point, conditions):
        seconds = times[point.context][order.count(point.context)]
        order.append(point.context)
        if seconds is None:
            raise Failure("oom", "no room")
        yield timing.columns("prefill", [seconds]) | timing.columns("decode_per_token", [1])

    monkeypatch.setattr(ContextSweep, "measure", staticmethod(measure))
    monkeypatch.setattr("tokattn.experiments.runner.rounds.GROUP_POINTS", 2)
    return order


SWEEP = [*IN_PROCESS, "sweep.context=[8,16,32]", "kernel=naive", "timing.rounds=3", "timing.drift=0.1"]


def test_points_take_turns_and_each_keeps_one_line(run, scripted):
    results = run("context_sweep", *SWEEP)
    assert scripted == [8, 16, 8, 16, 8, 16, 32, 32]
    steady, drifting, failed = map(json.loads, (results.folder / "results.jsonl").read_text().splitlines())
    assert (steady["prefill_low_s"], steady["prefill_high_s"]) == pytest.approx((1 / 1.1, 1.1))
    assert (drifting["prefill_s"], drifting["prefill_rounds_s"]) == (3, [2, 4, 3])
    assert (failed["status"], failed["rounds"], failed["reason"]) == ("ok", 1, "round 2 failed: no room")
    assert results.table.noisy.fillna("").tolist() == ["", "prefill", ""]
    assert results.report.tables[1].cells()[1][1][-1] == "prefill"


def test_ctrl_c_keeps_the_rounds_so_far(run, scripted, monkeypatch, tmp_path):
    measure = ContextSweep.measure

    def interrupted(point, conditions):
        if len(scripted) == 3:
            raise KeyboardInterrupt
        return measure(point, conditions)

    monkeypatch.setattr(ContextSweep, "measure", staticmethod(interrupted))
    with pytest.raises(KeyboardInterrupt):
        run("context_sweep", *SWEEP)
    assert [row["rounds"] for row in tokattn.read_results(tmp_path / "run").rows] == [2, 1]


@pytest.mark.parametrize(
    ("repeats", "kept", "rounds"), [(1, [1, 2, 5], [1, 1, 1]), (2, [1, 3, 5], [3, 3, 1])]
)
def test_rows_killed_between_rounds_are_kept_if_they_have_the_samples(
    run, scripted, monkeypatch, repeats, kept, rounds
):
    settings = [*SWEEP, f"timing.repeats={repeats}"]

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Record, "replace_last", stop)
        run("context_sweep", *settings)
    scripted.clear()
    results = run("context_sweep", *settings)
    assert (results.table.prefill_s.tolist(), results.table.rounds.tolist()) == (kept, rounds)
    assert f"{rounds.count(1)} rows were timed in one round" in " ".join(results.report.findings)
