"""PBS's accounting records, which give what a job asked for and used over all its nodes."""

import re
from collections.abc import Collection, Mapping
from typing import TextIO

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, Diagnostic
from elastic.common.tables.headings import Headings
from elastic.common.tables.sizes import BYTE_MB
from elastic.sites import pbs
from elastic.sizing.checks import best_of
from elastic.sizing.logs.endings import endings
from elastic.sizing.usage import Doubt, Ending, Readings, Shapes, Usage, if_sampled, mean_load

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
_CHUNK = re.compile(r"(?:^|\+)(?:\d+:)?([^+]+)")
_SIGKILL = 256 + 9
_TIMES_THE_CPUS = 2  # a site may count cores where CPU time counts threads


def read(
    source: str, stream: TextIO, chosen: Mapping[str, str], kill_codes: Collection[int]
) -> Usage:
    table = pbs.read_rows(source, stream, Headings(_SPELLINGS, chosen))
    time_s = table.durations_s("wall_time", 1.0)
    chunks = np.maximum(table.counts("chunks", least=0, default=1), 1)
    # The use of unlike chunks may all be the largest one's.
    chunks[[len(set(_CHUNK.findall(cell))) > 1 for cell in table.text("select")]] = 1
    used_mb, asked_mb = (table.sizes_mb(name, BYTE_MB) for name in ("memory", "requested_memory"))
    ending = endings(table.text("state"), table.text("Exit_status"), (*kill_codes, _SIGKILL))
    # Without cgroups, PBS polls, and ends a job that is over its limit as qdel would.
    ending[(ending == Ending.CUT_SHORT) & (used_mb > asked_mb)] = Ending.KILLED
    ending[np.array([not start for start in table.text("start")], bool)] = Ending.UNFINISHED

    cpus = if_sampled(table.non_negative("requested_cores", optional=True))
    most = _TIMES_THE_CPUS * cpus + 1
    mean, is_over = best_of(mean_load(table.durations_s("cpu_time", 1.0), time_s), most=most)
    sampled, _ = best_of(table.non_negative("cpu_percent", optional=True) / 100, most=most)
    is_lost = ~(mean > 0) & (sampled > 0)
    cores = Readings.of(np.where(is_lost, sampled, mean) / chunks, cpus / chunks)
    cores = cores.doubting(is_lost, Doubt.BETTER_FIELD)
    gpus = np.ceil(table.non_negative("gpus", optional=True) / chunks)
    return Usage(
        source,
        table.text("category"),
        time_s,
        ending,
        {
            "memory": Readings.of(if_sampled(used_mb) / chunks, asked_mb / chunks),
            "cores": cores.without(is_over & ~is_lost, Doubt.OVER_ALLOCATION),
        },
        identity=list(map(" ".join, zip(table.text("id"), table.text("start"), strict=True))),
        shapes=Shapes(gpus, np.full(len(table), np.nan)),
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
