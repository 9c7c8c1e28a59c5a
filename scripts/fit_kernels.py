"""Fits each kind of kernel on each GPU, for fit_gpu_times.py. Times are from NVIDIA's aiconfigurator."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tokattn.measure.kernel_fit import fitted, mean_error
from tokattn.theory.hardware import Hardware
from tokattn.theory.times import kernels
from tokattn.theory.times.kernels import KernelModel, Work

FITTED_ROWS = 3000  # drawn from each kind; its error is over all its rows
BITS = {"bfloat16": 16, "fp8": 8, "fp8_block": 8, "nvfp4": 4.5, "w4a16_mxfp4": 4.25, "int4_wo": 4.25}
BITS["w4a8_mxfp4_mxfp8"] = 4.25
VARIETIES = {"bfloat16": "", "fp8": "_fp8", "fp8_block": "_fp8", "nvfp4": "_fp4", "w4a8_mxfp4_mxfp8": "_fp4"}
VARIETIES |= {"w4a16_mxfp4": "_widened", "int4_wo": "_widened"}
# Where each fit starts. A constant that is 0 is one that the kind does not have.
STARTS = {
    "matmul": KernelModel(3e-6, 0.8, 0.9, 2, depth_s=8e-10, depth_limit=3000),
    **dict.fromkeys(
        ("matmul_fp8", "matmul_fp4"), KernelModel(5e-6, 0.8, 0.9, 2, 5e-10, 8000, 5e-9, input_s=1e-12)
    ),
    "attention_prefill": KernelModel(1e-5, 0.8, 0.5, 1.3, 7e-9, 5000, task_s=1.5e-8, score_s=2e-13),
    "attention_decode": KernelModel(1e-5, 0.3, 0.9, 2, 1e-8, 300, task_s=2e-8),
    "attention_prefill_selection": KernelModel(1e-5, 0.5, 1, 1, score_s=1e-11, gather_s=2e-10),
    "attention_decode_selection": KernelModel(1e-4, 0.5, 1, 1, score_s=1e-11, gather_s=2e-10),
    "recurrence_prefill": KernelModel(2e-5, 0.1, 0.5, 1.5, 3e-8, 30000),
    "recurrence_decode": KernelModel(4e-6, 0.1, 0.4, 1.5),
    "experts": KernelModel(2e-5, 0.5, 0.8, 1.5, 2e-9, 8000, task_s=1e-7),
    "all_reduce": KernelModel(5e-6, 1, 0.8, 1, 2e-12, 3e6),
}
Table = tuple[str, pd.DataFrame, Work, pd.Series]  # a kind, its rows, their work, and a shape to hold out by


def _matmuls(rows: pd.DataFrame) -> Iterator[Table]:
    rows = rows[rows.gemm_dtype != "fp8_block"]  # their times hold 50 to 150 µs of launching from Python
    for variety, own in rows.groupby(rows.gemm_dtype.map(VARIETIES)):
        work = kernels.matmul(own.m, own.n, own.k, own.n * own.k * own.gemm_dtype.map(BITS) / 8, 2)
        yield f"matmul{variety}", own, work, own.n


def _attention(rows: pd.DataFrame, phase: str) -> Iterator[Table]:
    rows = rows[rows.kv_cache_dtype == "bfloat16"]
    batch, heads, kv_heads, size = (
        rows[name] * 1.0 for name in ("batch_size", "num_heads", "num_key_value_heads", "head_dim")
    )
    length, tokens = rows.step + rows.isl, rows.isl
    keys = length.clip(upper=rows.window_size.where(rows.window_size > 0))
    pairs = keys if phase == "decode" else keys * (keys + 1) / 2 + (length - keys) * keys
    cache = batch * keys * 2 * kv_heads * size * 2
    work = kernels.mixing(4 * batch * heads * size * pairs, cache, batch, tokens, heads, kv_heads, size, keys)
    yield f"attention_{phase}", rows, work, rows.num_heads


def _recurrences(rows: pd.DataFrame) -> Iterator[Table]:
    """A layer runs the convolution and then the delta rule, so their times are added."""
    shape = ["phase", "batch_size", "seq_len", "num_k_heads", "num_v_heads", "head_v_dim"]
    halves = rows.groupby([*shape, rows.kernel_source.str.contains("conv")]).latency_ms.mean().unstack()
    for phase, own in (
        halves.sum(axis=1, skipna=False).dropna().rename("latency_ms").reset_index().groupby("phase")
    ):
        heads, size, is_prefill = own.num_v_heads * 1.0, own.head_v_dim, phase == "context"
        tokens = own.seq_len if is_prefill else 1
        # As gated_delta declares them, with chunks of 64.
        each = 6 * heads * size**2 + is_prefill * np.minimum(tokens, 64) * size * (
            2 * own.num_k_heads + 3 * heads
        )
        state = own.batch_size * heads * size**2 * 4
        work = kernels.mixing(
            own.batch_size * tokens * each, state, own.batch_size, tokens, heads, heads, size, tokens
        )
        yield f"recurrence_{'prefill' if is_prefill else 'decode'}", own, work, own.num_v_heads


def _experts(rows: pd.DataFrame) -> Iterator[Table]:
    rows = rows[(rows.distribution == "power_law_1.01") & (rows.moe_tp_size * rows.moe_ep_size <= 8)]
    rows = rows[
        rows.moe_dtype != "fp8"
    ]  # checkpoints have block scales, and this kernel is untuned on Hopper
    for variety, own in rows.groupby(rows.moe_dtype.map(VARIETIES)):
        count, entries = own.num_experts, 3.0 * own.hidden_size * own.inter_size / own.moe_tp_size
        reached = count * (1 - (1 - own.topk / count) ** own.num_tokens)
        sizes = (own.moe_ep_size, own.hidden_size, entries, entries * own.moe_dtype.map(BITS) / 8)
        yield (
            f"experts{variety}",
            own,
            kernels.experts(own.num_tokens, reached, count, own.topk, *sizes),
            own.hidden_size,
        )


def _all_reduces(rows: pd.DataFrame) -> Iterator[Table]:
    rows = rows[rows.backend == "vllm_graph"]
    yield "all_reduce", rows, kernels.all_reduce(2.0 * rows.message_size, rows.num_gpus), rows.message_size


READERS: dict[str, Callable[[pd.DataFrame], Iterator[Table]]] = {
    "gemm": _matmuls,
    "attention_prefill": lambda rows: _attention(rows, "prefill"),
    "attention_decode": lambda rows: _attention(rows, "decode"),
    "gated_delta": _recurrences,
    "experts": _experts,
    "all_reduce": _all_reduces,
}


def fit_kernel(
    table: Table, hardware: Hardware, beside_s: Any = 0, fixed: tuple[str, ...] = ()
) -> tuple[KernelModel, float]:
    """Its constants, and its mean error on each third of the shapes when fitted to the other two.

    `beside_s` is the time of other kernels that each row includes.
    """
    kind, rows, work, shape = table
    start = STARTS.get(kind) or STARTS[kind.rpartition("_")[0]]
    rate = hardware.flops_per_s.get(kind.rpartition("_")[2], hardware.flops_per_s["bfloat16"])
    bandwidth = hardware.link_bytes_per_s if kind == "all_reduce" else hardware.bytes_per_s
    measured, columns = rows.latency_ms.to_numpy() / 1e3, np.broadcast_arrays(*map(np.asarray, work))

    def seconds(model: KernelModel, chosen: np.ndarray) -> np.ndarray:
        own = model.seconds(Work(*(column[chosen] for column in columns)), rate, bandwidth)
        return own + np.broadcast_to(beside_s, len(rows))[chosen]

    def fit(allowed: np.ndarray) -> KernelModel:
        chosen = np.random.default_rng(0).permutation(np.flatnonzero(allowed))[:FITTED_ROWS]
        return fitted([start], lambda model: seconds(model, chosen), measured[chosen], fixed, pull=0.01)[0]

    thirds, held_out = shape.rank(method="dense").to_numpy() % 3, np.zeros(len(rows))
    for third in np.unique(thirds):
        held_out[thirds == third] = seconds(fit(thirds != third), thirds == third)
    return fit(thirds >= 0), mean_error(held_out, measured)


def fit_kernels(
    folder: Path, gpus: dict[str, Hardware]
) -> tuple[dict[str, dict[str, KernelModel]], pd.DataFrame]:
    models: dict[str, dict[str, KernelModel]] = {name: {} for name in gpus}
    errors: dict[str, dict[str, float]] = {name: {} for name in gpus}
    for file, read in READERS.items():
        for name, rows in pd.read_csv(folder / f"{file}.csv.gz").groupby("hardware"):
            for table in read(rows) if name in gpus else ():
                models[name][table[0]], errors[name][table[0]] = fit_kernel(table, gpus[name])
    return models, pd.DataFrame(errors)
