"""Correctness on this machine's accelerator, then its speed, into one results file. Needs no network.

    python scripts/check_accelerator.py [results.json] [--wheels FOLDER] [--only STEP ...]
    python scripts/check_accelerator.py [results.tar.gz] --record FOLDER [--only "NAME [overrides]" ...]

The second form runs whole experiments in FOLDER and archives it. Repeat the command to resume those that
ran out of time. tokattn need not be installed, and build_wheels.py builds what --wheels takes.

A call ends within ten minutes and keeps what was measured by then. Its exit status is 1 unless every step
finished.
"""

import argparse
import collections
import importlib.metadata
import json
import os
import re
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
# The time that is left is divided among the steps that are left, in these proportions.
STEPS = {"tests": 15, "attention": 4, "engine": 13, "large": 16, "memory": 7}
EXPERIMENTS = ("context_sweep", "memory_table", "decoding", "prefill_decode", "variants")
TESTS = ["tests/attention/test_kernels.py", "tests/attention/test_cache.py", "tests/model/test_generation.py"]

NEVER_USED = ("genai-prices", "huggingface-hub", "orbax-checkpoint", "transformers", "wandb")
ALSO_NEEDED = {
    "tests": ("hypothesis", "pytest", "pytest-xdist"),
    "attention": ("torch",),
    "engine": ("torch", "transformers"),
}
HOSTS_OWN = re.compile(r"(jax|jaxlib|jax_cuda\w+|numpy)-")  # wheels that would displace a working JAX

SECONDS = 550  # for the steps; the rest of ten minutes is for stopping the last, and for the archive
GRACE_S = 8  # between asking a step to stop and killing it
KEPT_CHARACTERS = 20_000  # of a step's output
SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
PROBE = """
import json, flax.nnx, tokattn.runner.command_line
from tokattn.devices.local import describe
device = describe()
print(json.dumps({
    "platform": device.platform,
    "kind": device.kind,
    "half_dtype": device.chip.half_dtype,
    "memory_bytes": device.memory_bytes,
}))
"""
Json = dict[str, Any]


@dataclass(frozen=True)
class Step:
    arguments: list[str]  # to Python
    environment: dict[str, str] = field(default_factory=dict)


def install(wheels: Path, target: Path) -> None:
    """Into a folder of its own, so that the host's packages stay as they are."""
    found = sorted(wheels.glob("*.whl"))
    if not found:
        sys.exit(f"{wheels} holds no wheels: build them with scripts/build_wheels.py")
    for wheel in found:
        if HOSTS_OWN.match(wheel.name):
            sys.exit(f"remove {wheel}: the check runs on the host's own JAX and NumPy")
    flags = ["--quiet", "--no-index", "--no-deps", "--no-cache-dir", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "install", *flags, f"--target={target}", *map(str, found)]
    if subprocess.run(command, check=False).returncode:
        sys.exit(f"pip could not install the wheels in {wheels}: its reason is above")


def prepare_imports(*folders: Path) -> None:
    """For this process and for every one that it starts."""
    paths = [str(folder) for folder in folders]
    sys.path[:0] = paths
    if inherited := os.environ.get("PYTHONPATH"):
        paths.append(inherited)
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)


def require_packages(steps: list[str]) -> dict[str, str]:
    """The version of each package that these steps need. All that are missing are named at once."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    names = [re.split(r"[^\w-]", line)[0] for line in project["dependencies"]]
    needed = {name: name for name in names if name not in NEVER_USED}
    for step in steps:
        needed |= {name: f"{name} (for {step})" for name in ALSO_NEEDED.get(step, ())}
    versions, missing = {}, []
    for name, label in needed.items():
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            missing.append(label)
    if missing:
        sys.exit(
            f"this host lacks {', '.join(missing)}: install what is missing, bring it with "
            "scripts/build_wheels.py and --wheels, or choose other steps with --only"
        )
    return versions


def find_device(rehearsal: bool) -> Json:
    """In another process, since one that has looked at the device holds it."""
    command = [sys.executable, "-c", PROBE]
    done = subprocess.run(command, env=os.environ | SHARING, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        sys.exit(
            "JAX, Flax or tokattn does not start on this host, for the reason above. "
            "If Flax does not suit this JAX, bring another with scripts/build_wheels.py and --wheels."
        )
    device: Json = json.loads(done.stdout.splitlines()[-1])
    if device["platform"] == "cpu" and not rehearsal:
        sys.exit("JAX sees no accelerator: install tokattn[cuda], or add --rehearsal")
    return device


def experiment(run: str, folder: Path) -> list[str]:
    return ["-m", "tokattn.run", *f"+experiment={run}".split(), f"hydra.run.dir={folder}"]


def listed(*lengths: int) -> str:
    return f"[{','.join(map(str, lengths))}]"


def check_steps(device: Json, scratch: Path, rehearsal: bool) -> dict[str, Step]:
    small, large = ("tiny", "tiny") if rehearsal else ("llama-3.2-1b", "llama-3.1-8b")
    short, middle, long, longest = (16, 32, 64, 128) if rehearsal else (512, 8192, 32768, 131072)
    # jax.nn holds every score, which for 16 heads at 16,384 tokens can take 34 GB.
    roomy = device["memory_bytes"] > 40e9
    attention_tokens = 2 * middle if roomy else middle
    workers = "0" if device["platform"] == "tpu" else "auto"  # only one process may hold a TPU
    tests = ["-m", "pytest", "-q", "--tb=short", "-n", workers, "--maxprocesses=8", *TESTS]
    if rehearsal:
        tests += ["-k", "16_bits or bfloat16"]

    def peers(name: str, *arguments: str) -> Step:
        shared = [f"--dtype={device['half_dtype']}", f"--json={scratch / name}"]
        # On a busy CPU, PyTorch's threads spend minutes waiting for each other.
        threads = {"OMP_NUM_THREADS": "1"} if rehearsal else {}
        return Step(["scripts/benchmark_peers.py", name, *shared, *arguments], threads)

    def sweep(name: str, settings: str) -> Step:
        return Step(experiment(f"context_sweep timing.rounds=1 {settings}", scratch / name))

    return {
        "tests": Step(tests, SHARING),
        "attention": peers("attention", "--head-dim=128", "--heads=16", f"--tokens={attention_tokens}"),
        "engine": peers("engine", f"--model={small}", f"--tokens={short}", "--rounds=3"),
        "large": sweep("large", f"model={large} kernel=auto sweep.context={listed(short, middle, long)}"),
        "memory": sweep("memory", f"kernel=naive sweep.context={listed(long, longest)}"),
    }


def stop(process: subprocess.Popen[bytes]) -> None:
    """Interrupted, a sweep ends its worker and so frees the device, and pytest lists what has failed."""
    process.send_signal(signal.SIGINT)
    try:
        process.wait(GRACE_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def run_step(step: Step, limit_s: float) -> Json:
    if limit_s <= 0:
        return {"status": "not run", "seconds": 0}
    command = [sys.executable, "-u", *step.arguments]
    environment = os.environ | step.environment | {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}
    start = time.monotonic()
    with tempfile.TemporaryFile() as log:  # a pipe would stay open for as long as any stray child lived
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
        try:
            status = "failed" if process.wait(limit_s) else "ok"
        except subprocess.TimeoutExpired:
            status = "timeout"
            stop(process)
        log.seek(0)
        output = log.read().decode(errors="replace")
    return {
        "status": status,
        "exit_status": process.returncode,
        "seconds": time.monotonic() - start,
        "output": output[-KEPT_CHARACTERS:],
    }


def figures(path: Path) -> Json:
    """What a step left: a benchmark's file, or a run's folder with the rows that were finished."""
    import tokattn

    if path.is_file():
        return {"figures": json.loads(path.read_text())}
    found: Json = {}
    if (path / "worker.log").exists():
        found["worker_log"] = (path / "worker.log").read_text(errors="replace")[-KEPT_CHARACTERS:]
    if (path / "run.json").exists():
        found["rows"] = tokattn.read_results(path).rows
    return found


def announce(name: str, outcome: Json) -> None:
    """A sweep succeeds even if it had to skip every row, so the rows are counted too."""
    line = f"{name}: {outcome['status']}, {outcome['seconds']:.0f} s"
    if counts := collections.Counter(row["status"] for row in outcome.get("rows", ())):
        line += "; rows: " + ", ".join(f"{count} {status}" for status, count in counts.items())
    if outcome["status"] == "failed":
        line = "\n    ".join([line, *outcome["output"].splitlines()[-5:]])
    print(line, flush=True)


def check(steps: dict[str, Step], host: Json, scratch: Path, path: Path, deadline: float) -> bool:
    outcomes: Json = {name: {"status": "not run"} for name in steps}

    def save() -> None:
        path.write_text(json.dumps(host | {"steps": outcomes}, indent=1))

    save()  # a file that cannot be written should cost no step
    weight_left = sum(STEPS[name] for name in steps)
    for name, step in steps.items():
        limit_s = (deadline - time.monotonic()) * STEPS[name] / weight_left
        weight_left -= STEPS[name]
        outcomes[name] = run_step(step, limit_s) | figures(scratch / name)
        save()
        announce(name, outcomes[name])
    return all(outcome["status"] == "ok" for outcome in outcomes.values())


def with_defaults(run: str, rehearsal: bool) -> str:
    name, *overrides = run.split()
    defaults = {}
    if name == "context_sweep":
        defaults["sweep.context"] = listed(*(2**power for power in range(10, 18)))
        defaults["sweep.kernel"] = "[naive,blockwise,auto]"
    if rehearsal:
        defaults = {"model": "micro", "sweep.context": listed(16, 32)}
        if name != "memory_table":  # which times nothing
            defaults |= {"timing.rounds": "2", "timing.seconds": "0"}
    given = {word.partition("=")[0] for word in overrides}
    kept = [f"{key}={value}" for key, value in defaults.items() if key not in given]
    return " ".join([name, *kept, *overrides])


def record_one(run: str, host: Json, folder: Path, deadline: float) -> bool:
    """Starts or resumes an experiment. A finished one gets its small record, as in experiments/recorded."""
    from record_experiments import keep  # it imports tokattn, which may need the wheels

    name = run.split()[0]
    run_folder, path = folder / "runs" / name, folder / f"{name}.json"
    calls = json.loads(path.read_text()) if path.exists() else []
    own = [call for call in calls if call["run"] == run]
    if own and own[-1]["status"] == "ok":
        print(f"{name}: finished in an earlier call")
        return True
    outcome = run_step(Step(experiment(run, run_folder)), deadline - time.monotonic())
    announce(name, outcome | figures(run_folder))
    if outcome["status"] == "ok":
        seconds = outcome["seconds"] + sum(call["seconds"] for call in own)
        keep(run, run_folder, seconds, folder / "recorded")
    calls.append(host | outcome | {"run": run})
    path.write_text(json.dumps(calls, indent=1))
    return outcome["status"] == "ok"


def record(runs: list[str], host: Json, folder: Path, path: Path, deadline: float) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        finished = [record_one(run, host, folder, deadline) for run in runs]
    finally:
        with tarfile.open(path, "w:gz") as archive:
            archive.add(folder, folder.name)
    if not all(finished):
        print(f"To resume, run the same command. If {folder} is gone, first unpack the archive in its place.")
    return all(finished)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", nargs="?", type=Path, help="accelerator.json, or FOLDER.tar.gz to record")
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="installed for this call alone")
    parser.add_argument("--record", type=Path, metavar="FOLDER", help=f"runs {', '.join(EXPERIMENTS)}")
    parser.add_argument("--only", nargs="+", metavar="NAME", help=f"experiments, or of {', '.join(STEPS)}")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="when to stop (default: %(default)s)")
    parser.add_argument("--rehearsal", action="store_true", help="tiny sizes, to try this script on a CPU")
    options = parser.parse_args()
    known = EXPERIMENTS if options.record else STEPS
    options.only = options.only or list(known)
    for chosen in options.only:
        name = chosen.partition(" ")[0] if options.record else chosen
        if name not in known:
            parser.error(f"unknown name {name!r} after --only: choose from {', '.join(known)}")
    if options.record:
        options.record = options.record.resolve()
    usual = f"{options.record}.tar.gz" if options.record else "accelerator.json"
    options.results = options.results or Path(usual)
    if options.results.is_dir():
        parser.error(f"{options.results} is a folder: name a file for the results")
    return options


def main() -> int:
    options = parse()
    deadline = time.monotonic() + options.seconds
    options.results.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        if options.wheels:
            install(options.wheels, scratch / "site")
        prepare_imports(ROOT, scratch / "site")
        versions = require_packages(options.only)
        device = find_device(options.rehearsal)
        print(f"{device['kind']}, JAX {versions['jax']}, Flax {versions['flax']}", flush=True)
        host = {"device": device, "versions": versions, "rehearsal": options.rehearsal}
        if options.record:
            runs = [with_defaults(run, options.rehearsal) for run in options.only]
            passed = record(runs, host, options.record, options.results, deadline)
        else:
            every = check_steps(device, scratch, options.rehearsal)
            steps = {name: every[name] for name in options.only}
            passed = check(steps, host, scratch, options.results, deadline)
    print(f"Results: {options.results}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
