"""Where torchrun or Slurm has put this process."""

import os
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

_FIRST_PORT, _PORTS = 20_000, 10_000
_SPECIAL_STEPS = 2**31  # the batch script's and the interactive shell's ids lie above


class LaunchEnvironment(NamedTuple):
    node: int = 0
    nodes: int = 1
    local_rank: int = 0
    """Of the launcher's tasks on this node. Only the first acts: it starts workers of its own."""
    tasks_per_node: int = 1
    host: str = ""
    port: int = 0
    has_store: bool = False
    """Whether the launcher already serves a key-value store at that host and port."""
    attempt: str = ""


def launch_environment(env: Mapping[str, str] = os.environ) -> LaunchEnvironment:
    if "TORCHELASTIC_RUN_ID" in env:
        return LaunchEnvironment(
            node=int(env["GROUP_RANK"]),
            nodes=int(env["GROUP_WORLD_SIZE"]),
            local_rank=int(env["LOCAL_RANK"]),
            tasks_per_node=int(env["LOCAL_WORLD_SIZE"]),
            host=env["MASTER_ADDR"],
            port=int(env["MASTER_PORT"]),
            has_store=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
            attempt=env.get("TORCHELASTIC_RESTART_COUNT", ""),
        )
    if not _in_slurm_step(env):
        return LaunchEnvironment()
    nodes, step = int(env["SLURM_STEP_NUM_NODES"]), int(env["SLURM_STEP_ID"])
    port = _FIRST_PORT + (16 * int(env["SLURM_JOB_ID"]) + step) % _PORTS
    return LaunchEnvironment(
        node=int(env["SLURM_NODEID"]),
        nodes=nodes,
        local_rank=int(env["SLURM_LOCALID"]),
        tasks_per_node=max(1, int(env["SLURM_STEP_NUM_TASKS"]) // nodes),
        host=env.get("MASTER_ADDR") or first_host(env["SLURM_STEP_NODELIST"]),
        port=int(env.get("MASTER_PORT", port)),
    )


def srun_prefix(env: Mapping[str, str] = os.environ) -> list[str]:
    """What spreads a command over a Slurm allocation, if it has several nodes and none has yet."""
    nodes = int(env.get("SLURM_JOB_NUM_NODES", 1))
    if nodes == 1 or "TORCHELASTIC_RUN_ID" in env or _in_slurm_step(env):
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


def slurm_gpus(env: Mapping[str, str] = os.environ) -> int:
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


def address_of(launched: LaunchEnvironment, env: Mapping[str, str] = os.environ) -> str:
    """Of the first node. Slurm's name for one need not be a host's name."""
    if "MASTER_ADDR" not in env:
        command = ["scontrol", "show", "node", launched.host]
        with suppress(OSError, subprocess.TimeoutExpired):
            shown = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
            if found := re.search(r"NodeAddr=(\S+)", shown):
                return found[1]
    return launched.host


def _in_slurm_step(env: Mapping[str, str]) -> bool:
    """Not so in an interactive shell, where only one of the step's tasks runs what is typed."""
    step = env.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < _SPECIAL_STEPS and "SLURM_PTY_PORT" not in env
