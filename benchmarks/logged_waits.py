"""Simulated waits under `slurm`, over those that real logs record."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from elastic.clusters import describe_cluster
from elastic.clusters.history import LoggedRuns
from elastic.clusters.priority_inference import learn_priorities
from elastic.sched import replay
from elastic.traces import read_trace
from elastic.traces.trace import grouping_by_size

# The size of each log's cluster, and of its nodes where the log does not show that.
SIZES = {"kth": (100, None), "polaris": (552, None), "curie": (93_312, 16)}


def replayed_waits_s(trace, spec, holds):
    found = replay(trace, "slurm", cluster=spec, holds=holds, restart_delay_s=0)
    return found, found.jobs.start_time - trace.submit_time


def print_holds(name, trace, spec):
    for holds in ("none", "inferred"):
        found, wait_s = replayed_waits_s(trace, spec, holds)
        done = found.jobs.status == "completed"
        mean = found.metrics.avg_queue_s / found.logged_wait_s
        p90 = np.divide(*np.nanpercentile([wait_s[done], trace.logged_wait_s[done]], 90, axis=1))
        print(f"| {name} | {holds} | {found.held_share:.0%} | {mean:.2f} | {p90:.2f} |", flush=True)


def print_priorities(name, trace, spec):
    """Scored on the second half of the starts, with no holds."""
    runs = LoggedRuns.of(trace)
    learned, sizes = learn_priorities(runs, spec), grouping_by_size(trace.gpus)
    later = runs.rows[runs.start_s >= np.median(runs.start_s)]
    used = "learned, " + ("kept" if learned.is_convincing else "not kept")
    for label, settings, accuracy in (
        ("age alone", {}, learned.accuracy_by_age),
        (used, learned.settings, learned.accuracy),
    ):
        _, wait_s = replayed_waits_s(trace, replace(spec, slurm=settings), "none")
        rows = later[np.isfinite(wait_s[later])]
        ours, logged = (sizes.sums(rows, one[rows]) for one in (wait_s, trace.logged_wait_s))
        is_common = sizes.sums(rows) >= 30
        by_size = ours[is_common] / logged[is_common]
        ratios = f"{ours.sum() / logged.sum():.2f} | {by_size.min():.2f} to {by_size.max():.2f}"
        print(f"| {name} | {label} | {accuracy:.0%} | {ratios} |", flush=True)


def with_fair_share(trace, spec):
    """The same jobs, with the waits that they would have had under fair share and no holds."""
    weights = {"priority_weight_fairshare": 10_000, "priority_weight_age": 2_000}
    _, wait_s = replayed_waits_s(trace, replace(spec, slurm=weights), "none")
    return replace(trace, logged_wait_s=wait_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--log", choices=SIZES, nargs="+", default=list(SIZES))
    parser.add_argument("--priorities", action="store_true", help="score the learned priorities")
    options = parser.parse_args()
    if options.priorities:
        print("| Log | Priority | Order explained | Mean wait | By job size |")
    else:
        print("| Log | Holds | Held share | Mean wait | 90th percentile |")
    print("|---|---|---|---|---|")
    for name in options.log:
        trace = read_trace(options.data / "waits" / f"{name}.swf.gz")
        gpus, gpus_per_node = SIZES[name]
        spec = describe_cluster(trace, gpus=gpus, gpus_per_node=gpus_per_node)
        (print_priorities if options.priorities else print_holds)(name, trace, spec)
        if options.priorities and name == "kth":
            print_priorities("kth's jobs under fair share", with_fair_share(trace, spec), spec)


if __name__ == "__main__":
    main()
