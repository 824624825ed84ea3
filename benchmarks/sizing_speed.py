"""The time to size a million tasks, in sorts of their peaks."""

import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
from sizing import PEAKS_MB, library

TASKS = 10**6


def least_s(work, repeat=7):
    return min(timeit.repeat(work, number=1, repeat=repeat))


def sorts_to_allocate(peaks, times_s, resolution):
    tasks = library(peaks, times_s, resolution)
    return least_s(tasks.first_allocation) / least_s(lambda: np.sort(peaks))


def command_over_pandas(peaks, times_s):
    """Whole processes: the command with its scoring, and pandas merely reading the same file."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.csv")
        table = np.c_[np.arange(TASKS) % 20, peaks, times_s]
        np.savetxt(log, table, "%.6g", ",", header="category,memory,wall_time", comments="")
        ours_s, pandas_s = (
            least_s(
                lambda a=a: subprocess.run([sys.executable, *a], check=True, capture_output=True), 3
            )
            for a in (
                ["-m", "elastic", "size", log, "--json"],
                ["-c", "import pandas, sys; pandas.read_csv(sys.argv[1])", log],
            )
        )
    return ours_s / pandas_s, ours_s


def main():
    random = np.random.default_rng(0)
    times_s = random.lognormal(6, 1, TASKS)
    print("| Peaks | At 1 MB | At 50 MB | At 0.001 MB, nearly all distinct |\n|---|---|---|---|")
    for name in ("beta", "exponential", "triangular"):
        peaks = PEAKS_MB[name](random, TASKS)
        sorts = (f"{sorts_to_allocate(peaks, times_s, step):.1f}" for step in (1, 50, 0.001))
        print(f"| {name} | {' | '.join(sorts)} |")
    print(f"One sort: {1e3 * least_s(lambda: np.sort(peaks)):.0f} ms")
    ratio, time_s = command_over_pandas(peaks, times_s)
    print(f"elastic size on a CSV of 20 categories: {ratio:.1f}× pandas' read, {time_s:.1f} s")


if __name__ == "__main__":
    main()
