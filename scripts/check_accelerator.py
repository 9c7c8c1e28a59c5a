"""Correctness on this machine's accelerator, then its speed, into one results file. Needs no network.

    python scripts/check_accelerator.py [results.json]

Each step is a process of its own and stops at its limit, so the whole takes under ten minutes. The peers'
steps need PyTorch. The exit status is 1 if any step failed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
TESTS = ["tests/attention/test_kernels.py", "tests/attention/test_cache.py", "tests/model/test_generation.py"]
SHOWN = ("_s", "_share", "_bytes", "status", "reason", "context", "kernel", "device")


def steps(scratch: Path, rehearsal: bool) -> dict[str, tuple[int, list[str]]]:
    """Each step's limit in seconds, and its arguments to Python."""
    small, large = ("tiny", "tiny") if rehearsal else ("llama-3.2-1b", "llama-3.1-8b")
    short, middle, long, longest = (16, 32, 64, 128) if rehearsal else (512, 8192, 32768, 131072)

    def peers(name: str, *arguments: str) -> list[str]:
        return [
            "scripts/benchmark_peers.py",
            name,
            "--dtype=bfloat16",
            f"--json={scratch / name}",
            *arguments,
        ]

    def sweep(name: str, *settings: str) -> list[str]:
        common = ["+experiment=context_sweep", "dtype=bfloat16", "wandb.mode=disabled", "timing.rounds=1"]
        return ["-m", "tokattn.run", *common, f"hydra.run.dir={scratch / name}", *settings]

    return {
        "tests": (170, ["-m", "pytest", "-q", "-n", "4", *TESTS, *(["-k", "bfloat16"] * rehearsal)]),
        "attention": (50, peers("attention", "--head-dim=128", "--heads=16", f"--tokens={2 * middle}")),
        "engine": (140, peers("engine", f"--model={small}", f"--tokens={short}", "--rounds=3")),
        "large": (
            150,
            sweep("large", f"model={large}", "kernel=auto", f"sweep.context={[short, middle, long]}"),
        ),
        "memory": (70, sweep("memory", "kernel=naive", f"sweep.context={[long, longest]}")),
    }


def figures(path: Path) -> Any:
    if path.is_file():
        return json.loads(path.read_text())
    lines = (path / "results.jsonl").read_text().splitlines() if (path / "results.jsonl").exists() else []
    return [{key: value for key, value in json.loads(line).items() if key.endswith(SHOWN)} for line in lines]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=Path("accelerator.json"))
    parser.add_argument("--rehearsal", action="store_true", help="tiny sizes, to try this script on a CPU")
    parser.add_argument("--only", nargs="+", help="the steps to run")
    options = parser.parse_args()
    probe = "import jax; d = jax.devices()[0]; print(d.platform, d.device_kind, 'JAX', jax.__version__)"
    device = subprocess.check_output([sys.executable, "-c", probe], text=True).strip()
    if device.startswith("cpu") and not options.rehearsal:
        sys.exit("JAX sees no accelerator: install tokattn[cuda], or add --rehearsal")
    results: dict[str, Any] = {"device": device, "rehearsal": options.rehearsal, "steps": {}}
    with tempfile.TemporaryDirectory() as scratch:
        for name, (limit, arguments) in steps(Path(scratch), options.rehearsal).items():
            if options.only and name not in options.only:
                continue
            sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if name == "tests" else {}
            environment = os.environ | sharing | {"HF_HUB_OFFLINE": "1"}
            start, command = (
                time.perf_counter(),
                ["timeout", "-k", "3", str(limit), sys.executable, *arguments],
            )
            done = subprocess.run(
                command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
            )
            results["steps"][name] = {
                "exit_status": done.returncode,
                "seconds": round(time.perf_counter() - start),
                "figures": figures(Path(scratch, name)),
                "output": (done.stdout + done.stderr)[-3000:],
            }
            print(f"{name}: {f'FAILED ({done.returncode})' if done.returncode else 'ok'}", flush=True)
            options.results.write_text(json.dumps(results, indent=1))
    return int(any(step["exit_status"] for step in results["steps"].values()))


if __name__ == "__main__":
    sys.exit(main())
