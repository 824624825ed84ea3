"""Simulated waits under `slurm`, over those that real logs record."""

import argparse
from pathlib import Path

import numpy as np

from elastic.clusters import describe_cluster
from elastic.sched import replay
from elastic.traces import read_trace

# The size of each log's cluster, and of its nodes where the log does not show that.
SIZES = {"kth": (100, None), "polaris": (552, None), "curie": (93_312, 16)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--log", choices=SIZES, nargs="+", default=list(SIZES))
    options = parser.parse_args()
    print("| Log | Holds | Held share | Mean wait | 90th percentile |\n|---|---|---|---|---|")
    for name in options.log:
        trace = read_trace(options.data / "waits" / f"{name}.swf.gz")
        gpus, gpus_per_node = SIZES[name]
        spec = describe_cluster(trace, gpus=gpus, gpus_per_node=gpus_per_node)
        for holds in ("none", "inferred"):
            found = replay(trace, "slurm", cluster=spec, holds=holds, restart_delay_s=0)
            done = found.jobs.status == "completed"
            waits_s = (found.jobs.start_time - trace.submit_time)[done], trace.logged_wait_s[done]
            mean = found.metrics.avg_queue_s / found.logged_wait_s
            p90 = np.divide(*np.nanpercentile(waits_s, 90, axis=1))
            print(
                f"| {name} | {holds} | {found.held_share:.0%} | {mean:.2f} | {p90:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
