import os
import pickle
import subprocess
import sys

import cloudpickle
import jax
import numpy as np
import pytest
from support import MICRO

import tokattn
from tokattn.attention import pattern
from tokattn.model.inspection import Applied, applied, fingerprint
from tokattn.model.source import find
from tokattn.model.trained_config import Absent
from tokattn.model.transformer import reconfigured

TOKENS = np.arange(1, 9)[None]
CELL = """
from dataclasses import dataclass
import jax, jax.numpy as jnp, numpy as np, tokattn
from flax import nnx
from tokattn.attention.variants.full import full

GAIN, START, WORK, CHUNK, LEAK, WINDOW, KEPT, PAIRS = 1.0, 1.0, 1, 128, 0, 3, 8, 1
SIZE = 1
TABLE = np.ones(2000, np.float32)

class Layer(nnx.Module):
    def __init__(self, config):
        self.size = SIZE
        self.weight = nnx.Param(jnp.full(config.d_model, START))

    def init_cache(self, batch, capacity):
        return jnp.zeros((batch, self.weight.shape[0]), jnp.float32)

    def __call__(self, x, span, cache):
        x = GAIN * self.weight[...] * x * jnp.asarray(TABLE)[1000] * span.real[..., None]
        sums = x.cumsum(1) + (0 if cache is None else cache[:, None] + LEAK)
        return sums + min(CHUNK, span.width) // 100, None if cache is None else sums[:, -1]

@dataclass(frozen=True)
class Sum(tokattn.Variant):
    def build(self, config, rngs):
        return Layer(config)

    def flops(self, config, start, stop):
        return WORK * (stop - start)

@dataclass(frozen=True)
class Wrapped(tokattn.Variant):
    def build(self, config, rngs):
        return full.build(config, rngs)

def near(q, k):
    return (q - k < WINDOW) & (jnp.asarray(TABLE)[k] > 0)

@tokattn.mask_variant(keep=lambda: tokattn.Keep(KEPT), pairs=lambda length: PAIRS * length)
def mask(q, k):
    return near(q, k)
"""


def notebook(code=CELL):
    names = {"__name__": "__main__"}
    exec(code, names)
    return names


def micro(attention, **settings):
    return find("tiny", **MICRO | settings, attention=attention).config


def load(attention, **settings):
    return tokattn.load("tiny", **MICRO, attention=attention, **settings)


def digest(attention, **options):
    config = micro(attention)
    return fingerprint(config.attention[0], config, **options)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        *(("Sum", f"{name} = 2") for name in ("GAIN", "START", "WORK", "LEAK", "SIZE")),
        ("Sum", "CHUNK = 256"),
        *(("mask", f"{name} = 2") for name in ("WINDOW", "KEPT", "PAIRS")),
        *((name, "TABLE[1000] = 0") for name in ("Sum", "mask")),
    ],
)
def test_a_fingerprint_follows_what_the_code_reads(name, change):
    names = notebook()
    before = digest(names[name])
    exec(change, names)
    assert digest(names[name]) != before


def test_a_fingerprint_looks_as_far_as_the_context():
    one, other = (notebook(f"{CELL}\nCHUNK = {chunk}")["Sum"] for chunk in (4096, 8192))
    assert digest(one, context=5000) != digest(other, context=5000)


@pytest.mark.parametrize("name", ["Sum", "mask"])
def test_a_fingerprint_follows_code_and_not_comments(name):
    commented = CELL.replace("\n\n", "\n\n# A remark.\n").replace("sums", "totals")
    edited = CELL.replace("< WINDOW", "<= WINDOW").replace("x.cumsum", "x.cumprod")
    original = digest(notebook()[name])
    assert digest(notebook(commented)[name]) == original != digest(notebook(edited)[name])


@pytest.mark.slow
def test_a_fingerprint_is_the_same_in_another_process():
    names = notebook()
    configs = [micro(names[name]) for name in ("Sum", "Wrapped", "mask")]
    code = """
import pickle, sys
from tokattn.model.inspection import fingerprint
print(*(fingerprint(config.attention[0], config) for config in pickle.load(sys.stdin.buffer)))
"""
    theirs = subprocess.check_output([sys.executable, "-c", code], input=cloudpickle.dumps(configs))
    assert theirs.decode().split() == [fingerprint(config.attention[0], config) for config in configs]


@pytest.mark.slow
def test_a_worker_gets_the_globals_of_an_imported_file_as_they_are_now(tmp_path, monkeypatch):
    (tmp_path / "imported_variants.py").write_text(CELL)
    monkeypatch.syspath_prepend(tmp_path)
    import imported_variants

    imported_variants.WINDOW = imported_variants.GAIN = 5
    config = micro([imported_variants.Sum, imported_variants.mask])
    with pattern.pickled_by_value(config.attention):
        sent = cloudpickle.dumps(config)
    assert not cloudpickle.list_registry_pickle_by_value()
    code = """
import pickle, sys
from tokattn.model.inspection import fingerprint
config = pickle.load(sys.stdin.buffer)
print(*(fingerprint(variant, config) for variant in config.attention))
"""
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    theirs = subprocess.check_output(
        [sys.executable, "-c", code], input=sent, env=os.environ | {"PYTHONPATH": path}
    )
    assert theirs.decode().split() == [fingerprint(variant, config) for variant in config.attention]


@pytest.mark.parametrize("change", ["GAIN = 3.0", "TABLE[1000] = 3"])
def test_a_module_is_loaded_with_the_new_value(change):
    def logits(model):
        return tokattn.generate(model, TOKENS, 2, return_logits=True)[1]

    names = notebook()
    old = load(names["Sum"])
    before = logits(old)
    exec(change, names)
    expected = logits(load(notebook(f"{CELL}\n{change}")["Sum"]))
    assert np.abs(before - expected).max() > 1e-2
    np.testing.assert_allclose(logits(load(names["Sum"])), expected, atol=1e-5)
    np.testing.assert_allclose(logits(reconfigured(old, micro(names["Sum"]))), expected, atol=1e-5)


def test_a_model_whose_module_has_changed_compiles_nothing_new():
    names = notebook()
    model = load(names["Sum"])
    names["START"] = 2.0  # read only when a layer is built
    with jax.default_matmul_precision("bfloat16"), tokattn.mesh():
        assert np.isfinite(model(TOKENS)).all()
    names["GAIN"] = 2.0
    with pytest.raises(tokattn.UserError, match="load it again"):
        model(TOKENS[:, :5])


def test_check_sees_a_modules_new_value():
    names = notebook()
    names["WORK"] = 0  # it has no matmuls
    assert tokattn.check(names["Sum"], length=12)
    names["LEAK"] = 1
    with pytest.raises(tokattn.BrokenVariant, match="cached equals uncached"):
        tokattn.check(names["Sum"], length=12)


def test_a_loaded_modules_config_survives_pickling():
    config = load(notebook()["Sum"]).config
    assert pickle.loads(cloudpickle.dumps(config)) == config
    assert (repr(config.attention[0]), config.attention[0].settings) == ("Sum()", {})


@pytest.mark.parametrize(
    ("attention", "settings", "expected"),
    [
        ("sliding", {}, (2, "alibi", "int8")),
        ("full", {"position": "none", "cache_dtype": None, "dtype": "float16"}, (2, "none", "float16")),
        ("latent", {}, (None, "alibi", "int8")),
        ("linear", {}, (2, None, "float32")),
        ("linear", {"position": "rope", "cache_dtype": None, "dtype": "bfloat16"}, (2, "rope", "float32")),
        (["latent", "linear"], {}, (2, "alibi", "int8+float32")),
        ("Sum", {}, (None, None, "float32")),
        ("Sum", {"position": "none", "heads": 1, "kv_heads": 1}, (None, None, "float32")),
        ("Sum", {"position": "sinusoidal"}, (None, "sinusoidal", "float32")),
        ("Sum", {"position": "learned", "max_context": 9}, (None, "learned", "float32")),
        (["Sum", "latent"], {}, (None, "alibi", "float32+int8")),
        ("Wrapped", {}, (2, "alibi", "int8")),
        ("Wrapped", {"position": "rope", "kv_heads": 1, "cache_dtype": "float16"}, (1, "rope", "float16")),
        ("Wrapped", {"position": "none", "heads": 1, "kv_heads": 1}, (1, "none", "int8")),
        ([tokattn.Variant()], {}, (None, None, None)),
        ([Absent("mine")], {}, (None, None, None)),
    ],
)
def test_only_what_the_layers_use_is_applied(attention, settings, expected):
    names = notebook()
    layers = [names.get(name, name) for name in (attention if isinstance(attention, list) else [attention])]
    config = micro(layers, **{"position": "alibi", "cache_dtype": "int8"} | settings)
    assert applied(config) == Applied(*expected)


@pytest.mark.parametrize("name", ["full", "latent", "linear", "top_blocks"])
@pytest.mark.parametrize("position", ["rope", "none"])
def test_built_in_variants_declare_what_tracing_finds(name, position):
    (built_in,) = pattern.resolve(name)

    class Same(tokattn.Variant):
        def build(self, config, rngs):
            return built_in.build(config, rngs)

    settings = {"position": position, "dtype": "bfloat16"}
    assert applied(micro(Same, **settings)) == applied(micro(built_in, **settings))


def test_built_in_variants_are_inspected_without_a_device():
    code = """
import sys
from jax._src import xla_bridge
from tokattn.model.inspection import applied, fingerprint
from tokattn.model.source import find
config = find("tiny", attention=["block_sparse", "latent", "linear"]).config
assert applied(config).kv_heads and {fingerprint(variant, config) for variant in config.attention} == {None}
sys.exit(xla_bridge.backends_are_initialized())
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("attention", "stored"),
    [("linear", "float32"), ("Sum", "float32"), ("Wrapped", "int8"), (("full", "linear"), "int8+float32")],
)
def test_estimate_reports_the_dtype_that_is_stored(attention, stored):
    cost = tokattn.estimate("tiny", attention=notebook().get(attention, attention), cache_dtype="int8")
    assert cost.cache_dtype == stored
    assert any("int8" in note for note in cost.notes) == ("int8" not in stored)


def test_load_refuses_a_cache_dtype_that_no_layer_takes():
    names = notebook()
    with pytest.raises(tokattn.Unsupported, match="attention sum ignores cache_dtype=int8"):
        load(names["Sum"], cache_dtype="int8")
    for attention, dtype in [
        (names["Sum"], "float32"),
        (names["Wrapped"], "int8"),
        (["full", names["Sum"]], "int8"),
    ]:
        cache = load(attention, cache_dtype=dtype).init_cache(1, 4)
        assert jax.tree.leaves(cache)[0].dtype == dtype
