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
HISTORIES, DRAWS, NEW_TASKS, SPLITS = (10, 100, 1000), 100, 20_000, 50


def formula_for(peaks, times_s, *resolutions):
    """A `FirstAllocation` that holds these tasks."""
    formula = FirstAllocation("", *resolutions)
    formula.add_data_points(peaks, times_s)
    return formula


def tries_of_each_method(peaks, times_s):
    """The sizes that each method learns from these past tasks, by its name in the table."""
    ours = size(usage_from_columns(memory=peaks, wall_time=times_s)).of("memory")
    exact, coarse = formula_for(peaks, times_s), formula_for(peaks, times_s, 50, 360)
    return {
        "Ours": ours.tries,
        "With `--ladder`": (ours.ladder or ours).tries,
        "Formula, waste, exact": (exact.first_allocation("waste"), exact.maximum_seen),
        "Formula, throughput, 50 MB and 360 s": (coarse.first_allocation(), coarse.maximum_seen),
        "Always the largest seen": (exact.maximum_seen,),
    }


def waste(tries, peaks, times_s):
    """The MB × seconds that new tasks waste. One that outgrows the last try goes on at double."""
    sizes = sorted(set(tries))
    while sizes[-1] < peaks.max():
        sizes.append(2 * sizes[-1])
    return (np.cumsum(sizes)[np.searchsorted(sizes, peaks)] - peaks) @ times_s


def print_table(case_heading, wastes, usages):
    """Print each method's waste in each case, as a share of what is held, in Markdown."""
    methods = list(next(iter(wastes.values())))
    print(f"| {case_heading} | {' | '.join(methods)} |\n|{'---|' * (len(methods) + 1)}")
    for case, by_method in wastes.items():
        shares = (f"{lost / (lost + usages[case]):.1%}" for lost in by_method.values())
        print(f"| {case} | {' | '.join(shares)} |")
    print()


def score_made_up_usage():
    """Learn from histories of several lengths, and score on new tasks of the same distribution."""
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


def score_bioblast(tasks):
    """Learn from a random half of the real tasks and score on the other half, many times over."""
    categories = np.array([task["category"] for task in tasks])
    times_s = np.array([float(task["wall_time"]) for task in tasks])
    wastes, usages = defaultdict(lambda: defaultdict(float)), defaultdict(float)
    for resource in ("memory", "disk"):
        peaks = np.array([float(task[resource]) for task in tasks])
        for seed in range(SPLITS):
            is_past = np.random.default_rng(seed).permutation(len(tasks)) < len(tasks) // 2
            for name in set(categories):
                past, new = is_past & (categories == name), ~is_past & (categories == name)
                usages[resource] += peaks[new] @ times_s[new]
                methods = tries_of_each_method(peaks[past], times_s[past])
                # The largest of all, which is never too small, is the harder baseline.
                del methods["Always the largest seen"]
                methods["Always the category's largest"] = (peaks[past | new].max(),)
                for method, tries in methods.items():
                    wastes[resource][method] += waste(tries, peaks[new], times_s[new])
    print_table("Resource", wastes, usages)
    for resource, by_method in wastes.items():
        ours = by_method.pop("Ours")
        print(resource, {method: f"{ours / lost - 1:+.0%}" for method, lost in by_method.items()})


def rows_matched(tasks, expected):
    """The number of the original library's results that `FirstAllocation` reproduces."""
    matched = 0
    for row in expected:
        points = [(100, 360), (960, 360), (50, 50)]
        if row["dataset"] != "three-points":
            own = [task for task in tasks if row["category"] in ("(all)", task["category"])]
            points = [(float(task[row["resource"]]), float(task["wall_time"])) for task in own]
        resolutions = int(row["value_resolution"]), int(row["time_resolution"])
        formula = formula_for(*zip(*points, strict=True), *resolutions)
        first = formula.first_allocation(row["mode"])
        figures = {
            "count": formula.count,
            "maximum_seen": formula.maximum_seen,
            "first_allocation": first,
            "throughput": formula.throughput(first),
            "waste": formula.waste(first),
            "usage": formula.usage(),
            "waste_pct": formula.wastepercentage(first),
            "retries": formula.retries(first),
        }
        matched += all(math.isclose(v, float(row[k]), abs_tol=1e-6) for k, v in figures.items())
    return matched


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="Without it, only the made-up usage is scored.")
    data = parser.parse_args().data
    score_made_up_usage()
    if data:
        tasks, expected = (
            rows(data / "sizing" / f"{name}.csv") for name in ("bioblast", "expected")
        )
        score_bioblast(tasks)
        print(f"Rows of the original's results matched: {rows_matched(tasks, expected)}", end=" ")
        print(f"of {len(expected)}")


if __name__ == "__main__":
    main()
