from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from support import IN_PROCESS, MICRO_MODEL, RECORDED

from tokattn.experiments import decoding, memory_table
from tokattn.experiments.prefill_decode import compute_bound_batch
from tokattn.experiments.runner.axes import make_point
from tokattn.measure import layer_split
from tokattn.measure.point import Conditions
from tokattn.measure.timing import Budget
from tokattn.model.source import find


def point(model, context):
    values = {"context": context, "attention": "native", "batch": 1, "decoding": "cached", "seed": 0}
    return make_point(find(model, dtype="bfloat16"), values, "cpu")


def test_memory_table_checks_the_published_figures(run):
    results = run(
        "memory_table", "limits.isolate=false", "max_measured_flops=0", "sweep.kernel=[naive,blockwise]"
    )
    naive, blockwise = (results.table[results.table.kernel == kernel] for kernel in ("naive", "blockwise"))
    assert naive.scores_predicted_bytes.tolist() == [80_000_000, 20_480_000_000, 800_000_000_000]
    assert (naive.attention_compiled_bytes > naive.scores_predicted_bytes).all()
    assert blockwise.attention_compiled_bytes.max() < 1e10
    assert blockwise.published_bytes.isna().all()
    first, second, third = results.report.findings[:3]
    assert "50 MB disagrees with its own formula, which gives 80 MB" in first
    assert "19.07 GiB" in second
    assert "rounding" in third
    corrected = naive.assign(published_bytes=naive.scores_predicted_bytes)
    assert "disagrees" not in " ".join(memory_table.against_published(corrected))


def test_kv_cache_weighs_real_buffers(run):
    settings = [
        "checkpoint=null",
        "sweep.context=[100,4000]",
        "batch=3",
        "attention=sliding",
        "attention.window=256",
    ]
    table = run("kv_cache", *MICRO_MODEL, "limits.isolate=false", *settings).table
    vector = table.cache_dtype.map({"float32": 32, "bfloat16": 16, "int8": 8 + 4})
    assert set(table.kv_heads) == {4, 2, 1}
    assert (
        table.kv_measured_bytes == 3 * 2 * 2 * table.kv_heads * vector * table.context.clip(upper=256)
    ).all()
    assert (table.kv_measured_bytes == table.kv_predicted_bytes).all()
    for row in table[table.context == 4000].itertuples():
        length = row.weights_bytes // (row.kv_measured_bytes // 256) + 1
        assert (
            row.outweighs_weights_tokens == length if length <= 256 else pd.isna(row.outweighs_weights_tokens)
        )


def test_kv_cache_measures_the_error_of_fewer_bits(run):
    settings = [
        "model=hub",
        f"model.source={RECORDED / 'qwen3'}",
        "context=8",
        "batch=1",
        "limits.isolate=false",
    ]
    exact, half, byte = run("kv_cache", *settings).table.checkpoint_mean_error_logits
    assert exact < 1e-5 < half < byte < 0.1


def test_decoding_sets_naive_beside_cached(run):
    cached, naive = run("decoding", *IN_PROCESS, "context=20").table.itertuples()
    assert (cached.decode_attention_flops, naive.decode_attention_flops) == (2 * 128 * 20, 2 * 128 * 210)
    assert cached.speedup_ratio == pytest.approx(naive.decode_per_token_s / cached.decode_per_token_s)
    assert naive.same_tokens
    assert naive.difference_logits < 1e-3


def test_totals_sum_every_step():
    lengths = np.array([4, 8, 32])
    assert decoding.summed(lengths, lengths**2.0) == pytest.approx(
        [16, 190, sum(n * n for n in range(4, 33))]
    )


def test_prefill_decode_prices_a_token(run):
    results = run("prefill_decode", *IN_PROCESS, "context=16", "batch=4", "hourly_price_usd=7.2")
    (row,) = results.table.itertuples()
    assert row.million_output_tokens_usd == pytest.approx(row.decode_per_token_s / 4 * 1e6 * 0.002)
    assert row.million_input_tokens_usd == pytest.approx(row.prefill_s / 64 * 1e6 * 0.002)
    assert row.output_to_input_ratio == pytest.approx(
        row.million_output_tokens_usd / row.million_input_tokens_usd
    )
    assert "price lists say 5×" in results.report.findings[0]


def test_decoding_turns_compute_bound_only_at_short_contexts():
    # 7.505B weights are read. A sequence adds 15.08 GFLOP, and 16.8 MB of cache:
    # 295 × 15.01 / (15.08 - 4.95).
    assert compute_bound_batch(point("llama-3.1-8b", 128), 295) == 438
    assert compute_bound_batch(point("llama-3.1-8b", 8192), 295) is None


def test_width_sweep_splits_a_layer(run):
    (row,) = run("d_model_sweep", *IN_PROCESS, "d_model=16", "position=rope", "context=16").table.itertuples()
    assert (row.status, row.kv_heads) == ("ok", 2)
    assert min(row.attention_s, row.projections_s, row.mlp_s) > 0
    assert row.takeover_predicted_tokens == 4 * 16 + 3 * 24  # 2d(n + 1) > 8d² + 6df


@pytest.mark.parametrize("guess", [300, 9000])
def test_the_timed_takeover_is_searched_for_not_assumed(monkeypatch, guess):
    def times(point, conditions):
        return {
            "attention_s": point.context**2,
            "projections_s": 400 * point.context,
            "mlp_s": 600 * point.context,
        }

    monkeypatch.setattr(layer_split, "attention_times", times)
    monkeypatch.setattr(layer_split, "matrix_times", times)
    assert (
        layer_split.measured_takeover(
            point("tiny", 1), Conditions(SimpleNamespace(platform="cpu"), Budget(), 1, False), guess
        )
        == 1000
    )
