"""What Slurm's variables tell a process of its job, and the commands that it may run there."""

import os
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

_SPECIAL_STEPS = 2**31  # the batch script's and the interactive shell's ids lie above


class StepTask(NamedTuple):
    """One of the processes that `srun` started."""

    job_id: int
    step_id: int
    node: int
    nodes: int
    local_id: int
    tasks: int
    first_host: str


def step_task(env: Mapping[str, str] = os.environ) -> StepTask | None:
    """None in an interactive shell too, where only one of the step's tasks runs what is typed."""
    step = env.get("SLURM_STEP_ID", "")
    if not step.isdecimal() or int(step) >= _SPECIAL_STEPS or "SLURM_PTY_PORT" in env:
        return None
    names = "JOB_ID", "STEP_ID", "NODEID", "STEP_NUM_NODES", "LOCALID", "STEP_NUM_TASKS"
    job, step_id, node, nodes, local_id, tasks = (int(env[f"SLURM_{name}"]) for name in names)
    host = first_host(env.get("SLURM_STEP_NODELIST", ""))
    return StepTask(job, step_id, node, nodes, local_id, tasks, host)


def srun_prefix(env: Mapping[str, str] = os.environ) -> list[str]:
    """What spreads a command over a Slurm allocation, if it has several nodes and none has yet."""
    nodes = int(env.get("SLURM_JOB_NUM_NODES", 1))
    if nodes == 1 or "TORCHELASTIC_RUN_ID" in env or step_task(env):
        return []
    srun = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--overlap"]
    # From Slurm 22.05, srun does not inherit sbatch's --cpus-per-task.
    if cores := _least_a_node(env.get("SLURM_JOB_CPUS_PER_NODE", "")):
        srun.append(f"--cpus-per-task={cores}")
    # It does inherit --gpus-per-task, which would leave the one task a single task's GPUs.
    tasks = _least_a_node(env.get("SLURM_TASKS_PER_NODE", ""))
    if gpus := tasks * _gpu_count(env.get("SLURM_GPUS_PER_TASK", "")):
        srun.append(f"--gpus-per-node={gpus}")
    return srun


def gpus_on_node(env: Mapping[str, str] = os.environ) -> int:
    """That the job has on a node; 0 if Slurm does not say. In a step, some count only its own."""
    return max(
        len(re.findall(r"[^,]+", env.get("SLURM_JOB_GPUS", ""))),
        _gpu_count(env.get("SLURM_GPUS_ON_NODE", "")),
        _gpu_count(env.get("SLURM_GPUS_PER_NODE", "")),
    )


def _least_a_node(counts: str) -> int:
    """Of a list such as `64(x2),32`."""
    return min(map(int, re.findall(r"(?<![x\d])\d+", counts)), default=0)


def _gpu_count(request: str) -> int:
    """Such as `4`, or `a100:2,v100:2`."""
    return sum(map(int, re.findall(r"(?:^|[:,])(\d+)(?=,|$)", request)))


def first_host(hosts: str) -> str:
    """`gpu[07-09,12],login` starts with `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def address_of(node: str) -> str:
    """Slurm's name for a node need not be a host's name."""
    with suppress(OSError, subprocess.TimeoutExpired):
        command = ["scontrol", "show", "node", node]
        shown = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
        if found := re.search(r"NodeAddr=(\S+)", shown):
            return found[1]
    return node
