"""Reading and checking a job log, so that no bad row reaches a scheduler.

A reader in `formats/` splits the file into cells. Its times are parsed, then each row's work is
found, and this module checks the other columns and builds the `Trace`.
"""

import re
from collections.abc import Callable, Iterable
from itertools import compress
from pathlib import Path
from shlex import quote
from sys import intern
from typing import Any

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, NOTICE, WARNING
from elastic.common.errors import InputError
from elastic.common.files import StrPath, not_utf8, open_text, shown
from elastic.common.tables import Bools, Floats, Ints, Table, zero_as_nan
from elastic.sites.slurm.tres import card_share
from elastic.traces.formats import read_log
from elastic.traces.formats.log import STILL_RUNNING, Log, LogFile
from elastic.traces.gpu_util import util_shares
from elastic.traces.options import SPELLINGS, LogOptions, match_models
from elastic.traces.times import GAP_HEADING, MAX_TIME_S, TimeReader, Times, column_unit_s
from elastic.traces.trace import OPTIONAL_TEXTS, Trace
from elastic.traces.work import first_runs, read_work

_WHOLE_GPU_MILLI = 1000
_MATERIAL_SHARE = 0.05  # of the GPU-hours, above which shards get a warning
# An export's start is inferred only if this many jobs are missing before it, over this much of it.
_MIN_MISSING_JOBS, _MIN_LEAD_SHARE = 10, 0.05
_MIN_PERIOD_JOB_TIMES = 20  # an export's period is so many times its median job's stay, or more
_EVENING_S, _LONG_TAIL_SHARE = 3 * 3600, 0.25
_NO_TIME_LIMIT = {"unlimited", "partition_limit", "invalid", "infinite", "inf", "-", "-1"}
_MAX_TIME_LIMIT_S = 10 * 365 * 86_400  # databases write "no limit" as their largest number
_OVERRUN_GRACE_S = 300
_MAX_AMOUNT = 1e9
_ESCAPED_BYTE = re.compile(r"\\x[89a-f][0-9a-f]")


def read_trace(path: StrPath, options: LogOptions | None = None) -> Trace:
    """Read a job log in any format that docs/logs.md lists. Its content says which that is.

    Args:
        path: The log, which may be compressed. `-` is standard input.
        options: What the log does not say itself, such as its time zone or its names for columns.

    Returns:
        A row for each job, including those that cannot be replayed.

    Raises:
        InputError: The log is wrong or ambiguous, or has no job that can be replayed.
    """
    path, options = Path(path), options or LogOptions()
    # A job's name may be any bytes. As escapes, names that differ stay different.
    with open_text(path, errors="backslashreplace") as stream:
        log = read_log(LogFile(shown(path), stream, options))
    try:
        return _build_trace(log, options)
    except InputError as error:
        if _ESCAPED_BYTE.search(str(error)):  # in a number or a date
            raise not_utf8(shown(path)) from None
        raise


def trace_from_columns(**columns: Iterable[object]) -> Trace:
    """Make a trace from Python values, with the same checks that a file gets.

    Args:
        columns: A value for each job, under the name of each CSV column. None is an empty cell.

    Raises:
        InputError: A column is unknown or missing, their lengths differ, or a value is wrong.
    """
    return _build_trace(Log(Table.from_columns("trace", columns, SPELLINGS)), LogOptions())


def nothing_to_replay(
    trace: Trace,
    no_gpu_fix: str = Log.no_gpu_fix,
    *,
    skipped: dict[str, int] | None = None,
    fix: str = "",
) -> InputError:
    """The error for a trace whose jobs are all `skipped`, with a `fix` or the usual one for why."""
    skipped = skipped or trace.skipped_by_reason()
    fixes = {
        STILL_RUNNING: "To replay unfinished jobs as far as they got, drop --no-include-running.",
        "no GPU": f"No job that ran has a GPU. {no_gpu_fix}",
        "larger than the cluster": "Raise --gpus.",
        "over a limit by itself": "Raise the limits in the --cluster file.",
    }
    if "larger than the cluster" in skipped:
        del fixes["no GPU"]
    counts = ", ".join(f"{reason}: {count:,}" for reason, count in skipped.items())
    usual = " ".join(fixes[why] for why in fixes if why in skipped) or "Export a longer period."
    return InputError(f"{trace.source}: no job can be replayed ({counts}). {fix or usual}")


def _build_trace(log: Log, options: LogOptions) -> Trace:
    if "submit_time" not in log.table and "start_time" in log.table:  # waits may then give them
        log.table = log.table.derived("submit_time", "wait_time", [""] * len(log.table))
    table = log.table
    _require_columns(table, options)
    times = TimeReader(log, options).read()
    work = read_work(log, times, options)
    is_untimed = work.usable & np.isnan(times.submit_s)
    table.reject(is_untimed, "submit_time", "is not a time. Fill it in, or delete the row.")
    optional_columns = _optional_columns(log, times, work.duration_s, options)
    window_start_s = window_end_s = None
    if log.is_export:
        end_s = times.start_s + work.duration_s
        window_start_s = _export_start_s(log, times.submit_s, end_s[~np.isnan(end_s)])
        window_end_s = _export_end_s(times.submit_s, end_s, window_start_s, times.epoch_s)
    gpus, batch = _gpus(log, work.usable), table.counts("batch", default=0)
    if log.card_share is not None:
        _note_shards(log, np.isnan(log.card_share), np.nan_to_num(work.duration_s) * gpus)
        if (log.card_share < 1).any():
            optional_columns["card_share"] = log.card_share
    if work.unstarted_wait_s is not None:
        optional_columns["unstarted_wait_s"] = work.unstarted_wait_s
    first_run = None
    if log.is_export and "job_id" in table:
        ids = list(zip(table.text("cluster"), table.text("job_id"), strict=True))
        start_s = np.where(work.usable, times.start_s, np.nan)
        first_run = first_runs(ids, table.text("state"), start_s)
    min_gpus, max_gpus = _bounds(table, "gpus", gpus)
    min_batch, max_batch = _bounds(table, "batch", batch)
    job_ids = [cell or str(row) for row, cell in enumerate(table.text("job_id"), 1)]
    is_job = work.usable
    if first_run is not None:
        is_job = is_job & (first_run == np.arange(len(table)))
    if repeats := is_job.sum() - len(set(compress(job_ids, is_job.tolist()))):
        log.note("traces.repeated_ids", NOTICE, rows=repeats)

    trace = Trace(
        source=table.source,
        lines=table.lines,
        job_id=job_ids,
        user=table.text("user"),
        submit_time=times.submit_s,
        duration=work.duration_s,
        samples=work.samples,
        deadline=times.deadline_s,
        gpus=gpus,
        batch=batch,
        min_gpus=min_gpus,
        max_gpus=max_gpus,
        min_batch=min_batch,
        max_batch=max_batch,
        profile=_profiles(log, options),
        model=table.text("model"),
        diagnostics=(*table.warnings, *log.diagnostics),
        left_out=work.left_out,
        logged_wait_s=None if np.isnan(times.wait_s).all() else times.wait_s,
        epoch_s=times.epoch_s,
        window_start_s=window_start_s,
        window_end_s=window_end_s,
        first_run=first_run,
        **optional_columns,
        **log.trace_fields,
    )
    if (work.left_out or log.duration_is_run_time) and not gpus[work.usable].any():
        raise nothing_to_replay(trace, log.no_gpu_fix)
    return trace


def _require_columns(table: Table, options: LogOptions) -> None:
    """Refuse a log that lacks a needed column, naming each with the option that supplies it."""
    missing = {}
    if "submit_time" not in table:
        missing["submit_time"] = _option_for_submit_times(table)
    has_span = "end_time" in table and ("start_time" in table or "wait_time" in table)
    if not (has_span or options.samples or "duration" in table or "samples" in table):
        option = "--column duration=NAME"
        if "end_time" in table or "start_time" in table:
            option += f" or --column {'start_time' if 'end_time' in table else 'end_time'}=NAME"
        elif "model" in table:
            option += " or, for each model, --samples MODEL=COUNT"
        missing["duration or samples"] = option
    if "gpus" not in table:
        missing["gpus"] = "--column gpus=NAME"
    if missing:
        raise table.missing_error(missing, f"Give {', and '.join(missing.values())}.")
    if not len(table):
        raise InputError(f"{table.source}: there are no rows of jobs. Add some.")


def _option_for_submit_times(table: Table) -> str:
    if start := table.labels.get("start_time"):
        return f"--column submit_time={quote(start)}, which takes starts for submissions"
    if gaps := next(filter(GAP_HEADING.search, table.header), "").strip():
        return f"--gaps {quote(gaps)}, if that is each job's time since the one before"
    return "--column submit_time=NAME (or, for gaps between arrivals, --gaps NAME)"


def _export_start_s(log: Log, submit_s: Floats, end_s: Floats) -> float | None:
    """When an export's period begins, if some of its jobs were submitted long before that.

    No job in an export ended before its period, and submissions before it are far rarer than in it.
    """
    if len(end_s) < 3 or not (span_s := np.ptp(end_s)):
        return None
    early_s = np.sort(submit_s[submit_s <= end_s.min()])
    if len(early_s) < 2:
        return None
    # By each early submission, how many jobs short of half the export's usual rate there are.
    missing = (early_s - early_s[0]) * len(end_s) / span_s / 2 - np.arange(len(early_s))
    start_s = float(early_s[missing.argmax()])
    lead_s = start_s - early_s[0]
    if missing.max() < _MIN_MISSING_JOBS or lead_s < _MIN_LEAD_SHARE * span_s:
        return None
    log.note("traces.export_window", ASSUMPTION, days=lead_s / 86_400, jobs=sum(early_s < start_s))
    return start_s


def _export_end_s(
    submit_s: Floats, end_s: Floats, start_s: float | None, epoch_s: float | None
) -> float | None:
    """When an export's period ends, if its jobs ran on for long with no new one submitted.

    An export up to some date ends at midnight. At another time, only a long silence shows it.
    """
    first_s, last_s = np.nanmin(submit_s) if start_s is None else start_s, np.nanmax(submit_s)
    span_s, tail_s = last_s - first_s, np.fmax.reduce(end_s) - last_s
    is_late = epoch_s is not None and -(epoch_s + last_s) % 86_400 <= _EVENING_S
    if not 0 < (_MIN_LEAD_SHARE if is_late else _LONG_TAIL_SHARE) * span_s <= tail_s:
        return None
    # A burst of submissions that then drains is no period.
    is_a_period = span_s > np.nanmedian(end_s - submit_s) * _MIN_PERIOD_JOB_TIMES
    missing_jobs = tail_s / span_s * len(submit_s) / 2
    return float(last_s) if is_a_period and missing_jobs >= _MIN_MISSING_JOBS else None


# What each job asks for.


def _gpus(log: Log, usable: Bools) -> Ints:
    """Each row's count of GPUs, in which a share of one GPU counts as all of it."""
    table = log.table
    asked = table.numbers("gpus", optional=True)
    is_missing = usable & np.isnan(asked)
    table.reject(is_missing, "gpus", "is not a number. Fill it in, or delete the row.")
    is_share = (asked > 0) & (asked < 1)
    if is_share.any():
        table = table.derived(
            "gpus", "gpus", np.where(is_share, "1", table.columns["gpus"]).tolist()
        )
    milli = table.non_negative("gpu_milli", optional=True)
    is_share |= (asked == 1) & (milli > 0) & (milli < _WHOLE_GPU_MILLI)
    if count := int((is_share & usable).sum()):
        log.note("traces.gpu_shares", ASSUMPTION, jobs=count)
    return table.counts("gpus", least=0, default=0)


def _note_shards(log: Log, has_shards: Bools, gpu_s: Floats) -> None:
    """Say that shards count as whole GPUs, as a warning if they do much work."""
    if held_s := gpu_s[has_shards].sum():
        severity = WARNING if held_s > _MATERIAL_SHARE * gpu_s.sum() else ASSUMPTION
        jobs = (has_shards & (gpu_s > 0)).sum()
        log.note("traces.gpu_shards", severity, jobs=jobs, gpu_hours=held_s / 3600)


def _bounds(table: Table, column: str, asked: Ints) -> tuple[Ints, Ints]:
    """The `min_` and `max_` of a column, which are 0 where blank and must hold what is `asked`."""
    low, high = f"min_{column}", f"max_{column}"
    least, most = table.counts(low, default=0), table.counts(high, default=0)
    table.reject((most > 0) & (least > most), low, f"is above {high}. Correct one.")
    table.reject((asked > 0) & (least > asked), low, f"is above {column}. Correct one.")
    table.reject((most > 0) & (most < asked), high, f"is below {column}. Correct one.")
    return least, most


def _profiles(log: Log, options: LogOptions) -> list[str]:
    """Each row's profile: the one that it names, or else the one that `--model` gives its model."""
    names, models = log.table.text("profile"), log.table.text("model")
    for pattern, profile in options.model.items():
        if not match_models({pattern: profile}, models):
            figures = {"pattern": pattern, "profile": profile, "has_models": "model" in log.table}
            log.note("traces.unmatched_model", WARNING, **figures)
    by_model = match_models(options.model, models)
    return [name or by_model.get(model, "") for name, model in zip(names, models, strict=True)]


# What a log may add about each job: where it ran, for whom, and under what time limit.


def _optional_columns(
    log: Log, times: Times, duration_s: Floats, options: LogOptions
) -> dict[str, Any]:
    """Those of the optional columns of a `Trace` that any job has, by their names.

    Logs use these names for other things too. So one that cannot be read is dropped with a warning,
    unless the user chose it.
    """
    table, labels = log.table, log.table.labels
    texts = {name: list(map(intern, table.text(name))) for name in OPTIONAL_TEXTS if name in table}
    if labels.get("job_name") == labels.get("job_id"):
        texts.pop("job_name", None)

    def unit_s(column: str) -> float | None:
        return column_unit_s(log, options, column) or log.units_s.get(column)

    parsers: dict[str, Callable[[], Floats]] = {
        "nodes": lambda: zero_as_nan(table.counts("nodes", least=0, default=0)),
        "cpus": lambda: _amounts(table, "cpus"),
        "memory_gb": lambda: _amounts(table, "memory_gb"),
        "card_share": lambda: _card_shares(table),
        "gpu_util": lambda: util_shares(table),
        "time_limit": lambda: _time_limits_s(table, unit_s("time_limit"), duration_s),
        "restart_delay": lambda: _restart_delays_s(table, unit_s("restart_delay")),
        "elastic": lambda: table.flags("elastic"),
    }
    # No job starts before it is eligible, nor is eligible before it is submitted.
    eligible_s = np.fmax(np.fmin(times.eligible_s, times.submit_s + times.wait_s), times.submit_s)
    numbers = {"eligible_time": np.where(np.isnan(times.eligible_s), np.nan, eligible_s)}
    for name, parse in parsers.items():
        try:
            if name in table and labels[name] != labels.get("duration"):
                numbers[name] = parse()
        except InputError as error:
            if name in options.column:
                raise
            log.note("traces.unused_column", WARNING, column=labels[name], error=str(error))
    if "card_share" not in numbers and log.card_share is None and "gpu_type" in texts:
        shares = {name: card_share(name) for name in set(texts["gpu_type"])}
        if any(share < 1 for share in shares.values()):
            numbers["card_share"] = np.array([shares[name] for name in texts["gpu_type"]])
    columns: dict[str, Any] = {name: cells for name, cells in texts.items() if any(cells)}
    return columns | {name: one for name, one in numbers.items() if not np.isnan(one).all()}


def _amounts(table: Table, column: str) -> Floats:
    """A column of CPUs or of memory, with NaN for none."""
    amounts = table.non_negative(column, optional=True)
    table.reject(amounts > _MAX_AMOUNT, column, "is more than any cluster has. Correct it.")
    return np.where(amounts > 0, amounts, np.nan)


def _card_shares(table: Table) -> Floats:
    shares = table.non_negative("card_share", optional=True)
    table.reject((shares == 0) | (shares > 1), "card_share", "is no part of a card. Correct it.")
    return shares


def _time_limits_s(table: Table, unit_s: float | None, duration_s: Floats) -> Floats:
    """Each row's time limit, or NaN. If many jobs far overran theirs, the unit must be wrong."""
    cells = ["" if cell.lower() in _NO_TIME_LIMIT else cell for cell in table.text("time_limit")]
    limit_s = table.derived("limit", "time_limit", cells).durations_s("limit", unit_s)
    limit_s[(limit_s == 0) | (limit_s > _MAX_TIME_LIMIT_S)] = np.nan
    overran, has_both = duration_s > 2 * limit_s + _OVERRUN_GRACE_S, ~np.isnan(duration_s + limit_s)
    if overran.sum() > has_both.sum() / 4:
        fix = "If these are not seconds, give --time-unit time_limit=min or h."
        problem = f"is far less than the job ran, as are many others. {fix}"
        table.reject(overran, "time_limit", problem)
    return limit_s


def _restart_delays_s(table: Table, unit_s: float | None) -> Floats:
    delay_s = table.durations_s("restart_delay", unit_s)
    table.reject(delay_s > MAX_TIME_S / 100, "restart_delay", "is decades. Correct it.")
    return delay_s
