"""The rows of `sacct`, where a job's own row has its request, and its steps have what it used.

A step here is Slurm's: the batch script, the idle extern step, or one `srun`. A task is one of a
step's processes, as in `--ntasks`.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, WARNING, Diagnostic
from elastic.common.errors import InputError
from elastic.common.tables import Bools, Floats, Table, zero_as_nan
from elastic.common.tables.cells import BYTE_MB
from elastic.common.tables.headings import Headings, plain
from elastic.sites.slurm import sacct, tres
from elastic.sizing.logs import common
from elastic.sizing.logs.common import largest_possible, mean_load, parse_endings
from elastic.sizing.usage import Ending, Flag, Readings, Usage, unknown

_SPELLINGS = {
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
_EXPORT_FIELD = "Export {} too, and without --allocations, since only steps have it."
_TRES_CPU_TIME = re.compile(r"(?:^|,)\s*cpu=([^,]*)", re.I)
_MAX_RSS_OVER_LIMIT = 8  # RSS may count shared pages many times
_MIN_REAL_LIMIT_MB = 100  # where memory is not scheduled, a job is given 1 MB
_MAX_GPU_MB = 2**19
_MIN_SIGNALLED_CORES = 0.01  # a signalled job that shows less has lost its CPU time
_CLOCK_SLACK_S = 2
_MIN_EPOCH_S = 1e8  # a smaller number is not a Unix time


def recognises(header: Sequence[str]) -> bool:
    """Whether a table with this header is from `sacct`, or is a report made from its fields."""
    return sacct.recognises(header) or {"jobid", "maxrss", "elapsed"} <= set(map(plain, header))


def headings(chosen: Mapping[str, str], header: Sequence[str] = ()) -> Headings:
    """The fields to read. `chosen` has those that the user named.

    A report may add Elapsed_sec beside Elapsed, so sacct's exact names in `header` come first.
    """
    fields = {field.lower(): field for field in _SPELLINGS if field != "category"}
    exact = {fields[name]: cell for cell in header if (name := cell.strip().lower()) in fields}
    unique = {field: cell for field, cell in exact.items() if header.count(cell) == 1}
    return Headings(_SPELLINGS, {**unique, **chosen})


def to_usage(table: Table, kill_codes: Collection[int]) -> Usage:
    """The jobs of an export, each with what its steps used together."""
    table.require("JobID", "Elapsed", fix="Add it to sacct's --format.")
    steps = _JobSteps(table)
    jobs, memory = steps.jobs, steps.memory()
    states = np.array([state.upper() for state in jobs.text("State")], object)

    ending = parse_endings(jobs.text("State"), jobs.text("ExitCode"), kill_codes)
    row_is_killed = parse_endings(table.text("State"), [""] * len(table)) == Ending.KILLED
    # Where Slurm polls memory in place of a cgroup, it cancels the step and the job just fails.
    failed_over_limit = (ending == Ending.CUT_SHORT) & steps.is_over_memory_request()
    ending[steps.any_by_job(row_is_killed) | failed_over_limit] = Ending.KILLED
    never_started = (steps.time_s == 0) & np.isnan(memory.peak)
    ending[never_started & (ending == Ending.CUT_SHORT)] = Ending.UNFINISHED

    warnings = []
    if "NTasks" not in table:
        warnings.append(Diagnostic("sizing.slurm_no_ntasks", WARNING))
    has_no_code = [code in ("", "0:0") for code in jobs.text("ExitCode")]
    if count := ((states == "FAILED") & (ending == Ending.CUT_SHORT) & has_no_code).sum():
        warnings.append(Diagnostic("sizing.slurm_no_exit_code", WARNING, count=count))

    cores = steps.cores(is_signalled=(states != "") & (states != "COMPLETED"))
    keys = zip(*map(jobs.text, ("JobID", "Start", "Elapsed", "category")), strict=True)
    return Usage(
        table.source,
        jobs.text("category"),
        steps.time_s,
        ending,
        {"memory": memory, "cores": cores, "disk": steps.disk(), "gpu_memory": steps.gpu_memory()},
        task_key=[" ".join(key) for key in keys],
        gpus_per_node=steps.gpus_per_node(),
        ranks_per_node=steps.tasks_per_node,
        notes={
            "memory": Diagnostic("sizing.slurm_memory", ASSUMPTION),
            "cores": Diagnostic("sizing.slurm_cores", ASSUMPTION),
            "disk": Diagnostic("sizing.slurm_disk", ASSUMPTION),
            "gpu_memory": Diagnostic("sizing.slurm_gpu_memory", ASSUMPTION),
        },
        opt_in=frozenset({"disk"}),
        fixes={
            "memory": _EXPORT_FIELD.format("MaxRSS"),
            "cores": _EXPORT_FIELD.format("TotalCPU"),
            "disk": _EXPORT_FIELD.format("MaxDiskWrite"),
            "gpu_memory": "Export TRESUsageInMax, from a cluster that accounts for gres/gpumem.",
        },
        diagnostics=warnings,
    )


class _JobSteps:
    """Works out what each job used from the rows of its steps.

    An array whose name starts with `row` has an entry for each row of the export, as do the masks
    of the kinds of row. The others have an entry for each job.
    """

    def __init__(self, table: Table) -> None:
        ids = table.text("JobID")
        is_job, self._row_job = sacct.owners(ids)
        self._table, self.jobs = table, table.where(is_job)
        self._is_job = np.array(is_job)
        self._is_batch = np.array(list(map(sacct.is_batch_step, ids)))
        self._is_extern = np.array(list(map(sacct.is_extern_step, ids)))
        is_step = np.array(list(map(sacct.is_step, ids)))
        self._is_srun = is_step & ~self._is_batch & ~self._is_extern

        self._row_time_s = self._row_durations_s("Elapsed")
        self._row_rss_mb = table.sizes_mb("MaxRSS", BYTE_MB)
        self._row_nodes = tres.count(table, "NNodes", "node", default=1)
        row_cpus = tres.count(table, "AllocCPUS", "cpu", default=np.nan)
        # A job's row may count the extern step's idle tasks.
        row_is_idle = self._is_extern | (np.isnan(self._row_rss_mb) & ~is_step)
        self._row_tasks = np.where(row_is_idle, 1, tres.count(table, "NTasks", default=1))

        self.time_s = self._row_time_s[self._is_job]
        self._nodes, self._cpus = self._row_nodes[self._is_job], row_cpus[self._is_job]
        asked_mb = tres.requested_mb(self.jobs, self._cpus, self._nodes)
        # Snakemake's efficiency report has only steps, with their job's request beside them.
        reported_mb = self.jobs.sizes_mb("RequestedMem_MB") / self._nodes
        requested_mb = zero_as_nan(np.where(asked_mb > 0, asked_mb, reported_mb))
        self._requested_mb = requested_mb
        self._limit_mb = np.where(requested_mb >= _MIN_REAL_LIMIT_MB, requested_mb, np.nan)
        # Slurm may fill the first node and leave little to the rest. The batch step has its CPUs.
        first_node_share = self._max_by_job(row_cpus, self._is_batch) / self._cpus
        row_share = np.minimum(np.fmax(1 / self._row_nodes, first_node_share[self._row_job]), 1)
        self._row_tasks_per_node = np.ceil(np.round(self._row_tasks * row_share, 6))
        self.tasks_per_node = self._max_by_job(self._row_tasks_per_node)

    def gpus_per_node(self) -> Floats:
        """The GPUs that each job was given on a node."""
        gpus: Floats = self._row_gpus[self._is_job] / self._nodes
        return np.ceil(gpus)

    def is_over_memory_request(self) -> Bools:
        """Whether any one step of each job used more memory on a node than the job requested."""
        row_mb, _, _ = self._row_memory
        return self._max_by_job(row_mb) > self._requested_mb

    def memory(self) -> Readings:
        """Each job's peak memory on one node, with the steps that ran at once added up."""
        row_mb, row_measured_mb, row_is_over = self._row_memory
        # The batch step is on one node, beside that node's share of the other steps.
        batch_mb = np.nan_to_num(self._max_by_job(row_mb, self._is_batch))
        concurrent_mb = self._max_concurrent(row_mb * self._row_nodes) / self._nodes
        srun_mb = np.fmax(self._max_by_job(row_mb, self._is_srun), concurrent_mb)
        has_starts = self.any_by_job(self._is_srun & ~np.isnan(self._row_start_s))
        total_mb = zero_as_nan(np.fmax(self._max_by_job(row_mb), srun_mb + batch_mb * has_starts))
        # The steps' peaks need not have come together, and what the job was given did hold it.
        cap_mb = np.maximum(self._limit_mb, self._max_by_job(row_measured_mb))
        is_capped = total_mb > cap_mb
        readings = Readings.of(np.where(is_capped, cap_mb, total_mb), self._requested_mb)
        readings = self._flag_impossible(readings, row_mb, row_is_over, Flag.OVER_ALLOCATION)
        return readings.flagged(is_capped & (cap_mb == self._limit_mb), Flag.PARTS_OVER_LIMIT)

    def cores(self, is_signalled: Bools) -> Readings:
        """The mean load of one task of each job. `is_signalled` marks jobs that a signal ended."""
        limit_s = common.MAX_LOAD_PER_CPU * self._cpus * (self.time_s + _CLOCK_SLACK_S)
        # TotalCPU is exact but can miss children. The rest are sampled, and miss only the end.
        row_total_s = self._row_durations_s("TotalCPU")
        row_sampled_s = (
            self._row_durations_s("TRESUsageInTot", _TRES_CPU_TIME),
            self._row_durations_s("TRESUsageInMax", _TRES_CPU_TIME),
            self._row_durations_s("AveCPU") * self._row_tasks,
        )
        row_limit_s = limit_s[self._row_job]
        row_s, row_is_over = largest_possible(row_total_s, *row_sampled_s, limit=row_limit_s)
        steps_s = self._sum_by_job(row_s, ~self._is_job)

        # Steps may have run on only some of the nodes: mpirun's other ranks can go unrecorded.
        srun_nodes = np.minimum(np.ceil(self._max_concurrent(self._row_nodes)), self._nodes)
        row_ranks = np.where(self._is_srun, np.fmax(self._row_tasks, self._row_nodes), 1)
        srun_tasks = np.fmax(self._max_by_job(row_ranks), srun_nodes)
        tasks = np.maximum(self._max_by_job(self._row_tasks), self._nodes)
        by_job_s = np.fmax(row_s[self._is_job], steps_s) / tasks
        by_batch_s = self._sum_by_job(row_s, self._is_batch) / self.tasks_per_node
        by_srun_s = self._sum_by_job(row_s, self._is_srun) / srun_tasks
        task_cpu_s = np.fmax.reduce([by_job_s, by_batch_s, by_srun_s])
        readings = Readings.of(mean_load(task_cpu_s, self.time_s), self._cpus / tasks)

        total_is_short = self._sum_by_job(row_total_s, ~self._is_job) < steps_s / 2
        readings = readings.flagged(total_is_short, Flag.BETTER_FIELD)
        # A job's own row only sums its steps, so theirs decide.
        row_is_over &= ~(self._is_job & ~np.isnan(steps_s)[self._row_job])
        readings = self._flag_impossible(readings, row_s, row_is_over, Flag.OVER_ALLOCATION)
        is_sampled = self.any_by_job(np.fmax.reduce(row_sampled_s) > 0)
        is_lost = is_signalled & ~is_sampled & (readings.peak < _MIN_SIGNALLED_CORES)
        return readings.dropped(is_lost, Flag.SIGNALLED)

    def disk(self) -> Readings:
        """The most that a step of each job wrote on one node."""
        row_mb = self._table.sizes_mb("MaxDiskWrite", BYTE_MB) * self._row_tasks_per_node
        return Readings.of(self._max_by_job(row_mb))

    def gpu_memory(self) -> Readings:
        """Each job's peak memory on one GPU. Slurm gives a task's, over all the GPUs it used."""
        gpus = self._row_gpus[self._is_job]
        # A step that lists no GPUs has all of its job's on the nodes that it runs on.
        row_inherited = zero_as_nan((gpus / self._nodes)[self._row_job] * self._row_nodes)
        row_gpus = np.where(self._row_gpus > 0, self._row_gpus, row_inherited)
        row_gpus_per_task = np.nan_to_num(row_gpus / self._row_tasks, nan=1)
        row_max_mb = tres.size_mb(self._table, "TRESUsageInMax", "gres/gpumem")
        row_total_mb = tres.size_mb(self._table, "TRESUsageInTot", "gres/gpumem")
        # With no total, each of the tasks that share a GPU is taken to be as large as the largest.
        row_tasks_per_gpu = np.ceil(np.round(1 / row_gpus_per_task, 6))
        row_sharers = np.where(np.isnan(row_total_mb), row_tasks_per_gpu, 1)
        row_mb, row_is_over = largest_possible(
            row_max_mb / np.maximum(row_gpus_per_task, 1) * row_sharers,
            row_total_mb / np.where(np.isnan(row_gpus), self._row_tasks, row_gpus),
            limit=np.where(np.isnan(row_gpus), common.HARDWARE_LIMIT_MB["gpu_memory"], _MAX_GPU_MB),
        )
        concurrent_mb = self._max_concurrent(row_mb * row_gpus) / zero_as_nan(gpus)
        readings = Readings.of(np.fmax(self._max_by_job(row_mb), concurrent_mb))
        is_averaged = self.any_by_job((row_gpus_per_task > 1) & (row_mb > 0))
        readings = readings.flagged(is_averaged, Flag.EVEN_SPREAD)
        return self._flag_impossible(readings, row_mb, row_is_over, Flag.OVER_HARDWARE)

    def _flag_impossible(
        self, readings: Readings, row_values: Floats, row_is_over: Bools, flag: Flag
    ) -> Readings:
        """Flag the jobs that have an impossible field, and drop those that it leaves unknown.

        A step with no possible reading may have been its job's largest, so that job gets `flag`.
        """
        readings = readings.flagged(self.any_by_job(row_is_over), Flag.BETTER_FIELD)
        row_is_unknown = row_is_over & ~(row_values > 0) & ~self._is_extern
        return readings.dropped(self.any_by_job(row_is_unknown), flag)

    # From rows to jobs.

    def any_by_job(self, rows: Bools) -> Bools:
        """Whether each job has any of these rows."""
        return np.bincount(self._row_job[rows], minlength=len(self.jobs)) > 0

    def _max_by_job(self, row_values: Floats, rows: Bools | bool = True) -> Floats:
        """The largest value among each job's `rows`, or NaN if none has a value."""
        largest = unknown(len(self.jobs))
        np.fmax.at(largest, self._row_job, np.where(rows, row_values, np.nan))
        return largest

    def _sum_by_job(self, row_values: Floats, rows: Bools) -> Floats:
        """The sum over each job's `rows`, or NaN if none has a value."""
        rows = rows & ~np.isnan(row_values)
        sums = np.bincount(self._row_job[rows], row_values[rows], len(self.jobs))
        return np.where(self.any_by_job(rows), sums, np.nan)

    def _max_concurrent(self, row_values: Floats) -> Floats:
        """The largest sum over each job's srun steps that ran at one time."""
        row_time_s = np.minimum(self._row_time_s, self.time_s[self._row_job]) - _CLOCK_SLACK_S
        rows = self._is_srun & (row_values > 0) & (row_time_s > 0)
        # The mean over the job's time is a lower bound, and needs no start times.
        integral = self._sum_by_job(row_values * row_time_s, rows)
        largest = mean_load(integral, self.time_s - _CLOCK_SLACK_S)

        # A spreadsheet drops the seconds, and one step's end is logged after the next one's start.
        row_start_s = self._row_start_s
        slack_s = _CLOCK_SLACK_S if (row_start_s % 60 > 0).any() else 60
        row_end_s = row_start_s + self._row_time_s - slack_s
        rows &= row_end_s > row_start_s
        # Sweep through each job's starts and ends. The running sum is zero again after each job.
        jobs, changes = np.tile(self._row_job[rows], 2), np.r_[row_values[rows], -row_values[rows]]
        order = np.lexsort((changes, np.r_[row_start_s[rows], row_end_s[rows]], jobs))
        np.fmax.at(largest, jobs[order], np.cumsum(changes[order]))
        return largest.round(3)

    # The rows' own fields.

    @cached_property
    def _row_memory(self) -> tuple[Floats, Floats, Bools]:
        """Each row's memory on one node, a sure lower bound on it, and if a field is impossible."""
        limit_mb = np.fmin(_MAX_RSS_OVER_LIMIT * self._limit_mb, common.HARDWARE_LIMIT_MB["memory"])
        limit_mb = limit_mb[self._row_job]
        max_mb = tres.size_mb(self._table, "TRESUsageInMax", "mem")
        task_mb, task_is_over = largest_possible(self._row_rss_mb, max_mb, limit=limit_mb)
        # MaxRSS is one task's. A step's total, where the log has it, is closer than a multiple.
        total_mb = tres.size_mb(self._table, "TRESUsageInTot", "mem")
        share_mb = total_mb / self._row_tasks * self._row_tasks_per_node
        share_mb, share_is_over = largest_possible(share_mb, limit=limit_mb)
        measured_mb = np.fmax(task_mb, share_mb)
        node_mb = np.where(np.isnan(share_mb), task_mb * self._row_tasks_per_node, measured_mb)
        return node_mb, measured_mb, task_is_over | share_is_over

    @cached_property
    def _row_gpus(self) -> Floats:
        cells = self._table.text("AllocTRES")
        counts = {cell: float(tres.parse_gpus(cell)[0]) for cell in set(cells) if cell}
        return np.array([counts.get(cell, np.nan) for cell in cells])

    @cached_property
    def _row_start_s(self) -> Floats:
        """Each row's start, or NaN if it cannot be read: only the overlap of steps rests on it."""
        if self._is_srun.any():
            with suppress(InputError):
                if not self._table.holds_numbers("Start"):
                    return self._table.timestamps("Start")[0]
                starts_s = self._table.numbers("Start", optional=True)
                return np.where(starts_s > _MIN_EPOCH_S, starts_s, np.nan)
        return unknown(len(self._table))

    def _row_durations_s(self, column: str, part: re.Pattern[str] | None = None) -> Floats:
        """A column of durations, or the `part` of each of its cells that is a duration."""
        table = self._table.extracted(column, part) if part else self._table
        # sacct writes INVALID for a time that is below zero.
        cells = ["" if cell == "INVALID" else cell for cell in table.text(column)]
        return table.derived(column, column, cells).durations_s(column, 1.0)
