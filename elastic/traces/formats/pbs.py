"""A job log from PBS's accounting records."""

from typing import TextIO

from elastic.sites import pbs
from elastic.traces import options
from elastic.traces.formats.log import Log

_SPELLINGS = {
    **options.SPELLINGS,
    "submit_time": ("ctime",),
    "eligible_time": ("etime",),
    "gpus": ("Resource_List.ngpus",),
    "gpu_type": ("Resource_List.gpu_type",),
    "time_limit": ("Resource_List.walltime",),
    "partition": ("queue",),
    # Not `nodes`: Resource_List.nodect counts chunks, and several may share a node.
}


def read(source: str, stream: TextIO, told: options.LogOptions) -> Log:
    return Log(
        pbs.read_rows(source, stream, told.headings(_SPELLINGS)),
        units_s={"time_limit": 1.0},
        is_export=True,
        no_gpu_fix="Count something else as GPUs with --column gpus=Resource_List.ncpus, or "
        "Resource_List.nodect.",
    )
