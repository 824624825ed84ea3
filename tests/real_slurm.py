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
SCAVENGER = """\
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=scavenger Nodes=gpu[0-3] PriorityTier=0 DefMemPerCPU=100"""
BUSY_ACCOUNTS = {"bio": "MaxJobs=1", "fluids": "", "nlp": "", "course": ""}
BUSY_JOBS = [
    {"account": "fluids", "partition": "gpu", "gres": "gpu:1", "cpus-per-task": 28},
    {"account": "fluids", "partition": "gpu", "gres": "gpu:1", "cpus-per-task": 28},
    {"account": "bio", "partition": "gpu", "gres": "gpu:1", "cpus-per-task": 4, "qos": "sweep"},
    {"account": "bio", "partition": "gpu", "gres": "gpu:1", "cpus-per-task": 4, "qos": "sweep"},
    {"account": "nlp", "partition": "gpu", "gres": "gpu:2", "cpus-per-task": 8},
    {"account": "nlp", "partition": "gpu", "gres": "gpu:4", "cpus-per-task": 16},
    {"account": "nlp", "partition": "scavenger", "gres": "gpu:1", "cpus-per-task": 4},
    {"account": "nlp", "partition": "scavenger", "gres": "gpu:2", "cpus-per-task": 8},
]
COURSE_JOB = {"account": "course", "partition": "gpu", "gres": "gpu:1", "reservation": "course"}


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
            _submit(slurm, options)
        _export_when_done(slurm, folder)


def run_busy_site(folder, jobs, *, gap_s, longest_s, cycle_s, seed=0):
    """On four nodes that are short of CPUs, with a scavenger, a reservation and a QOS."""
    draw, span_s = random.Random(seed), jobs * gap_s
    settings = f"SchedulerParameters=bf_interval={cycle_s}\n{SCAVENGER}"
    site = {"gpus": {"a100": 4}, "partitions": {"gpu": 4}, "accounts": BUSY_ACCOUNTS}
    with slurm_cluster(**site, settings=settings) as slurm:
        # The reservation is of whole minutes, as time limits are.
        minutes, opens_s = max(1, round(span_s / 180)), round(span_s / 3)
        course = f"StartTime=now+{opens_s} Duration={minutes} Nodes=gpu3 Accounts=course"
        for command in (
            "sacctmgr -i add qos sweep set MaxJobsPU=4",
            "sacctmgr -i modify account bio set QOS+=sweep",
            f"scontrol create reservation ReservationName=course {course}",
        ):
            assert not slurm.run(*command.split()).returncode
        began = time.monotonic()
        for _ in range(jobs):
            time.sleep(draw.expovariate(1 / gap_s))
            run_s, options = draw.randint(longest_s // 4, longest_s), draw.choice(BUSY_JOBS)
            # Only so early that it surely ends inside, since Slurm holds it for good otherwise.
            if draw.random() < 0.3 and -15 < time.monotonic() - began - opens_s < 60 * minutes - 75:
                options = COURSE_JOB
            _submit(slurm, options | {"time": 1, "output": "/dev/null", "wrap": f"sleep {run_s}"})
        _export_when_done(slurm, folder)


CROWDING_JOBS = {
    "limit": {"account": "bio", "gres": "gpu:1", "cpus-per-task": 4},
    "stranding": {"account": "fluids", "gres": "gpu:1", "cpus-per-task": 28},
    "node": {"account": "nlp", "gres": "gpu:2", "cpus-per-task": 8},
}
USUAL_JOB = {"account": "nlp", "gres": "gpu:1", "cpus-per-task": 2}


def run_crowded_site(folder, cause, seed, advice=None):
    """Forty jobs that wait for a cause in `CROWDING_JOBS`; or the same after an audit's advice."""
    draw, nodes = random.Random(seed), 1 if cause == "node" else 2
    if advice:
        nodes += advice.gpus // 4
    accounts = {"bio": "GrpTRES=gres/gpu=2", "fluids": "", "nlp": ""}
    site = {"gpus": {"a100": 4}, "partitions": {"gpu": nodes}, "accounts": accounts}
    with slurm_cluster(**site, settings="SchedulerParameters=bf_interval=10") as slurm:
        if advice and advice.setting:
            apply_setting(slurm, advice.setting)
        for _ in range(40):
            time.sleep(draw.expovariate(1 / 3))
            options = CROWDING_JOBS[cause] if draw.random() < 0.75 else USUAL_JOB
            script = {"time": 1, "output": "/dev/null", "wrap": f"sleep {draw.randint(15, 45)}"}
            _submit(slurm, options | script)
        _export_when_done(slurm, folder)


def apply_setting(slurm, setting):
    """Do with an audit's lines what it says to do."""
    if setting.startswith("function"):
        config = Path(slurm.env["SLURM_CONF"])
        config.with_name("job_submit.lua").write_text(setting)
        config.write_text(config.read_text() + "JobSubmitPlugins=lua\n")
        setting = "scontrol reconfigure"
    done = subprocess.run(
        ["sh", "-ec", setting], env=slurm.env, input="y\n", text=True, capture_output=True
    )
    assert not done.returncode, done.stdout + done.stderr


def _submit(slurm, options):
    done = slurm.run("sbatch", *(f"--{name}={value}" for name, value in options.items()))
    assert not done.returncode, done.stderr


def _export_when_done(slurm, folder):
    """Run the manual's own script."""
    while slurm.run("squeue", "--noheader").stdout or _unrecorded(slurm):
        time.sleep(2)
    (script,) = re.findall(r"```bash\n(.*?)```", (MANUAL / "clusters.md").read_text(), re.S)
    command = ["sh", "-ec", script, "export.sh", "now-1days", "now+1days"]
    subprocess.run(command, env=slurm.env, cwd=folder, check=True)


def _unrecorded(slurm):
    return "RUNNING" in slurm.run("sacct", "--allocations", "--starttime=now-1days").stdout


def exported(folder):
    """The log and the cluster."""
    trace = read_trace(folder / "jobs.txt.gz")
    files = {"sinfo": folder / "sinfo.txt", "config": folder / "config.txt"}
    return trace, describe_cluster(trace, sacctmgr=[folder / "sacctmgr.txt"], **files)


def waits_by_partition(trace, spec):
    """Each partition's mean wait for a first start: in the log, and in the replay."""
    found = replay(trace, "slurm", cluster=spec, restart_delay_s=0)
    simulated_s, partitions = found.jobs.start_time - trace.submit_time, np.array(trace.partition)
    rows = {name: (partitions == name) & np.isfinite(simulated_s) for name in sorted({*partitions})}
    return {n: (trace.logged_wait_s[r].mean(), simulated_s[r].mean()) for n, r in rows.items()}


def replayed(folder, policy="slurm", jitter_seed=None):
    """The cluster; the logged mean wait and the replay's; and how far off each start is.

    With a `jitter_seed`, the "log" is a replay in which each job ran up to a second more or less.
    """
    trace, spec = exported(folder)
    if jitter_seed is not None:
        run_s = trace.duration + np.random.default_rng(jitter_seed).uniform(-1, 1, len(trace))
        other = replay(replace(trace, duration=run_s), policy, cluster=spec, restart_delay_s=0)
        trace = replace(trace, logged_wait_s=other.jobs.start_time - trace.submit_time)
    found = replay(trace, policy, cluster=spec, restart_delay_s=0)
    off_s = np.abs(found.jobs.start_time - trace.submit_time - trace.logged_wait_s)
    return spec, found.logged_wait_s, found.metrics.avg_queue_s, off_s
