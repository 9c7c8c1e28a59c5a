"""What several test files share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tokattn import configs
from tokattn.devices import target
from tokattn.devices.device import ANY_CPU
from tokattn.measure import predictions, programs
from tokattn.measure.model_point import ModelPoint
from tokattn.model.source import find
from tokattn.theory.hardware import Hardware

ROOT = Path(__file__).parents[1]
RECORDED = ROOT / "tests/model/recorded"
MICRO = {"vocab_size": 64, "d_model": 32, "layers": 2, "heads": 4, "kv_heads": 2, "mlp_dim": 48}
# Overrides that make a sweep as quick as it can be.
MICRO_MODEL = [f"model.{key}={value}" for key, value in MICRO.items() if key != "kv_heads"]
QUICK = [*MICRO_MODEL, "timing.repeats=1", "timing.seconds=0", "timing.rounds=1"]
IN_PROCESS = [*QUICK, "limits.isolate=false"]
# Model, context, batch and settings: every kernel and kind of layer, at sizes where formulas are promised.
MEMORY_CASES = [
    ("tiny", 8192, 1, {"kernel": "naive"}),
    ("small", 3000, 2, {"kernel": "xla"}),
    ("llama-3.2-1b", 4096, 1, {"kernel": "xla"}),
    ("tiny", 131072, 2, {"kernel": "blockwise"}),
    ("llama-3.1-8b", 32768, 1, {"kernel": "auto"}),
    ("gpt2", 1024, 1, {"kernel": "blockwise"}),
    ("gpt2", 1024, 16, {"kernel": "auto"}),
    ("transformer-base", 65536, 1, {"attention": "sinks"}),
    ("small", 100_000, 1, {"attention": "latent"}),
    ("small", 100_000, 1, {"attention": "linear"}),
    ("small", 20_000, 3, {"attention": "gated_delta"}),
]


def outside_data(name):
    """Data that is not part of the project, from the folder that TOKATTN_TEST_DATA names."""
    folder = os.environ.get("TOKATTN_TEST_DATA")
    if not folder or not Path(folder, name).exists():
        pytest.skip(f"needs {name} in the folder that TOKATTN_TEST_DATA names")
    return Path(folder, name)


def command(*arguments):
    return [sys.executable, "-m", "tokattn.run", *map(str, arguments)]


def cli(*arguments, cwd, **options):
    return subprocess.run(
        command(*arguments), cwd=cwd, capture_output=True, text=True, timeout=200, **options
    )


def wandb_bytes(folder):
    """Every name and byte that `wandb sync` reads. It leaves the debug logs here."""
    (root,) = Path(folder).glob("wandb/offline-run-*")
    files = [path.relative_to(root) for path in root.rglob("*") if path.is_file()]
    return b"".join(bytes(path) + (root / path).read_bytes() for path in files if path.parts[0] != "logs")


def hardware(name):
    return Hardware.of(configs.read("hardware", name))


def device_for(name):
    """This machine's CPU, or a GPU to compile for."""
    return ANY_CPU if name == "cpu" else target.describe(hardware(name))


def formula_errors(model, context, batch, device, **settings):
    """The memory formulas over the compiler's figures, less one: of attention alone, and of a prefill."""
    point, chip = point_of(model, context, batch, device, **settings), device_for(device)
    row = predictions.attention_columns(point) | predictions.model_columns(point)
    attention, peak = (
        programs.attention_alone(point, chip).added_bytes,
        programs.prefill(point, chip).peak_bytes,
    )
    assert peak > 100e6
    return row["attention"].bytes / attention - 1 if attention > 100e6 else 0, row["peak"].bytes / peak - 1


def point_of(model, context, batch, device, **settings):
    source, chip = find(model, **settings), device_for(device).chip
    return ModelPoint(axes={}, source=source, context=context, batch=batch, chip=chip)
