import dataclasses
from dataclasses import dataclass

import jax.numpy as jnp
import pytest
from flax import nnx

import tokattn
from tokattn.attention.kernels import naive, xla
from tokattn.model.source import find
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


def test_a_sound_module_passes_and_undeclared_costs_stay_empty():
    assert "causality" in tokattn.check(Sum, length=20)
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
def test_a_broken_mask_is_caught(rule, options, message):
    with pytest.raises(tokattn.BrokenVariant, match=message):
        tokattn.check(tokattn.mask_variant(**options)(rule), length=12)


def test_a_kernel_that_disagrees_is_caught(monkeypatch):
    wrong = dataclasses.replace(
        naive.KERNEL, attend=lambda q, k, v, scoring: naive.attend(1.1 * q, k, v, scoring)
    )
    monkeypatch.setattr(xla, "KERNEL", wrong)
    with pytest.raises(tokattn.BrokenVariant, match=r"fails\. kernels agree: xla differs from naive"):
        tokattn.check("full", length=13)
