"""The simulator against real runs. Each is predicted first, and then run. None uses a GPU."""

import argparse
import os
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from elastic.live import RunSettings
from elastic.sched.sim.truth import TruthTable

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from live_proof import compared, ddp_jobs, sleeping_jobs
from slurm_cluster import slurm_cluster

SLOTS, SLOTS_PER_NODE = 16, 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["ddp", "local", "slurm"])
    parser.add_argument("--data", type=Path, help="for the T4 tables, and not the bundled profiles")
    parser.add_argument("--mean", type=float, default=60, help="of a job's seconds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder for the runs' own files")
    parser.add_argument("--policies", nargs="+", default=["fifo", "greedy"])
    options = parser.parse_args()

    def times_of(name):
        tables = options.data / "pollux" / "measurements"
        return TruthTable.named(tables, name.removeprefix("t4-")).step_and_sync_time

    with ExitStack() as stack:
        folder = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(exist_ok=True)
        settings = RunSettings(SLOTS, "cpu", profiles=folder / "profiles", gpus_per_node=SLOTS)
        if options.part == "slurm":
            nodes = {"main": SLOTS // SLOTS_PER_NODE}
            os.environ |= stack.enter_context(
                slurm_cluster(gpus={"t4": SLOTS_PER_NODE}, partitions=nodes)
            ).env
            settings = replace(settings, slurm=True, gpus_per_node=SLOTS_PER_NODE)
        if options.part == "ddp":
            settings = replace(settings, gpus=2)
            jobs = ddp_jobs(folder, settings, 6, options.mean, options.seed)
        else:
            jobs = sleeping_jobs(
                folder, settings, 40, options.mean, options.data and times_of, options.seed
            )
        print(f"A restart was measured at {jobs[0]['restart_delay']:.1f} s.")
        print(
            "| Policy | Predicted, s | Real, s | Off by | Restarts: predicted, real |\n"
            "|---|---|---|---|---|"
        )
        for policy in options.policies:
            predicted, real = compared(folder, jobs, settings, [policy])[policy]
            print(
                f"| `{policy}` | {predicted.avg_jct_s:.1f} | {real.avg_jct_s:.1f} "
                f"| {predicted.avg_jct_s / real.avg_jct_s - 1:+.1%} "
                f"| {predicted.restarts}, {real.restarts} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
