import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers
from support import MICRO, RECORDED

import tokattn
from tokattn.model import generation
from tokattn.model.sampling import Sampler

PROMPTS = [list(range(3, 22)), [7], list(range(40, 30, -1))]
MIXED = {"layers": ["sinks", "latent", "linear"], "window": 6, "kv_rank": 8, "rope_dim": 4, "chunk": 8}


@pytest.fixture(scope="module")
def model():
    return tokattn.load("tiny", **MICRO)


def teacher_forced(model, prompts, new):
    """The logits behind each new token, from one plain forward pass over each whole text."""
    texts = np.stack(
        [np.pad([*prompt, *row], (0, 40))[:40] for prompt, row in zip(prompts, new.tolist(), strict=True)]
    )
    logits = np.asarray(model(texts))
    return np.stack([logits[row, len(prompt) - 1 :][: new.shape[1]] for row, prompt in enumerate(prompts)])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "position": "learned",
            "max_context": 40,
            "norm": "layer",
            "mlp": "gelu",
            "kv_heads": 4,
            "kernel": "xla",
        },
        {
            "position": "sinusoidal",
            "kv_heads": 1,
            "kernel": "naive",
            "attention": {"layers": ["sliding"], "window": 5},
        },
        {"position": "alibi"},
        {"layers": 3, "attention": MIXED},
    ],
    ids=["rope", "learned", "sliding", "alibi", "mixed"],
)
def test_cached_and_naive_give_the_same_logits_at_every_step(settings):
    model = tokattn.load("tiny", **MICRO | settings)
    cached, naive = (tokattn.generate(model, PROMPTS, 12, way, return_logits=True) for way in (True, False))
    np.testing.assert_array_equal(cached[0], naive[0])
    np.testing.assert_allclose(cached[1], naive[1], atol=1e-4)
    np.testing.assert_allclose(cached[1], teacher_forced(model, PROMPTS, cached[0]), atol=1e-4)


@pytest.mark.parametrize("shift", [-1, 0, 1])
def test_that_comparison_fails_for_a_cache_off_by_one(model, shift):
    _, cache = tokattn.prefill(model, PROMPTS, model.init_cache(3, 32))
    logits, _ = tokattn.prefill(model, [[5]] * 3, dataclasses.replace(cache, length=cache.length + shift))
    expected = teacher_forced(model, PROMPTS, np.full((3, 2), 5))[:, 1]
    assert np.allclose(logits, expected, atol=1e-4) == (shift == 0)


def test_prefill_continues_in_place(model):
    _, first = tokattn.prefill(model, [[1, 2, 3], [4], [5, 6]], model.init_cache(3, 32))
    logits, cache = tokattn.prefill(model, PROMPTS, first)
    whole = [[1, 2, 3, *PROMPTS[0]], [4, *PROMPTS[1]], [5, 6, *PROMPTS[2]]]
    np.testing.assert_allclose(logits, teacher_forced(model, whole, np.zeros((3, 1), int))[:, 0], atol=1e-4)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(first.layers))
    with pytest.raises(tokattn.UserError, match="updated in place"):
        tokattn.prefill(model, PROMPTS, first)
    with pytest.raises(tokattn.UserError, match="41 tokens run past the cache's capacity of 32"):
        tokattn.prefill(model, PROMPTS, cache)


@pytest.mark.slow
def test_unequal_rows_continue_in_a_long_cache(model):
    rows = np.random.default_rng(0).integers(64, size=(2, 1400))
    _, cache = tokattn.prefill(model, [rows[0, :1100], rows[1, :600]], model.init_cache(2, 2100))
    logits, _ = tokattn.prefill(model, [rows[0, 1100:], rows[1, 600:900]], cache)
    np.testing.assert_allclose(logits, np.asarray(model(rows))[[0, 1], [1399, 899]], atol=1e-4)


def test_running_past_learned_positions_is_an_error():
    model = tokattn.load("tiny", **MICRO, position="learned", max_context=20)
    for call in (lambda: tokattn.generate(model, [[1] * 10], 12), lambda: model([[1] * 21])):
        with pytest.raises(tokattn.UserError, match="21 tokens run past tiny's 20 learned positions"):
            call()


def test_a_stopped_row_repeats_its_stop_token(model):
    free = np.asarray(tokattn.generate(model, PROMPTS, 12))
    for stops in ([free[0, 3]], list(free[:, 1])):
        expected = free.copy()
        for row in expected:
            for at in np.flatnonzero(np.isin(row, stops))[:1]:
                row[at:] = row[at]
        assert (expected != free).any()
        np.testing.assert_array_equal(tokattn.generate(model, PROMPTS, 12, stop_tokens=stops), expected)


def test_new_lengths_and_seeds_compile_nothing(model, caplog):
    first = tokattn.generate(model, PROMPTS, 5, temperature=1.0, seed=1)
    with jax.log_compiles():
        again = tokattn.generate(model, PROMPTS, 9, temperature=1.0, seed=1)
        other = tokattn.generate(model, [prompt[:7] for prompt in PROMPTS], 11, temperature=0.5, seed=2)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text
    np.testing.assert_array_equal(first, np.asarray(again)[:, :5])
    assert other.shape == (3, 11)


def test_buckets_are_few_and_tight():
    sizes = {length: generation.bucket(length) for length in range(1, 8193)}
    assert all(length <= size <= max(1.25 * length, length + 31) for length, size in sizes.items())
    assert len(set(sizes.values())) <= 28


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((1.0, None, None), [0.5, 0.3, 0.15, 0.05]),
        ((0.5, None, None), np.array([0.25, 0.09, 0.0225, 0.0025]) / 0.365),
        ((1.0, 2, None), [0.625, 0.375, 0, 0]),
        ((1.0, None, 0.85), np.array([0.5, 0.3, 0.15, 0]) / 0.95),
    ],
)
def test_sampling_follows_its_distribution(options, expected):
    logits = jnp.log(jnp.array([[0.5, 0.3, 0.15, 0.05]] * 20_000))
    tokens = jax.jit(Sampler.__call__)(Sampler.of(*options, seed=0), logits, 0)
    np.testing.assert_allclose(np.bincount(tokens, minlength=4) / 20_000, expected, atol=0.01)


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ([[64]], {}, "token id 64 is outside"),
        ([[1], []], {}, "not empty"),
        ([1, 2], {}, "one list of ids for each prompt"),
        ([[1.5]], {}, "whole numbers"),
        ([[1]], {"max_new_tokens": 0}, "max_new_tokens=0"),
        ([[1]], {"top_k": 3}, "set a temperature"),
    ],
)
def test_bad_input_is_named(model, tokens, options, message):
    with pytest.raises(tokattn.UserError, match=message):
        tokattn.generate(model, tokens, **options)


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("prompt", [[1, 2, 3], [0]])
def test_logits_that_overflow_are_an_error_and_not_token_0(cached, prompt):
    model = tokattn.load("tiny", **MICRO, dtype="float16")
    first = int(tokattn.generate(model, [[0]], 1)[0, 0])
    for token in (3, first):  # in the prompt, or only once decoding has begun
        model.embedding[...] = model.embedding[...].at[token].set(np.inf)
    assert first != 0
    with pytest.raises(tokattn.UserError, match="NaN or infinite: float16 overflows"):
        tokattn.generate(model, [prompt], 3, cached)


@pytest.fixture
def checkpoint(tmp_path):
    """A small model whose tokenizer has a start token, and drops the space that begins a text."""
    folder = shutil.copytree(RECORDED / "qwen3", tmp_path / "model")
    words = ["<s>", "<end>", *(f"▁w{number}" for number in range(2, 48))]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<s>")
    )
    backend.pre_tokenizer, backend.decoder = (
        tokenizers.pre_tokenizers.Metaspace(),
        tokenizers.decoders.Metaspace(),
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(words[:2])
    backend.save(str(folder / "tokenizer.json"))
    return folder


def test_text_in_and_out_up_to_the_checkpoints_end_token(checkpoint):
    sampled = {"temperature": 5, "seed": 3}
    ids = tokattn.generate(tokattn.load(checkpoint), [[0, 5, 1]], 6, stop_tokens=[], **sampled)[0].tolist()
    assert len(set(ids)) == 6
    (checkpoint / "generation_config.json").write_text(json.dumps({"eos_token_id": [ids[3], 99]}))
    model, words = (
        tokattn.load(checkpoint),
        [f" w{token}" if token > 1 else ["<s>", "<end>"][token] for token in ids],
    )
    assert tokattn.generate(model, "w5<end>", 6, **sampled) == "".join(words[:3])
    assert tokattn.generate(model, ["w5<end>"], 6, stop_tokens=[], **sampled) == ["".join(words)]
    assert tokattn.generate(model, [[0, 5, 1]], 6, **sampled)[0].tolist() == ids[:4] + 2 * ids[3:4]
    for stop in ({ids[1]}, ids[1], np.array([ids[1]]), iter([ids[1]])):
        assert tokattn.generate(model, "w5<end>", 6, stop_tokens=stop, **sampled) == words[0]


def test_odd_arguments_that_have_a_meaning():
    model = tokattn.load("tiny", **MICRO)
    greedy = tokattn.generate(model, [[1, 2]], 5)
    for odd in (
        {"temperature": None},
        {"temperature": 1e-38},
        {"temperature": 1e-300},
        {"temperature": 1, "top_p": 1e-60},
    ):
        np.testing.assert_array_equal(tokattn.generate(model, [[1, 2]], 5, **odd), greedy)


@pytest.mark.parametrize(
    ("prompt", "odd", "named"),
    [
        ([[1]], {"temperature": "0.5"}, "temperature"),
        ([[1]], {"temperature": float("nan")}, "temperature"),
        ([[1]], {"temperature": 1, "top_p": "all"}, "top_p"),
        ([[1]], {"temperature": 1, "seed": 2**32}, "seed"),
        ([[1]], {"temperature": 1, "seed": None}, "seed"),
        ([[1]], {"stop_tokens": "</s>"}, "stop_tokens"),
        ([[1]], {"stop_tokens": [[1], [2, 3]]}, "stop_tokens"),
        ("a text", {}, "tokenizer=NAME"),
        (["a text", [1]], {}, "all texts"),
    ],
)
def test_the_others_get_one_line(prompt, odd, named):
    with pytest.raises(tokattn.UserError, match=named):
        tokattn.generate(tokattn.load("tiny", **MICRO), prompt, 2, **odd)
