"""PBS's accounting records, which give what a job requested and used over all its nodes."""

import re
from collections.abc import Collection, Mapping

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, Diagnostic
from elastic.common.tables import Floats, Ints, Table, zero_as_nan
from elastic.common.tables.cells import BYTE_MB
from elastic.common.tables.headings import Headings
from elastic.sizing.logs import common
from elastic.sizing.usage import Ending, Flag, Readings, Usage, unknown

_SPELLINGS = {
    "category": ("jobname",),
    "wall_time": ("resources_used.walltime",),
    "cpu_time": ("resources_used.cput",),
    "cpu_percent": ("resources_used.cpupercent",),
    "memory": ("resources_used.mem",),
    "requested_memory": ("Resource_List.mem",),
    "requested_cores": ("Resource_List.ncpus",),
    "chunks": ("Resource_List.nodect",),
    "select": ("Resource_List.select",),
    "gpus": ("Resource_List.ngpus",),
    **dict.fromkeys(("id", "start", "state", "Exit_status"), ()),
}
_CHUNK = re.compile(r"(?:^|\+)(?:\d+:)?([^+]+)")  # each kind in 2:ncpus=4+1:ncpus=8
_SIGKILL_STATUS = 256 + 9


def headings(chosen: Mapping[str, str]) -> Headings:
    """The attributes to read from the records. `chosen` has those that the user named."""
    return Headings(_SPELLINGS, chosen)


def to_usage(table: Table, kill_codes: Collection[int]) -> Usage:
    """The jobs of an accounting log, with their sizes for one chunk of `select`."""
    time_s = table.durations_s("wall_time", 1.0)
    chunks = np.maximum(table.counts("chunks", least=0, default=1), 1)
    # Where the chunks differ, all that the job used may be the largest one's.
    chunks[[len(set(_CHUNK.findall(cell))) > 1 for cell in table.text("select")]] = 1
    used_mb = table.sizes_mb("memory", BYTE_MB)
    requested_mb = table.sizes_mb("requested_memory", BYTE_MB)
    memory = Readings.of(zero_as_nan(used_mb) / chunks, requested_mb / chunks)

    kill_codes = (*kill_codes, _SIGKILL_STATUS)
    ending = common.parse_endings(table.text("state"), table.text("Exit_status"), kill_codes)
    # Without cgroups, PBS polls, and ends a job that is over its limit as qdel would.
    ending[(ending == Ending.CUT_SHORT) & (used_mb > requested_mb)] = Ending.KILLED
    ending[np.array([not start for start in table.text("start")], bool)] = Ending.UNFINISHED
    return Usage(
        table.source,
        table.text("category"),
        time_s,
        ending,
        {"memory": memory, "cores": _cores(table, time_s, chunks)},
        task_key=list(map(" ".join, zip(table.text("id"), table.text("start"), strict=True))),
        gpus_per_node=np.ceil(table.non_negative("gpus", optional=True) / chunks),
        ranks_per_node=unknown(len(table)),
        notes={
            "memory": Diagnostic("sizing.pbs_memory", ASSUMPTION),
            "cores": Diagnostic("sizing.pbs_cores", ASSUMPTION),
        },
        fixes={
            "memory": "The records have no resources_used.mem.",
            "cores": "The records have no resources_used.cput.",
            "disk": "PBS does not record it.",
            "gpu_memory": "PBS does not record it.",
        },
    )


def _cores(table: Table, time_s: Floats, chunks: Ints) -> Readings:
    """A chunk's mean load by its CPU time, or by `cpupercent` where that is zero or impossible."""
    cpus = zero_as_nan(table.non_negative("requested_cores", optional=True))
    limit = common.MAX_LOAD_PER_CPU * cpus + 1
    by_time = common.mean_load(table.durations_s("cpu_time", 1.0), time_s)
    by_percent = table.non_negative("cpu_percent", optional=True) / 100
    by_time, is_over = common.largest_possible(by_time, limit=limit)
    use_percent = ~(by_time > 0) & (by_percent > 0) & ~(by_percent > limit)
    readings = Readings.of(np.where(use_percent, by_percent, by_time) / chunks, cpus / chunks)
    readings = readings.flagged(use_percent, Flag.BETTER_FIELD)
    return readings.dropped(is_over & ~use_percent, Flag.OVER_ALLOCATION)
