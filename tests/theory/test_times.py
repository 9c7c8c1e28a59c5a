import dataclasses
import math

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from support import hardware

import tokattn
from tokattn import configs
from tokattn.attention.variant import Variant
from tokattn.attention.variants.full import full
from tokattn.theory.hardware import Hardware
from tokattn.theory.times import kernels
from tokattn.theory.times.constants import Timing
from tokattn.theory.times.passes import PARTS

GPUS = sorted(configs.options("hardware"))
SERVER = {"weight_format": "fp8", "cache_dtype": "fp8", "tensor": 4, "context": 2048, "new_tokens": 1024}
CARD = {"name": "Card", "memory_bytes": 48e9, "bytes_per_s": 864e9, "flops_per_s": {"bfloat16": 362e12}}


def parts(cost, name):
    return {part: getattr(cost, f"{name}_{part}_s") for part in PARTS}


def test_a_kernel_by_hand():
    kernel = kernels.KernelModel(1.0, 0.5, 0.25, 2, depth_s=0.1, depth_limit=20, task_s=0.5)
    work = kernels.Work(flops=15, traffic_bytes=100, depth=50, tasks=4)
    assert kernel.seconds(work, 10, 100) == pytest.approx(1 + math.hypot(3, 4) + 2 + 2)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    model=st.sampled_from(["llama-3.2-1b", "llama-3.1-70b", "gpt-oss-120b", "qwen3.5-27b", "deepseek-v3.2"]),
    device=st.sampled_from(GPUS),
    weight_format=st.sampled_from([None, "fp8", "int8", "int4", "nvfp4"]),
    tensor=st.sampled_from([1, 2, 8]),
    context=st.integers(1, 200_000),
    batch=st.integers(1, 512),
)
def test_no_prediction_beats_the_floor_and_its_parts_add_up(model, device, **asked):
    cost = tokattn.estimate(model, hardware=device, **asked)
    for name, whole in (("prefill", "prefill"), ("decode", "decode_per_token")):
        low, high = (getattr(cost, f"{whole}_predicted_{end}_s") for end in ("low", "high"))
        predicted = getattr(cost, f"{whole}_predicted_s")
        assert getattr(cost, f"{whole}_roofline_s") <= low <= predicted < high
        assert sum(parts(cost, name).values()) == pytest.approx(predicted)
        assert (parts(cost, name)["communication"] > 0) == (asked["tensor"] > 1)
        assert (parts(cost, name)["experts"] > 0) == (cost.active_params < cost.params)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(context=st.integers(1, 60_000), new_tokens=st.integers(1, 8192), concurrency=st.integers(1, 2048))
def test_a_servers_prices_add_up_to_its_rent(**load):
    cost = tokattn.estimate("llama-3.1-70b", **SERVER | load, hourly_price_usd=2.5)
    answers_an_hour = 3600 * cost.output_tokens_per_s / cost.new_tokens
    each_usd = cost.context * cost.million_input_tokens_usd + cost.new_tokens * cost.million_output_tokens_usd
    assert answers_an_hour * each_usd / 1e6 == pytest.approx(4 * 2.5)
    assert sum(parts(cost, "per_output_token").values()) == pytest.approx(cost.per_output_token_s)
    assert cost.per_output_token_roofline_s <= cost.per_output_token_low_s < cost.per_output_token_s
    assert cost.first_token_s >= cost.prefill_predicted_s
    assert cost.running_requests == min(cost.concurrency, cost.largest_concurrency)


def test_more_requests_are_slower_and_cheaper_until_memory_is_full():
    costs = [
        tokattn.estimate("llama-3.1-70b", **SERVER, concurrency=count, hourly_price_usd=1)
        for count in (1, 8, 64, 1000, 2000)
    ]
    assert np.all(np.diff([cost.per_output_token_s for cost in costs[:4]]) > 0)
    assert np.all(np.diff([cost.million_output_tokens_usd for cost in costs[:4]]) < 0)
    assert all(cost.million_cached_tokens_usd < cost.million_input_tokens_usd / 10 for cost in costs)
    full_up, beyond = costs[-2:]
    assert beyond.output_tokens_per_s == full_up.output_tokens_per_s
    assert beyond.first_token_s > 2 * full_up.first_token_s
    assert any("wait for memory" in note for note in beyond.notes)


def test_the_largest_concurrency_by_hand():
    cost = tokattn.estimate("llama-3.1-8b", context=7168, new_tokens=1024)
    assert cost.concurrency == 1
    assert cost.largest_concurrency == (0.9 * 84_942_979_072 - 2 * 8_030_261_248) // (8192 * 131_072)


def test_a_kv_head_is_not_divided():
    def decode_s(tensor, **layer):
        return tokattn.estimate(
            "llama-3.1-8b", context=65536, batch=32, tensor=tensor, **layer
        ).decode_attention_s

    assert decode_s(8) == pytest.approx(decode_s(1) / 8, rel=0.1)
    assert decode_s(8, kv_heads=2) == pytest.approx(decode_s(2, kv_heads=2), rel=0.1)


def test_devices_share_the_weights():
    one, four = (tokattn.estimate("llama-3.1-70b", context=16, tensor=count) for count in (1, 4))
    assert (one.serves, four.serves) == (False, True) and one.weights_bytes == four.weights_bytes
    assert one.serving_bytes / 4 < four.serving_bytes < 1.01 * one.serving_bytes / 4


@pytest.mark.parametrize("load", [{"concurrency": 4}, {"batch": 4}])
def test_what_does_not_fit_has_no_price(load):
    cost = tokattn.estimate("llama-3.1-70b", **load, hourly_price_usd=1)
    assert cost.million_output_tokens_usd is cost.output_to_input_ratio is None
    assert any("no prices" in note for note in cost.notes)


@pytest.mark.parametrize("new_tokens", [1, 16, 1024])
def test_throughput_never_falls_with_concurrency_nor_passes_the_floor(new_tokens):
    asked = {"hardware": "l4", "context": 8192, "new_tokens": new_tokens, "hourly_price_usd": 3.6}
    costs = [tokattn.estimate("llama-3.2-1b", **asked, concurrency=count) for count in (1, 2, 4, 16)]
    assert np.all(np.diff([cost.output_tokens_per_s for cost in costs]) > -1e-9)
    alone = costs[0]
    assert alone.first_token_s == pytest.approx(alone.prefill_predicted_s)
    least_s = alone.prefill_roofline_s + (new_tokens - 1) * alone.per_output_token_roofline_s
    assert alone.output_tokens_high_per_s <= 1.000001 * new_tokens / least_s
    assert alone.million_output_tokens_low_usd >= 0.999999e3 * alone.per_output_token_roofline_s


def test_a_cached_tokens_price_does_not_depend_on_the_answer():
    short, long = (tokattn.estimate("llama-3.1-8b", new_tokens=n, hourly_price_usd=1) for n in (16, 32768))
    shares = [cost.million_cached_tokens_usd / cost.million_input_tokens_usd for cost in (short, long)]
    assert shares[0] == pytest.approx(shares[1])


def test_int8_is_no_faster_than_fp8_and_says_that_it_was_not_measured():
    fp8, int8 = (tokattn.estimate("llama-3.1-8b", context=4096, weight_format=one) for one in ("fp8", "int8"))
    assert int8.prefill_predicted_s == pytest.approx(fp8.prefill_predicted_s, rel=0.01)
    assert [any("No kernel in" in note for note in cost.notes) for cost in (fp8, int8)] == [False, True]


def test_devices_do_not_divide_an_index():
    one, eight = (tokattn.estimate("deepseek-v3.2", context=32768, tensor=count) for count in (1, 8))
    assert eight.prefill_attention_s > one.prefill_attention_s / 3


@dataclasses.dataclass(frozen=True)
class Declared(Variant):
    """Full attention's costs, with a part of its cache read."""

    read: float = 1
    more_params: int = 0

    def params(self, config):
        return full.params(config) + self.more_params

    def projection_flops(self, config):
        return full.projection_flops(config)

    def cache_bytes(self, config, context):
        return full.cache_bytes(config, context)

    def flops(self, config, start, stop):
        return round(self.read * full.flops(config, start, stop))

    def cache_traffic_bytes(self, config, start, stop):
        return round(self.read * full.cache_traffic_bytes(config, start, stop))


def test_a_users_variant_is_predicted_from_what_it_declares(monkeypatch):
    monkeypatch.setattr("tokattn.model.inspection.stored_dtype", lambda config: config.dtype)

    def cost(attention):
        return tokattn.estimate("llama-3.1-8b", context=32768, batch=16, attention=attention)

    usual, same, half = cost("full"), cost(Declared()), cost(Declared(0.5))
    assert same.decode_per_token_predicted_s == pytest.approx(usual.decode_per_token_predicted_s, rel=0.05)
    assert same.prefill_predicted_s == pytest.approx(usual.prefill_predicted_s, rel=0.05)
    assert half.decode_attention_s == pytest.approx(same.decode_attention_s / 2, rel=0.05)
    heavy = cost(Declared(more_params=10**9))
    assert heavy.decode_per_token_predicted_s > heavy.decode_per_token_roofline_s
    assert cost(Variant()).decode_per_token_predicted_s is None


@pytest.mark.parametrize("device", [*GPUS, CARD])
def test_unmeasured_hardware_has_a_note_and_a_wider_range(device):
    cost, measured = (tokattn.estimate("llama-3.2-1b", hardware=one) for one in (device, "h100"))
    width, usual = (one.prefill_predicted_high_s / one.prefill_predicted_s for one in (cost, measured))
    borrows = device not in ("a100", "h100", "h200", "b200")
    assert any("borrow" in note for note in cost.notes) == (width > 1.01 * usual) == borrows


def test_constants_survive_their_file():
    timing = hardware("h100").timing
    assert Timing.of(yaml.safe_load(timing.as_yaml())["timing"]) == timing


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        ({"tensor": 16}, "more than one node"),
        ({"tensor": 3}, "must divide the 32 heads"),
        ({"tensor": 4, "expert": 3}, "must divide tensor"),
        ({"tensor": 4, "expert": 2}, "has no experts"),
        ({"tensor": 2, "hardware": CARD}, "link_bytes_per_s"),
        ({"concurrency": 0}, "concurrency"),
        ({"concurrency": 2, "batch": 2}, "leave out batch"),
        ({"new_tokens": 0}, "new_tokens"),
        ({"hourly_price_usd": -1}, "above 0"),
        ({"hardware": CARD | {"timing": "h1000"}}, "unknown hardware"),
        ({"hardware": CARD | {"timing": {"kernels": {}}}}, "hardware.timing"),
    ],
)
def test_what_cannot_be_predicted_is_refused(asked, named):
    with pytest.raises(tokattn.UserError, match=named):
        tokattn.estimate("llama-3.1-8b", **asked)


def test_a_file_can_borrow_from_any_preset():
    timing, through_t4 = (Hardware.of(CARD | {"timing": name}).timing for name in ("a100", "t4"))
    assert timing.kernels == hardware("a100").timing.kernels and timing == through_t4
