"""What each part of the softmax layer gets for nothing, and how a wrong one is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from support import MICRO, RECORDED

import tokattn
from tokattn.attention import pattern
from tokattn.attention.matmuls import traced_flops
from tokattn.attention.positions import Span
from tokattn.attention.variants.full import full
from tokattn.attention.variants.h2o import h2o
from tokattn.attention.variants.sliding import sliding
from tokattn.attention.variants.top_blocks import top_blocks
from tokattn.model import training
from tokattn.model.recipe import Recipe
from tokattn.model.source import find
from tokattn.theory import costs

TOKENS = np.random.default_rng(0).integers(48, size=(1, 50))
LAYER = MICRO | {"layers": 1}


@tokattn.score_variant()
def softcap(score, query, key, head, cap=30.0):
    return cap * jnp.tanh(score / cap)


@tokattn.score_variant(params=lambda config, rngs: {"table": rngs.normal((config.heads, 9)), "gain": 1.0})
def learned(score, query, key, head, params):
    return params["gain"] * score + params["table"][head, jnp.log2(1 + query - key).astype(int).clip(max=8)]


def layer_gradients(variant, kernel):
    config = find("tiny", **LAYER, attention=variant, kernel=kernel).config

    def loss(layer, x):
        return jnp.sin(layer(x, Span.whole(*x.shape[:2]), None)[0]).sum()

    return jax.jit(jax.grad(loss, (0, 1))), variant.build(config, nnx.Rngs(0))


@pytest.mark.parametrize(
    "variant",
    [learned, pytest.param(learned & pattern.resolve("streaming")[0](window=70), marks=pytest.mark.slow)],
)
def test_blockwise_has_the_gradients_of_a_score_function_and_its_parameters(variant):
    x = np.random.default_rng(0).standard_normal((1, 301, 32), np.float32)
    ours, theirs = (
        function(layer, x)
        for function, layer in (layer_gradients(variant, kernel) for kernel in ("blockwise", "naive"))
    )
    assert abs(ours[0].attend.params["scores"][0]["table"][:, :7]).min() > 0
    for one, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-3)


@pytest.mark.parametrize("variant", [learned, pytest.param(top_blocks, marks=pytest.mark.slow)])
def test_memory_is_linear_forward_and_backward(variant):
    function, layer = layer_gradients(variant, "auto")
    compiled = function.lower(layer, jax.ShapeDtypeStruct((1, 100_003, 32), jnp.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 30_000 * 100_003  # the square would be 1,600,000


@pytest.mark.slow
def test_a_selection_of_everything_has_full_attentions_gradients():
    x = np.random.default_rng(0).standard_normal((1, 100, 32), np.float32)
    variants = [full, top_blocks(block=50, top=2), top_blocks(block=4, top=25), h2o(budget=100)]
    expected, *others = (
        function(layer, x)[1] for function, layer in (layer_gradients(one, "auto") for one in variants)
    )
    for gradient in others:
        np.testing.assert_allclose(gradient, expected, atol=1e-4)


@pytest.mark.parametrize("start", [0, 2**16 - 1])
def test_a_selection_multiplies_little_more_than_it_declares(start):
    config = find("tiny", attention=top_blocks).config
    layer = jax.eval_shape(lambda: top_blocks.build(config, nnx.Rngs(0)))
    rows, width = jax.ShapeDtypeStruct((1,), jnp.int32), 2**16 - start

    def call(layer, x, span):
        return layer(x, span, layer.init_cache(1, 2**16))

    x = jax.ShapeDtypeStruct((1, width, 256), jnp.float32)
    traced = traced_flops(call, layer, x, Span(rows, rows, width, not start))
    declared = top_blocks.flops(config, start, 2**16)
    assert declared <= traced - width * top_blocks.projection_flops(config) < 1.6 * declared
    assert declared < full.flops(config, start, 2**16) / 20


def test_a_step_reads_only_the_chosen_blocks():
    config = find("tiny", **LAYER | {"kv_heads": 1}, attention=top_blocks(block=8, top=2)).config
    layer = config.attention[0].build(config, nnx.Rngs(0))
    x, call = np.random.default_rng(0).standard_normal((1, 41, 32), np.float32), jax.jit(type(layer).__call__)
    _, (keys, values, summaries) = call(layer, x[:, :40], Span.whole(1, 40), layer.init_cache(1, 48))
    step, poisoned = Span(np.int32([40]), np.int32([1]), 1, False), 0
    for block in range(5):  # a value that is read and then weighted by 0 would still spread its NaN
        spoilt = jax.tree.map(lambda v, at=8 * block: v.at[:, at : at + 8].set(jnp.nan), values)
        poisoned += np.isnan(call(layer, x[:, 40:], step, (keys, spoilt, summaries))[0]).any()
    assert poisoned == 1
    assert config.attention[0].cache_traffic_bytes(config, 40, 41) == 4 * 8 * (2 * (8 + 1) + 5)


@given(st.integers(1, 7), st.integers(1, 6), st.integers(0, 70))
def test_a_selections_formulas_equal_a_count(block, top, length):
    selection = top_blocks(block=block, top=top).selection
    assert selection.pairs(length) == sum(
        min(t // block, top - 1) * block + t % block + 1 for t in range(length)
    )
    candidates = [t // block + (block == 1) for t in range(length) if t // block >= top]
    assert selection.rankings(length) == sum(candidates)


@pytest.mark.parametrize(
    ("settings", "token_bytes"),
    [({"attention": "h2o"}, 64 + 8), ({"attention": "snapkv", "cache_dtype": "int4"}, 16 + 8)],
)
def test_an_evicting_cache_is_really_that_small(settings, token_bytes):
    model = tokattn.load("tiny", **LAYER, **settings, budget=10)
    _, cache = tokattn.prefill(model, TOKENS, model.init_cache(1, 4096))
    assert cache.nbytes == costs.kv_bytes(model.config, 4096) == 10 * 2 * token_bytes
    assert tokattn.estimate("tiny", context=4096, **settings, budget=10).kv_bytes < 50_000


@pytest.mark.parametrize("cache_dtype", ["int8", pytest.param("fp8", marks=pytest.mark.slow)])
def test_a_call_without_a_cache_shows_the_caches_rounding(cache_dtype):
    narrow = tokattn.load("tiny", **MICRO, cache_dtype=cache_dtype)
    new, decoded = tokattn.generate(narrow, TOKENS[:, :1], 20, return_logits=True, temperature=1.0)
    text = np.concatenate([TOKENS[:, :1], new[:, :-1]], 1)
    np.testing.assert_allclose(narrow(text), decoded, atol=1e-4)
    assert abs(tokattn.load("tiny", **MICRO)(text) - decoded).max() > 3e-3


@pytest.mark.slow
def test_a_variant_runs_on_a_checkpoint_if_the_parameter_trees_match():
    logits = tokattn.load(RECORDED / "qwen3")(TOKENS)
    np.testing.assert_allclose(
        tokattn.load(RECORDED / "qwen3", attention=softcap, cap=1e4)(TOKENS), logits, atol=1e-3
    )
    assert abs(tokattn.load(RECORDED / "qwen3", attention=softcap(cap=0.1))(TOKENS) - logits).max() > 0.01
    assert find(RECORDED / "qwen3", attention="linear").location
    for attention in (learned, "indexed", "mamba2"):
        with pytest.raises(tokattn.UserError, match="needs other weights"):
            tokattn.load(RECORDED / "qwen3", attention=attention)


@pytest.mark.slow
@pytest.mark.parametrize(
    "attention",
    [
        top_blocks(block=12, top=2),
        h2o(budget=40),
        {"layers": ["streaming", "indexed"], "window": 9, "top": 7},
        {"layers": ["gated_delta", "mamba2", "top_blocks", "h2o"], "block": 6, "top": 3, "budget": 9},
    ],
    ids=str,
)
def test_a_prefix_cache_gives_the_same_logits(attention):
    model, cache = tokattn.load("tiny", **MICRO | {"layers": 4}, attention=attention), tokattn.PrefixCache()
    text = np.tile(TOKENS, 2)
    for length, read in [(20, 0), (49, 16), (49, 48), (70, 48)]:  # the third has one new token
        _, expected = tokattn.generate(model, text[:, :length], 9, return_logits=True)
        _, logits = tokattn.generate(model, text[:, :length], 9, return_logits=True, prefix_cache=cache)
        assert cache.last[0].read_tokens == read
        np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("attention", "use"),
    [
        ("snapkv", lambda model: tokattn.generate(model, TOKENS, 2, cached=False)),
        ("snapkv", lambda model: tokattn.generate(model, TOKENS, 2, prefix_cache=tokattn.PrefixCache())),
        ("snapkv", lambda model: training.start(model, Recipe())),
        ("indexed", lambda model: training.start(model, Recipe())),
    ],
)
def test_what_would_mislead_is_refused_by_name(attention, use):
    with pytest.raises(tokattn.Unsupported, match=f"attention {attention} does not work with"):
        use(tokattn.load("tiny", **LAYER, attention=attention))


CELLS = {
    "score": "@tokattn.score_variant()\ndef mine(score, query, key, head): return score * W",
    "selection": "@tokattn.selection_variant()\ndef mine(q, summaries, top=2): return W * summaries @ q[0]",
    "eviction": "@tokattn.eviction_variant()\ndef mine(held, budget=3): return W * held.attention",
    "storage": "@tokattn.storage_variant(decode=lambda x: W * x)\ndef mine(vectors): return vectors",
}


@pytest.mark.parametrize(
    "cell", ["score", *(pytest.param(n, marks=pytest.mark.slow) for n in list(CELLS)[1:])]
)
def test_a_part_in_a_notebook_follows_its_globals(cell):
    names = {"__name__": "__main__", "tokattn": tokattn}
    exec(CELLS[cell], names)
    q, answers = np.random.default_rng(0).standard_normal((1, 12, 1, 4), np.float32), []
    for names["W"] in (1, -1):
        model = tokattn.load("tiny", **LAYER, attention=names["mine"])
        answers.append((model(TOKENS[:, :12]), tokattn.attend(q, q, q, attention=names["mine"])))
    assert all(abs(before - after).max() > 0.01 for before, after in zip(*answers, strict=True))


def test_a_storage_format_of_four_bits_is_costed_at_four_bits():
    nibbles = tokattn.storage_variant(decode=lambda x: x)(lambda vectors: vectors.astype(jnp.int4))
    assert tokattn.estimate("tiny", context=10, attention=nibbles).kv_bytes == 10 * 4 * 2 * 256 // 2


def test_an_eviction_rules_own_matmuls_are_counted():
    alike = tokattn.eviction_variant()(lambda held, budget=16: (held.keys @ held.keys.T).mean(1))
    config = find("tiny", **LAYER).config
    assert alike.flops(config, 0, 20) - h2o(budget=16).flops(config, 0, 20) == 4 * 2 * (2 * 16 * 16 * 8)


def test_a_window_bounds_a_selections_work_and_a_mask_with_holes_leaves_it_unknown():
    config, windowed = find("tiny").config, pattern.combined("sliding&indexed")
    for cost in (windowed.flops, windowed.cache_traffic_bytes):
        assert cost(config, 2**20 - 1, 2**20) == cost(config, 2047, 2048)
    holed = pattern.combined("block_sparse&top_blocks")
    assert holed.settings["block"] == 256 and holed.flops(config, 0, 9) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [
        tokattn.eviction_variant()(lambda held, budget=4: jnp.log(-held.attention)),
        tokattn.selection_variant()(lambda queries, summaries, top=2: jnp.log(summaries @ queries[0])),
    ],
)
def test_a_choice_made_on_nan_is_an_error(variant):
    with pytest.raises(tokattn.BrokenVariant, match="NaN"):
        tokattn.check(variant, length=20)


def test_a_score_function_without_parameters_leaves_the_names_of_others_alone():
    names = [
        [
            jax.tree_util.keystr(path)
            for path, _ in jax.tree.leaves_with_path(layer_gradients(variant, "auto")[1])
        ]
        for variant in (learned, softcap & learned)
    ]
    assert names[0] == names[1]


def run(variant):
    return tokattn.load("tiny", **LAYER, attention=variant)(TOKENS)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tokattn.score_variant(lambda score, query, key, head: score), "needs its brackets"),
        (lambda: tokattn.score_variant()(lambda score, cap=1: score), r"must take \(score, query, key, head"),
        (lambda: tokattn.selection_variant()(lambda q, summaries: q), "needs a setting named 'top'"),
        (lambda: tokattn.eviction_variant()(lambda held: held.age), "needs a setting named 'budget'"),
        (lambda: tokattn.storage_variant(), "needs decode="),
        (lambda: tokattn.score_variant()(lambda score, head, query, key: score), "in that order"),
        (lambda: pattern.resolve(lambda score, query, key, head: score), "another decorator"),
        (lambda: softcap(5.0), "by name: cap"),
        (lambda: pattern.resolve("linear")[0] & softcap, "cannot share a layer"),
        (lambda: h2o(budget=0), "budget=0"),
        (lambda: top_blocks(top=1.5), "top=1.5"),
        (lambda: sliding & sliding, "only one mask"),
        (lambda: softcap(cap=1) & softcap(cap=2), "differ in cap"),
        (lambda: pattern.resolve("linear&h2o"), "only the parts of one softmax layer"),
        (lambda: pattern.resolve("indexed&h2o"), "holds no index"),
        (lambda: tokattn.load("tiny", attention="h2o", budgt=3), "try budget"),
        (lambda: tokattn.load("gpt2", attention="streaming"), "cannot renumber learned positions"),
        (
            lambda: tokattn.load("tiny", **LAYER, attention="mamba2", cache_dtype="int4"),
            "ignores cache_dtype",
        ),
        (lambda: run(tokattn.score_variant()(lambda s, q, k, h: s.sum())), "one number for each score"),
        (lambda: run(tokattn.score_variant()(lambda s, q, k, h: s if q[0, 0, 0, 0] else -s)), "jnp.where"),
        (lambda: run(tokattn.eviction_variant()(lambda held, budget=4: held.keys)), "for each held token"),
        (lambda: run(tokattn.storage_variant(decode=abs)(lambda x: x.max(-1))), "keepdims"),
        (lambda: tokattn.attend(*[np.ones((1, 4, 1, 4))] * 3, "xla", attention=softcap), "no score function"),
    ],
)
def test_a_bad_part_is_named(make, message):
    with pytest.raises(tokattn.UserError, match=message):
        make()
