"""Reading and checking a job log, so that no bad row reaches a scheduler."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import compress
from pathlib import Path
from shlex import quote

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, NOTICE, WARNING, Diagnostic
from elastic.common.errors import InputError
from elastic.common.files import StrPath, open_text, shown
from elastic.common.tables import Bools, Floats, Ints, Table
from elastic.common.tables.headings import listed
from elastic.traces.clock import looks_like_gaps, read_times
from elastic.traces.details import read_details
from elastic.traces.formats import read_log
from elastic.traces.formats.log import STILL_RUNNING, Log
from elastic.traces.options import SPELLINGS, LogOptions
from elastic.traces.trace import Trace
from elastic.traces.window import window_start_s
from elastic.traces.work import by_model, read_work

_WHOLE_GPU_MILLI = 1000
_MATERIAL_SHARE = 0.05


def read_trace(path: StrPath, options: LogOptions | None = None) -> Trace:
    """A job log in any format that docs/logs.md lists. `-` is standard input."""
    path, options = Path(path), options or LogOptions()
    with open_text(path) as stream:
        log = read_log(shown(path), stream, options)
    return _trace_of(log, options)


def trace_from_columns(**columns: Iterable[object]) -> Trace:
    """A trace from Python values, under the CSV's column names and checks. None is a blank."""
    return _trace_of(Log(Table.from_columns("trace", columns, SPELLINGS)), LogOptions())


def _trace_of(log: Log, options: LogOptions) -> Trace:
    table = _with_submit_times(log.table)
    log.table = table
    _require_facts(table, options)
    times = read_times(log, options)
    work = read_work(log, times, options)
    usable = ~np.any([np.zeros(len(table), bool), *work.left_out.values()], axis=0)
    table.reject(
        usable & np.isnan(times.submit_s),
        "submit_time",
        "is not a time. Fill it in, or delete the row.",
    )
    details = read_details(log, times, work.duration_s, options)
    window_s = None
    if log.is_export:
        window_s = window_start_s(times.submit_s, (times.start_s + work.duration_s)[usable])
    if window_s is not None:
        early_s = times.submit_s[times.submit_s < window_s]
        days = (window_s - early_s.min()) / 86_400
        log.note("traces.export_window", ASSUMPTION, days=days, jobs=len(early_s))
    gpus, batch = _gpus(log, usable), table.counts("batch", default=0)
    if log.card_share is not None:
        _note_partial_gpus(log, log.card_share, np.nan_to_num(work.duration_s) * gpus)
    min_gpus, max_gpus = _range(table, "gpus", gpus)
    min_batch, max_batch = _range(table, "batch", batch)

    job_ids = [cell or str(row) for row, cell in enumerate(table.text("job_id"), 1)]
    if repeats := usable.sum() - len(set(compress(job_ids, usable.tolist()))):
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
        profile=_profiles(table, options, log.diagnostics),
        model=table.text("model"),
        diagnostics=(*table.warnings, *log.diagnostics),
        left_out=work.left_out,
        logged_wait_s=None if np.isnan(times.wait_s).all() else times.wait_s,
        epoch_s=times.epoch_s,
        input_bytes=log.input_bytes,
        shuffle_bytes=log.shuffle_bytes,
        cluster_gpus=log.cluster_gpus,
        window_start_s=window_s,
        gpu_busy_share=log.gpu_busy_share,
        **details,
    )
    if (work.left_out or log.trusts_duration) and not (usable & (gpus > 0)).any():
        raise nothing_to_replay(trace, log.no_gpu_fix)
    return trace


def nothing_to_replay(
    trace: Trace,
    no_gpu_fix: str = Log.no_gpu_fix,
    *,
    skipped: dict[str, int] | None = None,
    fix: str = "",
) -> InputError:
    skipped = skipped or trace.skipped_by_reason()
    fixes = {
        STILL_RUNNING: "To replay unfinished jobs as far as they got, give --include-running.",
        "no GPU": f"No job that ran has a GPU. {no_gpu_fix}",
        "larger than the cluster": "Raise --gpus.",
        "over a limit by itself": "Raise the limits in the --cluster file.",
    }
    if "larger than the cluster" in skipped:
        del fixes["no GPU"]
    counts = ", ".join(f"{why}: {count:,}" for why, count in skipped.items())
    fix = (
        fix or " ".join(fixes[why] for why in fixes if why in skipped) or "Export a longer period."
    )
    return InputError(f"{trace.source}: no job can be replayed ({counts}). {fix}")


def _with_submit_times(table: Table) -> Table:
    """Starts and waits give them, where there is no such column."""
    if "submit_time" in table or "start_time" not in table or "wait_time" not in table:
        return table
    return table.derived("submit_time", "wait_time", [""] * len(table))


def _require_facts(table: Table, options: LogOptions) -> None:
    """One message for all that is missing, with the option that supplies each."""
    missing = {}
    if "submit_time" not in table:
        missing["submit_time"] = _arrivals_option(table)
    has_span = "end_time" in table and ("start_time" in table or "wait_time" in table)
    if not (has_span or options.samples or "duration" in table or "samples" in table):
        missing["duration or samples"] = "--column duration=NAME"
        if "end_time" in table or "start_time" in table:
            other = "start_time" if "end_time" in table else "end_time"
            missing["duration or samples"] += f" or --column {other}=NAME"
        elif "model" in table:
            missing["duration or samples"] += " or, for each model, --samples MODEL=COUNT"
    if "gpus" not in table:
        missing["gpus"] = "--column gpus=NAME"
    if missing:
        raise InputError(
            f"{table.source}: no column {', and no column '.join(missing)}. The header has: "
            f"{listed(table.header)}. Give {', and '.join(missing.values())}."
        )
    if not len(table):
        raise InputError(f"{table.source}: there are no rows of jobs. Add some.")


def _arrivals_option(table: Table) -> str:
    if start := table.labels.get("start_time"):
        return f"--column submit_time={quote(start)}, which takes starts for submissions"
    if gaps := next(filter(looks_like_gaps, table.header), "").strip():
        return f"--gaps {quote(gaps)}, if that is each job's time since the one before"
    return "--column submit_time=NAME (or, for gaps between arrivals, --gaps NAME)"


def _gpus(log: Log, usable: Bools) -> Ints:
    """A share of one GPU is replayed as all of it."""
    table = log.table
    asked = table.numbers("gpus", optional=True)
    table.reject(
        usable & np.isnan(asked), "gpus", "is not a number. Fill it in, or delete the row."
    )
    is_share = (asked > 0) & (asked < 1)
    if is_share.any():
        cells = np.where(is_share, "1", table.columns["gpus"]).tolist()
        table = replace(table, columns=table.columns | {"gpus": cells})
    milli = table.non_negative("gpu_milli", optional=True)
    is_share |= (asked == 1) & (milli > 0) & (milli < _WHOLE_GPU_MILLI)
    if count := int((is_share & usable).sum()):
        log.note("traces.gpu_shares", ASSUMPTION, jobs=count)
    return table.counts("gpus", least=0, default=0)


def _note_partial_gpus(log: Log, card_share: Floats, gpu_s: Floats) -> None:
    """Parts of a card count as whole GPUs. That is a warning if they hold much of the work."""
    sliced, shared = (gpu_s > 0) & (card_share < 1), (gpu_s > 0) & np.isnan(card_share)
    card_hours = gpu_s[sliced] @ card_share[sliced] / 3600
    for code, rows in (("traces.mig_slices", sliced), ("traces.gpu_shards", shared)):
        if held_s := gpu_s[rows].sum():
            severity = WARNING if held_s > _MATERIAL_SHARE * gpu_s.sum() else ASSUMPTION
            log.note(
                code, severity, jobs=rows.sum(), gpu_hours=held_s / 3600, card_hours=card_hours
            )


def _range(table: Table, column: str, asked: Ints) -> tuple[Ints, Ints]:
    least, most = (table.counts(f"{end}_{column}", default=0) for end in ("min", "max"))
    given, capped = asked > 0, most > 0
    table.reject(capped & (least > most), f"min_{column}", f"is above max_{column}. Correct one.")
    table.reject(given & (least > asked), f"min_{column}", f"is above {column}. Correct one.")
    table.reject(capped & (most < asked), f"max_{column}", f"is below {column}. Correct one.")
    return least, most


def _profiles(table: Table, options: LogOptions, diagnostics: list[Diagnostic]) -> list[str]:
    """The profile column, filled in from `--model`."""
    named = table.text("profile")
    if not options.model:
        return named
    models = table.text("model")
    for pattern, profile in options.model.items():
        if not by_model({pattern: profile}, models):
            figures = {"pattern": pattern, "profile": profile, "has_models": "model" in table}
            diagnostics.append(Diagnostic("traces.unmatched_model", WARNING, **figures))
    mapped = by_model(options.model, models)
    return [name or mapped.get(model, "") for name, model in zip(named, models, strict=True)]
