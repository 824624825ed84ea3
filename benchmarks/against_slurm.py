"""The `slurm` policy beside a real slurmctld and slurmdbd, on sleeping jobs."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from real_slurm import exported, replayed, run_busy_site, run_jobs, waits_by_partition

from elastic.clusters import ClusterSpec


def run_once(run, folder, jobs, seed, options):
    if not (folder / "jobs.txt.gz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        pace = {"gap_s": options.gap, "longest_s": options.longest, "cycle_s": options.cycle}
        run(folder, jobs, seed=seed, **pace)


def plain_site(options):
    run_once(run_jobs, options.folder, 200, options.seed, options)
    print("| Policy | Logged wait, s | Simulated, s | Starts within a cycle | Median error, s |")
    print("|---|---|---|---|---|")
    for policy in ("slurm", "backfill", "fifo"):
        _, logged_s, simulated_s, errors_s = replayed(options.folder, policy)
        waits = f"{logged_s:.1f} | {simulated_s:.1f} ({simulated_s / logged_s - 1:+.0%})"
        starts = f"{np.mean(errors_s <= options.cycle):.0%} | {np.median(errors_s):.0f}"
        print(f"| `{policy}` | {waits} | {starts} |")
    own = [replayed(options.folder, jitter_seed=seed)[-1] <= options.cycle for seed in range(20)]
    print(f"Against itself with run times a second off, {np.mean(own):.0%} are within a cycle.")


def gpus_alone(spec):
    """The same pools and limits, with no CPUs, memory, tiers or reservations."""
    pools = [replace(pool, cpus_per_node=None, memory_gb_per_node=None) for pool in spec.pools]
    return ClusterSpec(tuple(pools), limits=spec.limits, slurm=spec.slurm)


def busy_site(options):
    folders = {seed: options.folder / str(seed) for seed in range(options.seed, options.seed + 6)}
    with ThreadPoolExecutor(len(folders)) as pool:
        list(pool.map(lambda s: run_once(run_busy_site, folders[s], 150, s, options), folders))
    sites = [exported(folder) for folder in folders.values()]
    print("| Replay | Partition | Logged wait, s | Simulated, s | Mean error | Worst error |")
    print("|---|---|---|---|---|---|")
    for name, change in ("The whole cluster", lambda spec: spec), ("GPUs alone", gpus_alone):
        waits = [waits_by_partition(trace, change(spec)) for trace, spec in sites]
        for partition in waits[0]:
            logged_s, simulated_s = np.array([one[partition] for one in waits]).T
            errors = np.abs(simulated_s / logged_s - 1)
            means = f"{logged_s.mean():.1f} | {simulated_s.mean():.1f}"
            print(
                f"| {name} | `{partition}` | {means} | {errors.mean():.0%} | {errors.max():.0%} |"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where Slurm's exports go, or already are")
    parser.add_argument(
        "--busy",
        action="store_true",
        help="six seeds of a site with few CPUs, a scavenger, a reservation and a QOS",
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cycle", type=int, default=30, help="Slurm's bf_interval, in seconds")
    parser.add_argument("--longest", type=int, default=32, help="the longest sleep, in seconds")
    parser.add_argument("--gap", type=float, default=3.5, help="mean seconds between submissions")
    options = parser.parse_args()
    (busy_site if options.busy else plain_site)(options)


if __name__ == "__main__":
    main()
