"""Schedulers' logs that have no reader, named so that their users do not hunt for an option."""

import re

from elastic.common.errors import InputError

_AS_CSV = "Save its jobs as CSV, with at least {columns}."
_SIGNS = {
    r'^"(JOB|EVENT)_[A-Z_]+" +"[\d.]+" \d|^Job <\d+(\[\d+\])?>, |^JOBID +USER +STAT +QUEUE'
    r"|^Accounting information about jobs": ("an LSF log", _AS_CSV),
    r"^[^:\n|;]+:([^:\n]*:){4}\d+:[^:\n]*:-?\d+:(\d{1,13}:){3}([^:\n]*:){30}"
    r"|^={20,}\r?\nqname +\S|^\{\"job_name\":.*\"job_number\":": (
        "a Grid Engine (SGE) log",
        _AS_CSV,
    ),
    r"^Job Id: \d\S*\r?\n +Job_Name = ": (
        "the output of PBS's qstat",
        "Give the accounting log, from server_priv/accounting.",
    ),
}


def refuse_other_schedulers(source: str, top: str, columns: str) -> None:
    """`columns` are those that a CSV would need."""
    for sign, (what, fix) in _SIGNS.items():
        if re.search(sign, top[:10_000], re.M):
            cause = f"{source}: this is {what}, which is not supported"
            raise InputError(f"{cause}. {fix.format(columns=columns)}")
