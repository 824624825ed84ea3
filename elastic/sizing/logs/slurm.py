"""The rows of `sacct`, where a job's own row has its request, and its steps have what it used."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, WARNING, Diagnostic
from elastic.common.tables import Table
from elastic.common.tables.headings import Headings, plain
from elastic.sites.slurm import sacct
from elastic.sizing.logs.endings import endings
from elastic.sizing.logs.slurm_steps import JobSteps
from elastic.sizing.usage import Ending, Usage

SPELLINGS = {
    # Snakemake's efficiency report names every job after the run.
    "category": ("RuleName", "JobName"),
    "JobID": ("JobIDRaw",),
    "Elapsed": ("ElapsedRaw",),
    "NNodes": ("AllocNodes",),
    "AllocCPUS": ("NCPUS", "ReqCPUS"),
    "AllocTRES": ("ReqTRES",),
    **dict.fromkeys(("State", "ExitCode", "Start", "NTasks", "ReqMem", "TotalCPU"), ()),
    **dict.fromkeys(("MaxRSS", "MaxDiskWrite", "TRESUsageInMax", "TRESUsageInTot"), ()),
    **dict.fromkeys(("AveCPU", "RequestedMem_MB"), ()),
}
_FIELDS = "Export {} too, and without --allocations, since only steps have it."


def recognises(header: Sequence[str]) -> bool:
    return sacct.recognises(header) or {"jobid", "maxrss", "elapsed"} <= set(map(plain, header))


def headings(chosen: Mapping[str, str], header: Sequence[str] = ()) -> Headings:
    """A report may add Elapsed_sec beside Elapsed. sacct's own field is the one to read."""
    own = {ours.lower(): ours for ours in SPELLINGS if ours != "category"}
    exact = {own[name]: cell for cell in header if (name := cell.strip().lower()) in own}
    return Headings(
        SPELLINGS, {o: c for o, c in exact.items() if header.count(c) == 1} | {**chosen}
    )


def usage_in(rows: Table, kill_codes: Collection[int]) -> Usage:
    rows.require("JobID", "Elapsed", fix="Add it to sacct's --format.")
    steps = JobSteps(rows)
    jobs, memory = steps.jobs, steps.memory()
    states, exit_codes = jobs.text("State"), jobs.text("ExitCode")

    ending = endings(states, exit_codes, kill_codes)
    step_killed = endings(rows.text("State"), [""] * len(rows), ()) == Ending.KILLED
    # Where Slurm polls memory in place of a cgroup, it cancels the step and the job just fails.
    over_limit = (ending == Ending.CUT_SHORT) & steps.is_over_its_memory()
    ending[(steps.most(step_killed) > 0) | over_limit] = Ending.KILLED
    is_unstarted = (steps.time_s == 0) & np.isnan(memory.peak)
    ending[is_unstarted & (ending == Ending.CUT_SHORT)] = Ending.UNFINISHED
    is_signalled = np.array([state.upper() not in ("", "COMPLETED") for state in states])
    hidden = sum(
        state.upper() == "FAILED" and code in ("", "0:0") and how == Ending.CUT_SHORT
        for state, code, how in zip(states, exit_codes, ending.tolist(), strict=True)
    )
    warnings = []
    if "NTasks" not in rows:
        warnings.append(Diagnostic("sizing.slurm_no_ntasks", WARNING))
    if hidden:
        warnings.append(Diagnostic("sizing.slurm_no_exit_code", WARNING, count=hidden))

    keys = zip(*map(jobs.text, ("JobID", "Start", "Elapsed", "category")), strict=True)
    return Usage(
        rows.source,
        jobs.text("category"),
        steps.time_s,
        ending,
        {
            "memory": memory,
            "cores": steps.cores(is_signalled),
            "disk": steps.disk(),
            "gpu_memory": steps.gpu_memory(),
        },
        identity=[" ".join(key) for key in keys],
        shapes=steps.shapes(),
        notes={
            "memory": Diagnostic("sizing.slurm_memory", ASSUMPTION),
            "cores": Diagnostic("sizing.slurm_cores", ASSUMPTION),
            "disk": Diagnostic("sizing.slurm_disk", ASSUMPTION),
            "gpu_memory": Diagnostic("sizing.slurm_gpu_memory", ASSUMPTION),
        },
        on_request=frozenset({"disk"}),
        diagnostics=warnings,
        fixes={
            "memory": _FIELDS.format("MaxRSS"),
            "cores": _FIELDS.format("TotalCPU"),
            "disk": _FIELDS.format("MaxDiskWrite"),
            "gpu_memory": "Export TRESUsageInMax, from a cluster that accounts for gres/gpumem.",
        },
    )
