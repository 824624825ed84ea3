"""Submitting, watching and signalling jobs, as any user of a cluster may."""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from elastic.errors import ElasticError

PROGRAMS = ("sbatch", "squeue", "scancel")
ACTIVE = (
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
_PASSING = re.compile(
    r"timed out|unable to contact|connection (refused|reset)|zero bytes|temporarily|try again"
    r"|transport endpoint|MaxSubmitJob",
    re.I,
)


class SlurmError(ElasticError):
    @property
    def may_pass(self) -> bool:
        """Whether it is the connection or the moment that is wrong, and not the request."""
        return bool(_PASSING.search(str(self)))


class Queued(NamedTuple):
    job_id: str
    state: str
    partitions: list[str]
    waits_for_room: bool
    comment: str


def submit(options: Sequence[str], command: Sequence[str]) -> str:
    """Gives the job's id. The options are arguments, so none is ever read as part of the script."""
    script = f"#!/bin/sh\nexec {shlex.join(command)}\n"
    return (
        _call("sbatch", "--parsable", *options, script=script)
        .strip()
        .split("\n")[-1]
        .partition(";")[0]
    )


def own_jobs() -> list[Queued]:
    """With those that have ended lately."""
    return _queue(f"--user={os.getuid()}", "--states=all")


def waiting_jobs() -> list[Queued]:
    """Anyone's that wait for room, and not for a limit, a hold or another job."""
    return [job for job in _queue("--states=PENDING") if job.waits_for_room]


def signal_batch(job_id: str, name: str) -> None:
    _call("scancel", "--batch", f"--signal={name}", job_id)


def cancel(job_id: str) -> None:
    _call("scancel", job_id)


def _queue(*options: str) -> list[Queued]:
    lines = _call("squeue", "--noheader", "--format=%i|%T|%P|%r|%k", *options).splitlines()
    return [
        Queued(job_id, state, partitions.split(","), _lacks_room(state, reason), comment)
        for job_id, state, partitions, reason, comment in (
            line.split("|", 4) for line in lines if line.count("|") >= 4
        )
    ]


def _lacks_room(state: str, reason: str) -> bool:
    return state == "PENDING" and reason.startswith((*_FOR_LACK_OF_ROOM, "Nodes required"))


def _call(*command: str, script: str = "") -> str:
    # A user's own defaults for these two would filter what we see, or whom we signal.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            command,
            input=script,
            env=env,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} timed out") from None
    except OSError as error:
        raise SlurmError(f"{command[0]} cannot be run ({error.strerror})") from None
    if done.returncode:
        raise SlurmError(" ".join(done.stderr.split()) or f"{command[0]} failed")
    return done.stdout
