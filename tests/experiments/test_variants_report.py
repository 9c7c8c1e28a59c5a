import pandas as pd
import pytest

from tokattn.measure.break_even import fewer_flops_from
from tokattn.model.source import find
from tokattn.report import against_full
from tokattn.runner.axes import KEYS
from tokattn.theory import costs


def row(attention, context, batch, time_s, kv_bytes, unsteady=0):
    times = {f"{name}_s": time_s for name in ("attention", "prefill", "decode_per_token")}
    point = {"attention": attention, "context": context, "batch": batch, "dtype": "float32"}
    spread = {"prefill_samples_s": [time_s] * 2, "prefill_rounds_s": [time_s - unsteady, time_s + unsteady]}
    sizes = {"kv_measured_bytes": kv_bytes, "attention_flops": None}
    return dict.fromkeys(KEYS, 1) | point | times | spread | sizes


def test_each_variant_is_set_against_full_attention_at_its_own_point():
    table = pd.DataFrame(
        [
            *(row("full", n, batch, n * batch, 8 * n * batch) for n in (10, 20) for batch in (1, 2)),
            row("mine", 10, 2, 18, 40, unsteady=2),
            row("mine", 20, 2, float("nan"), 40),  # not timed
        ]
    )
    (shown,) = against_full.ratio_table(table)
    assert shown.cells()[1][-1] == ["10", "mine", "2", "0.9×", "0.9×", "0.9×", "0.25×"]
    assert (
        "prefill 0.9× (within the spread), decode 0.9×, cache 0.25×." in [*against_full.findings(table)][-1]
    )


def test_a_variant_without_kv_heads_is_set_against_the_most_whichever_is_quicker():
    rows = [row("full", 10, 1, heads, 10 * heads) | {"kv_heads": heads} for heads in (1, 4)]
    table = pd.DataFrame([*rows, row("latent", 10, 1, 2, 20) | {"kv_heads": None}])
    assert "full attention with 4 KV heads" in [*against_full.findings(table)][-1]
    assert "cache 0.5×" in [*against_full.findings(table)][-1]


@pytest.mark.parametrize(
    ("times", "unsteady", "expected"),
    [
        ([5, 5, 5], 0, "10 or less"),
        ([5, 12, 5], 0, "40"),
        ([12, 5, 5], 0, "20"),
        ([5, 5, 12], 0, "not by 40"),
        ([9, 9, 9], 2, "not by 40"),  # within its error bars
    ],
)
def test_a_variant_is_faster_from_the_length_after_which_it_always_is(times, unsteady, expected):
    promise = {"flops_searched_tokens": 99, "prefill_flops": 1, "decode_flops": 1}
    promise |= {"prefill_fewer_flops_tokens": 7, "decode_fewer_flops_tokens": None}
    mine = [
        row("mine", n, 1, time, 1, unsteady) | promise for n, time in zip((10, 20, 40), times, strict=True)
    ]
    (shown,) = against_full.break_even_table(
        pd.DataFrame([*(row("full", n, 1, 10, 1) for n in (10, 20, 40)), *mine])
    )
    (cells,) = shown.cells()[1]
    assert (cells[:3], cells[4]) == (["mine", expected, "7"], "not by 99")


@pytest.mark.parametrize("decoding", [False, True])
@pytest.mark.parametrize(
    "attention", ["sliding", "top_blocks", "h2o", "snapkv", "gated_delta", "latent", "indexed"]
)
def test_the_length_that_flops_promise_equals_a_scan(attention, decoding):
    def flops(config, length):
        return costs.forward_flops(config, length - 1 if decoding else 0, length).total

    ours, full = (find("tiny", layers=1, attention=name).config for name in (attention, "full"))
    found = fewer_flops_from(ours, decoding, 4096)
    lengths = {*range(1, 4096, 37), 4096, (found or 2) - 1, found or 2} - {0}
    no_fewer = [length for length in lengths if flops(ours, length) >= flops(full, length)]
    assert max(no_fewer, default=0) + 1 == (found or 4097)


def test_a_row_is_set_against_full_attention_with_the_same_cache():
    def stored(attention, cache_dtype, kernel):
        return row(attention, 10, 1, 1, 1) | {
            "dtype": "bfloat16",
            "cache_dtype": cache_dtype,
            "kernel": kernel,
        }

    swept = ["float32", "bfloat16", "int8"]
    rows = [
        stored(name, dtype, kernel) for name, kernel in [("full", "xla"), ("h2o", "own")] for dtype in swept
    ]
    rows += [stored("hybrid", dtype, "xla") for dtype in ("float32", "float32+bfloat16", "float32+int8")]
    table = pd.DataFrame([*rows, stored("mamba2", "float32", "own"), stored("one_bit", "custom", "xla")])
    beside = [against_full.full_beside(table, one).cache_dtype for _, one in table.iterrows()]
    assert beside == 3 * swept + 2 * ["bfloat16"]
