import subprocess
import sys
import time
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MICRO

import tokattn
from tokattn.attention.variants.block_sparse import block_sparse
from tokattn.attention.variants.h2o import h2o
from tokattn.attention.variants.latent import Latent
from tokattn.attention.variants.linear import Linear
from tokattn.attention.variants.sinks import sinks
from tokattn.attention.variants.sliding import sliding
from tokattn.attention.variants.top_blocks import top_blocks
from tokattn.model.source import find
from tokattn.theory import costs

BUILT_IN = ["full", "sliding", "sinks", "block_sparse", "latent", "linear", "local_global"]


@tokattn.mask_variant(keep=lambda: tokattn.Keep(last=12))
def dilated(query, key):
    return (query - key < 12) & ((query - key) % 3 == 0)


@tokattn.mask_variant(pairs=lambda length: max(2 * length - 1, 0))
def first_and_own(query, key):
    return (key == 0) | (key == query)


@dataclass(frozen=True)
class Cubic(tokattn.Variant):
    def projection_flops(self, config):
        return 5

    def flops(self, config, start, stop):
        return stop**3 - start**2


def micro(attention):
    return find("tiny", **MICRO, attention=attention).config


def entries_moved(variant, start, stop):
    config = micro(variant)
    cache = costs.forward_bytes(config, start, stop) - costs.forward_bytes(config, start, stop, cached=False)
    return cache / costs.kv_bytes(config, 1)


def keys_seen(variant, start, stop):
    return int(variant.mask(np.arange(start, stop)[:, None], np.arange(stop)).any(0).sum())


def test_a_sparse_step_reads_only_the_keys_that_it_sees():
    full, sparse = (
        tokattn.estimate("llama-3.1-8b", context=2**17, attention=name) for name in ("full", "block_sparse")
    )
    unseen = 2**17 - keys_seen(block_sparse, 2**17 - 1, 2**17)
    assert full.decode_traffic_bytes - sparse.decode_traffic_bytes == unseen * 131_072
    assert full.prefill_traffic_bytes == sparse.prefill_traffic_bytes  # a prompt writes every entry


@given(st.integers(1, 9), st.integers(1, 4), st.integers(1, 5), st.integers(1, 99), st.integers(1, 30))
def test_block_sparse_traffic_equals_a_count(block, local, stride, start, more):
    sparse = block_sparse(block=block, local=local, stride=stride)
    assert entries_moved(sparse, start, start + more) == keys_seen(sparse, start, start + more)


@pytest.mark.parametrize("variant", [dilated, first_and_own, lambda q, k: (k % 7 == 0) | (k == q)])
@pytest.mark.parametrize(("start", "stop"), [(40, 41), (40, 42), (4999, 5000), (4095, 4097)])
def test_a_users_mask_moves_only_the_entries_that_it_sees(variant, start, stop):
    (variant,) = micro(variant).attention
    assert entries_moved(variant, start, stop) == keys_seen(variant, start, stop)


@pytest.mark.parametrize(("start", "stop"), [(0, 50), (49, 50), (20, 50)])
def test_a_ring_moves_no_more_than_it_holds(start, stop):
    assert entries_moved(sinks(window=8, first=2), start, stop) == 10


@pytest.mark.parametrize("name", BUILT_IN)
def test_without_a_cache_none_is_moved_or_held(name):
    config = micro(name)
    cache = costs.kv_bytes(config, 700, 3)
    assert (
        costs.forward_bytes(config, 0, 700, 3, cached=False) == costs.forward_bytes(config, 0, 700, 3) - cache
    )
    # Without a cache to lie in, one layer's keys and values still have to be held.
    saved = costs.peak_bytes(config, 700, 3) - costs.peak_bytes(config, 700, 3, cached=False)
    assert saved in (cache, cache - cache // config.layers)


def step_by_step(config, first, last, batch, cached):
    steps = (costs.forward_flops(config, n - 1 if cached else 0, n, batch) for n in range(first, last + 1))
    return sum(step.total for step in steps)


small = st.integers(1, 9)
variants = st.one_of(
    st.sampled_from(["full", Latent(kv_rank=6, rope_dim=2), Cubic()]),
    st.builds(lambda window: sliding(window=window), small),
    st.builds(lambda window, first: sinks(window=window, first=first), small, small),
    st.builds(lambda a, b, c: block_sparse(block=a, local=b, stride=c), small, small, small),
    st.builds(Linear, small),
    st.builds(lambda block, top: top_blocks(block=block, top=top), small, small),
    st.builds(lambda budget: h2o(budget=budget), small),
)


@given(st.lists(variants, min_size=1, max_size=2), st.integers(1, 40), st.integers(0, 500), small)
def test_summed_flops_equal_a_sum_of_steps(attention, first, more, batch):
    for cached in (True, False):
        arguments = (micro(attention), first, first + more, batch, cached)
        assert costs.summed_flops(*arguments) == step_by_step(*arguments)


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("variant", [dilated, first_and_own])
def test_a_users_mask_has_exact_summed_flops(variant, cached):
    arguments = (micro(variant), 5, 30, 2, cached)
    assert costs.summed_flops(*arguments) == step_by_step(*arguments)


def test_summed_flops_need_a_formula_and_a_step():
    assert costs.summed_flops(micro(tokattn.Variant()), 1, 9) is None
    for first, last in [(0, 9), (9, 8)]:
        with pytest.raises(tokattn.UserError, match="at least"):
            costs.summed_flops(micro("full"), first, last)


@pytest.mark.parametrize("attention", [*BUILT_IN, block_sparse(block=1), sliding(window=2**23)])
def test_long_sums_take_no_loop_over_tokens(attention):
    config, last = micro(attention), costs.MAX_CONTEXT
    started = time.process_time()
    for cached in (True, False):
        whole, shorter = (costs.summed_flops(config, np.int32(1), n, cached=cached) for n in (last, last - 1))
        assert whole - shorter == step_by_step(config, last, last, 1, cached)
    assert time.process_time() - started < 1


def test_built_in_traffic_and_sums_need_no_device():
    code = f"""
import sys
from jax._src import xla_bridge
from tokattn.model.source import find
from tokattn.theory import costs
for name in {BUILT_IN}:
    config = find("tiny", attention=name).config
    assert all(costs.forward_bytes(config, start, 10**6) for start in (0, 5000, 10**6 - 1))
    assert all(costs.summed_flops(config, 1, 10**6, cached=cached) for cached in (True, False))
sys.exit(xla_bridge.backends_are_initialized())
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    terms=st.tuples(*[st.integers(0, 10**5)] * 3), step=st.integers(1, 5000), memory=st.integers(0, 10**13)
)
def test_the_search_for_what_fits_agrees_with_halving(terms, step, memory):
    def needed(count):
        return terms[0] + terms[1] * (count // step) + terms[2] * min(count, 10**5) ** 2

    assert costs.most_within(memory, needed) == costs.largest(lambda count: needed(count) <= memory)
