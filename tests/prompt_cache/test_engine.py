import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MICRO

import tokattn
from tokattn.attention.variants.block_sparse import block_sparse
from tokattn.attention.variants.full import full
from tokattn.attention.variants.latent import Latent
from tokattn.attention.variants.linear import Linear
from tokattn.attention.variants.sinks import sinks
from tokattn.attention.variants.sliding import sliding
from tokattn.model.transformer import reconfigured

# Between them, every built-in variant. Each is followed by a layer that would show its errors.
MODELS = {
    "plain": {},
    "rings": {"attention": [sliding(window=5), sinks(window=6, first=2), block_sparse(block=4)], "layers": 3},
    "recurrent": {"attention": [Linear(chunk=8), Latent(kv_rank=8, rope_dim=4)]},
}
BLOCK_BYTES = 4 * 2 * 2 * 2 * 8 * 4  # tokens, layers, K and V, heads, head size, float32


@functools.cache
def model(name="plain"):
    return tokattn.load("tiny", **MICRO | MODELS[name])


def tokens(seed, length=29):
    return np.random.default_rng(seed).integers(MICRO["vocab_size"], size=length)


def cache(**changes):
    return tokattn.PrefixCache(**{"block_tokens": 4, "min_tokens": 4, "state_tokens": 8} | changes)


def logits(model, prompts, prefix_cache=None):
    return tokattn.generate(model, prompts, 3, return_logits=True, prefix_cache=prefix_cache)[1]


def read(prefix_cache, prompt, using=None):
    logits(using or model(), [prompt], prefix_cache)
    return prefix_cache.last[0].read_tokens


@pytest.mark.parametrize("name", MODELS)
def test_random_requests_give_the_same_logits_through_hits_expiry_and_eviction(name):
    reads = []

    @settings(max_examples=12)
    @given(st.randoms(use_true_random=True))
    def stream(chance):
        now, budget, sent = 0.0, chance.choice([5, 12, 1000]) * BLOCK_BYTES, [[]]
        kept = cache(max_bytes=budget, ttl_s=10, clock=lambda: now)
        for _ in range(8):
            now += chance.choice([0, 1, 1, 6, 11])
            length, start = chance.randint(2, 30), chance.choice(sent)[: chance.randint(0, 40)]
            sent.append((start + chance.choices(range(64), k=length))[:length])
            np.testing.assert_allclose(
                logits(model(name), sent[-1:], kept), logits(model(name), sent[-1:]), atol=2e-5
            )
            assert kept.nbytes <= budget
            reads.append(kept.last[0].read_tokens)

    stream()
    assert len(set(reads)) > 3  # the streams did hit, at several lengths


@pytest.mark.slow
def test_rows_of_a_batch_have_their_own_hits():
    kept, prompts = cache(), [tokens(0), np.r_[tokens(0)[:9], tokens(1, 12)]]
    np.testing.assert_allclose(
        logits(model("rings"), prompts, kept), logits(model("rings"), prompts), atol=2e-5
    )
    assert kept.last == [(29, 0, 28), (21, 8, 12)]


def test_a_long_prefix_is_restored_in_runs_of_blocks():
    kept, prompt = cache(block_tokens=2), [tokens(0, 23)]
    np.testing.assert_allclose(*(logits(model(), prompt, kept) for _ in range(2)), atol=2e-5)
    assert kept.last == [(23, 22, 0)]


def test_an_int8_cache_keeps_its_scales():
    quantised, kept = tokattn.load("tiny", **MICRO | {"layers": 1, "cache_dtype": "int8"}), cache()
    np.testing.assert_allclose(*(logits(quantised, [tokens(0)], kept) for _ in range(2)), atol=1e-4)
    assert kept.last[0].read_tokens == 28 and kept.nbytes == 28 * 2 * 2 * (8 + 4)


def test_a_read_ends_at_the_block_before_the_first_change_and_leaves_a_token_to_run():
    kept = cache()
    assert read(kept, tokens(0, 28)) == 0 and kept.nbytes == 7 * BLOCK_BYTES
    changed = [np.where(np.arange(28) == at, (tokens(0, 28) + 1) % 64, tokens(0, 28)) for at in (0, 11, 12)]
    assert [read(kept.copy(), prompt) for prompt in changed] == [0, 8, 12]
    assert read(kept, tokens(0, 28)) == 24 and read(kept, np.r_[tokens(0, 28), 1, 2]) == 28
    assert read(kept, tokens(0, 28)[4:]) == 0  # the same blocks, after another prefix


def test_recurrent_state_is_read_only_where_it_was_saved():
    kept, recurrent = cache(), model("recurrent")
    read(kept, tokens(0), recurrent)
    assert [read(kept.copy(), tokens(0)[:length], recurrent) for length in (7, 15, 27, 29)] == [0, 8, 24, 28]


def test_a_hit_renews_the_ttl():
    times = iter([0, 9, 18, 29])
    kept = cache(ttl_s=10, clock=lambda: next(times))
    assert [read(kept, tokens(0)) for _ in range(4)] == [0, 28, 28, 0]


def test_nothing_under_the_minimum_is_written_or_read():
    kept = cache(min_tokens=16)
    assert read(kept, tokens(0)[:15]) == 0 and kept.nbytes == 0
    assert [read(kept, tokens(0)[:length]) for length in (29, 16, 17)] == [0, 0, 16]


def test_the_least_recently_used_prompt_loses_its_tail_first():
    kept = cache(max_bytes=18 * BLOCK_BYTES)
    for seed in (0, 1, 0, 2):
        read(kept, tokens(seed))
    assert [read(kept.copy(), tokens(seed)) for seed in range(3)] == [28, 16, 28]
    small = cache(max_bytes=2.5 * BLOCK_BYTES)
    assert [read(small, tokens(0)) for _ in range(2)] == [0, 8]


def test_entries_are_not_shared_between_weights_or_settings():
    kept, own = cache(), tokattn.load("tiny", **MICRO, seed=1)
    windowed = reconfigured(own, dataclasses.replace(own.config, attention=(sliding(window=5),)))
    assert [read(kept, tokens(0), one) for one in (model(), own, windowed, own)] == [0, 0, 0, 28]
    own.embedding[...] *= 2  # as a training step would
    assert read(kept, tokens(0), own) == 0


def test_a_new_prefix_length_compiles_nothing(caplog):
    kept = cache()
    read(kept, tokens(0))
    for prompt in (tokens(0)[:10], np.r_[tokens(0)[:4], tokens(1, 25)]):  # a short rest, and a long one
        read(kept, prompt)
    with jax.log_compiles():
        assert [read(kept, tokens(0)[:length]) for length in (7, 14, 19, 27)] == [4, 12, 16, 24]
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(0)
        assert "Compiling" in caplog.text


def test_a_cache_that_cannot_be_taken_apart_is_refused_by_name():
    class Layer(nnx.Module):
        def init_cache(self, batch, capacity):
            return jnp.zeros((batch, capacity))

    @dataclasses.dataclass(frozen=True)
    class Homemade(tokattn.Variant):
        def build(self, config, rngs):
            return Layer()

    config = dataclasses.replace(model().config, attention=(full, Homemade()))
    with pytest.raises(tokattn.Unsupported, match="attention homemade"):
        logits(tokattn.Transformer(config, nnx.Rngs(0)), [tokens(0)], cache())


def test_bad_settings_are_refused():
    with pytest.raises(tokattn.UserError, match="cached=False"):
        tokattn.generate(model(), [tokens(0)], cached=False, prefix_cache=cache())
    for name in ("max_bytes", "ttl_s", "block_tokens", "state_tokens", "min_tokens"):
        with pytest.raises(tokattn.UserError, match=name):
            cache(**{name: -1})
