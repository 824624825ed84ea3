"""Made-up exports of `sacct --parsable2`."""

FIELDS = (
    *("JobID", "State", "ExitCode", "Start", "Elapsed", "TotalCPU", "AveCPU", "NNodes", "NTasks"),
    *("AllocCPUS", "AllocTRES", "MaxRSS", "TRESUsageInMax", "TRESUsageInTot", "JobName"),
)


def job(*steps, cpus=8, mem="32G", gpus=0, nodes=1, **cells):
    """Its rows. Each step is a dict of the cells in which it differs from its job."""
    gres = f"gres/gpu={gpus}," if gpus else ""
    held = f"cpu={cpus},{gres}mem={mem},node={nodes}"
    own = {"State": "COMPLETED", "ExitCode": "0:0", "Start": "2025-03-03T10:00:07"}
    own |= {"Elapsed": "01:00:00", "NNodes": nodes, "AllocCPUS": cpus, "AllocTRES": held}
    own |= {"JobName": "train"} | cells
    return [own, *(own | {"NTasks": 1, "step": at} | step for at, step in enumerate(steps))]


def export(*jobs, without=()):
    fields = [field for field in FIELDS if field not in without]
    lines = ["|".join(fields)]
    for number, rows in enumerate(jobs, 1):
        for row in rows:
            cells = row | {"JobID": f"{number}.{row['step']}" if "step" in row else number}
            lines.append("|".join(str(cells.get(field, "")) for field in fields))
    return "\n".join(lines) + "\n"


def on_gpus(gpus, *, tasks=None, memory_mb=4000, **more):
    """A job whose every GPU holds 30,000 MB, with `memory_mb` and 3.75 cores for each."""
    tasks = tasks or gpus
    step = {
        "NTasks": tasks,
        "TotalCPU": 13_500 * gpus,
        "TRESUsageInMax": f"gres/gpumem={30_000 * gpus // tasks}M,mem={memory_mb * gpus // tasks}M",
        "TRESUsageInTot": f"gres/gpumem={30_000 * gpus}M,mem={memory_mb * gpus}M",
    }
    return job(step, **{"cpus": 4 * gpus, "mem": f"{8 * gpus}G", "gpus": gpus} | more)
