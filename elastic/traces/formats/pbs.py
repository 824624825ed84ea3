"""The accounting log of PBS Pro, OpenPBS and Torque."""

from elastic.sites import pbs
from elastic.traces.formats.log import Log, LogFile
from elastic.traces.options import SPELLINGS

_SPELLINGS = {
    **SPELLINGS,
    "submit_time": ("ctime",),
    "eligible_time": ("etime",),
    "gpus": ("Resource_List.ngpus",),
    "gpu_type": ("Resource_List.gpu_type",),
    "time_limit": ("Resource_List.walltime",),
    "cpus": ("Resource_List.ncpus",),
    "partition": ("queue",),
    # Not `nodes`: Resource_List.nodect counts chunks, and several may share a node.
}
_NO_GPU_FIX = (
    "Count something else as GPUs with --column gpus=Resource_List.ncpus, or Resource_List.nodect."
)


def recognises(file: LogFile) -> bool:
    """Whether one of the file's first lines is an accounting record."""
    return pbs.recognises(file.top)


def read(file: LogFile) -> Log:
    """A row for each run that ended, was requeued or was suspended, and for each open job."""
    table = pbs.read_rows(file.source, file.stream, file.options.headings(_SPELLINGS))
    return Log(table, units_s={"time_limit": 1.0}, is_export=True, no_gpu_fix=_NO_GPU_FIX)
