"""Recurrent variants, against float64 references that take one token at a time and against transformers."""

import functools
import math
import subprocess
import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.extend.core import jaxprs_in_params
from support import MICRO, ROOT, formula_errors

import tokattn
from tokattn.attention.positions import Span
from tokattn.attention.variants.gated_delta import GatedDelta, unit_lower_inverse
from tokattn.attention.variants.linear import Linear
from tokattn.attention.variants.mamba2 import Mamba2
from tokattn.model import inspection, training
from tokattn.model.data import Batch
from tokattn.model.recipe import Recipe
from tokattn.model.source import find

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
SIZES = MICRO | {"d_model": 12, "head_dim": 4}
# With chunks of 3, the 75 tokens of these tests take two passes, and the second is padded.
GATED_DELTA = GatedDelta(key_heads=2, value_heads=4, key_dim=5, value_dim=3, chunk=3)
MAMBA2 = Mamba2(value_heads=6, value_dim=4, state_dim=5, groups=2, chunk=3)
BUILT_IN = [Linear(chunk=8), GATED_DELTA, MAMBA2]


@dataclass(frozen=True)
class Fading(tokattn.Recurrent):
    keep: float = 0.9

    def state(self, config):
        return jnp.zeros((config.kv_heads, config.head_dim, config.head_dim))

    def update(self, config, state, q, k, v):
        k = k / jnp.linalg.norm(k, axis=-1, keepdims=True)
        state = self.keep * state + k[:, :, None] * v[:, None]
        return state, jnp.einsum("nh,nhv->nv", q, state.repeat(len(q) // len(k), 0))


@dataclass(frozen=True)
class ChunkedFading(Fading):
    """Knows nothing of padding: any would fade its state, and zeros would make its keys NaN."""

    chunk: int = 8

    def update_chunk(self, config, state, q, k, v):
        k = k / jnp.linalg.norm(k, axis=-1, keepdims=True)
        age = jnp.arange(len(q))
        states = jnp.einsum("ts,skh,skv->tkhv", jnp.tril(self.keep ** (age[:, None] - age)), k, v)
        states += self.keep ** (age[:, None, None, None] + 1) * state
        return states[-1], jnp.einsum("tnh,tnhv->tnv", q, states.repeat(q.shape[1] // k.shape[1], 1))


def config_of(variant, **settings):
    return find("tiny", **SIZES | settings, attention=variant).config


def name_of(path):
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def shapes_of(variant, config):
    return jax.eval_shape(lambda: variant.build(config, nnx.Rngs(0)))


def random_weights(variant):
    chance = np.random.default_rng(0)
    leaves = jax.tree.leaves_with_path(shapes_of(variant, config_of(variant)))
    weights = {name_of(path): 0.4 * chance.standard_normal(leaf.shape) for path, leaf in leaves}
    if "decay.log_rate" in weights:
        weights["decay.log_rate"] = np.linspace(-4, 1, len(weights["decay.log_rate"]))
    return weights


def layer_with(variant, weights, **settings):
    shapes = shapes_of(variant, config_of(variant, **settings))
    return jax.tree.map_with_path(lambda path, leaf: weights[name_of(path)].astype(leaf.dtype), shapes)


def inputs(length=75):
    return np.random.default_rng(1).standard_normal((2, length, SIZES["d_model"]), np.float32)


@jax.jit
def call(layer, x, span, cache):
    return layer(x, span, cache)


def whole(layer, x):
    return call(layer, x, Span.whole(*x.shape[:2]), None)[0]


def in_calls(layer, x, width, counts):
    """Feeds each row so many tokens a call, padded to the width."""
    cache, start, rows = layer.init_cache(2, x.shape[1]), np.zeros(2, np.int32), [[], []]
    for count in np.array(counts, np.int32):
        padded = np.full((2, width, x.shape[2]), 7.0, np.float32)
        for row in range(2):
            padded[row, : count[row]] = x[row, start[row] : start[row] + count[row]]
        out, cache = call(layer, padded, Span(start, count, width, fresh=False), cache)
        for row in range(2):
            rows[row].extend(np.asarray(out)[row, : count[row]])
        start = start + count
    return np.array(rows)


def error(out, expected):
    return np.abs(np.asarray(out, np.float64) - expected).max() / np.abs(expected).max()


def route_errors(layer, x, expected):
    """Of one call, of padded calls that differ by row, and of decoding."""
    padded = in_calls(layer, x, 75, [(52, 2), (0, 16), (1, 50), (22, 7)])
    decoded = in_calls(layer, x, 1, [(1, 0), *[(1, 1)] * 74, (0, 1)])
    return [error(out, expected) for out in (whole(layer, x), padded, decoded)]


def silu(x):
    return x / (1 + np.exp(-x))


def rms_normed(x):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5)


def convolved(weights, x):
    projected = x @ weights["qkv.weight"].T
    taps = weights["convolution.weight"]
    channels = [
        np.convolve(column, tap[::-1])[: len(x)] for column, tap in zip(projected.T, taps, strict=True)
    ]
    return silu(np.stack(channels, 1) + weights.get("convolution.bias", 0))


def step_and_decay(weights, token):
    step = np.logaddexp(0, weights["decay.step.weight"] @ token + weights["decay.step_bias"])
    return step, np.exp(-np.exp(weights["decay.log_rate"]) * step)


def gated_delta_reference(weights, x):
    states = np.zeros((4, 5, 3))
    for token, qkv in zip(x, convolved(weights, x), strict=True):
        queries, keys = (
            one / np.sqrt((one**2).sum(1, keepdims=True) + 1e-6) for one in qkv[:20].reshape(2, 2, 5)
        )
        _, decay = step_and_decay(weights, token)
        beta = 1 / (1 + np.exp(-weights["beta.weight"] @ token))
        heads = []
        for head, value in enumerate(qkv[20:].reshape(4, 3)):
            key = keys[head // 2]
            erased = (np.eye(5) - beta[head] * np.outer(key, key)) @ states[head]
            states[head] = decay[head] * erased + beta[head] * np.outer(key, value)
            heads.append(rms_normed(queries[head // 2] @ states[head] / 5**0.5) * weights["norm_scale"])
        yield weights["out.weight"] @ (np.ravel(heads) * silu(weights["gate.weight"] @ token))


def mamba2_reference(weights, x):
    states = np.zeros((6, 4, 5))
    for token, qkv in zip(x, convolved(weights, x), strict=True):
        c, b = qkv[:20].reshape(2, 2, 5)
        step, decay = step_and_decay(weights, token)
        heads = []
        for head, value in enumerate(qkv[20:].reshape(6, 4)):
            states[head] = decay[head] * states[head] + step[head] * np.outer(value, b[head // 3])
            heads.append(states[head] @ c[head // 3] + weights["skip"][head] * value)
        gated = np.ravel(heads) * silu(weights["gate.weight"] @ token)
        yield weights["out.weight"] @ (rms_normed(gated.reshape(2, -1)).ravel() * weights["norm_scale"])


def projected(weights, x):
    """Q, K and V, each for four heads."""
    heads = (x @ weights["qkv.weight"].T).reshape(len(x), 8, 4)
    return heads[:, :4], heads[:, 4:6].repeat(2, 1), heads[:, 6:].repeat(2, 1)


def linear_reference(weights, x):
    q, k, v = projected(weights, x)
    q, k = (np.where(one > 0, one + 1, np.exp(one)) for one in (q, k))
    turns = np.exp(1j * np.arange(len(x))[:, None, None] * np.array([1, 0.01]))
    turned_q, turned_k = ((one[..., :2] + 1j * one[..., 2:]) * turns for one in (q, k))
    for t in range(len(x)):
        scores = (turned_q[t] * turned_k[: t + 1].conj()).real.sum(-1, keepdims=True)
        total = (q[t] * k[: t + 1]).sum((0, 2))[:, None] + 1e-6
        yield weights["out.weight"] @ ((scores * v[: t + 1]).sum(0) / total).ravel()


def fading_reference(weights, x):
    q, k, v = projected(weights, x)
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    for t in range(len(x)):
        heads = sum(0.9 ** (t - s) * (q[t] * k[s]).sum(-1, keepdims=True) * v[s] for s in range(t + 1))
        yield weights["out.weight"] @ heads.ravel()


REFERENCES = {
    "linear": linear_reference,
    "gated_delta": gated_delta_reference,
    "mamba2": mamba2_reference,
    "fading": fading_reference,
    "chunkedfading": fading_reference,
}


def reference(variant, weights, x):
    return np.array([list(REFERENCES[variant.name](weights, row.astype(np.float64))) for row in x])


def named(variant):
    return getattr(variant, "name", None)


@pytest.mark.parametrize("variant", [*BUILT_IN, Fading(), ChunkedFading()], ids=named)
def test_every_route_equals_the_reference(variant):
    weights, x = random_weights(variant), inputs()
    assert max(route_errors(layer_with(variant, weights), x, reference(variant, weights, x))) < 1e-5


def from_qwen(theirs):
    if "in_proj_qkvz.weight" in theirs:  # Qwen3-Next groups its rows by key head
        q, k, v, z = np.split(theirs["in_proj_qkvz.weight"].reshape(2, -1, 12), [5, 10, 16], 1)
        b, a = np.split(theirs["in_proj_ba.weight"].reshape(2, -1, 12), 2, 1)
        q, k, v, z, b, a = (rows.reshape(-1, 12) for rows in (q, k, v, z, b, a))
        qkv = np.concatenate([q, k, v])
    else:
        qkv, z, b, a = (theirs[f"in_proj_{name}.weight"] for name in ("qkv", "z", "b", "a"))
    weights = {"qkv.weight": qkv, "gate.weight": z, "beta.weight": b, "decay.step.weight": a}
    return weights | {"convolution.weight": theirs["conv1d.weight"][:, 0]}


def from_mamba(theirs):
    def reordered(rows):  # from x, B, C
        return np.concatenate(np.split(rows, [24, (len(rows) + 24) // 2])[::-1])

    gate, qkv, step = np.split(theirs["in_proj.weight"], [24, -len(theirs["D"])])
    return {
        "qkv.weight": reordered(qkv),
        "convolution.weight": reordered(theirs["conv1d.weight"][:, 0]),
        "convolution.bias": reordered(theirs["conv1d.bias"]),
        "gate.weight": gate,
        "decay.step.weight": step,
        "skip": theirs["D"],
    }


RECORDED = {
    "qwen3_5": (GATED_DELTA, from_qwen),
    "qwen3_next": (GATED_DELTA, from_qwen),
    "nemotron_h": (MAMBA2, from_mamba),
    "mamba2": (Mamba2(value_heads=4, value_dim=6, state_dim=5), from_mamba),
}


def errors_against_transformers(name):
    variant, mapped = RECORDED[name]
    theirs = np.load(ROOT / f"tests/attention/recorded/{name}.npz")
    weights = mapped(theirs) | {"decay.step_bias": theirs["dt_bias"], "decay.log_rate": theirs["A_log"]}
    weights |= {"norm_scale": theirs["norm.weight"], "out.weight": theirs["out_proj.weight"]}
    return route_errors(layer_with(variant, weights), theirs["x"], theirs["y"])


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next", "nemotron_h", slow("mamba2")])
def test_every_route_equals_transformers(name):
    assert max(errors_against_transformers(name)) < 1e-5


@pytest.mark.parametrize("variant", [slow(GATED_DELTA(chunk=64)), MAMBA2(chunk=64)], ids=named)
def test_a_weak_decay_is_not_lost_after_strong_ones(variant):
    weights, x = random_weights(variant), inputs()
    weights["decay.step.weight"][:, 0] = 1
    weights["decay.log_rate"][:] = 1
    x[:, :, 0] = np.where(np.arange(75) < 40, 40, -4)
    assert error(whole(layer_with(variant, weights), x), reference(variant, weights, x)) < 1e-5


def test_the_solve_is_stable_when_one_key_repeats():
    inverse = jax.jit(unit_lower_inverse)(np.ones((50, 50), np.float32))
    np.testing.assert_array_equal(inverse, np.eye(50) - np.eye(50, k=-1))


@jax.jit
def value_and_gradients(layer, x):
    return jax.value_and_grad(lambda at: (whole(*at).astype(jnp.float32) ** 2).mean())((layer, x))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("variant", [GATED_DELTA(chunk=64), MAMBA2(chunk=64)], ids=named)
def test_values_and_gradients_stay_finite_from_no_decay_to_the_strongest(variant, dtype):
    weights = random_weights(variant)
    weights["decay.log_rate"] = np.linspace(-30, 30, len(weights["decay.log_rate"]))
    weights["decay.step_bias"] += 20
    x = jnp.asarray(4 * inputs(1).repeat(20_000, 1), dtype)  # one token again and again makes the sums grow
    results = value_and_gradients(layer_with(variant, weights, dtype=dtype), x)
    assert all(np.isfinite(np.asarray(leaf, np.float32)).all() for leaf in jax.tree.leaves(results))


@pytest.mark.slow
@pytest.mark.parametrize("variant", [*BUILT_IN, ChunkedFading()], ids=named)
def test_gradients_equal_the_slope_of_the_reference(variant):
    weights, x = random_weights(variant), inputs()
    _, (gradients, _) = value_and_gradients(layer_with(variant, weights), x)
    for path, gradient in jax.tree.leaves_with_path(gradients):
        name, gradient = name_of(path), np.asarray(gradient, np.float64)
        size = np.linalg.norm(gradient)
        moved = (weights | {name: weights[name] + step * gradient / size} for step in (1e-5, -1e-5))
        above, below = ((reference(variant, one, x) ** 2).mean() for one in moved)
        assert size == pytest.approx((above - below) / 2e-5, rel=1e-3), name


def matmuls(jaxpr, times=1):
    """Each one's FLOPs, and its precision."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            yield times * 2 * depth * equation.outvars[0].aval.size, equation.params["precision"]
        for inner in jaxprs_in_params(equation.params):
            yield from matmuls(inner, times * equation.params.get("length", 1))


def declared_share(variant, tokens):
    config = find("tiny", attention=variant).config
    x = jax.ShapeDtypeStruct((2, tokens, config.d_model), "float32")
    traced = jax.make_jaxpr(lambda layer, x: whole(layer, x))(shapes_of(variant, config), x)
    declared = tokens * variant.projection_flops(config) + variant.flops(config, 0, tokens)
    return 2 * declared / sum(flops for flops, _ in matmuls(traced.jaxpr))


@pytest.mark.parametrize("variant", [Linear(), GatedDelta(key_heads=2), Mamba2(groups=2)], ids=named)
def test_declared_flops_are_those_of_the_matmuls_without_the_masked(variant):
    assert declared_share(variant, 1) == 1
    assert 0.7 < declared_share(variant, 1100) < 1


@pytest.mark.parametrize("variant", BUILT_IN, ids=named)
def test_the_recurrence_asks_for_full_precision(variant):
    core = variant.core(config_of(variant), 1, 75)
    with jax.default_matmul_precision("default"):
        traced = jax.make_jaxpr(core.function)(*core.inputs)
    assert {precision for _, precision in matmuls(traced.jaxpr)} == {(jax.lax.Precision.HIGHEST,) * 2}


@pytest.mark.parametrize("variant", BUILT_IN, ids=named)
def test_summed_flops_equal_a_sum_of_steps(variant):
    config = config_of(variant)
    for contexts in (range(1, 2), range(1, 90), range(7, 11)):
        decoding = sum(variant.flops(config, context - 1, context) for context in contexts)
        recomputing = sum(variant.flops(config, 0, context) for context in contexts)
        assert variant.summed_flops(config, contexts, cached=True) == decoding
        assert variant.summed_flops(config, contexts, cached=False) == recomputing


@pytest.mark.parametrize("variant", [*BUILT_IN, MAMBA2(taps=1), Fading()], ids=named)
def test_declared_sizes_are_the_real_ones_whatever_the_cache_dtype(variant):
    config = config_of(variant, dtype="bfloat16", cache_dtype="int8")
    layer = shapes_of(variant, config)
    cache = jax.tree.leaves(jax.eval_shape(lambda layer: layer.init_cache(1, 9), layer))
    assert variant.params(config) == sum(leaf.size for leaf in jax.tree.leaves(layer))
    assert variant.cache_bytes(config, 9) == sum(leaf.size * leaf.dtype.itemsize for leaf in cache)
    assert variant.stored_dtype(config) == "float32"


def test_the_state_of_qwen3_5_27b():
    variant = GatedDelta(key_heads=16, value_heads=48, key_dim=128, value_dim=128)
    assert variant.cache_bytes(config_of(variant, dtype="bfloat16"), 1) == 3_145_728 + 3 * 10_240 * 2


@pytest.mark.slow
def test_costs_touch_no_device():
    code = """
import sys, tokattn
from jax._src import xla_bridge
for name in ("linear", "gated_delta", "mamba2"):
    tokattn.estimate("tiny", context=999, attention=name)
sys.exit(xla_bridge.backends_are_initialized())
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("context", "batch"), [(100_000, 1), (65_536, 2)])
@pytest.mark.parametrize("name", ["gated_delta", "mamba2"])
def test_memory_formulas_are_within_a_tenth(name, context, batch, dtype):
    errors = formula_errors("small", context, batch, "cpu", attention=name, dtype=dtype, layers=4)
    assert errors == pytest.approx((0, 0), abs=0.1)


@pytest.mark.parametrize(
    ("variant", "position", "kv_heads"),
    [("gated_delta", "alibi", None), ("mamba2", "rope", None), ("mamba2", "none", None), (Fading, "rope", 2)],
)
def test_a_row_names_no_setting_that_the_layer_ignores(variant, position, kv_heads):
    applied = inspection.applied(config_of(variant, position=position))
    assert applied == inspection.Applied(kv_heads, None, "float32")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GatedDelta(key_dim=0), "key_dim=0"),
        (lambda: Mamba2(groups=None), "groups=None"),
        (lambda: ChunkedFading(chunk=0), "chunk=0"),
        (lambda: shapes_of(GatedDelta(key_heads=3), config_of("full")), "key_heads=3 must divide"),
        (lambda: shapes_of(Mamba2(groups=3), config_of("full")), "groups=3 must divide"),
        (lambda: shapes_of(Linear(), config_of("full", position="alibi")), "ALiBi"),
        (lambda: tokattn.Recurrent().cache_bytes(config_of("full"), 1), r"must define state\(config\)"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(tokattn.UserError, match=message):
        make()


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda state, q: q, r"\(state, out\), not float32\[4, 4\]"),
        (lambda state, q: (state[0], q), r"float32\[2, 4, 4\], not float32\[4, 4\]"),
        (lambda state, q: (state.astype("bfloat16"), q), r"not bfloat16\[2, 4, 4\]"),
        (lambda state, q: ({"sum": state}, q), r"not \{sum: float32"),
        (lambda state, q: (state, q[:2]), r"shaped \[4, 4\], not float32\[2, 4\]"),
        (lambda state, q: (state, q > 0), r"not bool\[4, 4\]"),
        (lambda state, q: (state, None), "not None"),
    ],
)
def test_a_wrong_update_is_told_what_to_return(result, message):
    class Wrong(Fading):
        def update(self, config, state, q, k, v):
            return result(state, q)

    with pytest.raises(tokattn.UserError, match=f"update of attention wrong must return .*{message}"):
        jax.eval_shape(whole, shapes_of(Wrong(), config_of("full")), inputs())


@pytest.mark.parametrize(
    "variant", [Fading, slow(ChunkedFading), slow("gated_delta"), slow("mamba2"), slow(GATED_DELTA(taps=1))]
)
def test_check_passes(variant):
    assert tokattn.check(variant)


@pytest.mark.slow
def test_check_notices_a_chunk_that_differs_from_its_tokens():
    class Unequal(ChunkedFading):
        def update_chunk(self, config, state, q, k, v):
            return super().update_chunk(config, 0 * state, q, k, v)

    with pytest.raises(tokattn.BrokenVariant, match="differs from recomputing"):
        tokattn.check(Unequal)


MODELS = [Fading, ChunkedFading, ["gated_delta", "mamba2"]]


@functools.cache
def model_of(*attention):
    return tokattn.load("tiny", **MICRO | {"layers": len(attention)}, attention=list(attention))


@pytest.mark.slow
@pytest.mark.parametrize("attention", MODELS)
def test_it_generates_with_and_without_a_prefix_cache(attention):
    model = model_of(*np.atleast_1d(attention))
    prompt = np.random.default_rng(0).integers(MICRO["vocab_size"], size=(1, 21))
    prefixes = tokattn.PrefixCache(block_tokens=8, min_tokens=8, state_tokens=8)
    for prefix_cache in (None, prefixes, prefixes):
        tokens, logits = tokattn.generate(model, prompt, 3, return_logits=True, prefix_cache=prefix_cache)
        expected = model(np.concatenate([prompt, tokens[:, :2]], 1))[:, -3:]
        assert error(logits, np.asarray(expected)) < 1e-5
    assert prefixes.last[0].read_tokens == 16


@pytest.mark.slow
@pytest.mark.parametrize("attention", MODELS)
def test_a_training_step_lowers_the_loss(attention):
    tokens = np.random.default_rng(0).integers(MICRO["vocab_size"], size=(2, 22))
    recipe = Recipe(steps=5)
    step = jax.jit(functools.partial(training.step, recipe, Batch(tokens[:, :-1], tokens[:, 1:])))
    before, state = step(training.start(model_of(*np.atleast_1d(attention)), recipe))
    after, _ = step(state)
    assert after < before
