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

for name in TIMINGS:
    low, middle, high = (np.array([t[f"{name}{end}_s"] for t in tables]) for end in ("_low", "", "_high"))
    spread = middle.std(0, ddof=1) / middle.mean(0)
    pairs = itertools.permutations(range(RUNS), 2)
    inside = np.mean([(low[a] <= middle[b]) & (middle[b] <= high[a]) for a, b in pairs])
    print(f"{name}: spread {np.median(spread):.1%} at the median point and {spread.max():.0%} at the worst")
    print(f"  median bars ±{np.median((high - low) / middle) / 2:.0%}, holding {inside:.0%} of other runs")
exact = [table.filter(regex="_(predicted|compiled)_bytes$") for table in tables]
print("predicted and compiled bytes are identical:", all(table.equals(exact[0]) for table in exact))
peaks = np.array([table.peak_measured_bytes for table in tables], float)
print(f"measured peaks spread by at most {np.nanmax(peaks.std(0, ddof=1) / peaks.mean(0)):.1%}")
