"""Where torchrun or Slurm has put this process."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from elastic.slurm import allocation

_FIRST_PORT, _PORTS = 20_000, 10_000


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
    if not (task := allocation.step_task(env)):
        return LaunchEnvironment()
    port = _FIRST_PORT + (16 * task.job_id + task.step_id) % _PORTS
    return LaunchEnvironment(
        node=task.node,
        nodes=task.nodes,
        local_rank=task.local_id,
        tasks_per_node=max(1, task.tasks // task.nodes),
        host=env.get("MASTER_ADDR") or task.first_host,
        port=int(env.get("MASTER_PORT", port)),
    )


def address_of(launched: LaunchEnvironment, env: Mapping[str, str] = os.environ) -> str:
    """Of the first node."""
    return launched.host if "MASTER_ADDR" in env else allocation.address_of(launched.host)
