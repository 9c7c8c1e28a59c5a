"""Fits the GPUs' `timing` constants, writes them into their hardware files, and prints the held-out errors.

    python scripts/fit_gpu_times.py TIMINGS CONFIGS

TIMINGS holds tables from NVIDIA's ai-dynamo/aiconfigurator (Apache-2.0): see docs/predictions.md. CONFIGS
holds the config.json of each model in its serving.csv, under that model's name.
"""

import argparse
import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from fit_kernels import fit_kernels
from fit_modules import fit_modules

from tokattn import configs
from tokattn.measure.kernel_fit import fitted, range_of
from tokattn.model.source import find
from tokattn.report import figures
from tokattn.theory.config import ModelConfig
from tokattn.theory.hardware import Hardware
from tokattn.theory.node import Node
from tokattn.theory.times import server
from tokattn.theory.times.constants import Engine, Scheduler, Timing
from tokattn.theory.times.floor import floor
from tokattn.theory.times.passes import Pass, Totals

GPUS = ("a100", "h100", "h200", "b200")
FIGURE = Path(__file__).parents[1] / "docs/predictions.png"
CREDIT = """\
# Written by scripts/fit_gpu_times.py, from times that NVIDIA measured in vLLM, SGLang and TensorRT-LLM and
# published in ai-dynamo/aiconfigurator (Apache-2.0). theory/times explains each constant.
"""
ENGINE = Engine(launch_share=0.7, step_s=5e-4, layer_s=0, sequence_s=1e-5, activation_passes=10)
# The share of memory is vLLM's default, and is not fitted.
SCHEDULER = Scheduler(memory_share=0.9, stall_share=0.8, first_steps=3, crowding=0.05)
NO_SERVER = "Only its kernels were measured: the overheads and ranges are those of servers on newer GPUs."
OF_FIRST_TOKEN = ("first_steps", "crowding")
TIMES = ["per_output_token_s", "first_token_s"]


@functools.cache
def model_of(path: Path, stated: str) -> ModelConfig:
    """The cache's dtype was not recorded. Quantised runs are taken to have had it in fp8, as is usual."""
    weight_format = {"fp8_block": "fp8", "bfloat16": None}.get(stated, stated)
    if "gpt-oss" in path.name:  # whatever its label, it is published in one format
        weight_format = "native"
    settings = {"dtype": "bfloat16", "weight_format": weight_format, "cache_dtype": weight_format and "fp8"}
    return find(path).config.changed(**settings)


def read_runs(timings: Path, models: Path) -> pd.DataFrame:
    runs = pd.read_csv(timings / "serving.csv")
    formats = runs.matmul_format.fillna("bfloat16")
    runs["config"] = [
        model_of(models / f"{name}.json", one) for name, one in zip(runs.model, formats, strict=True)
    ]
    runs["is_dense"] = [config.extras.experts is None for config in runs.config]
    return runs.assign(
        per_output_token_s=runs.per_output_token_ms / 1e3, first_token_s=runs.first_token_ms / 1e3
    )


def steps_of(runs: pd.DataFrame, gpus: dict[str, Hardware]) -> tuple[server.Steps, np.ndarray]:
    """And whether each run is possible as its row describes it: it fits, and does not beat the roofline."""

    def one(run: Any) -> tuple[int, Totals, Totals, bool]:
        load = server.Load(run.prompt_tokens, run.new_tokens, run.concurrency)
        model = (run.config, gpus[run.hardware], Node(run.tensor, run.expert))
        steps = server.steps(*model, load)
        least_s = floor(*model, Pass(server.middle(load) - 1, server.middle(load), steps.running)).seconds
        return *steps, server.largest_concurrency(*model, load) > 0 and run.per_output_token_s > least_s

    running, prefills, decodes, possible = zip(*map(one, runs.itertuples()), strict=True)
    steps = server.Steps(np.array(running), Totals.stacked(prefills), Totals.stacked(decodes))
    return steps, np.array(possible)


def predict(runs: pd.DataFrame, steps: server.Steps, engine: Engine, scheduler: Scheduler) -> np.ndarray:
    load = server.Load(runs.prompt_tokens.to_numpy(), runs.new_tokens.to_numpy(), runs.concurrency.to_numpy())
    return np.stack(server.served(load, steps, engine, scheduler)[:2], 1)


def fit_server(runs: pd.DataFrame, steps: server.Steps, seen: np.ndarray) -> list[Any]:
    """To the runs that are `seen`: the time per token first, and then the first token."""
    seen = seen & runs.is_possible.to_numpy()
    measured = runs[TIMES].to_numpy()[seen]

    def fit(start: list[Any], column: int, fixed: tuple[str, ...]) -> list[Any]:
        def times(engine: Engine, scheduler: Scheduler) -> np.ndarray:
            return predict(runs, steps, engine, scheduler)[seen, column]

        return fitted(start, times, measured[:, column], (*fixed, "memory_share"), pull=0.05)

    return fit(fit([ENGINE, SCHEDULER], 0, OF_FIRST_TOKEN), 1, (*vars(ENGINE), "stall_share"))


def held_out(runs: pd.DataFrame, steps: server.Steps) -> tuple[np.ndarray, np.ndarray]:
    """Each model's runs, predicted from the others'. And whether each lies in the others' held-out range."""
    measured, predicted = runs[TIMES].to_numpy(), np.zeros((len(runs), 2))
    models = [(runs.model == name).to_numpy() for name in runs.model.unique()]
    for own in models:
        predicted[own] = predict(runs, steps, *fit_server(runs, steps, ~own))[own]
    inside = np.zeros((len(runs), 2), bool)
    for own in models:
        for column in (0, 1):
            others = ~own & runs.is_possible.to_numpy()
            low, high = range_of(predicted[others, column], measured[others, column])
            ratios = measured[own, column] / predicted[own, column]
            inside[own, column] = (low <= ratios) & (ratios <= high)
    return predicted, inside


def summary(runs: pd.DataFrame, predicted: np.ndarray, inside: np.ndarray) -> pd.DataFrame:
    errors = abs(predicted / runs[TIMES].to_numpy() - 1)
    table = pd.DataFrame(
        np.hstack([errors, inside]), columns=["token", "first", "token in range", "first in range"]
    )
    groups = {"all": np.ones(len(runs), bool), "dense": runs.is_dense, "with experts": ~runs.is_dense}
    groups["possible"] = runs.is_possible
    for column in ("model", "hardware", "engine"):
        groups |= {name: runs[column] == name for name in runs[column].unique()}
    return pd.DataFrame({name: {"runs": own.sum(), **table[own].mean()} for name, own in groups.items()}).T


def draw(runs: pd.DataFrame, predicted: np.ndarray) -> None:
    figure, axes = figures.panels(2)
    models = runs.model.unique()
    for ax, column, title, own in zip(
        axes, TIMES, ("Time per output token", "Time to the first token"), predicted.T, strict=True
    ):
        for index, name in enumerate(models):
            rows = (runs.model == name).to_numpy()
            ax.plot(
                own[rows], runs[column][rows], linestyle="", markersize=2.5, alpha=0.5, **figures.style(index)
            )
        ends = [runs[column].min(), runs[column].max()]
        ax.plot(ends, ends, color=figures.INK, linewidth=0.8)
        ax.set_title(title, fontsize=10, loc="left")
        ax.set_xlabel("predicted, with its model left out of the fit", fontsize=9)
        ax.set_ylabel("measured", fontsize=9)
        figures.format_axis(ax, "x", column)
        figures.format_axis(ax, "y", column)
    figures.legend(figure, [name.partition("--")[2] for name in models])
    figure.savefig(FIGURE, dpi=130)


def write(name: str, timing: Timing) -> None:
    path = configs.options("hardware")[name]
    datasheet = path.read_text().partition(CREDIT)[0]
    path.write_text(datasheet + CREDIT + timing.as_yaml())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("timings", type=Path)
    parser.add_argument("models", type=Path, metavar="configs")
    options = parser.parse_args()
    gpus = {name: Hardware.of(configs.read("hardware", name)) for name in GPUS}
    kernels, errors = fit_kernels(options.timings, gpus)
    errors = pd.concat([errors, fit_modules(options.timings, options.models, gpus, kernels)])
    print("Kernels' mean error, on shapes that were left out:", errors.round(3).to_string(), sep="\n")
    lacking = [kind for kind in kernels["h100"] if kind not in kernels["a100"] and "experts" not in kind]
    kernels["a100"] |= {kind: kernels["h100"][kind] for kind in lacking}

    def with_timing(name: str, engine: Engine, scheduler: Scheduler, *ranges: Any) -> Hardware:
        caveat = None if name in set(runs.hardware) else NO_SERVER
        timing = Timing(kernels[name], engine, scheduler, *ranges, caveat)
        return dataclasses.replace(gpus[name], timing=timing)

    runs = read_runs(options.timings, options.models)
    unfitted = {name: with_timing(name, ENGINE, SCHEDULER, *3 * [(1, 1)]) for name in GPUS}
    steps, runs["is_possible"] = steps_of(runs, unfitted)
    print(
        "Impossible runs:", runs[~runs.is_possible].groupby(["model", "hardware", "tensor"]).size(), sep="\n"
    )
    predicted, inside = held_out(runs, steps)
    print(
        "Serving, each model left out in turn:",
        summary(runs, predicted, inside).round(3).to_string(),
        sep="\n",
    )
    draw(runs, predicted)

    constants, kept = fit_server(runs, steps, np.ones(len(runs), bool)), runs.is_possible.to_numpy()
    token, first = (
        range_of(predicted[kept, at], runs[name].to_numpy()[kept]) for at, name in enumerate(TIMES)
    )
    # No run timed a prefill alone. In these, the others' prefills are over a third of a token's time.
    decode_s = steps.decode.parts_s(constants[0]).sum(-1)
    stalled = kept & (decode_s < 2 / 3 * predict(runs, steps, *constants)[:, 0])
    prefill = range_of(
        *(times[stalled] - decode_s[stalled] for times in (predicted[:, 0], runs[TIMES[0]].to_numpy()))
    )
    for name in GPUS:
        write(name, with_timing(name, *constants, token, prefill, first).timing)

    lent = with_timing("h100", *constants, token, prefill, first).timing.borrowed("h100")
    on_b200 = runs[runs.is_possible & (runs.hardware == "b200")]
    borrowed, _ = steps_of(on_b200, {"b200": dataclasses.replace(gpus["b200"], timing=lent)})
    ratios = on_b200[TIMES[0]] / predict(on_b200, borrowed, *constants)[:, 0]
    error, within = abs(1 / ratios - 1).mean(), ratios.between(*lent.token_range).mean()
    print(f"A B200 with an H100's kernels: {error:.3f} off a token, and {within:.3f} in the wider range")


if __name__ == "__main__":
    main()
