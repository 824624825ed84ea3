"""The lines with which an operator would change a cluster's rules. They are shown, never run."""

import re
from collections.abc import Mapping

_EACH = "*"  # in a cluster file, a limit on each user or account separately
# Slurm reads a comma as a list and drops quotes, however a shell is told to pass them.
_VALID_NAME = re.compile(r"""[^,'"\\\x00-\x1f\x7f-\x9f]+""")
_NO_LIMIT = -1


def limit_line(on: Mapping[str, str], bounds: Mapping[str, int | None], qos: str) -> str | None:
    """The `sacctmgr` command that sets a limit, or None if Slurm cannot express it.

    Args:
        on: The labels of the jobs that the limit covers, under a cluster file's keys.
        bounds: The new values, under a cluster file's keys. None lifts one.
        qos: The QOS on which to set a limit for each user or account, if `on` names none.
    """
    names = {label: name for label, name in on.items() if name != _EACH and label != "gpu_type"}
    each = [label for label, name in on.items() if name == _EACH]
    tres_field, jobs_field = "GrpTRES", "GrpJobs"
    if each == ["user"] and "account" in names and "qos" not in names:
        entity = "user"
    elif each in (["user"], ["account"]) and names.keys() <= {"qos"}:
        entity, names = "qos", {"qos": names.get("qos", qos)}
        tres_field, jobs_field = f"MaxTRESPer{each[0].title()}", f"MaxJobsPer{each[0].title()}"
    elif not each and ("qos" not in names or len(names) == 1):
        entity = next((label for label in ("user", "account", "qos") if label in names), "")
    else:
        return None
    gpus = f"gres/gpu:{on['gpu_type']}" if on.get("gpu_type") else "gres/gpu"
    if not entity or not all(map(_VALID_NAME.fullmatch, (*names.values(), gpus))):
        return None
    where = (f"{'name' if label == entity else label}='{name}'" for label, name in names.items())
    settings = []
    for key, bound in bounds.items():
        count = _NO_LIMIT if bound is None else bound
        if key == "max_jobs":
            settings.append(f"{jobs_field}={count}")
        else:
            field = "MaxTRESPerJob" if key == "max_gpus_per_job" else tres_field
            settings.append(f"{field}='{gpus}={count}'")
    return f"sacctmgr modify {entity} where {' '.join(where)} set {' '.join(settings)}"


def max_time_line(partition: str, hours: int) -> str | None:
    """The words of slurm.conf that set a partition's time limit, or None if it cannot be named."""
    if "#" in partition or not _VALID_NAME.fullmatch(partition):
        return None
    return f'PartitionName="{partition}" MaxTime={hours // 24}-{hours % 24:02}:00:00'


def partitions_line(partitions: list[str]) -> str | None:
    """The `sbatch` command for a job that starts in whichever partition can take it first."""
    if not all(map(_VALID_NAME.fullmatch, partitions)):
        return None
    return f"sbatch --partition='{','.join(partitions)}'"
