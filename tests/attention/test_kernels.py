import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tokattn
from tokattn.attention import kernels
from tokattn.attention.kernels import Workload, cudnn, naive
from tokattn.attention.mask import Keep, Mask
from tokattn.attention.scoring import Scoring
from tokattn.attention.variants.block_sparse import block_sparse
from tokattn.attention.variants.sinks import sinks
from tokattn.attention.variants.sliding import sliding
from tokattn.devices import platform
from tokattn.measure import kernel_check
from tokattn.model.source import find
from tokattn.theory.chip import CPU, Chip

PORTABLE = ["naive", "blockwise", "xla"]
# Each with its rule written out again, apart from the variant.
MASKS = {
    "full": (None, lambda q, k: True),
    "sliding": (sliding(window=70), lambda q, k: k > q - 70),
    "sinks": (sinks(window=33, first=3), lambda q, k: (k > q - 33) | (k <= 2)),
    "sparse": (
        block_sparse(block=100, local=1, stride=5),
        lambda q, k: (q // 100 == k // 100) | (k % 500 < 100),
    ),
}


def inputs(queries, keys, dtype="float32", size=8):
    random = np.random.default_rng(queries)
    shapes = [(2, queries, 4, size), (2, keys, 2, size), (2, keys, 2, size)]
    return [jnp.asarray(2 * random.standard_normal(shape), dtype) for shape in shapes]


def reference(q, k, v, rule, slopes=None):
    q, k, v = (np.asarray(x, np.float64) for x in (q, k.repeat(2, 2), v.repeat(2, 2)))
    key = np.arange(k.shape[1])
    query = key[-q.shape[1] :, None]
    scores = q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1) / q.shape[-1] ** 0.5
    if slopes:
        scores -= np.array(slopes)[:, None, None] * (query - key)
    scores = np.where((key <= query) & rule(query, key), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v.swapaxes(1, 2)).swapaxes(1, 2)


@pytest.mark.parametrize("kernel", PORTABLE)
@pytest.mark.parametrize(
    ("mask", "queries", "keys"),
    [
        ("full", 1, 1),
        ("full", 1, 77),
        ("full", 259, 2051),
        ("full", 2051, 2051),
        ("full", 100, 4500),
        ("sliding", 300, 601),
        *((name, 771, 771) for name in MASKS),
        ("sinks", 300, 601),
    ],
)
def test_matches_float64(kernel, mask, queries, keys):
    variant, rule = MASKS[mask]
    q, k, v = inputs(queries, keys)
    np.testing.assert_allclose(
        tokattn.attend(q, k, v, kernel, attention=variant), reference(q, k, v, rule), atol=5e-5
    )


@pytest.mark.parametrize("kernel", [*PORTABLE, "auto"])
@pytest.mark.parametrize("mask", ["full", "sliding"])
def test_16_bits_match_float64(kernel, mask):
    variant, rule = MASKS[mask]
    q, k, v = inputs(301, 301, platform.attached().half_dtype, size=64)
    out = tokattn.attend(q, k, v, kernel, attention=variant)
    assert out.dtype == q.dtype
    np.testing.assert_allclose(np.asarray(out, float), reference(q, k, v, rule), atol=0.08)


@pytest.mark.parametrize("settings", [{"head_dim": 256}, {"attention": "latent"}, {"attention": "sliding"}])
@pytest.mark.slow
def test_what_auto_takes_here_has_naives_gradients_at_an_odd_length(settings):
    config = find("tiny", dtype=platform.attached().half_dtype, kv_heads=2, **settings).config
    kernel_check.agrees(config, gradients=True)  # it raises if they differ


@pytest.mark.parametrize("kernel", PORTABLE)
def test_alibi(kernel):
    (q, k, v), slopes, positions = inputs(301, 301), (0.5, 0.1, 0.01, 0.001), jnp.arange(301)[None]
    scoring = Scoring(positions, positions, Mask(), 8**-0.5, slopes, aligned=True)
    out = jax.jit(kernels.run, static_argnums=0)(kernel, q, k, v, scoring)
    np.testing.assert_allclose(out, reference(q, k, v, lambda q, k: True, slopes), atol=5e-5)


@pytest.mark.parametrize(("queries", "keys"), [(300, 2563), (40, 4500)])
def test_blockwise_takes_keys_in_any_order(queries, keys):
    (q, k, v), order = inputs(queries, keys), np.random.default_rng(0).permutation(keys)
    scoring = Scoring(jnp.arange(keys - queries, keys)[None], order[None], Mask(), 8**-0.5)
    out = jax.jit(kernels.run, static_argnums=0)("blockwise", q, k[:, order], v[:, order], scoring)
    np.testing.assert_allclose(out, reference(q, k, v, lambda q, k: True), atol=5e-5)


def gradients(kernel, variant=None):
    return jax.jit(
        jax.grad(lambda *qkv: jnp.sin(tokattn.attend(*qkv, kernel, attention=variant)).sum(), (0, 1, 2))
    )


@pytest.mark.parametrize(
    ("mask", "queries", "keys"), [("full", 1601, 2051), ("sinks", 601, 601), ("sliding", 601, 601)]
)
def test_blockwise_gradients_equal_autodiff(mask, queries, keys):
    ours, theirs = (
        gradients(kernel, MASKS[mask][0])(*inputs(queries, keys)) for kernel in ("blockwise", "naive")
    )
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one, other, atol=5e-4)


def scratch(function, length):
    shapes = [jax.ShapeDtypeStruct((1, length, 4, 16), jnp.float32)] * 3
    return jax.jit(function).lower(*shapes).compile().memory_analysis().temp_size_in_bytes


def test_naive_builds_the_square_and_blockwise_never_does():
    assert scratch(lambda *qkv: tokattn.attend(*qkv, "naive"), 10_007) >= 4 * 4 * 10_007**2
    for function in (lambda *qkv: tokattn.attend(*qkv, "blockwise"), gradients("blockwise")):
        assert scratch(function, 100_003) < 2000 * 100_003


def test_blockwise_skips_hidden_blocks():
    # A block that was computed and then masked would spread its NaN: 0 × NaN is NaN.
    q, k, v = inputs(1280, 1280)
    v = v.at[:, 512:768].set(jnp.nan)
    for variant in (sliding(window=200), block_sparse(block=256, local=1)):
        out = tokattn.attend(q, k, v, "blockwise", attention=variant)
        assert np.isfinite(out[:, :256]).all()
        assert np.isfinite(out[:, 1024:]).all()


T4, A100, H100, B200, AMD = (Chip("gpu", capability) for capability in (75, 80, 90, 100, None))


@pytest.mark.parametrize(
    ("changes", "fused_on"),
    [
        ({}, [A100, H100, B200]),
        ({"dtype": "float16"}, [A100, H100, B200]),
        ({"mask": Mask(Keep(last=8))}, [A100, H100, B200]),
        ({"key_dim": 256, "value_dim": 256}, [H100]),
        ({"key_dim": 96}, [H100, B200]),
        ({"key_dim": 192, "value_dim": 128}, [H100, B200]),
        ({"key_dim": 264, "value_dim": 264}, []),
        ({"value_dim": 60}, []),
        ({"dtype": "float32"}, []),
        ({"biased": True}, []),
        ({"aligned": False}, []),
        ({"mask": Mask(Keep(last=8, first=1))}, []),
    ],
)
def test_auto_follows_the_chips_abilities(changes, fused_on):
    workload = dataclasses.replace(Workload(512, 512, 4, 4, 64, 64, "bfloat16", Mask()), **changes)
    for chip in (CPU, T4, A100, H100, B200, AMD):
        assert kernels.choose("auto", workload, chip) == ("cudnn" if chip in fused_on else "blockwise"), chip


@pytest.mark.parametrize(
    ("kernel", "chip", "message"),
    [("cudnn", CPU, "needs a GPU"), ("cudnn", T4, "capability 8.0"), ("xla", T4, "use dtype=float16")],
)
def test_a_kernel_that_the_chip_cannot_run_is_refused(kernel, chip, message):
    with pytest.raises(tokattn.Unsupported, match=message):
        kernels.choose(kernel, Workload(512, 512, 4, 4, 64, 64, "bfloat16", Mask()), chip)


@pytest.mark.parametrize("length", [9, 10])
def test_cudnn_is_given_its_window_and_an_even_length_for_gradients(monkeypatch, length):
    lengths = []

    def stand_in(q, k, v, scale, window):
        lengths.append(q.shape[1])
        size = window and (window - 1, 0)
        return jax.nn.dot_product_attention(q, k, v, scale=scale, is_causal=True, local_window_size=size)

    monkeypatch.setattr(cudnn, "causal", stand_in)
    positions, qkv = jnp.arange(length)[None], inputs(length, length)
    scoring = Scoring(positions, positions, Mask(Keep(last=4)), 0.3, aligned=True)
    np.testing.assert_allclose(cudnn.attend(*qkv, scoring), naive.attend(*qkv, scoring), atol=1e-5)
    assert lengths == [length]
    ours, theirs = (
        jax.grad(lambda *qkv, kernel=kernel: jnp.sin(kernel.attend(*qkv, scoring)).sum(), (0, 1, 2))(*qkv)
        for kernel in (cudnn, naive)
    )
    assert lengths == [length, 10]
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)


def test_jax_keeps_cudnn_where_it_is_looked_for():
    from jax._src.cudnn import fused_attention_stablehlo as private

    wanted = {"scale", "mask_type", "sliding_window_length"}
    assert wanted <= inspect.signature(private.dot_product_attention).parameters.keys()
    assert "check_compute_capability(" in inspect.getsource(private.check_is_flash_attention)


def test_bad_arguments_are_named():
    q, k, v = inputs(5, 5)
    for arguments, message in [
        ((q, k, v, "flash"), "unknown kernel 'flash'"),
        ((q[0], k[0], v[0]), r"q \[B, T, N, H\]"),
        ((q, k[:, :3], v[:, :3]), "T ≤ S"),
        ((q, k.astype("bfloat16"), v), "one floating dtype"),
    ]:
        with pytest.raises(tokattn.UserError, match=message):
            tokattn.attend(*arguments)
