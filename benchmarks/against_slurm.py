"""The `slurm` policy beside a real slurmctld and slurmdbd, on 200 sleeping jobs."""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from real_slurm import replayed, run_jobs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where Slurm's exports go, or already are")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cycle", type=int, default=30, help="Slurm's bf_interval, in seconds")
    parser.add_argument("--longest", type=int, default=32, help="the longest sleep, in seconds")
    parser.add_argument("--gap", type=float, default=3.5, help="mean seconds between submissions")
    options = parser.parse_args()
    if not (options.folder / "jobs.txt.gz").exists():
        options.folder.mkdir(parents=True, exist_ok=True)
        run_jobs(
            options.folder,
            200,
            gap_s=options.gap,
            longest_s=options.longest,
            cycle_s=options.cycle,
            seed=options.seed,
        )
    print("| Policy | Logged wait, s | Simulated, s | Starts within a cycle | Median error, s |")
    print("|---|---|---|---|---|")
    for policy in ("slurm", "backfill", "fifo"):
        _, logged_s, simulated_s, errors_s = replayed(options.folder, policy)
        waits = f"{logged_s:.1f} | {simulated_s:.1f} ({simulated_s / logged_s - 1:+.0%})"
        starts = f"{np.mean(errors_s <= options.cycle):.0%} | {np.median(errors_s):.0f}"
        print(f"| `{policy}` | {waits} | {starts} |")
    own = [replayed(options.folder, jitter_seed=seed)[-1] <= options.cycle for seed in range(20)]
    print(f"Against itself with run times a second off, {np.mean(own):.0%} are within a cycle.")


if __name__ == "__main__":
    main()
