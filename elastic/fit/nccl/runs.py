"""One run of an nccl-tests program: where its ranks were, and what it printed."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from elastic.profiles.collectives import TimedKind, all_reduces_in

REDUCTIONS = ("sum", "prod", "min", "max", "avg", "mulsum")
_PROGRAMS: dict[TimedKind, re.Pattern[str]] = {
    "all_reduce": re.compile("all_?reduce", re.I),
    "all_gather": re.compile("all_?gather", re.I),
    "reduce_scatter": re.compile("reduce_?scatter", re.I),
}
_OTHER_COLLECTIVE = re.compile("gather|scatter|reduce|broadcast|alltoall|sendrecv|hypercube", re.I)
_ROUNDING_GB_PER_S = 0.01
_POSSIBLE_US = 0.01, 1e11


class GroupShape(NamedTuple):
    """The size of a group of ranks that runs a collective together."""

    gpus: int
    nodes: int


class RankLine(NamedTuple):
    """Where one rank ran, as a `Rank` line of the log's header says."""

    rank: int
    group: int
    pid: int | None
    host: str


class TimedRow(NamedTuple):
    """The out-of-place figures for one message size."""

    size_bytes: int
    op: str | None
    has_root: bool
    time_us: float
    algbw_gb_per_s: float
    busbw_gb_per_s: float

    @property
    def is_consistent(self) -> bool:
        """Whether algbw is bytes over time, as it is not in a row that was cut or misjoined."""
        if not _POSSIBLE_US[0] <= self.time_us <= _POSSIBLE_US[1]:
            return False
        expected = self.size_bytes / self.time_us / 1e3
        # From ten seconds up, a time is printed to two digits.
        share = 0.02 if self.time_us < 1e7 else 0.06
        return abs(self.algbw_gb_per_s - expected) <= _ROUNDING_GB_PER_S + share * expected

    def is_of(self, kind: TimedKind, gpus: int) -> bool:
        """Whether busbw and algbw are in the ratio of this collective on so many GPUs."""
        expected = self.algbw_gb_per_s * all_reduces_in(kind) * 2 * (gpus - 1) / gpus
        return abs(self.busbw_gb_per_s - expected) <= 2 * _ROUNDING_GB_PER_S + 0.005 * expected


@dataclass
class NcclRun:
    """All that could be read of one run of a program such as all_reduce_perf."""

    program: str | None = None
    ranks: list[RankLine] = field(default_factory=list)
    rows: list[TimedRow] = field(default_factory=list)
    """The rows that could be read, without those of size 0."""
    unread: list[str] = field(default_factory=list)
    """The place in the file of each row that could not be read."""
    has_cut_rank: bool = False
    has_wrong_values: bool = False
    other_failure: str | None = None
    times_the_cpu: bool = False

    @property
    def are_separate_processes(self) -> bool:
        """Whether several processes each have a rank 0, as in a build without MPI."""
        return len({line for line in self.ranks if line.rank == 0}) > 1

    @property
    def lacks_ranks(self) -> bool:
        """Whether some `Rank` lines are cut or missing."""
        numbers = {line.rank for line in self.ranks}
        return self.has_cut_rank or len(numbers) <= max(numbers, default=0)

    def groups(self) -> list[GroupShape]:
        """The groups of ranks, each with its own collective. The first one printed the rows."""
        members: dict[object, Counter[str]] = defaultdict(Counter)
        by_process = self.are_separate_processes
        # The header's nGpus is for one process; the Rank lines list them all.
        for line in sorted(dict.fromkeys(self.ranks), key=lambda line: line.rank):
            members[(line.host, line.pid) if by_process else line.group][line.host] += 1
        return [GroupShape(hosts.total(), len(hosts)) for hosts in members.values()]

    def _fastest_rows(self) -> list[TimedRow]:
        """The rows with the highest bandwidths, which are printed to the most digits."""
        most = max(row.algbw_gb_per_s for row in self.rows)
        return [row for row in self.rows if row.algbw_gb_per_s >= most / 2]

    def has_busbw_of(self, kind: TimedKind, gpus: int) -> bool:
        """Whether the run's busbw is that of this collective on so many GPUs."""
        return any(row.is_of(kind, gpus) for row in self._fastest_rows())

    @property
    def kind(self) -> TimedKind | None:
        """The collective, by the program's name or else by the rows. None if it is another.

        Only an all-reduce has a reduction, no root, and a busbw that is at least its algbw. A
        reduce-scatter's is lower. An all-gather's rows are like an all-to-all's, except in old
        versions, which print no op for it.
        """
        for kind, name in _PROGRAMS.items():
            if name.search(self.program or ""):
                return kind
        if _OTHER_COLLECTIVE.search(self.program or ""):
            return None
        if not self.rows:
            return "all_reduce"
        if 2 * sum(row.has_root for row in self.rows) > len(self.rows):
            return None
        gpus = self.groups()[0].gpus if self.ranks else 2
        if not any(row.op in REDUCTIONS for row in self.rows):
            has_op = any(row.op for row in self.rows)
            return "all_gather" if not has_op and self.has_busbw_of("all_gather", gpus) else None
        is_lower = all(row.busbw_gb_per_s < row.algbw_gb_per_s for row in self._fastest_rows())
        if gpus > 1 and is_lower and not self.has_busbw_of("all_reduce", gpus):
            return "reduce_scatter"
        return "all_reduce"
