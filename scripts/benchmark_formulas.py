"""How far the memory formulas are from the compiler, over random models, kernels, variants and lengths.

    python scripts/benchmark_formulas.py [cpu h100 t4] [--points 60] [--seed 0]

A GPU needs the extra `target`, and JAX_PLATFORMS=cpu. Nothing is run.
"""

import argparse
import random
import statistics
from collections.abc import Iterator

import jax

from tokattn import configs
from tokattn.devices import target
from tokattn.devices.device import ANY_CPU, Device
from tokattn.measure import predictions, programs
from tokattn.measure.model_point import ModelPoint
from tokattn.model.source import find
from tokattn.report.compiled import COMPARED_FROM_BYTES
from tokattn.theory.hardware import Hardware

# Dense, with one kind of layer, so that any variant fits.
MODELS = ["gpt2", "llama-2-13b", "llama-2-7b", "llama-3.1-8b", "llama-3.2-1b"]
MODELS += ["micro", "small", "tiny", "transformer-base"]
VARIANTS = ["full", "full", "sliding", "sinks", "block_sparse", "local_global", "latent", "linear"]
OWN_KERNEL = ["linear", "gated_delta", "mamba2", "top_blocks", "indexed", "h2o"]
NOT_ON_XLA = ["latent", "streaming"]
MOST_LAYERS = 4  # more would add weights and cache, whose formulas are exact, and so flatter the rest
MOST_TOKENS = 2**17


def draw(rng: random.Random, device: Device, variants: list[str]) -> ModelPoint:
    attention = rng.choice(variants)
    kernels = dict.fromkeys(OWN_KERNEL, ("auto",)) | dict.fromkeys(NOT_ON_XLA, ("naive", "blockwise", "auto"))
    kernel = rng.choice(kernels.get(attention, ("naive", "xla", "blockwise", "auto")))
    dtype = rng.choice([device.chip.usual_dtype, device.chip.half_dtype, "float32"])
    base = find(rng.choice(MODELS))
    layers = min(base.config.layers, MOST_LAYERS)
    if attention == "streaming":  # which refuses positions that are added to the embedding
        base = base.changed(position="rope")
    source = base.changed(layers=layers, attention=attention, kernel=kernel, dtype=dtype)
    lengths = [1000, 2048, 4096] if kernel in ("naive", "xla") else [4096, 10_000, 32_768, 100_000, 2**17]
    context = min(rng.choice(lengths), base.config.position_limit or MOST_TOKENS)
    batch = min(rng.choice([1, 1, 2, 8]), MOST_TOKENS // context)
    return ModelPoint(axes={}, source=source, context=context, batch=batch, chip=device.chip)


def errors(point: ModelPoint, device: Device) -> Iterator[tuple[str, float]]:
    row = predictions.attention_columns(point) | predictions.model_columns(point)
    compiled = {
        "attention": programs.attention_alone(point, device).added_bytes,
        "peak": programs.prefill(point, device).peak_bytes,
    }
    for name, size in compiled.items():
        if size > COMPARED_FROM_BYTES:
            yield name, row[name].bytes / size - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("devices", nargs="*", default=["cpu", "h100", "t4"])
    parser.add_argument("--points", type=int, default=60, help="for each device")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--variants", nargs="+", default=VARIANTS)
    options = parser.parse_args()
    for name in options.devices:
        device = ANY_CPU if name == "cpu" else target.describe(Hardware.of(configs.read("hardware", name)))
        rng, found = random.Random(f"{name} {options.seed}"), {"attention": [], "peak": []}
        for _ in range(options.points):
            point = draw(rng, device, options.variants)
            config, layers = point.config, "+".join(variant.name for variant in point.pattern)
            for quantity, error in errors(point, device):
                found[quantity].append(abs(error))
                if abs(error) > 0.1:
                    case = f"{config.name}, {layers}, {config.kernel}, {config.dtype}"
                    print(f"  {quantity} {error:+.0%}: {case}, {point.batch} × {point.context}", flush=True)
            jax.clear_caches()
        for quantity, sizes in found.items():
            within = f"{sum(size <= 0.1 for size in sizes)} of {len(sizes)} within 10%"
            spread = f"median {statistics.median(sizes):.1%}, worst {max(sizes):.0%}"
            print(f"{name}, {quantity}: {within}; {spread}", flush=True)


if __name__ == "__main__":
    main()
