"""The waste of `elastic size` on new tasks, beside the paper's formula and always-maximum."""

import argparse
import math
from collections import defaultdict
from pathlib import Path

import numpy as np
from public_data import rows

from elastic.sizing import FirstAllocation, size, usage_from_columns

PEAKS_MB = {
    "beta": lambda random, count: 8000 * random.beta(2, 5, count),
    "exponential": lambda random, count: random.exponential(2000, count),
    "triangular": lambda random, count: random.triangular(500, 3000, 8000, count),
    "narrow normal": lambda random, count: random.normal(2000, 40, count),
}
HISTORIES, DRAWS, NEW_TASKS, HALVINGS = (10, 100, 1000), 100, 20_000, 50


def library(peaks, times_s, *resolutions):
    found = FirstAllocation("", *resolutions)
    found.add_data_points(peaks, times_s)
    return found


def tries_of_each_method(peaks, times_s):
    ours = size(usage_from_columns(memory=peaks, wall_time=times_s)).of("memory")
    exact, coarse = library(peaks, times_s), library(peaks, times_s, 50, 360)
    return {
        "Ours": ours.tries,
        "With `--ladder`": (ours.ladder or ours).tries,
        "Formula, waste, exact": (exact.first_allocation("waste"), exact.maximum_seen),
        "Formula, throughput, 50 MB and 360 s": (coarse.first_allocation(), coarse.maximum_seen),
        "Always the largest seen": (exact.maximum_seen,),
    }


def waste(tries, peaks, times_s):
    """A task too large for the last try goes on at twice as much, under every method."""
    sizes = sorted(set(tries))
    while sizes[-1] < peaks.max():
        sizes.append(2 * sizes[-1])
    return (np.cumsum(sizes)[np.searchsorted(sizes, peaks)] - peaks) @ times_s


def print_table(first, wastes, usages):
    methods = list(next(iter(wastes.values())))
    print(f"| {first} | {' | '.join(methods)} |\n|{'---|' * (len(methods) + 1)}")
    for case, by_method in wastes.items():
        shares = (f"{lost / (lost + usages[case]):.1%}" for lost in by_method.values())
        print(f"| {case} | {' | '.join(shares)} |")
    print()


def made_up():
    random = np.random.default_rng(0)
    wastes, usages = defaultdict(lambda: defaultdict(float)), defaultdict(float)
    for name, draw in PEAKS_MB.items():
        new, ones = draw(random, NEW_TASKS), np.ones(NEW_TASKS)
        for count in HISTORIES:
            case = f"{name}, {count:,}"
            for _ in range(DRAWS):
                usages[case] += new.sum()
                past = draw(random, count), random.lognormal(6, 1, count)
                for method, tries in tries_of_each_method(*past).items():
                    wastes[case][method] += waste(tries, new, ones)
    print_table("Peaks, and tasks learned from", wastes, usages)


def bioblast(tasks):
    categories = np.array([task["category"] for task in tasks])
    times_s = np.array([float(task["wall_time"]) for task in tasks])
    wastes, usages = defaultdict(lambda: defaultdict(float)), defaultdict(float)
    for resource in ("memory", "disk"):
        peaks = np.array([float(task[resource]) for task in tasks])
        for seed in range(HALVINGS):
            is_past = np.random.default_rng(seed).permutation(len(tasks)) < len(tasks) // 2
            for name in set(categories):
                past, new = is_past & (categories == name), ~is_past & (categories == name)
                usages[resource] += peaks[new] @ times_s[new]
                found = tries_of_each_method(peaks[past], times_s[past])
                # The largest of all, which is never too small, is the harder baseline.
                del found["Always the largest seen"]
                found["Always the category's largest"] = (peaks[past | new].max(),)
                for method, tries in found.items():
                    wastes[resource][method] += waste(tries, peaks[new], times_s[new])
    print_table("Resource", wastes, usages)
    for resource, by_method in wastes.items():
        ours = by_method.pop("Ours")
        print(resource, {method: f"{ours / lost - 1:+.0%}" for method, lost in by_method.items()})


def rows_matched(tasks, expected):
    matched = 0
    for row in expected:
        points = [(100, 360), (960, 360), (50, 50)]
        if row["dataset"] != "three-points":
            own = [task for task in tasks if row["category"] in ("(all)", task["category"])]
            points = [(float(task[row["resource"]]), float(task["wall_time"])) for task in own]
        resolutions = int(row["value_resolution"]), int(row["time_resolution"])
        found = library(*zip(*points, strict=True), *resolutions)
        first = found.first_allocation(row["mode"])
        figures = {
            "count": found.count,
            "maximum_seen": found.maximum_seen,
            "first_allocation": first,
            "throughput": found.throughput(first),
            "waste": found.waste(first),
            "usage": found.usage(),
            "waste_pct": found.wastepercentage(first),
            "retries": found.retries(first),
        }
        matched += all(math.isclose(v, float(row[k]), abs_tol=1e-6) for k, v in figures.items())
    return matched


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="Without it, only the made-up usage is scored.")
    data = parser.parse_args().data
    made_up()
    if data:
        tasks, expected = (
            rows(data / "sizing" / f"{name}.csv") for name in ("bioblast", "expected")
        )
        bioblast(tasks)
        print(f"Rows of the original's results matched: {rows_matched(tasks, expected)}", end=" ")
        print(f"of {len(expected)}")


if __name__ == "__main__":
    main()
