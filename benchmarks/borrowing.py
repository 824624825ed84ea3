"""One team's elastic jobs beside another user's rigid ones on a real Slurm, against the replay.

Each seed runs twice: with the team's jobs kept to their requests, and with `--borrow-partition`.
It needs root, to submit as the other user.
"""

import os
import random
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime
from itertools import product
from pathlib import Path

import numpy as np

from elastic import live
from elastic.sched import replay
from elastic.traces import trace_from_columns

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from live_proof import restart_cost_s, sleeper_maker, write_jobs
from slurm_cluster import slurm_cluster

SEEDS, NODES, GPUS_PER_NODE = range(3), 3, 4
SETTINGS = """\
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
SchedulerParameters=bf_interval=5
PartitionName=scavenger Nodes=ALL PriorityTier=0 GraceTime=30 DefMemPerCPU=100"""


def workload(job, seed):
    """The team's four jobs of two GPUs, and the other user's sixteen."""
    draw = random.Random(seed)
    team = [
        job(f"team{at}", draw.choice(["t4-imagenet", "t4-deepspeech2"]), 2, draw.uniform(180, 260))
        | {"submit_time": 70 * at, "max_gpus": 8}
        for at in range(4)
    ]
    others = [
        {
            "submit_time": time_s,
            "gpus": draw.choice([1, 1, 2, 4]),
            "duration": draw.randint(40, 110),
        }
        for time_s in sorted(draw.uniform(0, 380) for _ in range(16))
    ]
    return team, [one | {"time_limit": 120, "nodes": 1, "restart_delay": 0} for one in others]


def predicted(team, others, policy, settings):
    """The team's average completion time, and the others' average completion time and wait."""
    jobs = [one | {"elastic": "true"} for one in team]
    jobs += [one | {"elastic": "false"} for one in others]
    keys = set().union(*jobs) - {"name", "command"}
    trace = trace_from_columns(**{key: [one.get(key) for one in jobs] for key in keys})
    cluster = {"gpus": settings.gpus, "gpus_per_node": GPUS_PER_NODE, "profiles": settings.profiles}
    found = replay(trace, f"{policy}:bf_interval_s=5", **cluster).jobs
    jct_s, is_team = found.finish_time - found.submit_time, found.is_elastic
    return jct_s[is_team].mean(), jct_s[~is_team].mean(), found.waited_s[~is_team].mean()


def run_others(slurm, others):
    """Submit them on time, and give each one's completion time and wait."""
    began_s = time.monotonic()

    def times_s(job):
        time.sleep(max(0, began_s + job["submit_time"] - time.monotonic()))
        options = "--uid=nobody", "--chdir=/", "--output=/dev/null", "--time=2", "--parsable"
        work = f"--gres=gpu:{job['gpus']}", f"--wrap=sleep {job['duration']}"
        job_id = slurm.run("sbatch", *options, *work).stdout.strip()
        time.sleep(job["duration"])
        while "=COMPLETED" not in (shown := slurm.run("scontrol", "show", "job", job_id).stdout):
            assert re.search("JobState=(PENDING|RUNNING|COMPLETING)", shown), shown
            time.sleep(5)
        submit, start, end = (
            datetime.fromisoformat(re.search(rf"\b{name}Time=(\S+)", shown)[1])
            for name in ("Submit", "Start", "End")
        )
        return (end - submit).total_seconds(), (start - submit).total_seconds()

    with ThreadPoolExecutor(len(others)) as pool:
        return np.mean(list(pool.map(times_s, others)), axis=0)


def trial(seed, borrows):
    """The predicted figures, and then the real ones."""
    site = {"gpus": {"t4": GPUS_PER_NODE}, "partitions": {"main": NODES}, "settings": SETTINGS}
    with tempfile.TemporaryDirectory() as name, slurm_cluster(**site) as slurm:
        os.environ |= slurm.env
        folder, sizes = Path(name), {"gpus": NODES * GPUS_PER_NODE, "gpus_per_node": GPUS_PER_NODE}
        settings = live.RunSettings(slurm=True, poll_s=2, profiles=folder / "profiles", **sizes)
        job = sleeper_maker(folder, settings)
        time.sleep(6 * (2 * seed + borrows))  # so that the trials do not all load torch at once
        delay_s = restart_cost_s(folder, [job("c", "t4-imagenet", 2, 5)], settings, "fifo")
        team, others = workload(job, seed)
        team = [one | {"restart_delay": delay_s} for one in team]
        expected = predicted(team, others, "slurm-elastic" if borrows else "slurm", settings)
        settings = replace(
            settings, policy="fifo", borrow_partition="scavenger" if borrows else None
        )
        with ThreadPoolExecutor(1) as pool:
            theirs = pool.submit(run_others, slurm, others)
            ours = live.run(write_jobs(folder / "team.toml", team), settings)
            assert ours.is_success, ours.failures
            return expected, (ours.metrics.avg_jct_s, *theirs.result())


def main():
    cases = list(product(SEEDS, (False, True)))
    with ProcessPoolExecutor(len(cases)) as pool:
        results = np.array(list(pool.map(trial, *zip(*cases, strict=True))))
    by_mode = results.reshape(len(SEEDS), 2, 2, 3).transpose(1, 3, 2, 0)
    print(
        "| The team | Average, s | Predicted | Real | Worst seed is off by |\n|---|---|---|---|---|"
    )
    for mode, figures in zip(("Keeps its requests", "Borrows"), by_mode, strict=True):
        names = "The team's completion", "The others' completion", "The others' wait"
        for name, (expected, real) in zip(names, figures, strict=True):
            worst_s = max(expected - real, key=abs)
            print(
                f"| {mode} | {name} | {expected.mean():.0f} | {real.mean():.0f} | {worst_s:+.0f} |"
            )


if __name__ == "__main__":
    main()
