"""What each Slurm job used, from the rows of its steps."""

import re
from contextlib import suppress
from functools import cached_property

import numpy as np

from elastic.common.errors import InputError
from elastic.common.tables import Bools, Floats, Table
from elastic.common.tables.sizes import BYTE_MB
from elastic.sites.slurm import sacct, tres
from elastic.sizing.checks import LARGEST_MB, best_of
from elastic.sizing.usage import Doubt, Readings, Shapes, if_sampled, mean_load

_CPU_TIME = re.compile(r"(?:^|,)\s*cpu=([^,]*)", re.I)
# A site may count cores where CPU time counts threads, and RSS may count shared pages often.
_TIMES_THE_CPUS, _TIMES_THE_MEMORY = 2, 8
_LEAST_REAL_LIMIT_MB = 100  # where memory is not scheduled, a job is given 1 MB
_LARGEST_GPU_MB = 2**19
_SIGNALLED_CORES = 0.01
_CLOCK_SLACK_S = 2
_EARLIEST_STAMP_S = 1e8


class JobSteps:
    """Arrays have an entry a job, but for those named `row_`, which have one a row."""

    def __init__(self, rows: Table) -> None:
        ids = rows.text("JobID")
        is_job, self._owner = sacct.owners(ids)
        self._rows, self.jobs = rows, rows.where(is_job)
        self._is_job = np.array(is_job)
        self._is_batch = np.array(list(map(sacct.is_batch_step, ids)))
        self._is_extern = np.array(list(map(sacct.is_extern_step, ids)))
        self._is_step = np.array(list(map(sacct.is_step, ids)))
        self._is_srun = self._is_step & ~self._is_batch & ~self._is_extern

        self._row_time_s = self._durations_s("Elapsed")
        self._row_rss_mb = rows.sizes_mb("MaxRSS", BYTE_MB)
        self._row_nodes = tres.count(rows, "NNodes", "node", default=1)
        self._row_cpus = tres.count(rows, "AllocCPUS", "cpu", default=np.nan)
        # A job's row may count the extern step's idle tasks.
        is_idle = self._is_extern | (np.isnan(self._row_rss_mb) & ~self._is_step)
        self._row_tasks = np.where(is_idle, 1, tres.count(rows, "NTasks", default=1))

        self.time_s = self._row_time_s[self._is_job]
        self._nodes, self._cpus = self._row_nodes[self._is_job], self._row_cpus[self._is_job]
        self._tasks = np.maximum(self.most(self._row_tasks), self._nodes)
        asked_mb = tres.requested_mb(self.jobs, self._cpus, self._nodes)
        # Snakemake's efficiency report has only steps, with their job's request beside them.
        reported_mb = self.jobs.sizes_mb("RequestedMem_MB") / self._nodes
        self.requested_mb = if_sampled(np.where(asked_mb > 0, asked_mb, reported_mb))
        # Slurm may fill the first node and leave little to the rest. The batch step has its CPUs.
        first_share = self.most(np.where(self._is_batch, self._row_cpus, np.nan)) / self._cpus
        share = np.minimum(np.fmax(1 / self._row_nodes, first_share[self._owner]), 1)
        self._row_tasks_a_node = np.ceil(np.round(self._row_tasks * share, 6))

    def most(self, row_values: Floats | Bools) -> Floats:
        found = np.full(len(self.jobs), np.nan)
        np.fmax.at(found, self._owner, np.asarray(row_values, float))
        return found

    def shapes(self) -> Shapes:
        gpus = np.ceil(self._row_gpus[self._is_job] / self._nodes)
        return Shapes(gpus, self.most(self._row_tasks_a_node))

    def is_over_its_memory(self) -> Bools:
        """In some one step."""
        return self.most(self._row_memory[0]) > self.requested_mb

    def memory(self) -> Readings:
        """A node's."""
        row_mb, row_measured_mb, row_is_over = self._row_memory
        # The batch step is on one node, beside that node's share of the others.
        batch_mb = np.nan_to_num(self.most(np.where(self._is_batch, row_mb, np.nan)))
        srun_mb = np.fmax(
            self.most(np.where(self._is_srun, row_mb, np.nan)),
            self._at_once(row_mb * self._row_nodes) / self._nodes,
        )
        is_timed = self.most(self._is_srun & ~np.isnan(self._row_start_s)) > 0
        added_mb = if_sampled(np.fmax(self.most(row_mb), srun_mb + batch_mb * is_timed))
        # Peaks need not have come together, and what the job was given did hold it.
        limit_mb = np.maximum(self._limit_mb, self.most(row_measured_mb))
        is_capped = added_mb > limit_mb
        found = Readings.of(np.where(is_capped, limit_mb, added_mb), self.requested_mb)
        found = self._refuted(found, row_mb, row_is_over, Doubt.OVER_ALLOCATION)
        return found.doubting(is_capped & (limit_mb == self._limit_mb), Doubt.PARTS_OVER_LIMIT)

    def cores(self, is_signalled: Bools) -> Readings:
        """A Slurm task's. `is_signalled` has the jobs that did not end by themselves."""
        most_s = _TIMES_THE_CPUS * self._cpus * (self.time_s + _CLOCK_SLACK_S)
        # TotalCPU is exact but can miss children. The rest are sampled, and miss only the end.
        total_s = self._durations_s("TotalCPU")
        sampled_s = (
            self._durations_s("TRESUsageInTot", _CPU_TIME),
            self._durations_s("TRESUsageInMax", _CPU_TIME),
            self._durations_s("AveCPU") * self._row_tasks,
        )
        row_s, row_is_over = best_of(total_s, *sampled_s, most=most_s[self._owner])
        cpu_s = np.fmax(row_s[self._is_job], self._sum(row_s, ~self._is_job))

        # Steps may have run on only some of the nodes: mpirun's other ranks can go unrecorded.
        srun_nodes = np.minimum(np.ceil(self._at_once(self._row_nodes)), self._nodes)
        srun_tasks = self.most(
            np.where(self._is_srun, np.fmax(self._row_tasks, self._row_nodes), 1)
        )
        a_task_s = np.fmax.reduce(
            [
                cpu_s / self._tasks,
                self._sum(row_s, self._is_batch) / self.most(self._row_tasks_a_node),
                self._sum(row_s, self._is_srun) / np.fmax(srun_tasks, srun_nodes),
            ]
        )
        found = Readings.of(mean_load(a_task_s, self.time_s), self._cpus / self._tasks)
        is_far_short = self._sum(total_s, ~self._is_job) < self._sum(row_s, ~self._is_job) / 2
        found = found.doubting(is_far_short, Doubt.BETTER_FIELD)
        # A job's own row only sums its steps, so theirs decide.
        is_summed = self._is_job & ~np.isnan(self._sum(row_s, ~self._is_job))[self._owner]
        found = self._refuted(found, row_s, row_is_over & ~is_summed, Doubt.OVER_ALLOCATION)
        is_unsampled = ~(self.most(np.fmax.reduce(sampled_s)) > 0)
        is_lost = is_signalled & is_unsampled & (found.peak < _SIGNALLED_CORES)
        return found.without(is_lost, Doubt.SIGNALLED)

    def disk(self) -> Readings:
        written_mb = self._rows.sizes_mb("MaxDiskWrite", BYTE_MB) * self._row_tasks_a_node
        return Readings.of(self.most(written_mb))

    def gpu_memory(self) -> Readings:
        """A GPU's. Slurm gives a task's, over all the GPUs that it used."""
        job_gpus = self._row_gpus[self._is_job]
        share = (job_gpus / self._nodes)[self._owner] * self._row_nodes
        gpus = np.where(self._row_gpus > 0, self._row_gpus, np.where(share > 0, share, np.nan))
        a_task = np.nan_to_num(gpus / self._row_tasks, nan=1)
        most_mb, total_mb = (
            tres.size_mb(self._rows, field, "gres/gpumem")
            for field in ("TRESUsageInMax", "TRESUsageInTot")
        )
        sharing = np.where(np.isnan(total_mb), np.ceil(np.round(1 / a_task, 6)), 1)
        row_mb, row_is_over = best_of(
            most_mb / np.maximum(a_task, 1) * sharing,
            total_mb / np.where(np.isnan(gpus), self._row_tasks, gpus),
            most=np.where(np.isnan(gpus), LARGEST_MB["gpu_memory"], _LARGEST_GPU_MB),
        )
        shared_mb = self._at_once(row_mb * gpus) / np.where(job_gpus > 0, job_gpus, np.nan)
        found = Readings.of(np.fmax(self.most(row_mb), shared_mb))
        found = found.doubting(self.most((a_task > 1) & (row_mb > 0)) > 0, Doubt.EVEN_SPREAD)
        return self._refuted(found, row_mb, row_is_over, Doubt.OVER_HARDWARE)

    @cached_property
    def _limit_mb(self) -> Floats:
        return np.where(self.requested_mb >= _LEAST_REAL_LIMIT_MB, self.requested_mb, np.nan)

    @cached_property
    def _row_memory(self) -> tuple[Floats, Floats, Bools]:
        """A node's; the least that this surely was; and whether a field was impossible."""
        most_mb = np.fmin(_TIMES_THE_MEMORY * self._limit_mb, LARGEST_MB["memory"])[self._owner]
        rss_mb, is_over = best_of(
            self._row_rss_mb, tres.size_mb(self._rows, "TRESUsageInMax", "mem"), most=most_mb
        )
        # MaxRSS is one task's. A step's total, where the log has it, is closer than a multiple.
        total_mb = tres.size_mb(self._rows, "TRESUsageInTot", "mem")
        shared_mb, total_is_over = best_of(
            total_mb / self._row_tasks * self._row_tasks_a_node, most=most_mb
        )
        measured_mb = np.fmax(rss_mb, shared_mb)
        node_mb = np.where(np.isnan(shared_mb), rss_mb * self._row_tasks_a_node, measured_mb)
        return node_mb, measured_mb, is_over | total_is_over

    @cached_property
    def _row_gpus(self) -> Floats:
        cells = self._rows.text("AllocTRES")
        counts = {cell: float(tres.gpus_in(cell)[0]) for cell in set(cells) if cell}
        return np.array([counts.get(cell, np.nan) for cell in cells])

    @cached_property
    def _row_start_s(self) -> Floats:
        """NaN for a spelling that is not known, since only the order of steps rests on it."""
        with suppress(InputError):
            if self._is_srun.any() and self._rows.holds_numbers("Start"):
                stamps_s = self._rows.numbers("Start", optional=True)
                return np.where(stamps_s > _EARLIEST_STAMP_S, stamps_s, np.nan)
            if self._is_srun.any():
                return self._rows.timestamps("Start")[0]
        return np.full(len(self._rows), np.nan)

    def _at_once(self, row_values: Floats) -> Floats:
        """The largest sum over a job's srun steps that ran at one time."""
        # A spreadsheet drops the seconds, and one step's end is logged after the next one's start.
        start_s = self._row_start_s
        slack_s = _CLOCK_SLACK_S if (start_s % 60 > 0).any() else 60
        time_s = np.minimum(self._row_time_s, self.time_s[self._owner]) - _CLOCK_SLACK_S
        is_used = self._is_srun & (row_values > 0) & (time_s > 0)
        # The mean over the job's time needs no starts, and the largest is no less.
        found = mean_load(self._sum(row_values * time_s, is_used), self.time_s - _CLOCK_SLACK_S)

        end_s = start_s + self._row_time_s - slack_s
        is_used &= end_s > start_s
        owners, values = np.tile(self._owner[is_used], 2), row_values[is_used]
        changes = np.r_[values, -values]
        order = np.lexsort((changes, np.r_[start_s[is_used], end_s[is_used]], owners))
        np.fmax.at(found, owners[order], np.cumsum(changes[order]))
        return found.round(3)

    def _sum(self, row_values: Floats, wanted: Bools) -> Floats:
        """NaN for a job with no such row."""
        wanted = wanted & ~np.isnan(row_values)
        owners, count = self._owner[wanted], len(self.jobs)
        sums = np.bincount(owners, row_values[wanted], count)
        return np.where(np.bincount(owners, minlength=count) > 0, sums, np.nan)

    def _refuted(
        self, found: Readings, row_best: Floats, row_is_over: Bools, why: Doubt
    ) -> Readings:
        """A step with no possible reading may have been the job's largest."""
        found = found.doubting(self.most(row_is_over) > 0, Doubt.BETTER_FIELD)
        return found.without(self.most(row_is_over & ~(row_best > 0) & ~self._is_extern) > 0, why)

    def _durations_s(self, column: str, part: re.Pattern[str] | None = None) -> Floats:
        """sacct writes INVALID for a time that is below zero."""
        cells = self._rows.text(column)
        if part:
            cells = [match[1] if match else "" for match in map(part.search, cells)]
        cells = ["" if cell == "INVALID" else cell for cell in cells]
        return self._rows.derived("time", column, cells).durations_s("time", 1.0)
