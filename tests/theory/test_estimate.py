import dataclasses
import functools
import os
import subprocess
import sys

import numpy as np
import pytest
from support import RECORDED

import tokattn
from tokattn import configs
from tokattn.attention.variant import Variant
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.predictions import model_columns
from tokattn.measure.quantities import flattened
from tokattn.model.source import find
from tokattn.theory.hardware import Hardware

llama = functools.partial(tokattn.estimate, "llama-3.1-8b")
CARD = {"name": "card", "memory_bytes": 40e9, "bytes_per_s": 1e12, "flops_per_s": {"bfloat16": 1e14}}
GPU = configs.read("hardware", "t4")["gpu"]


def test_llama_by_hand():
    estimate = llama(context=8192, batch=2, hardware=CARD)
    layers, head = 32 * (4096 * (6144 + 4096) + 3 * 4096 * 14336), 128256 * 4096
    pair = 32 * 32 * 4 * 128
    assert (estimate.params, estimate.kv_bytes) == (8_030_261_248, 2 * 8192 * 131_072)
    assert estimate.prefill_flops == 2 * (8192 * 2 * layers + 2 * head + pair * 8192 * 8193 // 2)
    assert estimate.decode_flops == 2 * (2 * layers + 2 * head + pair * 8192)
    assert estimate.decode_traffic_bytes == 2 * (estimate.params - head + 2 * 4096) + estimate.kv_bytes
    assert (estimate.prefill_roofline_s, estimate.prefill_bound) == (estimate.prefill_flops / 1e14, "compute")
    assert estimate.decode_per_token_roofline_s == estimate.decode_traffic_bytes / 1e12
    assert estimate.decode_bound == "bandwidth"
    assert estimate.largest_decode_batch == (40 * 10**9 - 2 * estimate.params) // 2**30


def test_it_equals_what_the_sweeps_predict():
    settings = {"dtype": "float32", "cache_dtype": "int8", "attention": "local_global", "kernel": "naive"}
    swept = flattened(
        model_columns(ModelPoint(axes={}, source=find("small", **settings), context=2000, batch=3))
    )
    ours = dataclasses.asdict(tokattn.estimate("small", context=2000, batch=3, **settings))
    ours |= {"kv_predicted_bytes": ours["kv_bytes"], "peak_predicted_bytes": ours["peak_bytes"]}
    shared = ours.keys() & swept.keys()
    assert len(shared) == 9 and all(ours[name] == swept[name] for name in shared)


def test_the_longest_context_and_largest_batch_are_the_last_that_fit():
    estimate = llama(context=4096, batch=3)
    longest, largest = estimate.longest_context_tokens, estimate.largest_batch
    assert llama(context=longest, batch=3).fits and not llama(context=longest + 1, batch=3).fits
    assert llama(context=4096, batch=largest).fits and not llama(context=4096, batch=largest + 1).fits


def test_jaxs_share_is_stated_and_changes_nothing_else():
    unknown, quarter = llama(hardware=CARD), llama(hardware=CARD | {"jax_memory_share": 0.25})
    assert (unknown.jax_memory_bytes, quarter.jax_memory_bytes) == (None, 10 * 10**9)
    assert quarter.fits and quarter.peak_bytes > quarter.jax_memory_bytes
    assert dataclasses.replace(quarter, jax_memory_bytes=None) == unknown


def test_nothing_fits_where_the_weights_do_not():
    estimate = llama(hardware="t4")
    assert (estimate.longest_context_tokens, estimate.largest_batch, estimate.largest_decode_batch) == (
        0,
        0,
        0,
    )


def test_a_context_past_the_limit_is_marked():
    assert [tokattn.estimate("gpt2", context=n).past_model_limit for n in (1024, 1025)] == [False, True]


def test_what_ifs():
    whole = llama(context=1000).kv_bytes
    assert llama(context=1000, kv_heads=1).kv_bytes == whole // 8
    assert llama(context=1000, attention="sliding", window=100).kv_bytes == whole // 10
    assert llama(context=1000, cache_dtype="int8").kv_bytes == whole // 256 * 132


def test_numpy_integers_do_not_overflow():
    assert llama(context=np.int32(2**20), batch=np.int64(2**20)) == llama(context=2**20, batch=2**20)


def test_a_variant_that_declares_no_costs_gives_none():
    estimate = llama(attention=Variant())
    assert {estimate.params, estimate.kv_bytes, estimate.prefill_roofline_s, estimate.largest_batch} == {None}


@pytest.mark.parametrize("hardware", configs.options("hardware"))
def test_every_preset_gives_times_in_its_usual_dtype(hardware):
    estimate = tokattn.estimate("llama-3.2-1b", context=4096, hardware=hardware)
    assert (estimate.prefill_bound, estimate.decode_bound, estimate.fits) == ("compute", "bandwidth", True)


@pytest.mark.parametrize(
    ("name", "datasheet_flops_per_s"),  # float32 without tensor cores
    [("t4", 8.1e12), ("l4", 30.3e12), ("a100", 19.5e12), ("h100", 67e12), ("h200", 67e12), ("b200", 75e12)],
)
def test_a_gpus_cores_and_clock_give_its_datasheets_rate(name, datasheet_flops_per_s):
    gpu = Hardware.of(configs.read("hardware", name)).gpu
    assert 2 * gpu.cores * gpu.fpus_per_core * gpu.clock_hz == pytest.approx(datasheet_flops_per_s, rel=0.01)


def test_a_dtype_without_a_rate_has_bytes_but_no_times():
    estimate = llama(hardware="t4", dtype="bfloat16")
    assert estimate.kv_bytes and estimate.prefill_roofline_s is None
    assert "dtype=float16" in estimate.notes[0]
    assert "emulates bfloat16" in estimate.notes[1]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"context": 0}, "context=0"),
        ({"context": 1e3}, "whole number"),
        ({"context": 2**30}, "at most"),
        ({"batch": True}, "batch=True"),
        ({"dtype": "int4"}, "unknown dtype"),
        ({"window": 8}, "no setting 'window'"),
        ({"attention": "latent", "kv_heads": 1}, "kv_heads has no effect"),
        ({"hardware": "h1000"}, "choose from a100"),
        ({"hardware": CARD | {"memory_bytes": 80}}, "base units"),
        ({"hardware": CARD | {"bytes_per_s": float("nan")}}, "bytes_per_s=nan"),
        ({"hardware": CARD | {"flops_per_s": 1e14}}, "for each dtype"),
        ({"hardware": CARD | {"flops_per_s": {"bf16": 1e14}}}, "'bf16'"),
        ({"hardware": CARD | {"memory_gb": 80}}, "memory_gb is not a setting"),
        ({"hardware": {"name": "card"}}, "memory_bytes is missing"),
        ({"hardware": CARD | {"jax_memory_share": 75}}, "jax_memory_share=75 must be above 0 and at most 1"),
        ({"hardware": CARD | {"jax_memory_share": "most"}}, "jax_memory_share='most'"),
        ({"hardware": CARD | {"gpu": "t4"}}, "hardware.gpu='t4' is not a block"),
        ({"hardware": CARD | {"gpu": {"kind": "card"}}}, "hardware.gpu.capability is missing"),
        ({"hardware": CARD | {"gpu": GPU | {"sms": 40}}}, "hardware.gpu.sms is not a setting"),
        ({"hardware": CARD | {"gpu": GPU | {"kind": 4}}}, "hardware.gpu.kind=4 must be a name"),
        ({"hardware": CARD | {"gpu": GPU | {"capability": 7.5}}}, "such as 75 for 7.5"),
        ({"hardware": CARD | {"gpu": GPU | {"cores": 0}}}, "hardware.gpu.cores=0 must be a whole number"),
        ({"hardware": CARD | {"gpu": GPU | {"clock_hz": 1.59}}}, "clock_hz=1.59 must be a number in base"),
    ],
)
def test_bad_settings_are_refused(settings, named):
    with pytest.raises(tokattn.UserError, match=named):
        llama(**settings)


def test_a_hub_id_fetches_only_its_config(monkeypatch):
    asked = []

    def download(hub_id, allow_patterns):
        asked.extend(allow_patterns)
        return RECORDED / "llama"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert (
        tokattn.estimate("owner/name", kv_heads=1).kv_bytes
        == tokattn.estimate(RECORDED / "llama").kv_bytes // 2
    )
    assert asked == ["config.json", "generation_config.json", "hf_quant_config.json"]


def test_no_device_is_needed():
    code = "import tokattn; print(tokattn.estimate('llama-3.1-8b', context=1, attention='sinks').kv_bytes)"
    environment = os.environ | {"JAX_PLATFORMS": "none_such"}  # starting a backend would fail
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.stdout == "131072\n", done.stderr
