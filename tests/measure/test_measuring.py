import functools
import os
import signal
import time
import types

import numpy as np
import pytest

from tokattn.devices import memory
from tokattn.errors import Unsupported
from tokattn.measure import fits, timing
from tokattn.measure.worker import Failure, Worker, attempt


def test_a_power_law_is_fitted_on_the_longest_lengths():
    lengths = [8, 16, 32, 64, 128, 256]
    law = fits.power_law(lengths, [999, 999, 32**2, 64**2, 128**2, np.nan])
    assert (law.start, law.stop) == (32, 128)
    assert law.low == pytest.approx(2) == law.high
    assert fits.power_law(lengths[:3], [1, np.nan, 3]) is None


def test_the_interval_covers_the_truth_95_times_in_100():
    random, lengths = np.random.default_rng(0), np.array([100, 200, 400])
    laws = [fits.power_law(lengths, lengths**1.5 * random.lognormal(0, 0.05, 3)) for _ in range(1000)]
    assert np.mean([law.low <= 1.5 <= law.high for law in laws]) == pytest.approx(0.95, abs=0.02)


def test_the_crossover_is_where_the_terms_are_equal():
    lengths = np.array([128, 512, 2048, 8192])
    assert fits.crossover(lengths, 7 + 3000 * lengths + 2 * lengths**2) == pytest.approx(1500)


@pytest.mark.parametrize(
    ("durations", "samples"), [([9] + [0.01] * 99, 7), ([9] + [0.1, 0.3] * 9, 6), ([9] * 9, 3)]
)
def test_timing_drops_the_warm_up_and_stops_when_steady_or_out_of_time(monkeypatch, durations, samples):
    clock, pending = [0.0], iter(durations)
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    taken = timing.time_calls(lambda: clock.append(clock.pop() + next(pending)), timing.Budget(3, 1.0))
    assert taken == pytest.approx(durations[1 : 1 + samples])


@pytest.mark.parametrize(("peak_after", "expected"), [(900, 800), (500, None)])
def test_an_allocator_peak_hidden_by_an_earlier_one_is_empty(monkeypatch, peak_after, expected):
    levels = iter([(400, 500), *[(100, 500)] * 3, (100, peak_after)])  # the last call's scratch goes late
    monkeypatch.setattr(memory, "method", lambda: "allocator")
    monkeypatch.setattr(memory, "_levels", lambda how: next(levels))
    assert memory.rise(lambda: 7) == (7, expected)


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (Unsupported("no"), "unsupported"),
        (RuntimeError("RESOURCE_EXHAUSTED: 9 GB"), "oom"),
        (KeyError(1), "error"),
    ],
)
def test_failures_are_classified(error, status):
    def job():
        raise error

    with pytest.raises(Failure) as caught:
        list(attempt(job))
    assert caught.value.status == status


def test_a_worker_survives_crashes_and_hangs_and_keeps_what_came_before(tmp_path):
    def job(ending):
        yield os.getpid()
        ending()

    worker, seen = Worker(tmp_path / "worker.log"), []
    for ending, timeout_s, status, reason in [
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), 60, "error", "Segmentation fault"),
        (lambda: time.sleep(999), 2, "timeout", "timeout_s=2"),
    ]:
        assert len(list(worker.run(functools.partial(job, int), 60))) == 1
        with pytest.raises(Failure, match=reason) as caught:
            seen.extend(worker.run(functools.partial(job, ending), timeout_s))
        assert caught.value.status == status
    assert len(set(seen)) == 2
    for pid in seen:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
