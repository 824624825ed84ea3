"""Recognising schedulers' logs that have no reader, so that users do not hunt for an option."""

import re

from elastic.common.errors import InputError

_UNSUPPORTED = {
    "an LSF log": r'^"(JOB|EVENT)_[A-Z_]+" +"[\d.]+" \d|^Job <\d+(\[\d+\])?>, '
    r"|^JOBID +USER +STAT +QUEUE|^Accounting information about jobs",
    "a Grid Engine (SGE) log": r"^={20,}\r?\nqname +\S|^\{\"job_name\":.*\"job_number\":"
    r"|^[^:\n|;]+:([^:\n]*:){4}\d+:[^:\n]*:-?\d+:(\d{1,13}:){3}([^:\n]*:){30}",
    "the output of PBS's qstat": r"^Job Id: \d\S*\r?\n +Job_Name = ",
}


def refuse_other_schedulers(source: str, top: str, columns: str) -> None:
    """Refuse a file whose `top` shows a log that has no reader. A CSV would need the `columns`."""
    for what, pattern in _UNSUPPORTED.items():
        if re.search(pattern, top[:10_000], re.M):
            fix = f"Save its jobs as CSV, with at least {columns}."
            if "PBS" in what:
                fix = "Give the accounting log, from server_priv/accounting."
            raise InputError(f"{source}: this is {what}, which is not supported. {fix}")
