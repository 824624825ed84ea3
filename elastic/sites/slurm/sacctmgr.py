"""Parsing sacctmgr's tables of associations, QOSs, events and reservations."""

import csv
import re
from collections.abc import Iterator
from itertools import pairwise

from elastic.common.errors import InputError
from elastic.common.tables.headings import plain
from elastic.sites.slurm.site import Row, count_in

TRES_FIELDS = ("GrpTRES", "MaxTRES", "MaxTRESPerUser", "MaxTRESPerAccount")
"""The limits that are lists of resources, as in `cpu=8,gres/gpu=4`."""
_TRES_COUNT = re.compile(r"[^\s=]+=-?\d[\d.]*[a-z]*", re.I)
_UNDERLINE = re.compile(r" *-[- ]*")
_SYNONYMS = {
    "parname": "parentname",
    "fairshare": "share",
    "timestart": "start",
    "timeend": "end",
    "nodename": "nodes",
    "nodenames": "nodes",
    "nodelist": "nodes",
    "maxtrespu": "maxtresperuser",
    "maxtrespa": "maxtresperaccount",
    "maxjobspu": "maxjobsperuser",
    "maxjobspa": "maxjobsperaccount",
}
_NAMES = {"account", "name", "user", "nodes"}
_SETTINGS = {"grptres", "grpjobs", "maxtres", "maxjobs", "priority", "preempt"}
_SETTINGS |= set(_SYNONYMS.values()) - _NAMES
_JOB_COUNTS = ("grpjobs", "maxjobs", "maxjobsperuser", "maxjobsperaccount")
_CASELESS = ("account", "parentname", "name", "preempt", "share")


def sacctmgr_rows(source: str, text: str) -> Iterator[Row]:
    """Parse one or more of sacctmgr's tables into rows, keyed by their normalised headings."""
    header, roots = list[str](), 0
    for cells in _cells_by_line(_with_bars(source, text)):
        names = [_SYNONYMS.get(name, name) for name in map(plain, cells)]
        if _NAMES & set(names) and _SETTINGS & set(names):
            header, roots = names, 0
        elif header:
            row = _checked_row(source, header, cells)
            if row.get("account") == "root" and row.get("user") == "" and "cluster" not in row:
                roots += 1
            if roots > 1:
                raise InputError(
                    f"{source}: it has the associations of several clusters, and does not say "
                    "whose each is. Add Cluster to its format, or give sacctmgr cluster=NAME."
                )
            yield row
    if not header:
        raise InputError(
            f"{source}: there is no header with Account or Name, and a limit such as GrpTRES. "
            "Save `sacctmgr --parsable2 show assoc`, `qos`, `event` or `reservation`, "
            "with its header."
        )


def _with_bars(source: str, text: str) -> str:
    """sacctmgr's text as it was printed, if a spreadsheet has saved it with another separator."""
    if "|" in text or any(map(_UNDERLINE.fullmatch, text.splitlines())):
        return text
    separator = next((one for one in "\t;" if one in text), ",")
    try:
        return "\n".join(map("|".join, csv.reader(text.splitlines(), delimiter=separator)))
    except csv.Error as error:
        raise InputError(f"{source}: {error}. Save `sacctmgr --parsable2` as it is.") from None


def _cells_by_line(text: str) -> Iterator[list[str]]:
    """The cells of each line of a table, which is either split by bars or padded for the screen."""
    # A spreadsheet may have quoted the cells, or added empty rows.
    lines = [line for line in text.replace('"', "").splitlines() if line.strip("| \t")]
    spans = list[slice]()
    for line, below in pairwise([*lines, ""]):
        if _UNDERLINE.fullmatch(line):
            continue
        if _UNDERLINE.fullmatch(below):
            spans = [slice(*dashes.span()) for dashes in re.finditer("-+", below)]
        if "|" in line or not spans:
            yield line.split("|")
        # Text that runs across the gaps between columns is a title or a prompt.
        elif not any(line[span.stop : span.stop + 1].strip() for span in spans[:-1]):
            yield [line[span] for span in spans]


def _checked_row(source: str, header: list[str], cells: list[str]) -> Row:
    """One line's cells under their headings. A value that would lose a limit is refused."""
    row = dict(zip(header, map(str.strip, cells), strict=False))
    if any(row.get(name, "").endswith("+") for name in _NAMES | _SETTINGS):
        raise InputError(f"{source}: a value is cut short. Run sacctmgr with --parsable2.")
    if "start" in row:  # an event or a reservation
        return row
    for name in _JOB_COUNTS:
        if row.get(name, "") not in ("", "-1") and count_in(row, name) is None:
            raise InputError(
                f"{source}: {row[name]!r} is no number of jobs. Give a whole number, or nothing."
            )
    for name in map(str.lower, TRES_FIELDS):
        parts = [part.strip() for part in row.get(name, "").split(",")]
        if not all(_TRES_COUNT.fullmatch(part) for part in parts if part):
            raise InputError(f"{source}: {row[name]!r} is no list of TRES, as in cpu=8,gres/gpu=4.")
    # Slurm ignores the case of accounts and QOSs, so rows must find each other without it.
    return row | {name: row[name].lower() for name in _CASELESS if name in row}
