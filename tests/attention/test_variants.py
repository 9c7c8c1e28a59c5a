import dataclasses
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MICRO

import tokattn
from tokattn import configs
from tokattn.attention import pattern, picture
from tokattn.attention.counting import count_pairs
from tokattn.attention.positions import alibi_slopes, sinusoidal
from tokattn.attention.variants.block_sparse import block_sparse
from tokattn.attention.variants.sinks import sinks
from tokattn.attention.variants.sliding import sliding
from tokattn.model.source import find
from tokattn.theory import costs

BUILT_IN = [name for name in configs.options("attention") if name not in ("native", "local_global")]
SMALLER = {"window": 20, "block": 32, "chunk": 32, "top": 3, "budget": 24, "observed": 5}


def smaller(name):
    (variant,) = pattern.resolve(name)
    return variant(**{key: SMALLER[key] for key in SMALLER if key in variant.settings})


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_variants_conform(name):
    checked = tokattn.check(smaller(name))
    assert checked.skipped.keys() <= {"mask", "kernels agree"} and len(checked) + len(checked.skipped) == 8


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_yaml_states_every_default(name):
    settings = configs.read("attention", name)
    (bare,) = pattern.resolve({"_target_": settings.pop("_target_")})
    assert (bare.name, bare.settings) == (name, settings)
    assert pickle.loads(pickle.dumps(bare)) == bare


@settings(max_examples=40)
@given(st.integers(1, 60), st.integers(0, 9), st.integers(0, 99), st.integers(1, 99))
def test_closed_form_pairs_equal_a_count(window, first, start, more):
    pairs = sum(k < first or q - k < window for q in range(start, start + more) for k in range(q + 1))
    assert sinks(window=window, first=first).pairs(start, start + more) == pairs


@given(st.integers(1, 9), st.integers(1, 4), st.integers(1, 5), st.integers(0, 99), st.integers(1, 99))
def test_block_sparse_pairs_equal_a_count(block, local, stride, start, more):
    sparse = block_sparse(block=block, local=local, stride=stride)
    query, key = np.arange(start, start + more)[:, None], np.arange(start + more)
    assert sparse.pairs(start, start + more) == sparse.mask(query, key).sum()


def test_built_in_formulas_need_no_device():
    code = f"""
import sys, tokattn, tokattn.experiments.embedding
from jax._src import xla_bridge
assert all(tokattn.estimate("tiny", context=9999, attention=name).prefill_flops for name in {BUILT_IN})
sys.exit(xla_bridge.backends_are_initialized())
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_function_gets_exact_pairs_across_tiles():
    query, key = np.arange(1000, 4500)[:, None], np.arange(4500)
    sparse = block_sparse(block=100, local=2, stride=3)
    assert count_pairs(sparse.mask, 1000, 4500) == ((key <= query) & sparse.mask_rule.sees(query, key)).sum()
    banded = sinks(window=70, first=3)
    assert count_pairs(banded.mask, 1000, 9000) == banded.pairs(1000, 9000)


def test_five_local_to_one_global():
    config = find("tiny", layers=12, attention={"layers": ["sliding"] * 5 + ["full"], "window": 100}).config
    assert [spec.mixer.name for spec in config.layer_specs[4:7]] == ["sliding", "full", "sliding"]
    assert costs.kv_bytes(config, 1000) == (10 * 100 + 2 * 1000) * 2 * 256 * 4


def test_latent_caches_only_the_latent():
    model = tokattn.load(
        "tiny", **MICRO, attention={"layers": ["latent"], "kv_rank": 6, "rope_dim": 2, "q_rank": 5}
    )
    assert model.init_cache(1, 10).nbytes == 2 * 10 * (6 + 2) * 4
    assert sum(leaf.size for leaf in jax.tree.leaves(model)) == costs.params(model.config)


def test_position_schemes_match_their_papers():
    config = find("tiny", heads=8, position="alibi").config
    assert alibi_slopes(config) == tuple(2.0**-n for n in range(1, 9))
    assert alibi_slopes(dataclasses.replace(config, heads=12, kv_heads=1))[8:] == tuple(
        2 ** -(n + 0.5) for n in range(4)
    )
    np.testing.assert_allclose(
        sinusoidal(jnp.array(3), 4), [np.sin(3), np.cos(3), np.sin(0.03), np.cos(0.03)], rtol=1e-5
    )


def test_a_variant_is_equal_to_itself_in_a_worker():
    assert pickle.loads(pickle.dumps(sliding(window=3))).mask == sliding(window=3).mask
    assert pickle.loads(pickle.dumps(block_sparse(block=3))).mask == block_sparse(block=3).mask


def test_the_picture_shows_the_mask():
    assert picture.density(sliding(window=2).mask_rule, 3).tolist() == [[1, 0, 0], [1, 1, 0], [0, 1, 1]]
    assert picture.density(sliding(window=100).mask_rule, 1024).sum() * 64 == sliding(window=100).pairs(
        0, 1024
    )
    assert tokattn.plot_mask("sinks", 64).axes[0].images[0].get_array().shape == (64, 64)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sliding(window=0), "window=0"),
        (lambda: sliding(widow=3), "no setting 'widow'"),
        (lambda: block_sparse(stride=0), "stride=0"),
        (lambda: pattern.resolve({"_target_": "no_such.module"}), "cannot import"),
    ],
)
def test_bad_variants_are_named(make, message):
    with pytest.raises(tokattn.UserError, match=message):
        make()
