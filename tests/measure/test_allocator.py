"""Peaks read from an accelerator's allocator, against simulated ones with the real keys and habits."""

import itertools

import jax
import numpy as np
import pytest

from tokattn.devices import memory

MB, GB = 2**20, 2**30


class Buffer:
    def __init__(self, device, start):
        self.device, self.start = device, start

    def delete(self):
        self.device.chunks.pop(self.start, None)
        self.start = None

    __del__ = delete


class Allocator:
    """Best fit in one pool, with a high-water mark that never falls."""

    floor = 0

    def __init__(self, limit):
        self.limit, self.chunks = limit, {}
        self.peak = self.largest = self.count = self.failures = self.runs = 0

    @property
    def in_use(self):
        return sum(self.chunks.values())

    def holes(self):
        """The size and the start of each."""
        edges = [(self.floor, 0), *sorted(self.chunks.items()), (self.limit, 0)]
        return [(stop - start - size, start + size) for (start, size), (stop, _) in itertools.pairwise(edges)]

    def allocate(self, size):
        fitting = [hole for hole in self.holes() if hole[0] >= size]
        if not fitting:
            self.failures += 1
            raise jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: Out of memory allocating {size} bytes.")
        start, size = self.carve(*min(fitting), size)
        self.chunks[start] = size
        self.count += 1
        self.peak = max(self.peak, self.in_use)
        self.largest = max(self.largest, size)
        return Buffer(self, start)

    def memory_stats(self):
        return {
            "num_allocs": self.count,
            "bytes_in_use": self.in_use,
            "peak_bytes_in_use": self.peak,
            "largest_alloc_size": self.largest,
            "bytes_limit": self.limit,
        }


class Gpu(Allocator):
    """After XLA's BFCAllocator. Scratch is an ordinary buffer, freed after the result is ready."""

    late = None

    def carve(self, room, start, size):
        size += -size % 256
        splits = room >= 2 * size or room - size >= 128 * MB
        return start, size if splits else room

    def autotune(self, size):
        self.allocate(size).delete()

    def run(self, scratch, output):
        self.runs += 1
        self.late = None
        result = self.allocate(output)
        self.late = self.allocate(scratch)
        return result

    def memory_stats(self):
        unused = {"bytes_reserved": 0, "peak_bytes_reserved": 0, "largest_free_block_bytes": 0}
        stats = super().memory_stats() | unused | {"pool_bytes": self.limit, "peak_pool_bytes": self.limit}
        self.late = None
        return stats


class Tpu(Allocator):
    """Buffers come from the top. Loaded programs share a reservation at the bottom, which outlasts a run."""

    peak_reserved = 0

    def carve(self, room, start, size):
        return start + room - size, size

    def run(self, scratch, output):
        self.runs += 1
        assert scratch <= min(self.chunks, default=self.limit)
        self.floor = max(self.floor, scratch)
        self.peak_reserved = max(self.peak_reserved, self.floor)
        return self.allocate(output)

    def unload_programs(self):
        self.floor = 0

    def memory_stats(self):
        return super().memory_stats() | {
            "bytes_reserved": self.floor,
            "peak_bytes_reserved": self.peak_reserved,
            "bytes_reservable_limit": min(self.chunks, default=self.limit),
            "largest_free_block_bytes": max(self.holes())[0],
        }


@pytest.fixture
def attach(monkeypatch):
    def attach(device):
        monkeypatch.setattr(memory, "SETTLE_S", 0)
        monkeypatch.setattr(jax, "local_devices", lambda: [device])
        monkeypatch.setattr(jax, "device_put", lambda array, device: device.allocate(array.nbytes))
        device.weights = device.allocate(GB)
        return device

    return attach


@pytest.fixture
def gpu(attach):
    return attach(Gpu(12 * GB))


@pytest.fixture
def tpu(attach):
    return attach(Tpu(16 * GB))


def rise(device, scratch, output, *expected):
    result, size = memory.rise(lambda: device.run(scratch, output), *expected)
    device.memory_stats()
    assert result.start in device.chunks
    return size


def test_a_peak_above_the_mark_takes_one_run(gpu):
    gpu.autotune(GB)
    assert rise(gpu, 2 * GB, MB) == 2 * GB + MB
    assert gpu.runs == 1


def test_the_last_calls_scratch_is_not_taken_for_the_level(gpu):
    gpu.run(GB, MB)
    assert rise(gpu, 2 * GB, MB) == 2 * GB + MB


@pytest.mark.parametrize("expected", [(), (301 * MB,), (MB,), (2 * GB,)])
def test_autotuning_does_not_count_whatever_the_compiler_expected(gpu, expected):
    gpu.autotune(3 * GB + 256)
    assert rise(gpu, 300 * MB, MB, *expected) == 301 * MB
    assert gpu.in_use == GB


def test_a_whole_sweep_is_measured_in_one_process(gpu):
    for scratch in [16 * MB, 64 * MB, 256 * MB, GB, 4 * GB] * 4:
        gpu.autotune(scratch * 3 // 2)
        assert rise(gpu, scratch, MB, scratch + MB) == scratch + MB


@pytest.mark.parametrize("expected", [(), (4 * GB + MB,)])
def test_without_room_above_the_mark_the_peak_is_empty_and_nothing_fails(gpu, expected):
    gpu.autotune(11 * GB - 200 * MB)
    assert rise(gpu, 4 * GB, MB, *expected) is None
    assert (gpu.runs, gpu.failures) == (1, 0)


def test_a_program_that_fits_only_without_ballast_still_gives_its_result(gpu):
    # Two holes. Scratch fits only the second, once the first result has taken the first.
    hole, gpu.wall = gpu.allocate(5 * GB), gpu.allocate(MB)
    gpu.autotune(3 * GB)
    hole.delete()
    assert rise(gpu, 3 * GB, 3 * GB + 500 * MB, MB) is None
    assert (gpu.failures, gpu.in_use) == (1, GB + MB)


def test_a_program_that_never_fits_fails(gpu):
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        rise(gpu, 12 * GB, MB)


def test_another_error_under_ballast_is_raised_and_the_ballast_freed(gpu):
    def call():
        if gpu.runs:
            raise jax.errors.JaxRuntimeError("INTERNAL: an illegal address")
        gpu.run(MB, MB)

    gpu.autotune(GB)
    with pytest.raises(jax.errors.JaxRuntimeError, match="INTERNAL") as caught:
        memory.rise(call)
    assert caught.tb and gpu.in_use == GB  # though the traceback holds every frame


def test_a_call_that_donates_its_state_adds_only_its_scratch_and_result(gpu):
    state = [gpu.allocate(2 * GB)]

    def step():
        state.append(Buffer(gpu, state[-1].start))
        state[-2].start = None
        return gpu.run(GB, 256)

    gpu.autotune(3 * GB)
    assert memory.rise(step, GB + 256)[1] == GB + 256


def test_a_tpus_reserved_bytes_count(tpu):
    sizes = [rise(tpu, 128 * MB * n**2, n * MB) for n in (1, 2, 4)]
    assert sizes == [129 * MB, 514 * MB, 2052 * MB]


def test_readings_from_a_real_tpu(attach):
    """From EnzymeAD/Enzyme-JAX pull request 2422, which gives those after the call in GiB."""
    in_use, reserved = int(2.648 * GB), int(27.251 * GB)
    tpu = attach(Tpu(int(31.246 * GB)))
    result, size = memory.rise(lambda: tpu.run(reserved, in_use - GB))
    assert tpu.memory_stats()["largest_free_block_bytes"] / GB == pytest.approx(1.347, abs=1e-3)
    assert result and GB + size == in_use + reserved


@pytest.mark.parametrize("earlier", [2 * GB, 3 * GB], ids=["its own earlier run", "a larger program"])
def test_scratch_within_a_standing_reservation_is_unknown(tpu, earlier):
    tpu.run(earlier, MB)
    assert rise(tpu, 2 * GB, 5 * MB, 2 * GB + 5 * MB) is None


def test_a_reservation_that_was_given_up_hides_nothing(tpu):
    tpu.run(3 * GB, MB)
    tpu.unload_programs()
    assert rise(tpu, 2 * GB, 5 * MB) == 2 * GB + 5 * MB


def test_a_reservation_counts_even_if_it_is_given_up_within_the_call(tpu):
    def call():
        result = tpu.run(2 * GB, MB)
        tpu.unload_programs()
        return result

    assert memory.rise(call)[1] == 2 * GB + MB
    assert memory.rise(call)[1] is None


@pytest.mark.parametrize(("scratch", "expected"), [(2 * GB, 2 * GB + 5 * MB), (12 * GB, None)])
def test_loading_weights_does_not_count_on_a_tpu_and_ballast_leaves_the_reservation_room(
    tpu, scratch, expected
):
    tpu.allocate(4 * GB).delete()
    assert rise(tpu, scratch, 5 * MB, scratch + 5 * MB) == expected
    assert tpu.failures == 0


def test_ballast_is_real_buffers_that_compile_nothing(monkeypatch):
    monkeypatch.setattr(memory, "BALLAST_PIECE_BYTES", 1000)
    before = jax.live_arrays()
    with jax.no_tracing(True), memory._ballast(2500):
        pieces = [x for x in jax.live_arrays() if not any(x is old for old in before)]
        assert sorted(piece.nbytes for piece in pieces) == [500, 1000, 1000]
    assert np.all([piece.is_deleted() for piece in pieces])


def test_jax_still_cannot_reset_the_mark():
    """PJRT can, but jaxlib does not pass that on. When it does, the ballast can go."""
    assert [name for name in dir(jax.devices()[0]) if "stats" in name] == ["memory_stats"]
