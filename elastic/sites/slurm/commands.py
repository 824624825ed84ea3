"""Submitting, watching and signalling jobs, as any user of a cluster may."""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from elastic.common.errors import ElasticError

PROGRAMS = ("sbatch", "squeue", "scancel")
_ACTIVE = (
    "PENDING",
    "CONFIGURING",
    "RUNNING",
    "SUSPENDED",
    "STOPPED",
    "COMPLETING",
    "SIGNALING",
    "STAGE_OUT",
    "RESIZING",
    "REQUEUED",
    "REQUEUE_HOLD",
)
_FOR_LACK_OF_ROOM = ("Resources", "Priority")
_TIMEOUT_S = 60
_ROW, _FIELD = "\x1e", "\x1f"  # a path or a comment may hold bars and line ends
_PASSING = re.compile(
    r"timed out|unable to contact|connection (refused|reset)|zero bytes|temporarily|try again"
    r"|transport endpoint|(Max|Grp)SubmitJob",
    re.I,
)


class SlurmError(ElasticError):
    @property
    def may_pass(self) -> bool:
        """Whether it is the connection or the moment that is wrong, and not the request."""
        return bool(_PASSING.search(str(self)))


class Queued(NamedTuple):
    job_id: str
    cluster: str
    """Empty for the one that we are on."""
    state: str
    partitions: list[str]
    waits_for_room: bool
    script: str
    comment: str

    @property
    def is_active(self) -> bool:
        return self.state in _ACTIVE


def submit(options: Sequence[str], command: Sequence[str], script: Path) -> tuple[str, str]:
    """Write a script that runs the command, and submit it. Gives the job's id and its cluster.

    The options are arguments, so none is ever read as part of the script.
    """
    script.write_bytes(os.fsencode(f"#!/bin/sh\nexec {shlex.join(command)}\n"))
    answer = call("sbatch", "--parsable", *options, str(script))
    job_id, _, cluster = answer.strip().split("\n")[-1].partition(";")
    return job_id, cluster


def own_jobs(cluster: str = "") -> list[Queued]:
    """With those that have ended lately."""
    return _queue(cluster, f"--user={os.getuid()}", "--states=all")


def waiting_jobs(cluster: str = "") -> list[Queued]:
    """Anyone's that wait for room, and not for a limit, a hold or another job."""
    return [job for job in _queue(cluster, "--states=PENDING") if job.waits_for_room]


def signal_batch(job_id: str, cluster: str, name: str) -> None:
    call("scancel", "--batch", f"--signal={name}", job_id, cluster=cluster)


def cancel(job_id: str, cluster: str) -> None:
    call("scancel", job_id, cluster=cluster)


def node_addresses(node_list: str) -> list[str]:
    """Where Slurm reaches each of these nodes."""
    return re.findall(r"\bNodeAddr=(\S+)", call("scontrol", "show", "node", node_list))


def _queue(cluster: str, *options: str) -> list[Queued]:
    columns = _ROW + _FIELD.join(("%i", "%T", "%P", "%r", "%o", "%k")) + _FIELD
    # Without --all, hidden partitions show only to root.
    listed = call("squeue", "--all", "--noheader", f"--format={columns}", *options, cluster=cluster)
    rows = (row.split(_FIELD)[:6] for row in listed.split(_ROW) if row.count(_FIELD) >= 6)
    return [
        Queued(job_id, cluster, state, partitions.split(","), _lacks_room(state, why), *labels)
        for job_id, state, partitions, why, *labels in rows
    ]


def _lacks_room(state: str, reason: str) -> bool:
    return state == "PENDING" and reason.startswith((*_FOR_LACK_OF_ROOM, "Nodes required"))


def call(program: str, *arguments: str, cluster: str = "") -> str:
    """What one of Slurm's programs prints."""
    # A user's own defaults for these would filter what we see, or whom we signal.
    filters = "SQUEUE_", "SCANCEL_", "SINFO_"
    env = {name: value for name, value in os.environ.items() if not name.startswith(filters)}
    command = [program, f"--clusters={cluster}", *arguments] if cluster else [program, *arguments]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            env=env,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{program} timed out") from None
    except OSError as error:
        raise SlurmError(f"{program} cannot be run ({error.strerror})") from None
    if done.returncode:
        raise SlurmError(" ".join(done.stderr.split()) or f"{program} failed")
    return done.stdout
