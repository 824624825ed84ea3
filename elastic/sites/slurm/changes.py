"""How an operator changes a limit: lines for `sacctmgr` and slurm.conf, which are only shown."""

import re
from collections.abc import Mapping

_EACH = "*"
# Slurm reads a comma as a list and drops quotes, however a shell is told to pass them.
_NAMEABLE = re.compile(r"""[^,'"\\\x00-\x1f\x7f-\x9f]+""")
_CLEARS = -1


def limit_line(on: Mapping[str, str], bounds: Mapping[str, int | None], qos: str) -> str | None:
    """`on` and `bounds` have a cluster file's keys, and a bound of None lifts the limit.

    What each user or account may hold is set on a QOS: that of `on`, or else `qos`.
    """
    names = {label: name for label, name in on.items() if name != _EACH and label != "gpu_type"}
    each = [label for label, name in on.items() if name == _EACH]
    if each == ["user"] and "account" in names and "qos" not in names:
        entity, fields = "user", _fields("Grp")
    elif each in (["user"], ["account"]) and names.keys() <= {"qos"}:
        entity, names = "qos", {"qos": names.get("qos", qos)}
        fields = _fields("Max", f"Per{each[0].title()}")
    elif not each and (names.keys() in ({"qos"}, {"account"}) or "qos" not in names):
        entity = next((label for label in ("user", "account", "qos") if label in names), "")
        fields = _fields("Grp")
    else:
        return None
    gpus = ":".join(filter(None, ("gres/gpu", on.get("gpu_type"))))
    if not entity or not all(map(_NAMEABLE.fullmatch, (*names.values(), gpus))):
        return None
    where = (f"{'name' if label == entity else label}='{name}'" for label, name in names.items())
    counts = {key: _CLEARS if most is None else most for key, most in bounds.items()}
    settings = (
        f"{fields[key]}={most}" if key == "max_jobs" else f"{fields[key]}='{gpus}={most}'"
        for key, most in counts.items()
    )
    return f"sacctmgr modify {entity} where {' '.join(where)} set {' '.join(settings)}"


def max_time_line(partition: str, hours: int) -> str | None:
    """What to put in the partition's line of slurm.conf."""
    if "#" in partition or not _NAMEABLE.fullmatch(partition):
        return None
    return f'PartitionName="{partition}" MaxTime={hours // 24}-{hours % 24:02}:00:00'


def partitions_line(partitions: list[str]) -> str | None:
    """Slurm starts such a job in whichever of them can take it first."""
    is_nameable = all(map(_NAMEABLE.fullmatch, partitions))
    return f"sbatch --partition='{','.join(partitions)}'" if is_nameable else None


def _fields(scope: str, each: str = "") -> dict[str, str]:
    return {
        "max_gpus": f"{scope}TRES{each}",
        "max_jobs": f"{scope}Jobs{each}",
        "max_gpus_per_job": "MaxTRESPerJob",
    }
