"""Reruns experiments, and keeps a small record of each under experiments/recorded.

python scripts/record_experiments.py [h100 | "NAME [overrides]" ...]
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tokattn
from tokattn.report.tables import markdown, write_csv

RECORDED = Path(__file__).parents[1] / "experiments/recorded"
NAMES = [
    "context_sweep",
    "memory_table",
    "kv_cache",
    "decoding",
    "prefill_decode",
    "d_model_sweep",
    "estimate",
    "serving",
]
NAMES += ["variants", "train", "quality", "context_quality", "prefix_cache", "bill", "claims corpus=ntrex"]
# These need the extra `target`, so they are recorded only if they are named, or as `h100`.
H100 = [
    "context_sweep target=h100 sweep.kernel=[naive,blockwise,auto]",
    "memory_table target=h100 sweep.kernel=[naive,xla,blockwise,auto]",
    "variants target=h100",
]


def record(run: str, scratch: Path) -> None:
    command = ["-m", "tokattn.run", *f"+experiment={run}".split(), f"hydra.run.dir={scratch}"]
    start = time.perf_counter()
    subprocess.run([sys.executable, *command], check=True)
    keep(run, scratch, time.perf_counter() - start)


def keep(run: str, scratch: Path, seconds: float, recorded: Path = RECORDED) -> None:
    results = tokattn.read_results(scratch)
    name, machine = results.description["experiment"], results.description["environment"]
    target = results.description["settings"].get("target")
    folder = recorded / (f"{target}-compiled" if target else machine.get("platform", "cpu")) / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    table = results.table.filter(regex="^(?!.*_(samples|rounds)_s$)").dropna(axis=1, how="all")
    short = table.map(
        lambda value: float(f"{value:.5g}") if isinstance(value, float) and value % 1 else value
    )
    write_csv(short, folder / "results.csv")
    hardware = f"{'for' if target else 'on'} {machine['device']}, " if "device" in machine else ""
    jax = machine["versions"]["jax"]
    lines = [
        f"# {name}",
        "",
        f"`python -m tokattn.run +experiment={run}` took {seconds:.0f} s {hardware}with JAX {jax}.",
        "",
    ]
    lines += [f"- {finding}" for finding in results.report.findings]
    for chart in results.report.charts:
        shutil.copy(scratch / f"{chart.name}.png", folder)
        lines += ["", f"![{chart.name}]({chart.name}.png)", "", chart.caption]
    if target:
        lines += [f"\n## {markdown(results.report.tables[0])}"]
    if name == "variants" and not target:
        lines += [f"\n## {markdown(shown)}" for shown in results.report.tables if shown.name == "break_even"]
    if name == "claims":
        lines += [f"\n## {markdown(shown)}" for shown in results.report.tables]
        for figure in table.figure.dropna():
            (folder / figure).parent.mkdir(exist_ok=True)
            shutil.copy(scratch / figure, folder / figure)
    (folder / "README.md").write_text("\n".join(lines) + "\n", "utf-8")


if __name__ == "__main__":
    for run in H100 if sys.argv[1:] == ["h100"] else sys.argv[1:] or NAMES:
        with tempfile.TemporaryDirectory() as scratch:
            record(run, Path(scratch))
