"""A user's mask, whose globals may change between one call and the next."""

import copy
import pickle
import subprocess
import sys

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import MICRO

import tokattn
from tokattn.attention import pattern
from tokattn.attention.variants.sliding import sliding
from tokattn.theory import costs

LAYER = MICRO | {"layers": 1}
TOKENS = np.arange(1, 13)[None]
# Each is a window of 3 until its second line of code has made it one of 6.
CELLS = {
    "global": ("W = 3\ndef mine(q, k): return q - k < W", "W = 6"),
    "closure": (
        "def make(w):\n def widen():\n  nonlocal w; w = 6\n return (lambda q, k: q - k < w), widen\n"
        "mine, widen = make(3)",
        "widen()",
    ),
    "array": (
        "NEAR = np.arange(5000) < 3\ndef mine(q, k): return jnp.asarray(NEAR)[q - k]",
        "NEAR[:6] = True",
    ),
    "converted array": (
        "W = np.full(5000, 3)\ndef mine(q, k): return q - k < jnp.asarray(W)[q]",
        "W[:] = 6",
    ),
    "jitted helper": ("W = 3\nnear = jax.jit(lambda d: d < W)\ndef mine(q, k): return near(q - k)", "W = 6"),
    "keep": (
        "W = 3\n@tokattn.mask_variant(lambda: tokattn.Keep(W), sees_all_kept=True)\n"
        "def mine(q, k): return q - k < W",
        "W = 6",
    ),
    "pairs": (
        "W = 3\n@tokattn.mask_variant(pairs=lambda n: sum(min(i + 1, W) for i in range(n)))\n"
        "def mine(q, k): return q - k < W",
        "W = 6",
    ),
}


def notebook(code):
    names = {"__name__": "__main__", "tokattn": tokattn, "jax": jax, "jnp": jnp, "np": np}
    exec(code, names)
    return names


def load(attention):
    return tokattn.load("tiny", **LAYER, attention=attention)


def answers(attention):
    q = np.random.default_rng(0).standard_normal((1, 12, 1, 4), np.float32)
    cost = tokattn.estimate("micro", context=12, attention=attention)
    return {
        "load": load(attention)(TOKENS),
        "attend": tokattn.attend(q, q, q, attention=attention),
        "estimate": [cost.prefill_flops, cost.decode_flops, cost.decode_traffic_bytes],
        "plot_mask": tokattn.plot_mask(attention, 12).axes[0].images[0].get_array(),
    }


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.slow
def test_every_entry_uses_the_new_value(cell):
    first, change = CELLS[cell]
    names = notebook(first)
    for window in (3, 6):
        expected = answers(sliding(window=window))
        for entry, answer in answers(names["mine"]).items():
            np.testing.assert_allclose(answer, expected[entry], rtol=0, atol=1e-4, err_msg=entry)
        exec(change, names)


@pytest.mark.parametrize("cell", CELLS)
def test_a_loaded_model_and_its_costs_keep_the_mask_that_it_was_loaded_with(cell):
    first, change = CELLS[cell]
    names = notebook(first)
    model, expected = load(names["mine"]), load(sliding(window=3))
    exec(change, names)
    np.testing.assert_allclose(copy.deepcopy(model)(TOKENS[:, :9]), expected(TOKENS[:, :9]), atol=1e-4)
    for cost in (costs.forward_flops, costs.forward_bytes, costs.summed_flops):
        assert cost(model.config, 11, 12) == cost(expected.config, 11, 12)


@pytest.mark.slow
def test_check_sees_the_new_value():
    names = notebook(
        "W = 3\n@tokattn.mask_variant(lambda: tokattn.Keep(3))\ndef mine(q, k): return q - k < W"
    )
    assert tokattn.check(names["mine"], length=12)
    names["W"] = 6
    with pytest.raises(tokattn.BrokenVariant, match="has dropped"):
        tokattn.check(names["mine"], length=12)


def test_an_unchanged_mask_shares_compiled_code():
    mine = notebook(CELLS["array"][0])["mine"]
    assert jax.tree.structure(load(mine)) == jax.tree.structure(load(mine))


def test_a_mask_may_close_over_a_traced_array():
    q = np.random.default_rng(0).standard_normal((1, 6, 1, 4), np.float32)

    def packed(document):
        return tokattn.attend(q, q, q, "naive", attention=lambda a, b: document[a] == document[b])

    second = tokattn.attend(q[:, 2:], q[:, 2:], q[:, 2:])
    np.testing.assert_allclose(jax.jit(packed)(jnp.array([0, 0, 1, 1, 1, 1]))[:, 2:], second, atol=1e-5)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_a_pickled_mask_equals_itself_and_no_other(cell, pickler):
    (variant,), (other,) = (pattern.resolve(notebook(CELLS[cell][0])["mine"]) for _ in range(2))
    for one in (variant, variant.with_mask_pinned()):
        again = pickle.loads(pickler.dumps(one))
        assert again == one != other and hash(again) == hash(one)
        assert again.pairs(0, 12) == sliding(window=3).pairs(0, 12)


def test_a_pinned_mask_that_cannot_be_traced_again_says_so():
    names = notebook(CELLS["global"][0])
    (variant,) = load(names["mine"]).config.attention
    names["W"] = 6
    with pytest.raises(tokattn.UserError, match="has changed"):
        pickle.loads(pickle.dumps(variant)).pairs(0, 13)


def test_a_driver_can_handle_a_mask_without_running_it():
    code = """
import sys, cloudpickle, tokattn
from jax._src import xla_bridge
from tokattn.model.inspection import applied
from tokattn.model.source import find
def stop(*arguments, **settings): sys.exit("it ran")
@tokattn.mask_variant(keep=stop, pairs=stop)
def mine(q, k, window=3): stop()
source = find("tiny", attention=[mine(window=4), lambda q, k: stop()]).changed(dtype="float16")
assert cloudpickle.loads(cloudpickle.dumps(source)) in {source}
assert "mine(window=4)" in repr(source) and applied(source.config).cache_dtype == "float16"
assert source.config.attention[1].kernel(source.config, 8) == "blockwise"
sys.exit(xla_bridge.backends_are_initialized())
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_mask_with_formulas_is_estimated_without_a_device():
    code = """
import sys, tokattn
from jax._src import xla_bridge
own = tokattn.mask_variant(pairs=lambda length: length)(lambda q, k: q // 1 == k)
assert tokattn.estimate("tiny", context=10**6, attention=own).decode_traffic_bytes
sys.exit(xla_bridge.backends_are_initialized())
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("use", [load, tokattn.check, tokattn.plot_mask, answers])
@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (lambda q, k: q - k, "must return booleans"),
        (lambda q, k: k < 3 or q == k, "must work on arrays"),
        (lambda q, k: jnp.stack([k <= q, k <= q]), "one for each"),
        (tokattn.mask_variant(keep=lambda: tokattn.Keep(0))(lambda q, k: k <= q), "window=0"),
    ],
)
def test_a_bad_mask_is_refused_when_it_is_first_used(use, mask, message):
    with pytest.raises(tokattn.UserError, match=message):
        use(mask)


@pytest.mark.slow
def test_a_mask_that_looks_at_other_positions_is_caught():
    with pytest.raises(tokattn.BrokenVariant, match="depends on the other positions"):
        tokattn.check(lambda q, k: (k >= k.max() - 4) | (k == q), length=12)


@pytest.mark.parametrize(
    "use", [load, lambda mask: tokattn.attend(*[np.ones((1, 4, 1, 4))] * 3, attention=mask)]
)
@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        (lambda q, k: q - k <= 4, {}, "query at 4 sees the key at 0"),
        (lambda q, k: (q - k < 4) | (k == 0), {}, "has dropped"),
        (lambda q, k: (q - k < 4) | (q - k == 9000), {}, "has dropped"),
        (lambda q, k: q - k < 3, {"sees_all_kept": True}, "does not see"),
    ],
)
def test_a_mask_that_disagrees_with_its_keep_is_refused(use, rule, options, message):
    with pytest.raises(tokattn.UserError, match=message):
        use(tokattn.mask_variant(lambda: tokattn.Keep(4), **options)(rule))


def test_what_a_sample_misses_is_dropped_on_every_route():
    rare = tokattn.mask_variant(lambda: tokattn.Keep(4))(lambda q, k: (q - k < 4) | ((q == 71) & (k == 0)))
    tokens = np.arange(80)[None] % 64
    np.testing.assert_allclose(load(rare)(tokens), load(sliding(window=4))(tokens), atol=1e-4)
