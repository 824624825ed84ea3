"""What Slurm's environment variables tell a process about the job that it runs in."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from elastic.sites.slurm.commands import SlurmError, node_addresses

_FIRST_SPECIAL_STEP_ID = 2**31  # the batch script's and the interactive shell's ids lie above


class StepTask(NamedTuple):
    """One of the processes that `srun` started, and the size of its job step."""

    job_id: int
    step_id: int
    node: int
    nodes: int
    local_id: int
    tasks: int
    first_host: str


def step_task(env: Mapping[str, str] = os.environ) -> StepTask | None:
    """This process as a task of `srun`, or None if it is not one.

    It is None in an interactive shell too, where only one of the tasks runs what is typed.
    """
    step = env.get("SLURM_STEP_ID", "")
    if not step.isdecimal() or int(step) >= _FIRST_SPECIAL_STEP_ID or "SLURM_PTY_PORT" in env:
        return None
    names = "JOB_ID", "STEP_ID", "NODEID", "STEP_NUM_NODES", "LOCALID", "STEP_NUM_TASKS"
    job, step_id, node, nodes, local_id, tasks = (int(env[f"SLURM_{name}"]) for name in names)
    host = first_host(env.get("SLURM_STEP_NODELIST", ""))
    return StepTask(job, step_id, node, nodes, local_id, tasks, host)


def srun_prefix(env: Mapping[str, str] = os.environ) -> list[str]:
    """The `srun` command that starts a program once on each node of this allocation.

    It is empty if there is only one node, or if srun or torchrun started this process.
    """
    nodes = int(env.get("SLURM_JOB_NUM_NODES", 1))
    if nodes == 1 or "TORCHELASTIC_RUN_ID" in env or step_task(env):
        return []
    srun = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--overlap"]
    # From Slurm 22.05, srun does not inherit sbatch's --cpus-per-task.
    if cores := _min_per_node(env.get("SLURM_JOB_CPUS_PER_NODE", "")):
        srun.append(f"--cpus-per-task={cores}")
    # It does inherit --gpus-per-task, which would leave the one task a single task's GPUs.
    tasks = _min_per_node(env.get("SLURM_TASKS_PER_NODE", ""))
    if gpus := tasks * _gpu_count(env.get("SLURM_GPUS_PER_TASK", "")):
        srun.append(f"--gpus-per-node={gpus}")
    return srun


def gpus_on_node(env: Mapping[str, str] = os.environ) -> int:
    """The GPUs that this job has on a node, or 0 if Slurm does not say."""
    return max(  # inside a step, some of these count only the step's own
        len(re.findall(r"[^,]+", env.get("SLURM_JOB_GPUS", ""))),
        _gpu_count(env.get("SLURM_GPUS_ON_NODE", "")),
        _gpu_count(env.get("SLURM_GPUS_PER_NODE", "")),
    )


def first_host(hostlist: str) -> str:
    """The first name in one of Slurm's hostlists: `gpu[07-09,12],login` gives `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hostlist).partition(",")[0]


def node_address(node: str) -> str:
    """The address at which Slurm reaches a node, or the node's own name if Slurm does not say."""
    try:
        return next(iter(node_addresses(node)), node)
    except SlurmError:
        return node


def _min_per_node(counts: str) -> int:
    """The least count in a list such as `64(x2),32`, or 0 if it is empty."""
    return min(map(int, re.findall(r"(?<![x\d])\d+", counts)), default=0)


def _gpu_count(request: str) -> int:
    """The GPUs in a request such as `4`, or `a100:2,v100:2`."""
    return sum(map(int, re.findall(r"(?:^|[:,])(\d+)(?=,|$)", request)))
