import dataclasses
from dataclasses import dataclass

import jax.numpy as jnp
import pytest
from flax import nnx

import tokattn
from tokattn.attention.kernels import blockwise, naive, xla
from tokattn.attention.variants.full import full
from tokattn.model import conformance
from tokattn.model.source import build_config, find
from tokattn.theory import costs


class SumLayer(nnx.Module):
    """A running sum, with one fault to choose from."""

    def __init__(self, config, fault):
        self.gain, self.fault = nnx.Param(jnp.ones(config.d_model)), fault

    def init_cache(self, batch, capacity):
        return jnp.zeros((batch, self.gain.size))

    def __call__(self, x, span, cache):
        x = x * self.gain[...]
        past = 0 * x[:, 0] if cache is None or self.fault == "forgets" else cache
        out = x.cumsum(1) + past[:, None]
        if self.fault == "peeks":
            out += x.mean(1, keepdims=True)
        if self.fault == "steep":
            out += jnp.sqrt(0 * x**2)
        if self.fault == "crashes" and span.width == 1:
            raise KeyError("no such slot")
        kept = x if self.fault == "keeps padding" else x * span.real[..., None]
        return out, None if cache is None else past + kept.sum(1)


@dataclass(frozen=True)
class Sum(tokattn.Variant):
    fault: str = ""

    def build(self, config, rngs):
        return SumLayer(config, self.fault)

    def cache_bytes(self, config, context):
        return {"boasts": 1, "": 4 * config.d_model}.get(self.fault)

    def params(self, config):
        return 1 if self.fault == "miscounts" else None


@dataclass(frozen=True)
class Declaring(tokattn.Variant):
    """Full attention, with a share of its true FLOPs."""

    share: float = 1
    projection_share: float = 1

    def build(self, config, rngs):
        return full.build(config, rngs)

    def flops(self, config, start, stop):
        return max(int(self.share * full.flops(config, start, stop)), 1)

    def projection_flops(self, config):
        return int(self.projection_share * full.projection_flops(config))


def test_a_sound_module_passes_and_undeclared_costs_stay_empty():
    checked = tokattn.check(Sum, length=20)
    assert "causality" in checked and "mask" not in checked
    assert checked.skipped.keys() == {"mask", "kernels agree", "declared FLOPs"}
    assert checked.covered["declared costs"] == "cache_bytes"
    assert "not checked: mask (it has none)" in repr(checked)
    config = find("tiny", attention=Sum()).config
    assert costs.kv_bytes(config, 99) == 4 * 4 * 256
    assert costs.params(config) is costs.forward_flops(config, 0, 99) is costs.peak_bytes(config, 99) is None


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("peeks", "causality: changing the tokens from 1 on changes the output at position 0"),
        ("forgets", "cached equals uncached: decoding from the cache differs from recomputing at position 5"),
        ("keeps padding", r"fails\. chunked equals whole"),
        ("boasts", r"fails\. declared costs: cache_bytes says 1 at 3 tokens, but the buffers take 128"),
        ("miscounts", r"fails\. declared costs: params says 1, but the layer has 32"),
        ("steep", r"fails\. finite gradients"),
        ("crashes", "cached equals uncached: KeyError"),
    ],
)
def test_a_broken_module_is_caught(fault, message):
    with pytest.raises(tokattn.BrokenVariant, match=message):
        tokattn.check(Sum(fault), length=20)


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        (
            lambda q, k: q - k <= 500,
            {"keep": lambda: tokattn.Keep(last=500)},
            "query at 500 sees the key at 0.*dropped",
        ),
        (lambda q, k: k < q, {}, "query at 0 sees no key"),
        (lambda q, k: (q - k) % 2 == 0, {"sees_all_kept": True}, "query at 1 does not see the key at 0"),
        (lambda q, k: k <= q, {"pairs": lambda length: length}, "pairs says 12 .* the mask has 78"),
    ],
)
@pytest.mark.slow
def test_a_broken_mask_is_caught(rule, options, message, monkeypatch):
    monkeypatch.delitem(conformance.CHECKS, "kernels agree")
    with pytest.raises(tokattn.BrokenVariant, match=message):
        tokattn.check(tokattn.mask_variant(**options)(rule), length=12)


@pytest.mark.slow
def test_a_kernel_that_disagrees_is_caught(monkeypatch):
    wrong = dataclasses.replace(
        naive.KERNEL, attend=lambda q, k, v, scoring: naive.attend(1.1 * q, k, v, scoring)
    )
    monkeypatch.setattr(xla, "KERNEL", wrong)
    with pytest.raises(tokattn.BrokenVariant, match=r"fails\. kernels agree: xla differs from naive"):
        tokattn.check("full", length=13)


@pytest.mark.slow
def test_so_is_one_that_is_wrong_only_on_many_keys_out_of_order(monkeypatch):
    def assumes_order(q, k, v, scoring):
        keys = jnp.sort(scoring.keys) if k.shape[1] >= 2048 else scoring.keys
        return naive.attend(q, k, v, dataclasses.replace(scoring, keys=keys))

    monkeypatch.setattr(blockwise, "KERNEL", dataclasses.replace(blockwise.KERNEL, attend=assumes_order))
    with pytest.raises(tokattn.BrokenVariant, match=r"blockwise differs .* 4,201 keys"):
        tokattn.check("full", length=13)


def flops_faults(variant):
    config = build_config(conformance.SMALL | {"kernel": "naive", "attention": variant})
    return " ".join(conformance.Trial(variant, config, 40, 0).declared_flops())


class Constant(Declaring):
    def flops(self, config, start, stop):
        return 1024  # right for a decode step at 8 tokens, and an eighth of a prompt's square there


def test_declared_flops_are_held_to_the_traced_matmuls():
    assert not flops_faults(Declaring())
    assert "count every token" in flops_faults(Constant())
    assert "says 1, but its matmuls" in flops_faults(Declaring(share=0))
    assert "flops(0, 40) says" in flops_faults(Declaring(share=2.1))
    assert "flops(39, 40) says" in flops_faults(Declaring(share=1.1))
    assert "projection_flops says" in flops_faults(Declaring(projection_share=0.01))
    assert "projection_flops says" in flops_faults(Declaring(projection_share=2))
