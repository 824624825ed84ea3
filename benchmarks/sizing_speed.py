"""The time to size a million tasks, as a multiple of the time to sort their peaks."""

import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
from sizing import PEAKS_MB, formula_for

TASKS = 10**6


def best_time_s(work, repeat=7):
    return min(timeit.repeat(work, number=1, repeat=repeat))


def sorts_to_allocate(peaks, times_s, resolution):
    """The time that `first_allocation` takes, over the time of one sort of the peaks."""
    tasks = formula_for(peaks, times_s, resolution)
    return best_time_s(tasks.first_allocation) / best_time_s(lambda: np.sort(peaks))


def process_time_s(*arguments):
    """The best time of a whole Python process with these arguments."""
    command = [sys.executable, *arguments]
    return best_time_s(lambda: subprocess.run(command, check=True, capture_output=True), repeat=3)


def command_over_pandas(peaks, times_s):
    """The time of `elastic size` over that of pandas merely reading its log, and in seconds."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.csv")
        table = np.c_[np.arange(TASKS) % 20, peaks, times_s]
        np.savetxt(log, table, "%.6g", ",", header="category,memory,wall_time", comments="")
        ours_s = process_time_s("-m", "elastic", "size", log, "--json")
        pandas_s = process_time_s("-c", "import pandas, sys; pandas.read_csv(sys.argv[1])", log)
    return ours_s / pandas_s, ours_s


def main():
    random = np.random.default_rng(0)
    times_s = random.lognormal(6, 1, TASKS)
    print("| Peaks | At 1 MB | At 50 MB | At 0.001 MB, nearly all distinct |\n|---|---|---|---|")
    for name in ("beta", "exponential", "triangular"):
        peaks = PEAKS_MB[name](random, TASKS)
        sorts = (f"{sorts_to_allocate(peaks, times_s, step):.1f}" for step in (1, 50, 0.001))
        print(f"| {name} | {' | '.join(sorts)} |")
    print(f"One sort: {1e3 * best_time_s(lambda: np.sort(peaks)):.0f} ms")
    ratio, time_s = command_over_pandas(peaks, times_s)
    print(f"elastic size on a CSV of 20 categories: {ratio:.1f}× pandas' read, {time_s:.1f} s")


if __name__ == "__main__":
    main()
