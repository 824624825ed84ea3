"""Asking a running Slurm whether it would preempt the jobs of a partition or QOS."""

from elastic.sites.slurm.commands import SlurmError, call
from elastic.sites.slurm.site import Row, parse_config


def why_never_preempted(partition: str | None, qos: str | None, cluster: str) -> str | None:
    """A sentence on why jobs with this partition and QOS are safe from preemption, if they are.

    Raises:
        SlurmError: Slurm's controller could not be asked.
    """
    shown = call("scontrol", "show", "config", cluster=cluster)
    shown += call("scontrol", "--all", "--oneliner", "show", "partition", cluster=cluster)
    config, records = parse_config("scontrol", shown)
    partitions = {row["partitionname"]: row for row in records if "partitionname" in row}
    if partition and partition not in partitions:
        return f"Slurm shows no partition {partition}. See `sinfo --all`."
    if config.get("preempttype") == "preempt/qos":
        return _about_qos(qos) if qos else "This cluster preempts by QOS, and none is named."
    if config.get("preempttype") != "preempt/partition_prio":
        return "This cluster never preempts a job."
    if not partition:
        return "This cluster preempts by partition, and none is named."
    own = partitions[partition]
    if own["preemptmode"].upper() == "OFF" or _tier(own) == max(map(_tier, partitions.values())):
        return f"Jobs in the partition {partition} are never preempted."
    return None


def _tier(partition: Row) -> int:
    return int(partition["prioritytier"])


def _about_qos(qos: str) -> str | None:
    try:
        shown = call("sacctmgr", "--noheader", "--parsable2", "show", "qos", "format=Name,Preempt")
    except SlurmError:  # some sites keep their database from users, whose word is then taken
        return None
    rows = [line.partition("|") for line in shown.lower().splitlines()]
    victims_by_qos = {name: victims.split(",") for name, _, victims in rows}
    if qos.lower() not in victims_by_qos:
        return f"Slurm shows no QOS {qos}. See `sacctmgr show qos`."
    if not any(qos.lower() in victims for victims in victims_by_qos.values()):
        return f"Jobs of the QOS {qos} are never preempted."
    return None
