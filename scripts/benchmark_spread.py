"""How far five runs of the default sweep differ, and whether their error bars cover that.

python scripts/benchmark_spread.py FOLDER
"""

import itertools
import subprocess
import sys
import time

import numpy as np

import tokattn

RUNS = 5
TIMINGS = ("attention", "prefill", "decode_per_token")

tables = []
for index in range(RUNS):
    folder, start = f"{sys.argv[1]}/{index}", time.perf_counter()
    command = [sys.executable, "-m", "tokattn.run", "+experiment=context_sweep", f"hydra.run.dir={folder}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    print(f"run {index}: {time.perf_counter() - start:.0f} s", flush=True)
    tables.append(tokattn.read_results(folder).table)

print(
    "| | spread, median point | worst point | inside another run's bars | bars, median |\n|---|--:|--:|--:|--:|"
)
for name in TIMINGS:
    low, middle, high = (np.array([t[f"{name}{end}_s"] for t in tables]) for end in ("_low", "", "_high"))
    spread = middle.std(0, ddof=1) / middle.mean(0)
    inside = [
        (low[a] <= middle[b]) & (middle[b] <= high[a]) for a, b in itertools.permutations(range(RUNS), 2)
    ]
    width = np.median((high - low) / middle) / 2
    print(
        f"| `{name}_s` | {np.median(spread):.1%} | {spread.max():.0%} | {np.mean(inside):.0%} | ±{width:.0%} |"
    )
exact = [table.filter(regex="_(predicted|compiled)_bytes$") for table in tables]
print("predicted and compiled bytes are identical:", all(table.equals(exact[0]) for table in exact))
peaks = np.array([table.peak_measured_bytes for table in tables], float)
print(f"measured peaks spread by at most {np.nanmax(peaks.std(0, ddof=1) / peaks.mean(0)):.1%}")
