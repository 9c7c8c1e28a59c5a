"""Whole attention modules, for fit_gpu_times.py. Latent ones are a test, and indexed ones are fitted."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from fit_kernels import fit_kernel

from tokattn.measure.kernel_fit import mean_error
from tokattn.model.source import find
from tokattn.theory import weights
from tokattn.theory.config import ModelConfig
from tokattn.theory.hardware import Hardware
from tokattn.theory.node import MOST_DEVICES, Node
from tokattn.theory.times import kernels, passes
from tokattn.theory.times.kernels import KernelModel, Work

CONFIGS = {
    "deepseek-ai/DeepSeek-V3": "deepseek-ai--DeepSeek-R1",
    "deepseek-ai/DeepSeek-V3.2": "deepseek-ai--DeepSeek-V3.2",
    "zai-org/GLM-5": "zai-org--GLM-5.2",
}
SHORTEST_INDEXED_PREFILL_MS = 3  # each holds over 1 ms of launching from Python
Kernels = dict[str, KernelModel]


def _module(config: ModelConfig, row: Any, models: Kernels, gpu: Hardware) -> tuple[float, Work | None]:
    """The time of its projections and its attention, and the work of its selection."""
    node, spec = Node(config.heads // row.num_heads), config.layer_specs[0]
    step = passes.Pass(row.step, row.step + row.isl, row.batch_size)
    *selection, attention = passes.mixing(spec, 1, node, step)
    calls = [(attention.kind, attention.work)]
    for one in weights.stored(config):
        if one.spec == spec and one.name.startswith("attention."):
            rows, columns = node.part_of(one)
            calls.append(
                ("matmul", kernels.matmul(row.batch_size * row.isl, rows, columns, 2 * rows * columns, 2))
            )
    rates = gpu.flops_per_s["bfloat16"], gpu.bytes_per_s
    return sum(models[kind].seconds(work, *rates) for kind, work in calls), selection[
        0
    ].work if selection else None


def _rows(path: Path, configs: dict[str, ModelConfig]) -> pd.DataFrame:
    rows = pd.read_csv(path)
    rows = rows[(rows[["mla_dtype", "kv_cache_dtype", "gemm_type"]] == "bfloat16").all(axis=1)]
    devices = rows.model.map({name: config.heads for name, config in configs.items()}) / rows.num_heads
    rows = rows[devices.between(1, MOST_DEVICES)]
    if "prefill" in path.name:
        rows = rows[rows.isl > 1]
    return rows[rows.latency_ms > SHORTEST_INDEXED_PREFILL_MS] if "indexed_prefill" in path.name else rows


def fit_modules(
    folder: Path, sources: Path, gpus: dict[str, Hardware], models: dict[str, Kernels]
) -> pd.DataFrame:
    """Adds the selections' constants to `models`, and gives the errors."""
    configs = {
        name: find(sources / f"{file}.json").config.changed(dtype="bfloat16", weight_format=None)
        for name, file in CONFIGS.items()
    }
    errors: dict[str, dict[str, float]] = {name: {} for name in gpus}
    for file in ("latent_prefill", "latent_decode", "indexed_prefill", "indexed_decode"):
        every = _rows(folder / f"{file}.csv.gz", configs)
        for name, rows in every[every.hardware.isin(gpus)].groupby("hardware"):
            found = [_module(configs[row.model], row, models[name], gpus[name]) for row in rows.itertuples()]
            beside_s, selections = np.array([one for one, _ in found]), [one for _, one in found]
            if file.startswith("latent"):
                errors[name][file] = mean_error(beside_s, rows.latency_ms.to_numpy() / 1e3)
                continue
            kind = f"attention_{file.partition('_')[2]}_selection"
            table = (kind, rows, Work(*np.array(selections, float).T), rows.batch_size)
            fixed = ("bandwidth_share", "sharpness", *(["fixed_s"] if "prefill" in file else []))
            models[name][kind], errors[name][file] = fit_kernel(table, gpus[name], beside_s, fixed)
    return pd.DataFrame(errors)
