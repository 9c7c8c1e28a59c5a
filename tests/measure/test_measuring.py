import functools
import os
import signal
import time
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokattn.devices import cores
from tokattn.devices.device import ANY_CPU
from tokattn.errors import Failure, Unsupported
from tokattn.measure import capacity, fits, timing, utilisation
from tokattn.measure.bench import Workspace
from tokattn.measure.ceilings import Ceilings
from tokattn.measure.quantities import Timing
from tokattn.runner.executors import attempt
from tokattn.runner.in_process import Limits
from tokattn.runner.worker import Worker


def test_a_power_law_is_fitted_on_the_longest_lengths():
    lengths = [8, 16, 32, 64, 128, 256]
    law = fits.power_law(lengths, [999, 999, 32**2, 64**2, 128**2, np.nan])
    assert (law.start, law.stop) == (32, 128)
    assert law.low == pytest.approx(2) == law.high
    assert fits.power_law(lengths[:3], [1, np.nan, 3]) is None


@pytest.mark.parametrize(("rounds", "least"), [(1, 0.93), (2, 0.93), (6, 0.92)])
def test_a_times_exponent_has_an_interval_that_covers_the_truth(rounds, least):
    random, lengths = np.random.default_rng(0), np.array([100, 200, 400])

    def law():
        times = lengths[:, None] ** 1.5 * random.lognormal(0, 0.05, (3, rounds))
        return fits.timed_power_law(lengths, np.median(times, 1), times.tolist())

    assert least < np.mean([one.low <= 1.5 <= one.high for one in (law() for _ in range(1000))]) < 0.99


@given(constant=st.integers(0, 10**8), slope=st.integers(1000, 10**6), power=st.sampled_from([0.5, 1.5, 2]))
def test_a_constant_plus_a_line_is_linear_and_nothing_else_is(constant, slope, power):
    lengths = np.array([2048, 4096, 8192])
    law = fits.line(lengths, constant + slope * lengths, 0.01)
    assert (law.low, law.exponent, law.high) == (1, 1, 1)
    assert "linear" in str(law)
    assert fits.line(lengths, constant + slope * lengths**power, 0.01) is None
    assert fits.line(lengths, [constant + 1] * 3, 0.01) is None


@given(
    memory=st.integers(10, 10**12),
    error=st.floats(0.2, 5),
    power=st.sampled_from([1, 2]),
    true_power=st.sampled_from([1, 2]),
)
def test_the_search_for_the_longest_context_ends_within_5_percent(memory, error, power, true_power):
    tried = []

    def compiled(length):
        tried.append(length)
        return error * (1000 + 1e5 * length**true_power)

    found = capacity.search(compiled, lambda length: 1000 + 1e5 * length**power, memory)
    assert len(tried) <= (5 if power == true_power else 20)
    assert found == 0 or compiled(found) <= memory
    assert found == 2**24 or compiled(max(1.05 * found, found + 1)) > memory


def test_a_share_is_never_over_its_ceiling():
    row = {"attention_flops": None, "prefill_flops": 50, "prefill_traffic_bytes": 10}
    row |= {"decode_flops": 5, "decode_traffic_bytes": 164}
    timed = dict.fromkeys(["prefill", "decode_per_token"], Timing((1,), (1,)))
    found = utilisation.columns(row, timed, Ceilings(100, 100), ANY_CPU)
    assert (found["prefill_compute_share"], found["prefill_roofline_s"]) == (0.5, 0.5)
    assert (found["decode_bandwidth_share"], found["decode_per_token_roofline_s"]) == (None, None)
    assert found["beats_ceiling"]


@pytest.mark.skipif(cores.count() < 2, reason="there is one core to run on")
def test_threads_are_pinned_only_while_timing():
    allowed = os.sched_getaffinity(0)
    with cores.pinned(1):
        assert len(os.sched_getaffinity(0)) == 1
    assert os.sched_getaffinity(0) == allowed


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


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (Unsupported("no"), "unsupported"),
        (RuntimeError("RESOURCE_EXHAUSTED: 9 GB"), "oom"),
        (KeyError(1), "error"),
    ],
)
def test_failures_are_classified(error, status):
    def job(workspace):
        raise error

    with pytest.raises(Failure) as caught:
        list(attempt(job, Workspace()))
    assert caught.value.status == status


def test_a_worker_survives_crashes_and_hangs_and_keeps_what_came_before(tmp_path):
    def job(ending, workspace):
        yield os.getpid()
        ending()

    worker, seen = Worker(tmp_path, Limits(timeout_s=2)), []
    for ending, status, reason in [
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), "error", "Segmentation fault"),
        (lambda: time.sleep(999), "timeout", "timeout_s=2"),
    ]:
        assert len(list(worker.run(functools.partial(job, int)))) == 1
        with pytest.raises(Failure, match=reason) as caught:
            seen.extend(worker.run(functools.partial(job, ending)))
        assert caught.value.status == status
    assert len(set(seen)) == 2
    for pid in seen:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
