"""How far five runs of the default sweep differ, and whether their error bars cover that.

python scripts/benchmark_spread.py FOLDER
"""

import itertools
import subprocess
import sys
import time

import numpy as np
import pandas as pd

import tokattn

RUNS = 5
TIMINGS = ("attention", "prefill", "decode_per_token")


def sweep(folder: str) -> None:
    start = time.perf_counter()
    command = [sys.executable, "-m", "tokattn.run", "+experiment=context_sweep", f"hydra.run.dir={folder}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    print(f"{folder}: {time.perf_counter() - start:.0f} s", flush=True)


def spread(values: np.ndarray) -> np.ndarray:
    """Of each point, over the runs."""
    return values.std(0, ddof=1) / values.mean(0)


def in_words(spreads: np.ndarray) -> str:
    return f"spread {np.median(spreads):.1%} at the median point, and {spreads.max():.1%} at the worst"


def times(tables: list[pd.DataFrame]) -> None:
    for name in TIMINGS:
        low, middle, high = (np.array([t[f"{name}{end}_s"] for t in tables]) for end in ("_low", "", "_high"))
        pairs = itertools.permutations(range(len(tables)), 2)
        inside = np.mean([(low[a] <= middle[b]) & (middle[b] <= high[a]) for a, b in pairs])
        bars = (high - low) / middle / 2
        print(f"{name}: {in_words(spread(middle))}")
        print(f"  bars ±{np.median(bars):.1%}, at worst ±{bars.max():.0%}, hold {inside:.0%} of other runs")


def ratios(tables: list[pd.DataFrame]) -> None:
    for name in TIMINGS[:2]:
        by_kernel = [table.pivot_table(f"{name}_s", "context", "kernel") for table in tables]
        found = spread(np.array([one.naive / one.blockwise for one in by_kernel]))
        print(f"{name}, naive over blockwise: {in_words(found)}")


def exponents(fits: list[pd.DataFrame]) -> None:
    every = pd.concat(fits)
    for (quantity, series), part in every[every.quantity.str.endswith("_s")].groupby(["quantity", "series"]):
        furthest, margins = abs(part.exponent - part.exponent.mean()).max(), part.high - part.exponent
        stated = f"stated as ± {margins.median():.2f}, at worst {margins.max():.2f}"
        print(f"{quantity}, {series}: n^{part.exponent.mean():.2f}, all within {furthest:.2f}; {stated}")


def sizes_and_shares(tables: list[pd.DataFrame]) -> None:
    exact = [table.filter(regex="_(predicted|compiled)_bytes$") for table in tables]
    print("predicted and compiled bytes are identical:", all(table.equals(exact[0]) for table in exact))
    peaks = np.array([table.peak_measured_bytes for table in tables], float)
    print(f"measured peaks spread by at most {np.nanmax(spread(peaks)):.1%}")
    shares = pd.concat(tables).filter(like="_share")
    print(f"shares are at most {shares.max(axis=None):.0%}, with {shares.isna().sum().sum()} left empty")


def summarise(folders: list[str]) -> None:
    results = list(map(tokattn.read_results, folders))
    tables = [one.table for one in results]
    times(tables)
    ratios(tables)
    exponents([one.report.fits for one in results])
    sizes_and_shares(tables)


if __name__ == "__main__":
    folders = [f"{sys.argv[1]}/{index}" for index in range(RUNS)]
    for folder in folders:
        sweep(folder)
    summarise(folders)
