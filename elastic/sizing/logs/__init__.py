"""Usage logs, one reader a file. The content says which it is, never the file's name."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import TextIO
from unicodedata import normalize

import numpy as np

from elastic.common.diagnostics import NOTICE, WARNING, Diagnostic, sentences
from elastic.common.errors import InputError
from elastic.common.files import StrPath, is_json, open_text, parse_json, peek, shown
from elastic.common.phrases import first_few
from elastic.common.tables import Table
from elastic.common.tables.headings import plain as plain_name
from elastic.common.tables.layout import find_layout, read_rows, refuse_headless
from elastic.sites import pbs as pbs_records
from elastic.sites.slurm import sacct, sacct_json
from elastic.sizing.checks import checked
from elastic.sizing.diagnostics import about_some_tasks
from elastic.sizing.logs import nextflow, pbs, plain, slurm, snakemake
from elastic.sizing.usage import KILLS, POOLED, Ending, Usage, joined
from elastic.traces.formats.log import one_reason_each
from elastic.traces.formats.unsupported import refuse_other_schedulers

MAX_FILES = 200_000
_BENCHMARK = re.compile(rb"max.?rss", re.I)


def read_usage(
    *paths: StrPath,
    column: Mapping[str, str] | None = None,
    columns: Sequence[str] | None = None,
    category_pattern: str | None = None,
    kill_codes: Collection[int] = (),
) -> Usage:
    """The tasks of these logs, or folders of Snakemake's benchmarks. Give the oldest first.

    `column` maps our name for a column to the log's, and `columns` names the fields of a log with
    no header. With a `category_pattern`, a category is what that regular expression's group, or
    else the whole of it, finds in the task's own category or its benchmark's path. `kill_codes`
    are exit codes that mean a kill for memory on your cluster, beside 137.
    """
    if not paths:
        raise InputError("Name at least one log.")
    pattern = None if category_pattern is None else _compiled(category_pattern)
    reader = _Reader(column or {}, columns, kill_codes, keep_paths=pattern is not None)
    given = list(dict.fromkeys(map(Path, paths)))
    parts = [reader.folder(p) if p.is_dir() else reader.file(p, PurePath(p.name)) for p in given]
    usage = _usable(joined(first_few([shown(path) for path in given], 2), parts))
    return _named(_regrouped(usage, pattern) if pattern else usage)


def usage_from_columns(**columns: Iterable[object]) -> Usage:
    """Tasks from Python values, under the CSV's column names and checks. None is a blank."""
    return _named(_usable(plain.usage_in(Table.from_columns("log", columns, plain.SPELLINGS))))


@dataclass(frozen=True)
class _Reader:
    column: Mapping[str, str]
    columns: Sequence[str] | None
    kill_codes: Collection[int]
    keep_paths: bool

    def folder(self, root: Path) -> Usage:
        files: list[Path] = []
        for folder, below, names in os.walk(root):
            below[:] = [name for name in below if not name.startswith(".")]
            files += [Path(folder, name) for name in names if not name.startswith(".")]
            if len(files) > MAX_FILES:
                raise InputError(
                    f"{root}: over the limit of {MAX_FILES:,} files. Name a folder that holds "
                    "only benchmarks."
                )
        others = sorted(path for path in files if not _may_be_benchmark(path))
        benchmarks = sorted(set(files) - set(others))
        if not benchmarks:
            raise InputError(
                f"{root}: no file here is a Snakemake benchmark, with the fields s and max_rss. "
                "For other logs, name the files."
            )
        usage = joined(str(root), [self.file(path, path.relative_to(root)) for path in benchmarks])
        if not others:
            return usage
        names = [str(path.relative_to(root)) for path in others]
        notice = Diagnostic("sizing.passed_over", NOTICE, count=len(names), files=names)
        return usage.with_diagnostics(notice)

    def file(self, path: Path, name: PurePath) -> Usage:
        source = shown(path)
        with open_text(path) as stream:
            top = peek(stream)
            if not self.columns:
                refuse_other_schedulers(source, top, "category, memory and wall_time")
            if pbs_records.recognises(top):
                return pbs.read(source, stream, self.column, self.kill_codes)
            if is_json(top):
                return self._json(source, top, stream, name)
            sacct.refuse_fixed_width(source, top)
            found = find_layout(source, stream, self._known, self.columns)
            if snakemake.recognises(found.header):
                table = read_rows(source, stream, found, snakemake.headings(self.column))
                return snakemake.usage_in(table, name, keep_path=self.keep_paths)
            if nextflow.recognises(found.header):
                headings = nextflow.headings(self.column)
                return nextflow.usage_in(
                    read_rows(source, stream, found, headings), self.kill_codes
                )
            if slurm.recognises(found.header):
                headings = slurm.headings(self.column, found.header)
                rows = sacct.read_rows(source, stream, found, headings)
                return slurm.usage_in(rows, self.kill_codes)
            headings = plain.headings(self.column)
            if len(headings.locate(source, found.header)) < 2 and not self.columns:
                refuse_headless(source, stream)
            table = read_rows(source, stream, found, headings)
            return plain.usage_in(table, self.column, self.kill_codes)

    def _json(self, source: str, top: str, stream: TextIO, name: PurePath) -> Usage:
        if '"max_rss"' in top:
            table = snakemake.json_rows(source, stream.read(), snakemake.headings(self.column))
            return snakemake.usage_in(table, name, keep_path=self.keep_paths)
        content = parse_json(source, stream.read())
        if not sacct_json.recognises(content):
            raise InputError(
                f"{source}: this JSON is neither from `sacct --json` nor a Snakemake benchmark. "
                "Save it as CSV, with at least category, memory and wall_time."
            )
        headings = slurm.headings(self.column)
        rows = sacct_json.read_rows(source, content, headings, steps=True)
        return slurm.usage_in(rows, self.kill_codes)

    @cached_property
    def _known(self) -> set[str]:
        formats = (plain.headings, nextflow.headings, slurm.headings, snakemake.headings)
        return {name for headings in formats for name in headings({}).known()} | {
            *map(plain_name, self.column.values())
        }


def _may_be_benchmark(path: Path) -> bool:
    """By its first bytes, since such a folder may hold large results too."""
    if not path.is_file():
        return False
    try:
        with path.open("rb") as stream:
            return bool(_BENCHMARK.search(stream.read(2**14).replace(b"\0", b"")))
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Move it away.") from None


def _usable(usage: Usage) -> Usage:
    last = {key: row for row, key in enumerate(usage.identity)}
    reasons = {
        "pending, running or never started": usage.ending == Ending.UNFINISHED,
        "no duration": np.isnan(usage.time_s) & ~np.isin(usage.ending, [*KILLS.values()]),
        "listed twice": np.array(
            [bool(key) and last[key] != row for row, key in enumerate(usage.identity)], bool
        ),
    }
    left_out, kept = one_reason_each(reasons.items(), len(usage))
    skipped = [
        about_some_tasks("sizing.skipped", rows.sum(), usage, reason=why)
        for why, rows in left_out.items()
    ]
    if not kept.any():
        raise InputError(" ".join([f"{usage.source}: no task has ended.", *sentences(skipped)]))
    return checked(usage.take(np.flatnonzero(kept)).with_diagnostics(*skipped))


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise InputError(
            f"--category-pattern {pattern} is not a regular expression ({error}). Write it as "
            "'^[a-z]+'."
        ) from None


def _regrouped(usage: Usage, pattern: re.Pattern[str]) -> Usage:
    found = {name: pattern.search(name) for name in dict.fromkeys(usage.category)}
    groups = {name: match[match.lastindex or 0] for name, match in found.items() if match}
    unmatched = [name for name in found if not groups.get(name)]
    if len(unmatched) == len(found):
        raise InputError(
            f"--category-pattern {pattern.pattern} matches nothing in {usage.source}, where the "
            f"names are {first_few(unmatched, 3) or 'empty'}. Change it."
        )
    if unmatched:
        usage = usage.with_diagnostics(
            Diagnostic("sizing.unmatched_pattern", WARNING, names=unmatched)
        )
    return replace(usage, category=[groups.get(name) or name for name in usage.category])


def _named(usage: Usage) -> Usage:
    """No task's own category may pass for the pool, or for having none."""
    if not any(usage.category):
        return usage
    others = {"": "(unnamed)", POOLED: f'"{POOLED}"'}
    spellings: dict[str, list[str]] = {}
    for name in dict.fromkeys(usage.category):
        spellings.setdefault(normalize("NFKC", name).casefold(), []).append(name)
    if alike := [" and ".join(names) for names in spellings.values() if names[1:]]:
        usage = usage.with_diagnostics(Diagnostic("sizing.spelled_alike", NOTICE, names=alike))
    return replace(usage, category=[others.get(name, name) for name in usage.category])
