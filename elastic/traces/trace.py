"""A job log in memory, and its jobs in groups such as accounts or partitions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from elastic.common.diagnostics import Diagnosed
from elastic.common.tables import Bools, Floats, Ints
from elastic.profiles.measurements import MAX_GPUS
from elastic.sites.slurm.states import canonical_name

ANY_CLUSTER_GPUS = 2**62
"""The size of a cluster that no job is too large for."""
OPTIONAL_TEXTS = (
    "job_name",
    "state",
    "partition",
    "gpu_type",
    "account",
    "qos",
    "reservation",
    "node_list",
)
"""The columns of text that are None in a trace where no job has them."""
_ROW_REFERENCES = {"first_run", "prerequisites"}
_HEAD_START_S = 1e-3


@dataclass(frozen=True, eq=False)
class Trace(Diagnosed):
    """The jobs of a log or of a generated workload, as columns in the file's row order.

    The columns are those of a CSV trace, which docs/files.md explains. Times are in seconds. What a
    row does not say is NaN for a time or an amount, 0 for a count, and "" for text.
    """

    source: str
    """The name by which messages call the log."""
    lines: Sequence[int]
    """The line of the file that each row came from."""
    job_id: list[str]
    user: list[str]
    submit_time: Floats
    duration: Floats
    samples: Floats
    deadline: Floats
    gpus: Ints
    batch: Ints
    min_gpus: Ints
    max_gpus: Ints
    min_batch: Ints
    max_batch: Ints
    profile: list[str]
    model: list[str]
    """The log's own name for what a job trains, which need not be a profile's."""
    left_out: Mapping[str, Bools] = field(default_factory=dict)
    """By reason, the rows whose work is not known. No row has two reasons."""
    logged_wait_s: Floats | None = None
    """How long each job really waited: start less submit, or the log's own column of waits."""
    epoch_s: float | None = None
    """Time zero of `submit_time` in seconds since 1970, if that is known."""
    input_bytes: Floats | None = None
    """Each job's input, in a log that gives no other size. `gpus` and `duration` rest on it."""
    shuffle_bytes: Floats | None = None
    cluster_gpus: int | None = None
    """The size of the cluster, if the log states it."""
    window_start_s: float | None = None
    """When an export's period begins, if some of its jobs were submitted long before."""
    window_end_s: float | None = None
    """When it ends, if some of its jobs ran on long after."""
    gaps_s: tuple[tuple[float, float], ...] = ()
    """The start and the end of each stretch that none of several joined logs covers."""

    # These columns are None if no job has them.
    job_name: list[str] | None = None
    state: list[str] | None = None
    partition: list[str] | None = None
    gpu_type: list[str] | None = None
    account: list[str] | None = None
    qos: list[str] | None = None
    reservation: list[str] | None = None
    node_list: list[str] | None = None
    """The nodes that each job ran on, in Slurm's short form."""
    nodes: Floats | None = None
    cpus: Floats | None = None
    memory_gb: Floats | None = None
    """Like `cpus`, over all of a job's nodes."""
    card_share: Floats | None = None
    """The part of a whole card that each of a job's GPUs is. NaN is a whole one."""
    shards: Floats | None = None
    """The shards or units of MPS that a job has on each node. Only its cluster knows their size."""
    unstarted_wait_s: Floats | None = None
    """How long a job that never started had waited, when it was cancelled or the log ended."""
    first_run: Ints | None = None
    """For each row, the row of its job's first run. It is another row only for a requeued job."""
    has_checkpoints: Bools | None = None
    """Whether each job is known to keep its progress when it is preempted."""
    time_limit: Floats | None = None
    eligible_time: Floats | None = None
    restart_delay: Floats | None = None
    elastic: Floats | None = None
    """Whether each job may be resized: 1 for true and 0 for false."""
    gpu_busy_share: Floats | None = None
    """The most that a job can have used of its GPUs, from 0 to 1."""
    gpu_util: Floats | None = None
    """The share of its GPUs that a job used on average, by the site's own monitoring."""
    prerequisites: list[list[frozenset[int]]] | None = None
    """For each job, the sets of rows that must all finish before it may start."""

    def __len__(self) -> int:
        return len(self.job_id)

    @staticmethod
    def concatenated(parts: Sequence["Trace"]) -> "Trace":
        """The rows of all the parts, which are on one clock. The rest is as in the first."""
        changed: dict[str, Any] = {}
        for name in {name for part in parts for name in part._columns()} - _ROW_REFERENCES:
            columns = [getattr(part, name) for part in parts]
            if isinstance(known := next(one for one in columns if one is not None), np.ndarray):
                blank = False if known.dtype == bool else np.nan
                filled = zip(parts, columns, strict=True)
                changed[name] = np.concatenate(
                    [np.full(len(part), blank) if one is None else one for part, one in filled]
                )
            else:
                changed[name] = [cell for part in parts for cell in part.texts(name)]
        changed["left_out"] = {
            why: np.concatenate([p.left_out.get(why, np.zeros(len(p), bool)) for p in parts])
            for why in dict.fromkeys(why for part in parts for why in part.left_out)
        }
        firsts = list(accumulate(map(len, parts), initial=0))
        if any(part.first_run is not None for part in parts):
            own = (np.arange(len(p)) if p.first_run is None else p.first_run for p in parts)
            changed["first_run"] = np.concatenate(list(map(np.add, own, firsts)))
        if any(part.prerequisites for part in parts):
            changed["prerequisites"] = [
                [frozenset(first + row for row in rows) for rows in sets]
                for part, first in zip(parts, firsts, strict=False)
                for sets in part.prerequisites or [[]] * len(part)
            ]
        changed["lines"] = [line for part in parts for line in part.lines]
        notes = [note for part in parts for note in part.diagnostics]
        return replace(parts[0], **changed, diagnostics=notes)

    def take(self, rows: Ints) -> "Trace":
        """A copy with only these rows, which are in order. No job waits for one that is gone."""
        kept = rows.tolist()
        changed: dict[str, Any] = {
            name: column[rows] if isinstance(column, np.ndarray) else [column[at] for at in kept]
            for name, column in self._columns().items()
        }
        changed["left_out"] = {why: own[rows] for why, own in self.left_out.items()}
        changed["lines"] = [self.lines[at] for at in kept]
        if self.first_run is not None:
            _, firsts, of_row = np.unique(self.first_run[rows], True, True)
            changed["first_run"] = firsts[of_row]
        if self.prerequisites:
            places = {row: place for place, row in enumerate(kept)}
            moved = cache(lambda own: frozenset(places[row] for row in own if row in places))
            changed["prerequisites"] = [list(map(moved, self.prerequisites[at])) for at in kept]
        return replace(self, **changed)

    def shifted(self, by_s: float | Floats) -> "Trace":
        """A copy in which the jobs come later, all by one time or each by its own."""
        moments = ["submit_time", "deadline", "eligible_time"]
        if np.isscalar(by_s):
            moments += ["window_start_s", "window_end_s"]
        times_s = {name: getattr(self, name) for name in moments}
        return replace(self, **{name: s + by_s for name, s in times_s.items() if s is not None})

    def _columns(self) -> dict[str, Any]:
        """The fields that have a value for each row, by name."""
        return {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray | list) and name not in ("lines", "diagnostics")
        }

    def span_s(self) -> tuple[float, float]:
        """The time that the log covers: an export's window, or else all of its submissions."""
        first_s, last_s = np.nanmin(self.submit_time), np.nanmax(self.submit_time)
        start_s, end_s = self.window_start_s, self.window_end_s
        return float(first_s if start_s is None else start_s), float(end_s or last_s)

    def texts(self, column: str) -> list[str]:
        """The column of text with this name, which is all "" if the trace lacks it."""
        return getattr(self, column) or [""] * len(self)

    def amounts(self, column: str) -> Floats:
        """The column of numbers with this name, which is all NaN if the trace lacks it."""
        values: Floats | None = getattr(self, column)
        return np.full(len(self), np.nan) if values is None else values

    def card_shares(self) -> Floats:
        """The part of a whole card that each of a job's GPUs is, which is 1 if that is unknown."""
        return np.nan_to_num(self.amounts("card_share"), nan=1.0)

    def cards(self) -> Floats:
        """Each job's GPUs in whole cards."""
        return self.gpus * self.card_shares()

    def in_state(self, state: str) -> Bools:
        """Whether each job ended in this state of Slurm's, however the log spells it."""
        spellings = {text for text in set(self.state or ()) if canonical_name(text) == state}
        return np.array([text in spellings for text in self.texts("state")], bool)

    def is_earlier_run(self) -> Bools:
        """Whether each row is a run of a requeued job that has a later one."""
        is_earlier = np.zeros(len(self), bool)
        if self.first_run is not None:
            start_s = self.submit_time + self.amounts("logged_wait_s")
            order = np.lexsort([start_s, self.first_run])
            is_earlier[order[:-1]] = np.diff(self.first_run[order]) == 0
        return is_earlier

    def ready_s(self) -> Floats:
        """When each job was first allowed to run."""
        return np.fmax(self.submit_time, self.amounts("eligible_time"))

    def stated_gpus(self) -> int | None:
        """The cluster's size as the log states it, unless a larger job shows that to be wrong."""
        largest = self.gpus[self.has_work()].max(initial=1)
        return self.cluster_gpus if largest <= (self.cluster_gpus or 0) <= MAX_GPUS else None

    def in_window(self) -> "Trace":
        """A copy in which jobs from before an export arrive as it begins, with their work left."""
        window_s, eligible_s = self.window_start_s, self.eligible_time
        if window_s is None:
            return self
        logged_start_s = self.submit_time + self.amounts("logged_wait_s")
        done_s = np.fmax(window_s - logged_start_s, 0)
        # Those that were running go first, so that they get their GPUs back.
        submit_s = np.maximum(self.submit_time, window_s - np.where(done_s > 0, _HEAD_START_S, 0))
        return replace(
            self,
            submit_time=submit_s,
            duration=np.maximum(self.duration - done_s, 0),
            logged_wait_s=np.maximum(logged_start_s - submit_s, 0),
            eligible_time=None if eligible_s is None else np.maximum(eligible_s, submit_s),
            window_start_s=None,
        )

    def has_work(self) -> Bools:
        """Whether each row's work is known, which it is unless the row is `left_out`."""
        known = np.ones(len(self), bool)
        for rows in self.left_out.values():
            known &= ~rows
        return known

    def runs_on(self, gpus: int) -> Bools:
        """Whether a cluster of this size replays each row."""
        return self.has_work() & (self.gpus > 0) & (self.gpus <= gpus)

    def timed_rows(self) -> Ints:
        """The indices of the rows that have GPUs and a duration, in order of arrival."""
        rows = np.flatnonzero(self.runs_on(ANY_CLUSTER_GPUS) & (self.duration >= 0))
        return rows[np.argsort(self.submit_time[rows], kind="stable")]

    def skipped_by_reason(self, gpus: int = ANY_CLUSTER_GPUS) -> dict[str, int]:
        """How many rows a cluster of this size does not replay, for each reason."""
        known = self.has_work()
        reasons = {
            **self.left_out,
            "no GPU": known & (self.gpus == 0),
            "larger than the cluster": known & (self.gpus > gpus),
        }
        return {reason: int(rows.sum()) for reason, rows in reasons.items() if rows.any()}


# Groups of jobs.

_GROUP_COLUMNS = ("account", "user", "partition", "gpu_type", "qos")


class Grouping(NamedTuple):
    """A division of a trace's jobs into groups, by one of its columns or by `size`."""

    by: str
    names: list[str]
    """The name of each group. Jobs that the log leaves blank are under ""."""
    of_row: Ints
    """The index in `names` of each row's group."""

    def sums(self, rows: Ints, values: Floats | None = None) -> Floats:
        """Each group's sum of `values`, which has one for each of `rows`; or its count of rows."""
        return np.bincount(self.of_row[rows], values, len(self.names)).astype(float)


def groupings_of(trace: Trace) -> list[Grouping]:
    """A grouping by each of the usual columns that the log fills, and one by size."""
    columns = [column for column in _GROUP_COLUMNS if any(trace.texts(column))]
    return [*(grouping_by(trace, column) for column in columns), grouping_by_size(trace.gpus)]


def grouping_by(trace: Trace, column: str) -> Grouping:
    """Group jobs by a column of text. As in Slurm, case matters only in a user's name."""
    texts, names = trace.texts(column), list[str]()
    group_of_key, group_of_text = dict[str, int](), dict[str, int]()
    for text in dict.fromkeys(texts):
        key = text if column == "user" else text.casefold()
        if key not in group_of_key:
            group_of_key[key] = len(names)
            names.append(text)
        group_of_text[text] = group_of_key[key]
    return Grouping(column, names, np.array([group_of_text[text] for text in texts], np.int64))


def grouping_by_size(gpus: Ints) -> Grouping:
    """Group jobs by their GPUs: 1, 2, 3 to 4, 5 to 8, and so on."""
    powers = np.ceil(np.log2(np.maximum(gpus, 1))).astype(np.int64)
    names = ["1", "2", *(f"{2**power + 1}-{2 ** (power + 1)}" for power in range(1, powers.max()))]
    return Grouping("size", names, powers)
