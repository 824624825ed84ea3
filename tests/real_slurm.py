"""Sleeping jobs on a real Slurm, exported as the manual says and then replayed."""

import random
import re
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from slurm_cluster import slurm_cluster

from elastic.clusters import describe_cluster
from elastic.sched import replay
from elastic.traces import read_trace

MANUAL = Path(__file__).parents[1] / "docs"
ACCOUNTS = {"bio": "GrpTRES=gres/gpu=4", "nlp": "", "vision": ""}
SHAPES = [(1, 1)] * 4 + [(1, 2)] * 3 + [(1, 4)] * 2 + [(2, 2), (2, 4)]


def run_jobs(folder, jobs, *, gap_s, longest_s, cycle_s, seed=0):
    """On five nodes of four GPUs, in two partitions. The exports go to `folder`."""
    draw, settings = random.Random(seed), f"SchedulerParameters=bf_interval={cycle_s}"
    site = {"gpus": {"a100": 4}, "partitions": {"big": 3, "small": 2}, "accounts": ACCOUNTS}
    with slurm_cluster(**site, settings=settings) as slurm:
        for _ in range(jobs):
            time.sleep(draw.expovariate(1 / gap_s))
            account, (nodes, gpus) = draw.choice(list(ACCOUNTS)), draw.choice(SHAPES)
            run_s = draw.randint(longest_s // 4, longest_s)
            options = {
                "account": account,
                "partition": draw.choice(["big"] * 3 + ["small"] * 2),
                "nodes": 1 if account == "bio" else nodes,
                "gres": f"gpu:{gpus}",
                "time": run_s // 60 + draw.choice([1, 1, 2, 5]),
                "output": "/dev/null",
                "wrap": f"sleep {run_s}",
            }
            done = slurm.run("sbatch", *(f"--{name}={value}" for name, value in options.items()))
            assert not done.returncode, done.stderr
        while slurm.run("squeue", "--noheader").stdout or _unrecorded(slurm):
            time.sleep(2)
        for command in _documented_exports():
            subprocess.run(["bash", "-c", command], env=slurm.env, cwd=folder, check=True)


def _unrecorded(slurm):
    return "RUNNING" in slurm.run("sacct", "--allocations", "--starttime=now-1days").stdout


def _documented_exports():
    text = (MANUAL / "logs.md").read_text() + (MANUAL / "clusters.md").read_text()
    commands = re.findall(
        r"^\$ ((?:TZ=UTC )?(?:sacct|sinfo|scontrol).*)", text.replace("\\\n", ""), re.M
    )
    return [re.sub(r"--starttime \S+ --endtime \S+", "--starttime now-1days", c) for c in commands]


def replayed(folder, policy="slurm", jitter_seed=None):
    """The cluster; the logged mean wait and the replay's; and how far off each start is.

    With a `jitter_seed`, the "log" is a replay in which each job ran up to a second more or less.
    """
    trace = read_trace(folder / "jobs.txt.gz")
    files = {"sinfo": folder / "sinfo.txt", "config": folder / "config.txt"}
    spec = describe_cluster(trace, sacctmgr=[folder / "assoc.txt", folder / "qos.txt"], **files)
    if jitter_seed is not None:
        run_s = trace.duration + np.random.default_rng(jitter_seed).uniform(-1, 1, len(trace))
        other = replay(replace(trace, duration=run_s), policy, cluster=spec, restart_delay_s=0)
        trace = replace(trace, logged_wait_s=other.jobs.start_time - trace.submit_time)
    found = replay(trace, policy, cluster=spec, restart_delay_s=0)
    off_s = np.abs(found.jobs.start_time - trace.submit_time - trace.logged_wait_s)
    return spec, found.logged_wait_s, found.metrics.avg_queue_s, off_s
