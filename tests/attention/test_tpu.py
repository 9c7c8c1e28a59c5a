"""What can be known about the TPU path without a TPU: its values, interpreted, and that it lowers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention
from jax.extend.core import jaxprs_in_params
from support import MICRO

from tokattn.attention import mask_blocks
from tokattn.attention.decorators import mask_variant
from tokattn.attention.kernels import naive, splash
from tokattn.attention.mask import Mask
from tokattn.attention.scoring import Scoring
from tokattn.attention.variants.block_sparse import block_sparse
from tokattn.attention.variants.sinks import sinks
from tokattn.attention.variants.sliding import sliding
from tokattn.devices import platform
from tokattn.errors import Unsupported
from tokattn.model import generation, training
from tokattn.model.data import Batch
from tokattn.model.recipe import Recipe
from tokattn.model.sampling import Sampler
from tokattn.model.source import find
from tokattn.model.transformer import abstract_model
from tokattn.theory.chip import Chip

DOCUMENT = np.arange(2**17) // 3000
INTERPRETED = functools.partial(splash.attend, interpret=jax.default_backend() != "tpu")


def own(function):
    return mask_variant()(function).mask


def outputs(attend, mask, q, k, v):
    """The values, and the gradients of q, k and v."""
    positions = np.arange(q.shape[1])[None]
    scoring = Scoring(positions, positions, mask, 0.25, None, True)
    out, pull_back = jax.vjp(lambda *qkv: attend(*qkv, scoring), q, k, v)
    return out, *pull_back(jnp.cos(out))


def equations(jaxpr, name):
    for equation in jaxpr.eqns:
        if equation.primitive.name == name:
            yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner, name)


def kernels_in(function, *shapes):
    return list(equations(jax.make_jaxpr(function)(*shapes).jaxpr, "pallas_call"))


@pytest.mark.parametrize(
    ("mask", "length", "dtype"),
    [
        (Mask(), 77, "float32"),
        (Mask(), 301, "bfloat16"),
        (block_sparse(block=60, local=1, stride=9).mask, 301, "float32"),
        (sinks(window=270, first=3).mask, 641, "float32"),
        (own(lambda q, k: (q * k % 7 == 1) | (q == k)), 257, "float32"),
    ],
)
def test_splash_values_and_gradients_equal_naive(monkeypatch, mask, length, dtype):
    monkeypatch.setattr(splash, "BLOCK", 128)
    random = np.random.default_rng(0)
    sizes = [(4, 24), (2, 24), (2, 16)]
    inputs = [jnp.asarray(random.standard_normal((2, length, *size)), dtype) for size in sizes]
    run = jax.jit(outputs, static_argnums=(0, 1))
    with jax.default_matmul_precision("highest"):
        ours = run(INTERPRETED, mask, *inputs)
        theirs = run(naive.attend, mask, *(x.astype(jnp.float32) for x in inputs))
    tolerance = {"float32": 2e-5, "bfloat16": 2e-2}[dtype]
    for one, other in zip(ours, theirs, strict=True):
        assert one.dtype == dtype
        np.testing.assert_allclose(one.astype(jnp.float32), other, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["plain", "jit", "checkpoint"])
@pytest.mark.parametrize(
    ("dtype", "asked", "expected"),
    [
        ("bfloat16", "highest", "DEFAULT"),
        ("float32", "highest", "HIGHEST"),
        ("float32", "default", "DEFAULT"),
    ],
)
@pytest.mark.slow
def test_only_float32_is_multiplied_at_the_highest_precision(wrap, dtype, asked, expected):
    x = jax.ShapeDtypeStruct((1, 128, 2, 64), dtype)

    def attend(q, k, v, scoring):
        return wrap(lambda *qkv: splash.attend(*qkv, scoring))(q, k, v)

    def forward(q, k, v):
        return attend(q, k, v, Scoring(None, None, Mask(), 0.25, None, True))

    with jax.default_matmul_precision(asked):
        kernels = kernels_in(forward, x, x, x) + kernels_in(
            functools.partial(outputs, attend, Mask()), x, x, x
        )
    matmuls = [one for kernel in kernels for one in equations(kernel.params["jaxpr"], "dot_general")]
    assert len(matmuls) >= 2 + 2 + 3 + 4  # forward twice, then dq, and dk with dv
    default = (jax.lax.Precision.DEFAULT,)
    assert {side.name for one in matmuls for side in one.params["precision"] or default} == {expected}


def test_heads_are_not_padded():
    qk, v = (jax.ShapeDtypeStruct((1, 256, 2, size), jnp.bfloat16) for size in (64, 32))
    function = functools.partial(outputs, splash.attend, Mask())
    operands = [x.aval for kernel in kernels_in(function, qk, qk, v) for x in kernel.invars]
    assert {x.shape[-1] for x in operands if x.dtype == jnp.bfloat16} == {64, 32}
    assert (
        "tpu_custom_call" in jax.export.export(jax.jit(function), platforms=["tpu"])(qk, qk, v).mlir_module()
    )


SMALL_MASKS = {
    "full": Mask(),
    "sliding": sliding(window=11).mask,
    "sinks": sinks(window=8, first=5).mask,
    "block_sparse": block_sparse(block=6, local=2, stride=3).mask,
    "dilated": own(lambda q, k: (k - q > -30) & ((q - k) % 3 == 0)),
    "documents": own(lambda q, k: jnp.asarray(DOCUMENT)[q * 170] == jnp.asarray(DOCUMENT)[k * 170]),
    "sum": own(lambda q, k: ~(q + k >= 50) | (q // 9 != k // 7)),
    "order": own(lambda q, k: (q // 8 > k // 4) | (q // 5 <= k // 6)),
    "bits": own(lambda q, k: ((q & k) > 3) | ((q | k) < 9) | (~(q - 2 * k) >= 0)),
    "overflow": own(lambda q, k: q * 2**25 + k * 2**25 > 0),
    "unsigned": own(lambda q, k: k.astype(jnp.uint8) - (q // 2).astype(jnp.uint8) < 9),
    "floats": own(lambda q, k: jnp.sqrt(q - 20.0) - k / 4 < 1),
    "table": own(lambda q, k: jnp.asarray(np.eye(8, dtype=bool))[q // 8, k % 8]),
    "random": own(lambda q, k: jax.random.bernoulli(jax.random.fold_in(jax.random.key(0), q * 64 + k))),
    "no partial block": own(lambda q, k: q // 4 > k // 4),
    "constant": own(lambda q, k: jnp.array(True)),
}


@pytest.mark.parametrize("name", SMALL_MASKS)
@pytest.mark.slow
def test_the_kernels_tables_are_those_that_jax_makes_from_the_whole_square(name):
    """The tables are not public, so this also fails if JAX changes them."""
    mask, positions = SMALL_MASKS[name], np.arange(64, dtype=np.int32)
    ours = splash._kernel(mask, 64, 4, False)
    square = splash_attention.NumpyMask(np.asarray(mask(positions[:, None], positions[None])))
    heads = [splash_attention.CausalMask((64, 64)) if name == "full" else square] * 3
    theirs = splash_attention.make_splash_mha_single_device(
        splash_attention.MultiHeadMask(heads), block_sizes=ours.kwargs["block_sizes"]
    )
    assert jax.tree.structure(ours.tree_flatten()[0]) == jax.tree.structure(theirs.tree_flatten()[0])
    for one, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_array_equal(one, np.asarray(other), strict=True)


@pytest.mark.parametrize(
    ("mask", "most"),
    [
        (Mask(), 1),
        (sliding().mask, 2),
        (sinks().mask, 6),
        (block_sparse().mask, 2 * 256),
        (block_sparse(block=60, local=3, stride=9).mask, 4 * 256),
        (own(lambda q, k: (q - k) % 2 == 0), 2),
        (own(lambda q, k: jnp.asarray(DOCUMENT)[q] == jnp.asarray(DOCUMENT)[k]), 2 * 256),
        (own(lambda q, k: (q - k < 512) & (q * k % 7 == 0)), 2 * 256),
    ],
)
def test_a_long_mask_is_evaluated_on_few_of_its_65536_blocks(monkeypatch, mask, most):
    evaluated, evaluate = [], mask_blocks._evaluate
    monkeypatch.setattr(mask_blocks, "_evaluate", lambda *given: evaluated.append(1) or evaluate(*given))
    splash._tables.cache_clear()
    x, scoring = (
        jax.ShapeDtypeStruct((1, 2**17, 32, 64), jnp.bfloat16),
        Scoring(None, None, mask, 1.0, None, True),
    )
    jax.eval_shape(lambda x: [splash.attend(x, x, x, scoring) for _layer in range(3)], x)
    assert 1 <= len(evaluated) <= most


def test_a_mask_that_reads_a_traced_array_is_refused():
    def packed(document, x):
        return outputs(splash.attend, own(lambda q, k: document[q] == document[k]), x, x, x)

    with pytest.raises(Unsupported, match="traced array"):
        jax.eval_shape(packed, np.zeros(128, np.int32), np.zeros((1, 128, 1, 8), np.float32))


def test_a_mask_is_laid_out_under_a_mesh():
    mesh = jax.sharding.AbstractMesh((2,), ("tensor",), axis_types=(jax.sharding.AxisType.Auto,))
    heads, mask = jax.P(None, None, "tensor"), own(lambda q, k: (q - k) % 5 == 0)
    function = functools.partial(outputs, splash.attend, mask)
    x = jax.ShapeDtypeStruct((1, 1024, 2, 64), jnp.bfloat16)
    with jax.sharding.use_abstract_mesh(mesh):
        sharded = jax.shard_map(function, in_specs=heads, out_specs=heads, check_vma=False)
        assert len(kernels_in(sharded, x, x, x)) == 3


def test_prefill_decode_and_training_lower_for_a_tpu(monkeypatch):
    monkeypatch.setattr(platform, "attached", lambda: Chip("tpu"))
    config = find("tiny", **MICRO, name="on a TPU", dtype="bfloat16", attention=["sinks", "full"]).config
    model, tokens = abstract_model(config), jax.ShapeDtypeStruct((2, 1000), jnp.int32)

    def generate(model, tokens):
        logits, cache = generation.feed(model, tokens, tokens[:, 0], model.init_cache(2, 1024), fresh=True)
        return generation.decode(model, logits, cache, 8, Sampler(), None, 8).tokens

    def train(model, tokens):
        return jax.tree.leaves(
            training.step(Recipe(), Batch(tokens, tokens), training.start(model, Recipe()))
        )

    for function in (generate, train):
        lowered = jax.export.export(jax.jit(function), platforms=["tpu"])(model, tokens)
        assert "tpu_custom_call" in lowered.mlir_module()
