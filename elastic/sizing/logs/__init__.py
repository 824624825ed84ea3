"""Reading usage logs, with a module for each format. A file's content says which format it is."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from unicodedata import normalize

import numpy as np

from elastic.common.diagnostics import NOTICE, WARNING, Diagnostic, sentences
from elastic.common.errors import InputError
from elastic.common.files import StrPath, is_json, open_text, parse_json, peek, shown
from elastic.common.formatting import first_few
from elastic.common.tables import Table
from elastic.common.tables.headings import plain
from elastic.common.tables.layout import find_layout, read_rows, refuse_missing_header
from elastic.sites import pbs as pbs_records
from elastic.sites.slurm import sacct, sacct_json
from elastic.sizing.diagnostics import about_some_tasks
from elastic.sizing.logs import csv_log, nextflow, pbs, slurm, snakemake
from elastic.sizing.logs.common import check_readings
from elastic.sizing.usage import KILLED_FOR, POOLED, Ending, Usage, concatenate
from elastic.traces.formats.log import refuse_other_schedulers, split_by_first_reason

MAX_FILES = 200_000
_BENCHMARK_FIELD = re.compile(rb"max.?rss", re.I)


def read_usage(
    *paths: StrPath,
    column: Mapping[str, str] | None = None,
    columns: Sequence[str] | None = None,
    category_pattern: str | None = None,
    kill_codes: Collection[int] = (),
) -> Usage:
    """Read what past tasks used, from CSV files or the logs of Nextflow, Slurm, PBS or Snakemake.

    Args:
        paths: Logs, or folders of Snakemake's benchmarks, with the oldest first.
        column: Maps our name for a column to the log's, as `{"category": "User"}`.
        columns: The names of the fields of a log that has no header, in order.
        category_pattern: A regular expression that regroups the tasks. A category is what its
            group, or else the whole of it, finds in a task's own category or benchmark's path.
        kill_codes: Exit codes that mean a kill for memory on your cluster, beside 137.

    Returns:
        The tasks that have ended, for `size`. Its `warnings` count those that were skipped.

    Raises:
        InputError: A log cannot be read, no task has ended, or the pattern matches nothing.
    """
    if not paths:
        raise InputError("Name at least one log.")
    pattern = None if category_pattern is None else _compile_pattern(category_pattern)
    reader = _Reader(column or {}, columns, kill_codes, path_as_category=pattern is not None)
    given = list(dict.fromkeys(map(Path, paths)))
    logs = [reader.read_folder(path) if path.is_dir() else reader.read_file(path) for path in given]
    usage = _keep_usable(concatenate(first_few([shown(path) for path in given], 2), logs))
    return _check_names(_regroup(usage, pattern) if pattern else usage)


def usage_from_columns(**columns: Iterable[object]) -> Usage:
    """Make a `Usage` from Python values, with the same checks as for a CSV.

    Args:
        columns: A value for each task, under the CSV's column names, as `memory=[100, 250]`.
            `wall_time` and one resource are required. None is an empty cell.

    Returns:
        The tasks that have ended, for `size`.

    Raises:
        InputError: A column is unknown, missing or of another length, or a value is wrong.
    """
    table = Table.from_columns("log", columns, csv_log.SPELLINGS)
    return _check_names(_keep_usable(csv_log.to_usage(table)))


@dataclass(frozen=True)
class _Reader:
    """Finds each file's format, and reads it with the options of `read_usage`."""

    column: Mapping[str, str]
    columns: Sequence[str] | None
    kill_codes: Collection[int]
    path_as_category: bool

    def read_folder(self, root: Path) -> Usage:
        """Read every Snakemake benchmark under a folder, leaving out hidden files and folders."""
        files: list[Path] = []
        for folder, subfolders, names in os.walk(root):
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            files += [Path(folder, name) for name in names if not name.startswith(".")]
            if len(files) > MAX_FILES:
                raise InputError(
                    f"{root}: over the limit of {MAX_FILES:,} files. Name a folder that holds "
                    "only benchmarks."
                )
        benchmarks = sorted(filter(_may_be_benchmark, files))
        if not benchmarks:
            raise InputError(
                f"{root}: no file here is a Snakemake benchmark, with the fields s and max_rss. "
                "For other logs, name the files."
            )
        usage = concatenate(str(root), [self.read_file(path, root) for path in benchmarks])
        if others := [str(path.relative_to(root)) for path in sorted({*files} - {*benchmarks})]:
            notice = Diagnostic("sizing.passed_over", NOTICE, count=len(others), files=others)
            return usage.with_diagnostics(notice)
        return usage

    def read_file(self, path: Path, root: Path | None = None) -> Usage:
        """Read one log. `root` is the folder of benchmarks in which it was found, if any."""
        source, relative_path = shown(path), path.relative_to(root or path.parent)
        with open_text(path) as stream:
            top = peek(stream)
            if not self.columns:
                refuse_other_schedulers(source, top, "category, memory and wall_time")
            if pbs_records.recognises(top):
                table = pbs_records.read_rows(source, stream, pbs.headings(self.column))
                return pbs.to_usage(table, self.kill_codes)
            if is_json(top) and '"max_rss"' in top:
                table = snakemake.read_json_lines(source, stream.read(), self.column)
                return snakemake.to_usage(table, relative_path, self.path_as_category)
            if is_json(top):
                return self._read_sacct_json(source, stream.read())

            sacct.refuse_other_forms(source, top)
            layout = find_layout(source, stream, self._known_headings, self.columns)
            if snakemake.recognises(layout.header):
                table = read_rows(source, stream, layout, snakemake.headings(self.column))
                return snakemake.to_usage(table, relative_path, self.path_as_category)
            if nextflow.recognises(layout.header):
                table = read_rows(source, stream, layout, nextflow.headings(self.column))
                return nextflow.to_usage(table, self.kill_codes)
            if slurm.recognises(layout.header):
                headings = slurm.headings(self.column, layout.header)
                table = sacct.read_rows(source, stream, layout, headings)
                return slurm.to_usage(table, self.kill_codes)
            headings = csv_log.headings(self.column)
            if len(headings.locate(source, layout.header)) < 2 and not self.columns:
                refuse_missing_header(source, stream)
            table = read_rows(source, stream, layout, headings)
            return csv_log.to_usage(table, self.column, self.kill_codes)

    def _read_sacct_json(self, source: str, text: str) -> Usage:
        content = parse_json(source, text)
        if not sacct_json.recognises(content):
            raise InputError(
                f"{source}: this JSON is neither from `sacct --json` nor a Snakemake benchmark. "
                "Save it as CSV, with at least category, memory and wall_time."
            )
        table = sacct_json.read_rows(source, content, slurm.headings(self.column), steps=True)
        return slurm.to_usage(table, self.kill_codes)

    @cached_property
    def _known_headings(self) -> set[str]:
        """The column names of every format, by which a file's header line is found."""
        known = set(map(plain, self.column.values()))
        for headings in (csv_log.headings, nextflow.headings, slurm.headings, snakemake.headings):
            known |= headings({}).known()
        return known


def _may_be_benchmark(path: Path) -> bool:
    """Judge a file by its first bytes, since a folder of benchmarks may hold large results too."""
    if not path.is_file():
        return False
    try:
        with path.open("rb") as stream:
            return bool(_BENCHMARK_FIELD.search(stream.read(2**14).replace(b"\0", b"")))
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Move it away.") from None


def _keep_usable(usage: Usage) -> Usage:
    """Skip the tasks that tell nothing, with a warning for each reason, and check the rest."""
    last_row = {key: row for row, key in enumerate(usage.task_key)}
    is_repeated = [key != "" and last_row[key] != row for row, key in enumerate(usage.task_key)]
    reasons = {
        "pending, running or never started": usage.ending == Ending.UNFINISHED,
        "no duration": np.isnan(usage.time_s) & ~np.isin(usage.ending, list(KILLED_FOR.values())),
        "listed twice": np.array(is_repeated, bool),
    }
    skipped, is_kept = split_by_first_reason(reasons.items(), len(usage))
    notes = [about_some_tasks("sizing.skipped", rows, reason=why) for why, rows in skipped.items()]
    if not is_kept.any():
        raise InputError(" ".join([f"{usage.source}: no task has ended.", *sentences(notes)]))
    return check_readings(usage.take(np.flatnonzero(is_kept)).with_diagnostics(*notes))


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise InputError(
            f"--category-pattern {pattern} is not a regular expression ({error}). Write it as "
            "'^[a-z]+'."
        ) from None


def _regroup(usage: Usage, pattern: re.Pattern[str]) -> Usage:
    """Rename each category to what the pattern finds in it. One with no match keeps its name."""
    matches = {name: pattern.search(name) for name in dict.fromkeys(usage.category)}
    renamed = {name: match[match.lastindex or 0] for name, match in matches.items() if match}
    unmatched = [name for name in matches if not renamed.get(name)]
    if len(unmatched) == len(matches):
        raise InputError(
            f"--category-pattern {pattern.pattern} matches nothing in {usage.source}, where the "
            f"names are {first_few(unmatched, 3) or 'empty'}. Change it."
        )
    if unmatched:
        warning = Diagnostic("sizing.unmatched_pattern", WARNING, names=unmatched)
        usage = usage.with_diagnostics(warning)
    return replace(usage, category=[renamed.get(name) or name for name in usage.category])


def _check_names(usage: Usage) -> Usage:
    """Note categories that are spelled almost alike, and rename any that is empty or `(all)`."""
    if not any(usage.category):
        return usage
    spellings: dict[str, list[str]] = {}
    for name in dict.fromkeys(usage.category):
        spellings.setdefault(normalize("NFKC", name).casefold(), []).append(name)
    if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        usage = usage.with_diagnostics(Diagnostic("sizing.spelled_alike", NOTICE, names=alike))
    renamed = {"": "(unnamed)", POOLED: f'"{POOLED}"'}
    return replace(usage, category=[renamed.get(name, name) for name in usage.category])
