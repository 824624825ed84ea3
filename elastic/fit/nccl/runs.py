"""One run of an nccl-tests program: where its ranks were, and what it printed."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

REDUCTIONS = ("sum", "prod", "min", "max", "avg", "mulsum")
_ALL_REDUCE = re.compile("all_?reduce", re.I)
_OTHER_COLLECTIVE = re.compile("gather|scatter|reduce|broadcast|alltoall|sendrecv|hypercube", re.I)
_PRINTED_TO_GB_PER_S = 0.01
_POSSIBLE_US = 0.01, 1e11


class GroupShape(NamedTuple):
    gpus: int
    nodes: int


class RankLine(NamedTuple):
    rank: int
    group: int
    pid: int | None
    host: str


class TimedRow(NamedTuple):
    size_bytes: int
    op: str | None
    has_root: bool
    time_us: float
    algbw_gb_per_s: float
    busbw_gb_per_s: float

    @property
    def adds_up(self) -> bool:
        """algbw is bytes over time. A row that was cut, or joined wrongly, fails this."""
        if not _POSSIBLE_US[0] <= self.time_us <= _POSSIBLE_US[1]:
            return False
        expected = self.size_bytes / self.time_us / 1e3
        # From ten seconds up, a time is printed to two digits.
        share = 0.02 if self.time_us < 1e7 else 0.06
        return abs(self.algbw_gb_per_s - expected) <= _PRINTED_TO_GB_PER_S + share * expected

    def is_all_reduce_on(self, gpus: int) -> bool:
        expected = self.algbw_gb_per_s * 2 * (gpus - 1) / gpus
        return abs(self.busbw_gb_per_s - expected) <= 2 * _PRINTED_TO_GB_PER_S + 0.005 * expected


@dataclass
class NcclRun:
    program: str | None = None
    ranks: list[RankLine] = field(default_factory=list)
    rows: list[TimedRow] = field(default_factory=list)
    """Out of place, and without those of size 0."""
    unread: list[str] = field(default_factory=list)
    """The place in the file of each other row."""
    has_cut_rank: bool = False
    has_wrong_values: bool = False
    other_failure: str | None = None
    times_the_cpu: bool = False

    @property
    def are_copies(self) -> bool:
        """A program built without MPI runs by itself in each process, and each has a rank 0."""
        return len({line for line in self.ranks if line.rank == 0}) > 1

    @property
    def lacks_ranks(self) -> bool:
        numbers = {line.rank for line in self.ranks}
        return self.has_cut_rank or len(numbers) <= max(numbers, default=0)

    def groups(self) -> list[GroupShape]:
        """Each runs its own collective. The first is that of rank 0, which prints the rows."""
        members: dict[object, Counter[str]] = defaultdict(Counter)
        are_copies = self.are_copies
        # The header's nGpus is for one process; the Rank lines list them all.
        for line in sorted(dict.fromkeys(self.ranks), key=lambda line: line.rank):
            members[(line.host, line.pid) if are_copies else line.group][line.host] += 1
        return [GroupShape(hosts.total(), len(hosts)) for hosts in members.values()]

    def telling_rows(self) -> list[TimedRow]:
        """The fastest, since their bandwidths have the most digits."""
        most = max(row.algbw_gb_per_s for row in self.rows)
        return [row for row in self.rows if row.algbw_gb_per_s >= most / 2]

    def has_busbw_of(self, gpus: int) -> bool:
        """Whether it is that of an all-reduce on so many."""
        return any(row.is_all_reduce_on(gpus) for row in self.telling_rows())

    @property
    def is_another_collective(self) -> bool:
        """By its name, or else since only an all-reduce has a reduction, no root, and its busbw."""
        if _ALL_REDUCE.search(self.program or ""):
            return False
        if _OTHER_COLLECTIVE.search(self.program or ""):
            return True
        if not self.rows:
            return False
        rooted = sum(row.has_root for row in self.rows)
        if 2 * rooted > len(self.rows) or not any(row.op in REDUCTIONS for row in self.rows):
            return True
        # A reduce-scatter's busbw is below its algbw.
        gpus = self.groups()[0].gpus if self.ranks else 2
        is_lower = all(row.busbw_gb_per_s < row.algbw_gb_per_s for row in self.telling_rows())
        return gpus > 1 and is_lower and not self.has_busbw_of(gpus)
