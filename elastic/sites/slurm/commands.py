"""Submitting, watching and signalling jobs through Slurm's commands, as any user may.

Throughout, `cluster` is a name for `--clusters`, and is empty for the cluster that we are on.
"""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from elastic.common.errors import ElasticError
from elastic.sites.slurm.tres import gpus_by_type, parse_gpus

PROGRAMS = ("sbatch", "squeue", "scancel")
"""The programs that must be on the path to run jobs through Slurm."""
_ACTIVE_STATES = (
    *("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "STOPPED", "COMPLETING", "SIGNALING"),
    *("STAGE_OUT", "RESIZING", "REQUEUED", "REQUEUE_HOLD"),
)
_NO_ROOM_REASONS = ("Resources", "Priority", "Nodes required")
_TIMEOUT_S = 60
_ROW_MARK, _FIELD_MARK = "\x1e", "\x1f"  # a path or a comment may hold bars and line ends
_TRANSIENT_ERROR = re.compile(
    r"timed out|unable to contact|connection (refused|reset)|zero bytes|temporarily|try again"
    r"|transport endpoint|(Max|Grp)SubmitJob",
    re.I,
)


class SlurmError(ElasticError):
    """One of Slurm's commands failed. The message is what it printed."""

    @property
    def is_transient(self) -> bool:
        """Whether the same command may succeed later, as after a lost connection."""
        return bool(_TRANSIENT_ERROR.search(str(self)))


class Queued(NamedTuple):
    """A job as `squeue` lists it."""

    job_id: str
    cluster: str
    state: str
    partitions: list[str]
    waits_for_room: bool
    """Whether it is pending for lack of resources, and not for a limit, a hold or another job."""
    script: str
    comment: str

    @property
    def is_active(self) -> bool:
        """Whether the job has yet to end."""
        return self.state in _ACTIVE_STATES


def submit(options: Sequence[str], command: Sequence[str], script: Path) -> tuple[str, str]:
    """Write a `script` that runs the command, submit it, and return the job's id and cluster.

    The options go to sbatch as arguments, so none is ever read as part of the script.
    """
    script.write_bytes(os.fsencode(f"#!/bin/sh\nexec {shlex.join(command)}\n"))
    output = call("sbatch", "--parsable", *options, str(script))
    job_id, _, cluster = output.strip().split("\n")[-1].partition(";")
    return job_id, cluster


def own_jobs(cluster: str = "") -> list[Queued]:
    """This user's jobs, including those that have ended lately."""
    return _squeue(cluster, f"--user={os.getuid()}", "--states=all")


def waiting_jobs(cluster: str = "") -> list[Queued]:
    """Every user's jobs that are pending for lack of resources."""
    return [job for job in _squeue(cluster, "--states=PENDING") if job.waits_for_room]


def signal_batch(job_id: str, cluster: str, name: str) -> None:
    """Send the signal of this name to a job's batch script, and not to its other steps."""
    call("scancel", "--batch", f"--signal={name}", job_id, cluster=cluster)


def cancel(job_id: str, cluster: str) -> None:
    """Cancel a job, whether it is pending or running."""
    call("scancel", job_id, cluster=cluster)


def node_addresses(node_list: str) -> list[str]:
    """The address at which Slurm reaches each node of a hostlist."""
    return re.findall(r"\bNodeAddr=(\S+)", call("scontrol", "show", "node", node_list))


def idle_gpus_by_node(partitions: str | None, gpu_type: str | None, cluster: str) -> dict[str, int]:
    """The idle GPUs of each node in service in these partitions, or else in the default one."""
    fields = "--Format=NodeList:|,Partition:|,StateCompact:|,Gres:|,GresUsed:"
    where = f"--partition={partitions}" if partitions else "--all"
    output = call("sinfo", "--noheader", "--Node", fields, where, cluster=cluster)
    idle = {}
    for row in re.sub(r"\(.*?\)", "", output).splitlines():
        if row.count("|") == 4:
            node, partition, state, *gres = map(str.strip, row.split("|"))
            is_wanted = bool(partitions) or partition.endswith("*")
            if is_wanted and state.rstrip("-") in ("idle", "mix", "plnd"):
                has, used = (_gpus_of_type(one, gpu_type) for one in gres)
                idle[node] = has - used
    return idle


def _gpus_of_type(gres: str, gpu_type: str | None) -> int:
    return gpus_by_type(gres).get(gpu_type, 0) if gpu_type else parse_gpus(gres)[0]


def _squeue(cluster: str, *options: str) -> list[Queued]:
    columns = _ROW_MARK + _FIELD_MARK.join(("%i", "%T", "%P", "%r", "%o", "%k")) + _FIELD_MARK
    # Without --all, hidden partitions show only to root.
    output = call("squeue", "--all", "--noheader", f"--format={columns}", *options, cluster=cluster)
    jobs = []
    for row in output.split(_ROW_MARK):
        if row.count(_FIELD_MARK) >= 6:
            job_id, state, partitions, reason, script, comment = row.split(_FIELD_MARK)[:6]
            waits = state == "PENDING" and reason.startswith(_NO_ROOM_REASONS)
            jobs.append(
                Queued(job_id, cluster, state, partitions.split(","), waits, script, comment)
            )
    return jobs


def call(program: str, *arguments: str, cluster: str = "") -> str:
    """Run one of Slurm's programs and return what it prints, or raise `SlurmError`."""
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


# What a cluster's own settings mean for the jobs that we submit to it.


class SubmissionRules:
    """The settings of one cluster that bear on the jobs that we submit, each asked of Slurm once.

    `cluster` is empty for the one that we are on.
    """

    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self._outputs: dict[tuple[str, ...], str] = {}

    def hides_jobs(self) -> bool:
        """Whether `squeue` leaves out other users' jobs."""
        config = self._output("scontrol", "show", "config")
        return bool(re.search(r"^PrivateData\s*=.*\bjobs\b", config, re.M)) and os.getuid() != 0

    def cpus_to_ask_per_gpu(self, partitions: str | None) -> int | None:
        """The CPUs for each GPU on the poorest node of these partitions, or of the default one.

        None if the site has a default of its own. With neither, Slurm gives a job one CPU however
        many GPUs it has.
        """
        nodes = self._output("sinfo", "--all", "--noheader", "--exact", "--format=%P|%c|%G")
        cpus_per_gpu, names = [], set()
        for marked_name, cpus, gres in re.findall(r"^(.*?)\|(\d+).*?\|(.*)$", nodes, re.M):
            name = marked_name.removesuffix("*")  # the star marks the default partition
            is_wanted = name in partitions.split(",") if partitions else name != marked_name
            if is_wanted:
                names.add(f"PartitionName={name}")
                if gpus := parse_gpus(re.sub(r"\(.*?\)", "", gres))[0]:
                    cpus_per_gpu.append(int(cpus) // gpus)
        lines = self._output("scontrol", "--all", "--oneliner", "show", "partition").splitlines()
        settings = [line for line in lines if line.partition(" ")[0] in names]
        settings.append(self._output("scontrol", "show", "config"))
        if any("defcpupergpu" in text.lower() for text in settings):
            return None
        return min(cpus_per_gpu, default=1) or None

    def _output(self, *command: str) -> str:
        """What a command prints, or "" if it fails in a way that will not pass."""
        if command not in self._outputs:
            try:
                self._outputs[command] = call(*command, cluster=self._cluster)
            except SlurmError as error:
                if error.is_transient:
                    raise
                self._outputs[command] = ""
        return self._outputs[command]
