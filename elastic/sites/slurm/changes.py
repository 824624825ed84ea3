"""The lines with which an operator would change a cluster's rules. They are shown, never run."""

import re
from collections.abc import Mapping, Sequence

_EACH = "*"  # in a cluster file, a limit on each user or account separately
# Slurm reads a comma as a list and drops quotes, however a shell is told to pass them.
_VALID_NAME = re.compile(r"""[^,'"\\\x00-\x1f\x7f-\x9f]+""")
_NO_LIMIT, _AMPLE_JOBS = -1, 1_000_000
_THIS_CLUSTER = "$(scontrol show config | awk '/^ClusterName/ {print $3}')"

# Slurm has no setting that caps CPUs or memory for each GPU, so a submit filter must do it.
_SCRIPT_START = """\
function slurm_job_submit(job)
  local asked = job.tres_per_node or job.tres_per_job or job.tres_per_task or ""
  local own = asked:match("gpu[^,]*")
  if not own then return slurm.SUCCESS end
  local function given(count) return count and count < slurm.NO_VAL16 and count or nil end
  local nodes, gpus = given(job.min_nodes) or 1, tonumber(own:match("[:=](%d+)$") or 1)
  local tasks = given(job.ntasks_per_node) or math.ceil((given(job.num_tasks) or 1) / nodes)
  if asked == job.tres_per_job then gpus = math.min({per_node}, math.ceil(gpus / nodes)) end
  if asked == job.tres_per_task then gpus = gpus * tasks end
"""
_IN_PARTITIONS = """\
  local name = job.partition
  if name and not ({named}) then return slurm.SUCCESS end
"""
_WHOLE_NODES = """\
  if job.shared == 0 and gpus < {per_node} then
    slurm.log_user("--exclusive needs all of a node's GPUs")
    return slurm.ERROR
  end
"""
_CPU_CAP = """\
  if tasks > {cpus} * gpus then
    slurm.log_user("At most {cpus} tasks for each GPU")
    return slurm.ERROR
  end
  local cpus = math.floor({cpus} * gpus / tasks)
  if (given(job.cpus_per_task) or 0) > cpus then
    job.cpus_per_task, job.pn_min_cpus, job.min_cpus = cpus, cpus, cpus * tasks * nodes
    slurm.log_user("At most {cpus} CPUs for each GPU, so your request was cut")
  end
  if tonumber((job.cpus_per_tres or ""):match("%d+$") or 0) > {cpus} then
    job.cpus_per_tres = job.cpus_per_tres:gsub("%d+$", "{cpus}")
  end
"""
_MEMORY_CAP = """\
  local memory = job.min_mem_per_node
  if memory and (memory == 0 or memory > {memory_mb} * gpus) then
    job.min_mem_per_node = {memory_mb} * gpus
    slurm.log_user("At most {memory_mb} MB for each GPU, so your request was cut")
  end
  local per_cpu = math.floor({memory_mb} * gpus / tasks / (given(job.cpus_per_task) or 1))
  if not memory and (job.min_mem_per_cpu or 0) > per_cpu then job.min_mem_per_cpu = per_cpu end
  if tonumber((job.mem_per_tres or ""):match("%d+$") or 0) > {memory_mb} then
    job.mem_per_tres = job.mem_per_tres:gsub("%d+$", "{memory_mb}")
  end
"""
_SCRIPT_END = """\
  return slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end"""


def limit_line(
    on: Mapping[str, str],
    bounds: Mapping[str, int | None],
    qos: str,
    field: str | None = None,
    cluster: str = "",
) -> str | None:
    """The `sacctmgr` command that sets a limit, or None if Slurm cannot express it.

    Args:
        on: The labels of the jobs that the limit covers, under a cluster file's keys.
        bounds: The new values, under a cluster file's keys. None lifts one.
        qos: The QOS on which to set a limit for each user or account, if `on` names none.
        field: The field of sacctmgr that the limit was read from, if it was.
        cluster: The cluster's name. Without it, the command asks the cluster that it is run on.
    """
    names = {label: name for label, name in on.items() if name != _EACH and label != "gpu_type"}
    each = [label for label, name in on.items() if name == _EACH]
    tres_field, jobs_field = "GrpTRES", "GrpJobs"
    if field:
        entity = next((label for label in ("qos", "user", "account") if label in names), "")
        tres_field = jobs_field = field
    elif each == ["user"] and "account" in names and "qos" not in names:
        entity = "user"
    elif each in (["user"], ["account"]) and names.keys() <= {"qos"}:
        entity, names = "qos", {"qos": names.get("qos", qos)}
        tres_field, jobs_field = f"MaxTRESPer{each[0].title()}", f"MaxJobsPer{each[0].title()}"
    elif not each and ("qos" not in names or len(names) == 1):
        entity = next((label for label in ("user", "account", "qos") if label in names), "")
    else:
        return None
    gpus = f"gres/gpu:{on['gpu_type']}" if on.get("gpu_type") else "gres/gpu"
    if not entity or not all(map(_VALID_NAME.fullmatch, (*names.values(), gpus, cluster or "-"))):
        return None
    where = [f"{'name' if label == entity else label}='{name}'" for label, name in names.items()]
    if entity == "user" and field and "partition" not in names:
        where.append("partition='\"\"'")  # or it changes the user's rows for partitions too
    if entity != "qos":
        where.append(f"cluster='{cluster}'" if cluster else f'cluster="{_THIS_CLUSTER}"')
    # An association that has no MaxJobs of its own takes its parent's.
    lifted = _AMPLE_JOBS if field == "MaxJobs" and entity != "qos" else _NO_LIMIT
    settings = []
    for key, bound in bounds.items():
        count = lifted if bound is None else bound
        if key == "max_jobs":
            settings.append(f"{jobs_field}={count}")
        else:
            own_field = "MaxTRESPerJob" if key == "max_gpus_per_job" else tres_field
            settings.append(f"{own_field}='{gpus}={count}'")
    return f"sacctmgr modify {entity} where {' '.join(where)} set {' '.join(settings)}"


def scavenger_lines(guest: str, owners: Sequence[str]) -> str | None:
    """The commands that make a preemptible partition over some others' nodes, and that use it."""
    if not all(map(_VALID_NAME.fullmatch, (guest, *owners))):
        return None
    nodes = f"$(sinfo --noheader --partition='{','.join(owners)}' --format=%N)"
    return (
        f'scontrol create PartitionName=borrowed Nodes="{nodes}" PriorityTier=0 '
        f"PreemptMode=REQUEUE\nsbatch --requeue --partition='{guest},borrowed'"
    )


def cap_script(
    cpus: int | None, memory_gb: int | None, gpus_per_node: int, partitions: Sequence[str]
) -> str | None:
    """A job_submit.lua that cuts requests to so much for each GPU, in these partitions or all."""
    if not all(map(_VALID_NAME.fullmatch, partitions)):
        return None
    named = " or ".join(f"name == '{name}'" for name in partitions)
    parts = [
        _SCRIPT_START.format(per_node=gpus_per_node),
        _IN_PARTITIONS.format(named=named) if partitions else "",
        _WHOLE_NODES.format(per_node=gpus_per_node),
        _CPU_CAP.format(cpus=cpus) if cpus else "",
        _MEMORY_CAP.format(memory_mb=1024 * memory_gb) if memory_gb else "",
        _SCRIPT_END,
    ]
    return "".join(parts)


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
