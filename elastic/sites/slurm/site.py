"""What `sinfo`, `sacctmgr` and `scontrol show config` say of a cluster."""

import re
from collections.abc import Iterator
from itertools import islice, product
from typing import NamedTuple

from elastic.common.errors import InputError
from elastic.common.tables.headings import plain
from elastic.sites.slurm import tres

SINFO = "sinfo --Node --format '%N %P %G'"
_MOST_NODES = 10**6
_SINFO_FIELDS = (("nodelist", "hostnames"), ("partition",), ("gres",))
_SYNONYMS = {
    "parname": "parentname",
    "fairshare": "share",
    **{
        f"max{what}p{who[0]}": f"max{what}per{who}"
        for what in ("tres", "jobs")
        for who in ("user", "account")
    },
}
_MANAGER_FIELDS = {"grptres", "grpjobs", "maxtres", "maxjobs", "share", "priority"}
_MANAGER_FIELDS |= set(_SYNONYMS.values())


class GpuNode(NamedTuple):
    name: str
    partition: str
    gpu_type: str
    gpus: int


def gpu_nodes(source: str, text: str) -> Iterator[GpuNode]:
    """One for each node, partition and type. Without a header, the fields are those of `SINFO`."""
    places, count = [0, 1, 2], 0
    for number, line in enumerate(text.splitlines(), 1):
        cells = [cell.strip() for cell in (line.split("|") if "|" in line else line.split())]
        if "partition" in (names := list(map(plain, cells))):
            places = [
                next((names.index(n) for n in one if n in names), -1) for one in _SINFO_FIELDS
            ]
            if -1 in places:
                raise InputError(f"{source}: it lacks NODELIST or GRES. Run `{SINFO}`.")
        elif len(cells) > max(places):
            hosts, partition, gres = (cells[at] for at in places)
            if gres.count("(") != gres.count(")") or gres.endswith(("+", ":")):
                raise InputError(f"{source}, line {number}: the GRES is cut short. Run `{SINFO}`.")
            by_type = tres.gpus_by_type(re.sub(r"\([^)]*\)|:no_consume", "", gres))
            for host in _hosts(hosts) if by_type else ():
                if (count := count + 1) > _MOST_NODES:
                    raise InputError(f"{source}: over the limit of {_MOST_NODES:,} nodes.")
                for gpu_type, gpus in by_type.items():
                    yield GpuNode(host, partition.rstrip("*"), gpu_type, gpus)


def _hosts(hostlist: str) -> Iterator[str]:
    """`gpu[01-02,7],big` is four."""
    for name in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hostlist):
        parts = re.split(r"\[([^\]]*)\]", name)
        choices = [list(_numbers(part)) if at % 2 else [part] for at, part in enumerate(parts)]
        yield from map("".join, product(*choices))


def _numbers(ranges: str) -> Iterator[str]:
    for first, last in re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", ranges):
        numbers = islice(range(int(first), int(last or first) + 1), _MOST_NODES + 1)
        yield from (str(number).zfill(len(first)) for number in numbers)


def manager_rows(source: str, text: str) -> Iterator[dict[str, str]]:
    """The rows of one or more of sacctmgr's tables, by the plain names of their fields."""
    lines = [line for line in text.splitlines() if line.strip()]
    header, spans = list[str](), list[slice]()
    for line, below in zip(lines, [*lines[1:], ""], strict=True):
        if re.fullmatch(r"[- ]+", line):
            continue
        if re.fullmatch(r"[- ]+", below):  # padded for the screen
            spans = [slice(*dashes.span()) for dashes in re.finditer("-+", below)]
        cells = [line[span] for span in spans] if spans and "|" not in line else line.split("|")
        names = [_SYNONYMS.get(name := plain(cell), name) for cell in cells]
        if {"account", "name", "user"} & set(names) and _MANAGER_FIELDS & set(names):
            header = names
        elif header:
            row = dict(zip(header, map(str.strip, cells), strict=False))
            if any(
                row.get(name, "").endswith("+")
                for name in (*_MANAGER_FIELDS, "account", "user", "name")
            ):
                raise InputError(f"{source}: a value is cut short. Run sacctmgr with --parsable2.")
            yield row
    if not header:
        raise InputError(
            f"{source}: there is no header with Account or Name, and a limit such as GrpTRES. "
            "Save `sacctmgr --parsable2 show assoc` or `show qos`, with its header."
        )


def config_in(source: str, text: str) -> dict[str, str]:
    """By the key in lower case, with each of the SchedulerParameters as a key too."""
    pairs = re.findall(r"^[ \t]*(\w+)[ \t]*=[ \t]*([^#\r\n]*)", text, re.M)
    config = {key.lower(): value.strip() for key, value in pairs}
    if not any(key.startswith(("scheduler", "priority")) for key in config):
        raise InputError(
            f"{source}: it has no Scheduler or Priority keys. Save `scontrol show config`."
        )
    return config | dict(
        re.findall(r"(\w+)=(-?\w+)", config.get("schedulerparameters", "").lower())
    )


def seconds_in(time: str) -> float | None:
    """Slurm's times: minutes, `m:s`, `h:m:s`, or days and then `-h`, `-h:m` or `-h:m:s`."""
    if not (found := re.fullmatch(r"(?:(\d{1,6})-)?(\d{1,9}(?::\d\d?){0,2})(?: min)?", time)):
        return None
    parts = list(map(int, found[2].split(":")))
    units_s = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return 86_400.0 * int(found[1] or 0) + sum(n * s for n, s in zip(parts, units_s, strict=False))
