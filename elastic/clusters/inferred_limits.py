"""The limits that a log shows as plateaus.

Every group has a peak. It is a limit if the group's jobs waited at it beside idle GPUs, and
started just as others of the group ended.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from elastic.clusters.idle import idle_by_reach
from elastic.clusters.record import LoggedRuns
from elastic.clusters.spec import ANY, ClusterSpec, Limit
from elastic.common.tables import Floats, Ints
from elastic.traces.steps import Steps

_OVERLAP_S = 1.0
_PATIENCE_S = 120.0  # a scheduler may take this long to use GPUs that have come free
_FEWEST_RELEASES = 3
_LEAST_EXPLAINED = 0.6  # of the time that the group's jobs waited beside idle GPUs
_FEWEST_ALIKE = 3


def infer_limits(record: LoggedRuns, spec: ClusterSpec) -> tuple[Limit, ...]:
    """A plateau that the whole cluster never passed may be its size, if that is not known."""
    search, limits = _Plateaus(record, spec), list[Limit]()
    for label in ("account", "qos", "user"):
        groups = {name: jobs for name, jobs in record.groups(label).items() if name}
        for key in ("max_gpus", "max_jobs"):
            peaks = {name: search.peak(jobs, key == "max_jobs") for name, jobs in groups.items()}
            found = [
                n
                for n, jobs in groups.items()
                if search.is_limit(jobs, peaks[n], key == "max_jobs")
            ]
            limits += [
                Limit({label: (name,)}, **{key: most}, is_inferred=True)
                for name, most in _generalised(found, peaks)
            ]
    return tuple(limits)


def _generalised(found: list[str], peaks: dict[str, int]) -> Iterator[tuple[str, int]]:
    """A limit that several have, and nobody passed, is taken to be everyone's."""
    top = max(peaks.values(), default=0)
    is_common = Counter(peaks[name] for name in found)[top] >= _FEWEST_ALIKE
    yield from [(ANY, top)] * is_common
    yield from ((name, peaks[name]) for name in found if not (is_common and peaks[name] == top))


class _Plateaus:
    def __init__(self, record: LoggedRuns, spec: ClusterSpec) -> None:
        self._record = record
        self._idle: list[Steps] = []
        self._reach_of = np.full(len(record), -1)
        for jobs, idle in idle_by_reach(record, spec):
            self._reach_of[jobs] = len(self._idle)
            self._idle.append(idle)
        is_size_known = not any(pool.is_inferred for pool in spec.pools)
        self._whole_peak = np.inf if is_size_known else record.held().peak(_OVERLAP_S)
        self._unexplained = (record.start_s > record.ready_s) & (self._reach_of >= 0)

    def peak(self, jobs: Ints, counts_jobs: bool) -> int:
        peak = self._record.held(jobs, counts_jobs=counts_jobs).peak(_OVERLAP_S)
        return int(max(peak, 1 if counts_jobs else self._record.gpus[jobs].max()))

    def is_limit(self, jobs: Ints, peak: int, counts_jobs: bool) -> bool:
        """If it is, the waits that it explains count for no other."""
        record, waited = self._record, jobs[self._unexplained[jobs]]
        if len(waited) < _FEWEST_RELEASES or self.peak(jobs, False) >= self._whole_peak:
            return False
        held = record.held(jobs, counts_jobs=counts_jobs)
        needs = np.ones(len(waited)) if counts_jobs else record.gpus[waited]
        start_s, ends_s = record.start_s[waited], np.r_[-np.inf, np.sort(record.end_s[jobs])]
        last_end_s = ends_s[np.searchsorted(ends_s, start_s, "right") - 1]
        is_released = (start_s - last_end_s <= _PATIENCE_S) & (record.ready_s[waited] < last_end_s)
        is_released &= held.at(last_end_s - _OVERLAP_S) + needs > peak
        if len(set(last_end_s[is_released])) < _FEWEST_RELEASES:
            return False
        beside_idle_s, at_peak_s = self._waits_s(waited, held, peak - needs)
        is_released &= at_peak_s > np.minimum(_PATIENCE_S, (start_s - record.ready_s[waited]) / 2)
        is_explained = at_peak_s.sum() >= _LEAST_EXPLAINED * beside_idle_s.sum()
        if len(set(last_end_s[is_released])) < _FEWEST_RELEASES or not is_explained:
            return False
        self._unexplained[waited[at_peak_s > beside_idle_s / 2]] = False
        return True

    def _waits_s(self, waited: Ints, held: Steps, room: Floats) -> tuple[Floats, Floats]:
        """How long each waited beside enough idle GPUs; and that, with its group over `room`."""
        record = self._record
        beside_idle_s, at_peak_s = np.zeros((2, len(waited)))
        kinds = np.array([self._reach_of[waited], record.gpus[waited], room]).T
        for kind in np.unique(kinds, axis=0):
            own, idle = (kinds == kind).all(axis=1), self._idle[int(kind[0])]
            spans_s = record.ready_s[waited[own]], record.start_s[waited[own]]
            first, stop = np.searchsorted(idle.times_s, [spans_s[0].min(), spans_s[1].max()])
            times_s = idle.times_s[max(first - 1, 0) : stop + 1]
            fits = idle.levels[max(first - 1, 0) :][: len(times_s) - 1] >= kind[1]
            is_over = held.at(times_s[:-1]) > kind[2]
            beside_idle_s[own] = Steps(times_s, fits * 1.0).time_within_s(*spans_s)
            at_peak_s[own] = Steps(times_s, (fits & is_over) * 1.0).time_within_s(*spans_s)
        return beside_idle_s, at_peak_s
