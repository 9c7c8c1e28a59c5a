"""Runs experiments at tiny sizes, so that each pair of experiment, variant, kernel and dtype is tried.

python scripts/check_combinations.py [EXPERIMENT ...]
"""

import itertools
import json
import os
import re
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ["WANDB_MODE"] = "disabled"

import hydra
import jax
from omegaconf import OmegaConf

import tokattn
from tokattn import configs
from tokattn.attention import kernels, pattern
from tokattn.devices import platform
from tokattn.model.source import find
from tokattn.model.transformer import abstract_model
from tokattn.runner import catalogue
from tokattn.theory.config import CACHE_DTYPES, ITEM_BYTES

CHOICES = {  # None leaves the setting out
    "attention": [name for name in configs.options("attention") if name != "native"],
    "kernel": [None, *kernels.names()],
    "dtype": list(ITEM_BYTES),
    "cache_dtype": [None, *CACHE_DTYPES],
}
SHAPE = {"d_model": 32, "layers": 2, "heads": 4, "mlp_dim": 48}
SMALL = {  # each goes to the experiments that have it
    **{"context": 32, "batch": 2, "kv_heads": 2, "d_model": 32, "position": "rope", "seed": 0},
    **{
        "new_tokens": 2,
        "timing.repeats": 1,
        "timing.seconds": 0,
        "timing.rounds": 2,
        "limits.isolate": "false",
    },
    **{"train.steps": 2, "train.eval_batches": 1, "test_factor": 2, "checkpoint": "null"},
    **{"shares": "[0.5]", "scenarios": "[one_token]", "cache.min_tokens": 8, "cache.block_tokens": 4},
    **{"cache.state_tokens": 8, "tokenizers": "[bytes]"},
}
# Or every variant would be full attention at this length.
NARROW = {"window": 8, "block": 4, "chunk": 8, "budget": 8, "top": 2}


def taken(experiment: str, settings: dict) -> dict:
    with hydra.initialize_config_dir(str(configs.BUILT_IN), version_base="1.3"):
        config = hydra.compose("config", [f"+experiment={experiment}"])
    without = catalogue.find(config._target_).unused
    return {
        key: value
        for key, value in settings.items()
        if OmegaConf.select(config, key, default=...) is not ... and not {key, key.split(".")[0]} & {*without}
    }


def can_run(settings: dict) -> bool:
    config = find("micro", **{key: value for key, value in settings.items() if value}).config
    try:
        abstract_model(config)
        used = [variant.kernel(config, SMALL["context"], platform.current()) for variant in config.attention]
    except tokattn.Unsupported:
        return False
    return any(used) or not settings.get("kernel")


def covering(experiments: list[str]) -> list[tuple[str, dict, bool]]:
    """A refusal would hide the other pairs in its run, so each pair is first tried where it can run."""
    known, cases = {}, []
    for name in experiments:
        if choices := taken(name, CHOICES):
            for values in itertools.product(*choices.values()):
                given = tuple(zip(choices, values, strict=True))
                runs = known[given] = known[given] if given in known else can_run(dict(given))
                cases.append((set(itertools.combinations((name, *given), 2)), name, dict(given), runs))
    chosen, tried = [], set()
    running = [case for case in cases if case[-1]]
    for group in (running, [case for case in cases if not case[2].get("kernel")], cases):
        while group and (best := max(group, key=lambda case: len(case[0] - tried)))[0] - tried:
            tried |= best[0]
            chosen.append(best[1:])
    return chosen


def overrides(experiment: str, settings: dict) -> list[str]:
    variants = pattern.resolve(settings.get("attention", "native"))
    given = {"model": "micro"} | taken(experiment, SMALL) | settings
    given |= {f"model.{key}": size for key, size in SHAPE.items()}
    given |= {f"attention.{key}": size for key, size in NARROW.items() if pattern.has_setting(variants, key)}
    if not any(variant.uses_kv_heads for variant in variants):
        given["kv_heads"] = "null" if "kv_heads" in given else None
    return [f"{key}={value}" for key, value in given.items() if value is not None]


def outcome(experiment: str, settings: dict, runs: bool) -> str:
    with tempfile.TemporaryDirectory() as folder:
        try:
            results = tokattn.run_experiment(
                experiment, [*overrides(experiment, settings), f"hydra.run.dir={folder}"]
            )
        except tokattn.UserError as error:
            return f"{'FAILED' if runs else 'refused'}: {error}"
        except Exception:  # noqa: BLE001
            return f"FAILED: {traceback.format_exc()}"
        shown = [path.read_text() for path in Path(folder).glob("*.md")] + results.report.findings
    if broken := re.search(
        r".{0,60}\b(nan|NaN|inf|Infinity)\b", " ".join([json.dumps(results.rows), *shown])
    ):
        return f"FAILED: {broken[0]}"
    for row in results.rows:
        if row.get("kv_measured_bytes") not in (None, row.get("kv_predicted_bytes")):
            return "FAILED: the cache's size is not the formula's"
        if row["status"] != "ok" and not (row["status"] == "unsupported" and row["reason"]):
            return f"FAILED: {row['status']}: {row['reason']}"
    if any(row["status"] == "ok" for row in results.rows):
        return "ok"
    return f"{'FAILED' if runs else 'unsupported'}: {results.rows[0]['reason']}"


def main() -> int:
    counts = Counter()
    for case in covering(
        sys.argv[1:] or [name for name in configs.options("experiment") if name != "claims"]
    ):
        said = outcome(*case)
        print(case[0], *(f"{key}={value}" for key, value in case[1].items() if value), "->", said, flush=True)
        counts[said.partition(":")[0]] += 1
        jax.clear_caches()
    print(dict(counts))
    return int("FAILED" in counts)


if __name__ == "__main__":
    sys.exit(main())
