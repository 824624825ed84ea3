"""How much of each of a cluster's limits a log's jobs used, over time."""

from collections import defaultdict
from functools import cache

import numpy as np

from elastic.clusters.cpu_jobs import cpu_jobs_under_limits
from elastic.clusters.eligibility import PoolEligibility
from elastic.clusters.history import LoggedRuns
from elastic.clusters.limits import LimitIndex, Share
from elastic.clusters.spec import ClusterSpec
from elastic.common.tables import Floats, Ints
from elastic.traces.steps import Steps


def split_by(jobs: Ints, keys: Floats | Ints) -> list[Ints]:
    """These jobs, split into those that have the same key."""
    jobs = jobs[np.argsort(keys[jobs], kind="stable")]
    return np.split(jobs, np.flatnonzero(np.diff(keys[jobs])) + 1) if len(jobs) else []


class LimitUsage:
    """How much of each limit was used over time, and so when the limits let a job start."""

    def __init__(self, runs: LoggedRuns, spec: ClusterSpec, eligibility: PoolEligibility) -> None:
        self._runs = runs
        self.waited_s = np.zeros(len(spec.limits))
        """The waiting at each limit, which `when_allowed` adds to."""

        # Jobs are of one kind if they draw on the same allowances.
        allowances_of = cache(LimitIndex(spec.limits).shares_of)
        kinds: dict[tuple[Share, ...], int] = {}
        of_class = [tuple(allowances_of(one.labels)) for one in eligibility.job_classes]
        kind_of_class = np.array([kinds.setdefault(own, len(kinds)) for own in of_class])
        self._kinds, self.kind_of_job = list(kinds), kind_of_class[eligibility.of_row[runs.rows]]

        users: dict[Share, list[Ints]] = defaultdict(list)
        for jobs in split_by(np.arange(len(runs)), self.kind_of_job):
            for allowance in self._kinds[self.kind_of_job[jobs[0]]]:
                users[allowance].append(jobs)
        start_s = runs.trace.submit_time + np.nan_to_num(runs.trace.amounts("logged_wait_s"))
        cpu_rows: dict[Share, list[int]] = defaultdict(list)
        for labels, own in cpu_jobs_under_limits(runs.trace, spec).items():
            for allowance in allowances_of(labels):
                cpu_rows[allowance] += own
        self._bounds: dict[Share, list[tuple[int, bool, Steps, float]]] = defaultdict(list)
        """For each bound on an allowance: it, whether it counts jobs, its use, and the peak use."""
        for allowance, parts in users.items():
            limit = spec.limits[allowance[0]]
            for bound, counts_jobs in ((limit.max_gpus, False), (limit.max_jobs, True)):
                if bound is not None:
                    used = runs.held(np.concatenate(parts), counts_jobs=counts_jobs)
                    if counts_jobs and (rows := cpu_rows[allowance]) and limit.counts_cpu_jobs:
                        ends_s = start_s[rows] + runs.trace.duration[rows]
                        used = used.less(Steps.summing(start_s[rows], ends_s, -np.ones(len(rows))))
                    self._bounds[allowance].append((bound, counts_jobs, used, used.levels.max()))

    def when_allowed(self, jobs: Ints, waits_s: Floats) -> Steps:
        """A level of 1 while the limits would let these jobs, of one kind and size, start.

        The rest of their waits is added to `waited_s`, under the first limit that was in the way.
        """
        binding = []
        for allowance in self._kinds[self.kind_of_job[jobs[0]]]:
            for bound, counts_jobs, used, peak in self._bounds[allowance]:
                room = bound - (1 if counts_jobs else self._runs.gpus[jobs[0]])
                if peak > room:
                    binding.append((allowance[0], used, room))
        changes_s = [used.changes_during(*waits_s) for _, used, _ in binding]
        times_s = np.unique(np.concatenate([*changes_s, *waits_s]))
        is_allowed = np.ones(len(times_s) - 1, bool)
        for at, used, room in binding:
            blocks = is_allowed & (used.at(times_s[:-1]) > room)
            self.waited_s[at] += Steps(times_s, blocks.astype(float)).time_within_s(*waits_s).sum()
            is_allowed &= ~blocks
        return Steps(times_s, is_allowed.astype(float))
