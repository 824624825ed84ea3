"""The rows of `sacct`, where a job's own row has its request, and its steps have what it used."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from elastic.sizing.logs.endings import endings
from elastic.sizing.usage import Ending, Readings, Usage, if_sampled, mean_load
from elastic.slurm import sacct, tres
from elastic.tables import Floats, Table
from elastic.tables.headings import Headings, plain
from elastic.tables.sizes import BYTE_MB

SPELLINGS = {
    "category": ("JobName",),
    "JobID": ("JobIDRaw",),
    "Elapsed": ("ElapsedRaw",),
    "NNodes": ("AllocNodes",),
    "AllocCPUS": ("NCPUS", "ReqCPUS"),
    "AllocTRES": ("ReqTRES",),
    **dict.fromkeys(("State", "ExitCode", "Start", "NTasks", "ReqMem", "TotalCPU"), ()),
    **dict.fromkeys(("MaxRSS", "MaxDiskWrite", "TRESUsageInMax", "TRESUsageInTot"), ()),
}
_FIELDS = "Export {} too, and without --allocations, since only steps have it."
_ONE_TASK = (
    "MaxRSS is one task's, and the log has no NTasks, so a node is taken to run one task. If "
    "jobs run more, export NTasks, NNodes and AllocCPUS too."
)


def recognises(header: Sequence[str]) -> bool:
    return sacct.recognises(header) or {"jobid", "maxrss", "elapsed"} <= set(map(plain, header))


def headings(chosen: Mapping[str, str]) -> Headings:
    return Headings(SPELLINGS, chosen)


def usage_in(rows: Table, kill_codes: Collection[int]) -> Usage:
    rows.require("JobID", "Elapsed", fix="Add it to sacct's --format.")
    ids = rows.text("JobID")
    is_job, owner = sacct.owners(ids)
    jobs = rows.where(is_job)

    def most(values: Floats) -> Floats:
        """Over each job's rows."""
        found = np.full(len(jobs), np.nan)
        np.fmax.at(found, owner, values)
        return found

    row_nodes = tres.count(rows, "NNodes", "node", default=1)
    rss_mb = np.fmax(rows.sizes_mb("MaxRSS", BYTE_MB), tres.size_mb(rows, "TRESUsageInMax", "mem"))
    # A job's row may count the extern step's idle tasks.
    is_idle = np.array([sacct.is_extern_step(i) for i in ids]) | (np.isnan(rss_mb) & is_job)
    row_tasks = np.where(is_idle, 1, tres.count(rows, "NTasks", default=1))
    row_cpus = tres.count(rows, "AllocCPUS", "cpu", default=np.nan)
    nodes, cpus = row_nodes[is_job], row_cpus[is_job]
    tasks = np.maximum(most(row_tasks), nodes)
    # Slurm may fill the first node and leave little to the rest. The batch step has its CPUs.
    first_share = most(np.where([sacct.is_batch_step(i) for i in ids], row_cpus, np.nan)) / cpus
    share = np.minimum(np.fmax(1 / row_nodes, first_share[owner]), 1)
    tasks_a_node = np.ceil(np.round(row_tasks * share, 6))

    # MaxRSS is one task's. A step's total, where the log has it, is closer than a multiple.
    total_mb = tres.size_mb(rows, "TRESUsageInTot", "mem")
    shared_mb = np.fmax(rss_mb, total_mb / row_tasks * tasks_a_node)
    memory_mb = if_sampled(most(np.where(np.isnan(total_mb), rss_mb * tasks_a_node, shared_mb)))
    requested_mb = tres.requested_mb(jobs, cpus, nodes)

    time_s, cpu_s = jobs.durations_s("Elapsed", 1.0), rows.durations_s("TotalCPU", 1.0)
    steps_cpu_s = np.bincount(owner, np.where(is_job, 0, np.nan_to_num(cpu_s)))
    cpu_s = if_sampled(np.fmax(cpu_s[is_job], steps_cpu_s))
    written_mb = rows.sizes_mb("MaxDiskWrite", BYTE_MB) * tasks_a_node

    ending = endings(jobs.text("State"), jobs.text("ExitCode"), kill_codes)
    step_killed = endings(rows.text("State"), [""] * len(rows), ()) == Ending.KILLED
    # Where Slurm polls memory in place of a cgroup, it cancels the step and the job just fails.
    over_limit = (ending == Ending.CUT_SHORT) & (memory_mb > requested_mb)
    ending[(most(step_killed.astype(float)) > 0) | over_limit] = Ending.KILLED
    ending[(time_s == 0) & np.isnan(memory_mb) & (ending == Ending.CUT_SHORT)] = Ending.UNFINISHED

    keys = zip(*map(jobs.text, ("JobID", "Start", "Elapsed", "category")), strict=True)
    return Usage(
        rows.source,
        jobs.text("category"),
        time_s,
        ending,
        {
            "memory": Readings.of(memory_mb, requested_mb),
            "cores": Readings.of(mean_load(cpu_s, time_s) / tasks, cpus / tasks),
            "disk": Readings.of(most(written_mb)),
            "gpu_memory": Readings.of(most(tres.size_mb(rows, "TRESUsageInMax", "gres/gpumem"))),
        },
        identity=[" ".join(key) for key in keys],
        notes={
            "memory": "Memory is a node's, in the job's largest step. Steps that run at once are "
            "not added up, and Slurm samples, so a brief peak may be missed.",
            "cores": "Cores are TotalCPU over Elapsed for each Slurm task, so a mean and not a "
            "peak.",
            "disk": "Disk is the bytes written on a node, to any file system.",
            "gpu_memory": "GPU memory is that of a Slurm task, over all the GPUs that it used.",
        },
        on_request=frozenset({"disk"}),
        warnings=(_ONE_TASK,) * ("NTasks" not in rows),
        fixes={
            "memory": _FIELDS.format("MaxRSS"),
            "cores": _FIELDS.format("TotalCPU"),
            "disk": _FIELDS.format("MaxDiskWrite"),
            "gpu_memory": "Export TRESUsageInMax, from a cluster that accounts for gres/gpumem.",
        },
    )
