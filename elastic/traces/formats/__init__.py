"""The formats of job log, with one module that reads each.

A format's module has two functions, which both take a `log.LogFile`:

    recognises(file) -> bool    whether the content is in this format. The file's name never counts
    read(file) -> Log           a row of text cells for each job, under our names for the columns

A reader only splits the file into cells. The times, the units, the checks and the rows to leave out
are then handled alike for every format. docs/development.md has the steps for adding one.
"""

from importlib import import_module

from elastic.traces.formats.log import Log, LogFile, refuse_other_schedulers

FORMATS = ("philly", "pbs", "swf", "swim", "alibaba", "sacct", "native")
"""The readers' modules, in the order that they are tried. Put a new one first."""


def read_log(file: LogFile) -> Log:
    """Read a job log with the first reader that recognises it."""
    if not file.options.columns:
        refuse_other_schedulers(file.source, file.top, "submit_time, duration and gpus")
    readers = (import_module(f"{__name__}.{name}") for name in FORMATS)
    reader = next(reader for reader in readers if reader.recognises(file))
    file.stream.seek(0)
    log: Log = reader.read(file)
    return log
