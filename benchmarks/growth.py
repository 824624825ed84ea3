"""`audit --growth` on a real log that was thinned by users, against a replay of the whole log."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from elastic.audit import audit
from elastic.clusters import ClusterSpec
from elastic.sched import replay
from elastic.traces import read_trace

# Each log's file and its cluster's GPUs. With None, the cluster is sized from the log's demand.
LOGS = {
    "KTH": ("waits/kth.swf.gz", 100),
    "Polaris": ("waits/polaris.swf.gz", 552),
    "Philly": ("traces/philly-attempts.csv", 1536),
    "ITP 03": ("traces/itp/cluster03.csv", None),
    "ITP 04": ("traces/itp/cluster04.csv", None),
    "ITP 06": ("traces/itp/cluster06.csv", None),
}
KEPT_SHARE, THINNINGS = 1 / 1.3, 5


def thinned(trace, seed):
    """The log without some users, and the growth that gives its GPU-hours back.

    A log that has no users loses whole days of jobs of one size instead.
    """
    keys = trace.user
    if len(set(keys)) < 2:
        keys = (trace.submit_time // 86_400) * 1e6 + trace.gpus
    owners = np.unique(keys, return_inverse=True)[1]
    work = np.bincount(owners, np.nan_to_num(trace.gpus * trace.duration))
    is_kept, spare = np.ones(len(work), bool), (1 - KEPT_SHARE) * work.sum()
    for owner in np.random.default_rng(seed).permutation(len(work)):
        if work[owner] <= spare and spare > 0.002 * work.sum():
            is_kept[owner], spare = False, spare - work[owner]
    return trace.take(np.flatnonzero(is_kept[owners])), work.sum() / work[is_kept].sum() - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    print("| Log | Thinned | Grown back, and its range | Whole log | Ranges that hold it |")
    print("|---|---|---|---|---|")
    for name, (path, gpus) in LOGS.items():
        trace = replace(read_trace(data / path), logged_wait_s=None)
        spec, found = ClusterSpec.uniform(gpus or replay(trace, "fifo").gpus, 8), []
        whole_s = replay(trace, "slurm", cluster=spec, restart_delay_s=0).metrics.avg_wait_s
        for seed in range(THINNINGS):
            part, growth = thinned(trace, seed)
            found.append(
                audit(part, cluster=spec, growth=growth, target_s=1e9, buy_gpus=[8]).growth
            )
        rows_s = [(one.today_s, one.wait.mean_s, one.wait.low_s, one.wait.high_s) for one in found]
        today_h, mean_h, low_h, high_h = np.mean(rows_s, axis=0) / 3600
        held = sum(one.wait.low_s <= whole_s <= one.wait.high_s for one in found)
        print(
            f"| {name} | {today_h:.1f} h | {mean_h:.1f} h ({low_h:.1f} to {high_h:.1f}) | "
            f"{whole_s / 3600:.1f} h | {held} of {THINNINGS} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
