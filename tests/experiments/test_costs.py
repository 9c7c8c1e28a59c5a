import dataclasses

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from support import IN_PROCESS, MICRO, MICRO_MODEL, RECORDED

import tokattn
from tokattn.attention.variants.sliding import sliding
from tokattn.devices.device import ANY_CPU
from tokattn.experiments import decoding, memory_table
from tokattn.experiments.prefill_decode import compute_bound_batch
from tokattn.measure import layer_split
from tokattn.measure.bench import Bench
from tokattn.measure.quantities import Timing
from tokattn.model.source import find
from tokattn.runner.axes import make_point
from tokattn.theory import costs
from tokattn.theory.chip import CPU


def point(model, context):
    values = {"context": context, "attention": "native", "batch": 1, "decoding": "cached", "seed": 0}
    return make_point(find(model, dtype="bfloat16"), values, CPU)


def test_memory_table_takes_a_variant_that_has_no_scores(run):
    settings = ["limits.isolate=false", "max_measured_flops=0", "attention=h2o", "context=1000"]
    assert run("memory_table", *settings).table.attention_compiled_bytes.notna().all()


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


@pytest.mark.slow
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


@pytest.mark.slow
def test_decoding_sets_naive_beside_cached(run):
    table = run("decoding", *IN_PROCESS, "sweep.context=[2,20]", "model.layers=2").table
    cached, naive = table[table.context == 20].itertuples()
    assert (cached.decode_attention_flops, naive.decode_attention_flops) == (2 * 128 * 20, 2 * 128 * 210)
    assert naive.kv_predicted_bytes == 0 < cached.kv_predicted_bytes
    assert pd.isna(naive.cache_dtype)
    assert naive.decode_traffic_bytes < naive.weights_bytes
    config = find("tiny", **MICRO | {"kv_heads": 4}).config
    for row, start in [(cached, lambda n: n - 1), (naive, lambda n: 0)]:
        assert row.summed_flops == sum(costs.forward_flops(config, start(n), n).total for n in range(2, 21))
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


@pytest.mark.slow
def test_width_sweep_splits_a_layer(run):
    (row,) = run("d_model_sweep", *IN_PROCESS, "d_model=16", "position=rope", "context=16").table.itertuples()
    assert (row.status, row.kv_heads) == ("ok", 2)
    assert min(row.attention_s, row.projections_s, row.mlp_s) > 0
    assert row.takeover_predicted_tokens == 4 * 16 + 3 * 24  # 2d(n + 1) > 8d² + 6df


@pytest.mark.parametrize("guess", [300, 9000])
def test_the_timed_takeover_is_searched_for_not_assumed(monkeypatch, guess):
    def times(point, bench):
        assert point.batch == 16  # as its row says
        seconds = {
            "attention": point.context**2,
            "projections": 400 * point.context,
            "mlp": 600 * point.context,
        }
        return {name: Timing().with_round([one]) for name, one in seconds.items()}

    monkeypatch.setattr(layer_split, "attention_times", times)
    monkeypatch.setattr(layer_split, "matrix_times", times)
    batched = dataclasses.replace(point("tiny", 1), batch=16)
    assert layer_split.measured_takeover(batched, Bench(ANY_CPU), guess) == 1000


@pytest.mark.slow
def test_each_batch_has_its_own_takeover(run, monkeypatch):
    monkeypatch.setattr(layer_split, "measured_takeover", lambda point, *_: 1000 // point.batch)
    settings = ["d_model=16", "position=rope", "context=4", "sweep.batch=[1,2]", "model.layers=1"]
    assert run("d_model_sweep", *IN_PROCESS, *settings).table.takeover_measured_tokens.tolist() == [1000, 500]


@pytest.mark.slow
def test_a_logit_error_is_that_of_the_rows_own_attention(run):
    settings = [
        "model=micro",
        "limits.isolate=false",
        "context=8",
        "batch=1",
        "kv_heads=4",
        "cache_dtype=int8",
    ]
    variants = {"full": "full", "narrow": sliding(window=4), "wide": "sliding", "latent": "latent"}
    variants["signs"] = tokattn.storage_variant(decode=lambda x: x)(lambda vectors: jnp.sign(vectors))
    results = run("kv_cache", *settings, f"checkpoint={RECORDED / 'llama'}", attention=variants)
    errors = results.table.set_index("attention").checkpoint_mean_error_logits
    assert 0 < errors["narrow"] != errors["full"]
    assert errors["narrow"] < 10 * errors["full"]  # it is the dtype's error, and not the mask's
    assert errors["signs"] > 10 * errors["full"]
    assert errors[["wide", "latent"]].isna().all()
    assert "no logit error for wide" in " ".join(results.report.findings)


@pytest.mark.slow
def test_each_cache_dtype_has_its_own_comparison_with_naive_decoding(run):
    table = run(
        "decoding", *IN_PROCESS, "model.layers=1", "context=8", "sweep.cache_dtype=[int8,float32]"
    ).table
    differences = table.fillna({"cache_dtype": "none"}).set_index("cache_dtype").difference_logits
    assert differences["none"] < 1e-4 < differences["int8"]
