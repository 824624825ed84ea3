"""Parsing what `sinfo`, `sacctmgr` and `scontrol show config` say of a cluster.

Each parser takes the saved `text`, and the name `source` by which its errors call the file.
"""

import re
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from elastic.common.errors import InputError
from elastic.common.tables.headings import plain
from elastic.sites.slurm import tres

SINFO = "sinfo --Node --format '%N %P %G'"
_MAX_NODES = 10**6
_SACCTMGR_SYNONYMS = {
    "parname": "parentname",
    "fairshare": "share",
    "maxtrespu": "maxtresperuser",
    "maxtrespa": "maxtresperaccount",
    "maxjobspu": "maxjobsperuser",
    "maxjobspa": "maxjobsperaccount",
}
_SACCTMGR_NAMES = {"account", "name", "user"}
_SACCTMGR_SETTINGS = {"grptres", "grpjobs", "maxtres", "maxjobs", "priority"}
_SACCTMGR_SETTINGS |= set(_SACCTMGR_SYNONYMS.values())


class GpuNode(NamedTuple):
    """The GPUs of one type on one node, as one of the node's partitions lists them."""

    name: str
    partition: str
    gpu_type: str
    gpus: int


def gpu_nodes(source: str, text: str) -> Iterator[GpuNode]:
    """Parse the output of sinfo. Without a header, its fields are those of the command `SINFO`."""
    positions, count = [0, 1, 2], 0
    for number, line in enumerate(text.splitlines(), 1):
        cells = [cell.strip() for cell in line.split("|" if "|" in line else None)]
        names = list(map(plain, cells))
        if "partition" in names:
            fields = ["nodelist" if "nodelist" in names else "hostnames", "partition", "gres"]
            if not set(fields) <= set(names):
                raise InputError(f"{source}: it lacks NODELIST or GRES. Run `{SINFO}`.")
            positions = list(map(names.index, fields))
        elif len(cells) > max(positions):
            hostlist, partition, gres = (cells[position] for position in positions)
            if gres.count("(") != gres.count(")") or gres.endswith(("+", ":")):
                raise InputError(f"{source}, line {number}: the GRES is cut short. Run `{SINFO}`.")
            by_type = tres.gpus_by_type(re.sub(r"\([^)]*\)|:no_consume", "", gres))
            for host in _expand_hostlist(hostlist) if by_type else ():
                count += 1
                if count > _MAX_NODES:
                    raise InputError(f"{source}: over the limit of {_MAX_NODES:,} nodes.")
                for gpu_type, gpus in by_type.items():
                    yield GpuNode(host, partition.rstrip("*"), gpu_type, gpus)


def _expand_hostlist(hostlist: str) -> Iterator[str]:
    """Yield each name in a hostlist: `gpu[01-02,7],big` has gpu01, gpu02, gpu7 and big."""
    for name in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hostlist):
        parts = re.split(r"\[([^\]]*)\]", name)  # those at odd positions were in brackets
        choices = [_expand_ranges(part) if at % 2 else [part] for at, part in enumerate(parts)]
        yield from map("".join, product(*choices))


def _expand_ranges(ranges: str) -> Iterator[str]:
    for first, last in re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", ranges):
        for number in range(int(first), int(last or first) + 1)[: _MAX_NODES + 1]:
            yield str(number).zfill(len(first))


def sacctmgr_rows(source: str, text: str) -> Iterator[dict[str, str]]:
    """Parse one or more of sacctmgr's tables into rows, keyed by their normalised headings."""
    lines = [line for line in text.splitlines() if line.strip()]
    header, spans = list[str](), list[slice]()
    for line, below in zip(lines, [*lines[1:], ""], strict=True):
        if re.fullmatch(r"[- ]+", line):
            continue
        if re.fullmatch(r"[- ]+", below):  # padded for the screen, with each heading underlined
            spans = [slice(*dashes.span()) for dashes in re.finditer("-+", below)]
        cells = [line[span] for span in spans] if spans and "|" not in line else line.split("|")
        names = [_SACCTMGR_SYNONYMS.get(name, name) for name in map(plain, cells)]
        if _SACCTMGR_NAMES & set(names) and _SACCTMGR_SETTINGS & set(names):
            header = names
        elif header:
            row = dict(zip(header, map(str.strip, cells), strict=False))
            if any(
                row.get(name, "").endswith("+") for name in _SACCTMGR_NAMES | _SACCTMGR_SETTINGS
            ):
                raise InputError(f"{source}: a value is cut short. Run sacctmgr with --parsable2.")
            yield row
    if not header:
        raise InputError(
            f"{source}: there is no header with Account or Name, and a limit such as GrpTRES. "
            "Save `sacctmgr --parsable2 show assoc` or `show qos`, with its header."
        )


def parse_config(source: str, text: str) -> dict[str, str]:
    """Parse Slurm's configuration, by its keys in lower case. Each SchedulerParameter is a key."""
    pairs = re.findall(r"^[ \t]*(\w+)[ \t]*=[ \t]*([^#\r\n]*)", text, re.M)
    config = {key.lower(): value.strip() for key, value in pairs}
    if not any(key.startswith(("scheduler", "priority")) for key in config):
        raise InputError(
            f"{source}: it has no Scheduler or Priority keys. Save `scontrol show config`."
        )
    parameters = config.get("schedulerparameters", "").lower()
    return config | dict(re.findall(r"(\w+)=(-?\w+)", parameters))


def parse_time_s(time: str) -> float | None:
    """The seconds in a time of Slurm's: `m`, `m:s`, `h:m:s`, `d-h`, `d-h:m` or `d-h:m:s`."""
    if not (found := re.fullmatch(r"(?:(\d{1,6})-)?(\d{1,9}(?::\d\d?){0,2})(?: min)?", time)):
        return None
    days, parts = found[1], found[2].split(":")
    units_s = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    rest_s = sum(int(part) * unit_s for part, unit_s in zip(parts, units_s, strict=False))
    return 86_400.0 * int(days or 0) + rest_s
