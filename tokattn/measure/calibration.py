"""Fits a device's kernel constants to the times of whole passes through the probe models."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokattn.measure.kernel_fit import Times, fitted, range_of
from tokattn.theory.config import ModelConfig
from tokattn.theory.hardware import Hardware
from tokattn.theory.node import ONE_DEVICE
from tokattn.theory.times import passes
from tokattn.theory.times.constants import Engine, Timing
from tokattn.theory.times.kernels import KernelModel, Work
from tokattn.theory.times.passes import Pass, Totals

# Where the fit starts, and stays for what the times do not settle. A constant that is 0 is not fitted.
KERNELS = {
    "matmul": KernelModel(1e-5, 0.7, 0.5, 1.5),
    "matmul_vector": KernelModel(5e-6, 0.7, 0.8, 1.5),
    "attention_prefill": KernelModel(2e-5, 0.5, 0.5, 1.5),
    "attention_decode": KernelModel(1e-5, 0.2, 0.5, 1.5, task_s=1e-7),
    "recurrence_prefill": KernelModel(2e-5, 0.2, 0.5, 1.5),
    "recurrence_decode": KernelModel(1e-5, 0.2, 0.5, 1.5),
    "experts": KernelModel(2e-5, 0.4, 0.5, 1.5, task_s=1e-5),
}
ENGINE = Engine(launch_share=1, step_s=5e-5, layer_s=1e-5, sequence_s=2e-6, activation_passes=10)
CAVEAT = "These times are calibrated to tokattn's own engine. All-reduces and a server's scheduling are not."
PULL = 0.02


class Timed(NamedTuple):
    config: ModelConfig
    step: Pass
    seconds: float


class Calibration(NamedTuple):
    timing: Timing
    held_out_s: Times  # each pass's prediction, with its own model left out of the fit


def calibrate(hardware: Hardware, timed: Sequence[Timed]) -> Calibration:
    """What one device cannot show, such as all-reduces and a scheduler, stays as `hardware` has it."""
    listed = defaultdict(list)
    for index, one in enumerate(timed):
        for call in passes.calls(one.config, hardware, ONE_DEVICE, one.step):
            kind = f"{call.kind}_{call.variety}"
            listed[kind if kind in KERNELS else call.kind].append((index, call.repeats, *call.work))
    calls = {kind: np.array(listed[kind], float).reshape(-1, 2 + len(Work._fields)).T for kind in KERNELS}
    sums = Totals.stacked(passes.totals(one.config, hardware, ONE_DEVICE, one.step) for one in timed)
    overheads = sums._replace(fixed_s=0 * sums.fixed_s, working_s=0 * sums.working_s)
    rate, measured = hardware.flops_per_s[timed[0].config.dtype], np.array([one.seconds for one in timed])

    def predict(engine: Engine, *kernels: KernelModel) -> Times:
        total = overheads.parts_s(engine).sum(-1)
        for kernel, (index, count, *work) in zip(kernels, calls.values(), strict=True):
            np.add.at(
                total, index.astype(int), count * kernel.seconds(Work(*work), rate, hardware.bytes_per_s)
            )
        return total

    def fit(seen: np.ndarray) -> list:
        start = [ENGINE, *KERNELS.values()]
        return fitted(
            start, lambda *constants: predict(*constants)[seen], measured[seen], ("launch_share",), PULL
        )

    engine, *kernels = fit(measured > 0)
    names, held_out = np.array([one.config.name for one in timed]), np.full(len(timed), np.nan)
    # The only model of its kind cannot be predicted from the others.
    for name in {one.config.name for one in timed if _is_plain(one.config)}:
        held_out[names == name] = predict(*fit(names != name))[names == name]
    is_prefill, known = np.array([one.step.start == 0 for one in timed]), ~np.isnan(held_out)
    prefill, token = (
        range_of(held_out[known & own], measured[known & own]) for own in (is_prefill, ~is_prefill)
    )
    all_kernels = {"all_reduce": hardware.timing.kernels["all_reduce"]} | dict(
        zip(KERNELS, kernels, strict=True)
    )
    timing = dataclasses.replace(
        hardware.timing,
        kernels=all_kernels,
        engine=engine,
        token_range=token,
        prefill_range=prefill,
        caveat=CAVEAT,
    )
    return Calibration(timing, held_out)


def _is_plain(config: ModelConfig) -> bool:
    return not (config.extras.experts or any(mixer.is_recurrent for mixer in config.attention))
