"""Every variant's programs, through XLA's real GPU compiler. None of them runs."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest
from support import RECORDED, device_for, hardware, point_of

from tokattn import configs
from tokattn.measure import programs
from tokattn.measure.model_point import kernel_label
from tokattn.measure.program import Program
from tokattn.measure.training import train_step
from tokattn.model.generation import feed
from tokattn.model.transformer import abstract_model
from tokattn.theory import costs
from tokattn.theory.config import ITEM_BYTES

pytestmark = pytest.mark.target

VARIANTS = sorted(set(configs.options("attention")) - {"native"})
FUSED = ("full", "sliding", "latent", "local_global", "snapkv")
NATIVE = [
    (name, dtype) for name in ("h100", "t4") for dtype in ITEM_BYTES if dtype in hardware(name).flops_per_s
]
# Each buffer of the cache and each matrix has a number of entries that nothing else in a program has.
SHAPE = {"d_model": 448, "heads": 4, "kv_heads": 2, "head_dim": 64, "mlp_dim": 704, "vocab_size": 1000}
CONTEXT = 2051
INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\(", re.MULTILINE)
NO_NEW_BUFFER = {"parameter", "get-tuple-element", "bitcast", "tuple", "while", "opt-barrier"}


def small(attention, dtype, target, batch=1, **settings):
    layers = len(configs.read("attention", attention).get("layers", [attention]))
    settings = SHAPE | {"layers": layers, "attention": attention, "dtype": dtype} | settings
    return point_of("tiny", CONTEXT, batch, target, **settings)


def continued_prefill(point, device):
    model = abstract_model(point.config)
    cache = jax.eval_shape(lambda model: model.init_cache(1, CONTEXT), model)
    tokens, count = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(1, 48), (1,)])
    return Program(device, functools.partial(feed, fresh=False), model, tokens, count, cache, carries=True)


def written(text):
    """Each buffer that a kernel writes: its dtype, its entries, and whether it is an update in place.

    What a fusion computes on the way stays in registers, so only its result counts.
    """
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) .*\{\n((?:.+\n)*?)\}", text, re.MULTILINE))
    fused = set(re.findall(r" fusion\(.*calls=%([\w.-]+)", text))
    inner = {called for name in fused for called in re.findall(r"calls=%([\w.-]+)", bodies[name])}
    for name in bodies.keys() - fused - inner:
        for line in bodies[name].splitlines():
            _, result, operation = INSTRUCTION.match(line).groups()
            body = bodies[re.search(r"calls=%([\w.-]+)", line)[1]] if operation == "fusion" else line
            in_place = " dynamic-update-slice(" in body or " scatter(" in body
            for dtype, shape in re.findall(r"(\w+)\[([\d,]+)\]", result) * (operation not in NO_NEW_BUFFER):
                yield dtype, math.prod(map(int, shape.split(","))), in_place


def faults_of_decoding(point, program):
    model = abstract_model(point.config)
    cache = jax.tree.leaves(
        jax.eval_shape(lambda model: model.init_cache(point.batch, CONTEXT).layers, model)
    )
    # A recurrent state is rewritten whole at each step, so only stores of tokens count.
    stores = {leaf.size for leaf in cache if leaf.ndim == 3 and leaf.shape[1] > SHAPE["head_dim"]}
    matrices = {leaf.size for leaf in jax.tree.leaves(model) if leaf.ndim == 2}
    for dtype, entries, in_place in written(program.text):
        is_wider = dtype == "f32" and point.config.dtype != "float32"
        if entries in stores and (is_wider or not in_place):
            yield f"the cache is copied to {dtype}"
        if entries in matrices and is_wider:
            yield "a matrix is widened"
    if program.aliased_bytes < sum(leaf.size * leaf.dtype.itemsize for leaf in cache):
        yield "the cache is not updated in place"


@pytest.mark.parametrize("attention", VARIANTS)
@pytest.mark.parametrize(("target", "dtype"), NATIVE)
def test_every_program_compiles_and_decoding_copies_nothing(target, dtype, attention):
    point, device = small(attention, dtype, target), device_for(target)
    is_fused = "cudnn" in kernel_label(point.config, CONTEXT, device.chip)
    expected = target == "h100" and dtype != "float32" and attention in FUSED
    assert is_fused == expected
    assert ("__cudnn$fmha" in programs.prefill(point, device).text) == is_fused
    if not point.layer[0].refusal_for("training"):  # at an odd length
        assert ("__cudnn$fmhaSoftmaxBackward" in train_step(point, device).text) == is_fused
    assert continued_prefill(point, device).aliased_bytes >= point.layer[0].cache_bytes(point.config, CONTEXT)
    assert not set(faults_of_decoding(point, programs.decoding(point, device)))


@pytest.mark.parametrize(("target", "dtype"), [("h100", "bfloat16"), ("t4", "float16")])
@pytest.mark.parametrize(("batch", "kv_heads"), [(1, 4), (3, 4), (3, 1)])
def test_nor_does_it_in_other_layouts(target, dtype, batch, kv_heads):
    point = small("full", dtype, target, batch, kv_heads=kv_heads)
    assert not set(faults_of_decoding(point, programs.decoding(point, device_for(target))))


@pytest.mark.parametrize(("target", "dtype"), [("h100", "bfloat16"), ("t4", "float16")])
@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_text-shared", "deepseek_v3"])
def test_experts_sink_logits_and_shared_caches_compile(target, dtype, name):
    point = point_of(RECORDED / name / "config.json", CONTEXT, 1, target, dtype=dtype, kernel="blockwise")
    cache_bytes = costs.kv_bytes(point.config, CONTEXT)
    assert programs.prefill(point, device_for(target)).peak_bytes > cache_bytes
    assert programs.decoding(point, device_for(target)).aliased_bytes >= cache_bytes


def test_widening_is_seen_where_it_does_happen():
    point = small("full", "bfloat16", "t4")  # which it emulates
    faults = set(faults_of_decoding(point, programs.decoding(point, device_for("t4"))))
    assert {"the cache is copied to f32", "a matrix is widened"} <= faults


def latent(key_dim, rope_dim, value_dim):
    return configs.read("attention", "latent") | {
        "key_dim": key_dim,
        "rope_dim": rope_dim,
        "value_dim": value_dim,
    }


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("h100", {"head_dim": 256}),
        ("h100", {"attention": latent(128, 32, 128)}),
        ("h100", {"attention": latent(32, 32, 192)}),
        ("h200", {"attention": latent(128, 64, 128)}),
        ("b200", {"attention": latent(128, 64, 128)}),
        ("a100", {"head_dim": 128}),
        ("l4", {"head_dim": 128, "attention": "sliding"}),
    ],
)
def test_cudnn_has_gradients_for_the_heads_that_it_is_offered(target, settings):
    point = point_of("tiny", 1101, 1, target, dtype="bfloat16", **settings)
    core = point.core()
    gradients = jax.grad(lambda *qkv: core.function(*qkv).astype(jnp.float32).sum(), (0, 1, 2))
    assert "__cudnn$fmhaSoftmaxBackward" in Program(device_for(target), gradients, *core.inputs).text
