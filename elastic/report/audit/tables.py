"""The tables of an audit."""

from collections.abc import Iterator

from elastic.audit import Audit, JobGroup, Remedy
from elastic.audit.proposals import named
from elastic.common.phrases import long_time
from elastic.report.audit.wording import CAUSE_NAMES, listed
from elastic.report.effects import GROUPINGS, foremost, later
from elastic.report.grid import Grid
from elastic.report.units import change, figure, percent

_MOST_LIMITS = 5
_LEAST_SHARE = 0.0005


def causes(found: Audit) -> Grid:
    mean_s, rows = (found.logged_wait_s or {}).get("mean", 0), []
    for cause, share in sorted((found.wait_shares or {}).items(), key=lambda one: -one[1]):
        parts = [(CAUSE_NAMES[cause].removeprefix("the "), share)]
        if cause == "limit":
            parts += [(f"  {named(one.limit)}", one.share) for one in found.limits[:_MOST_LIMITS]]
        rows += [
            [name, percent(of), long_time(of * mean_s)] for name, of in parts if of > _LEAST_SHARE
        ]
    return Grid(["cause", "of the wait", "for the\naverage job"], rows, left=1)


def changes(found: Audit, *, with_groups: bool) -> Grid:
    rows = [
        [
            f"{number}. {one.action}",
            foremost(one.winners, 1) * with_groups,
            (foremost(one.losers, 1) or "no group") * with_groups,
            long_time(one.avg_wait_s),
            _change(one),
            later(one.avg_jct_s - found.baseline.avg_jct_s) if found.baseline else "",
            figure(one.monthly_cost) if one.monthly_cost else "none",
        ]
        for number, one in enumerate(listed(found), 1)
    ]
    headers = ["change", "who gains", "who loses", "average\nwait", "against\ntoday"]
    return Grid([*headers, "jobs finish", "new GPUs,\na month"], rows, left=3)


def purchases(found: Audit) -> Grid:
    buys = [one for one in found.changes if one.kind == "gpus"]
    rows = [
        [
            one.action,
            figure(one.monthly_cost),
            long_time(one.avg_wait_s),
            _change(one),
            "" if one.hours_saved_per_1000 is None else f"{one.hours_saved_per_1000:z,.1f}",
            "yes" if one.is_clear else "no",
        ]
        for one in sorted(buys, key=lambda one: -(one.hours_saved_per_1000 or 0))
    ]
    headers = ["purchase", "cost a\nmonth", "average\nwait", "against\ntoday"]
    return Grid(
        [*headers, "job-hours saved\nfor each 1,000\nunits of money", "a clear\ngain"], rows, left=1
    )


def groups(found: Audit, most: int) -> Iterator[Grid]:
    """A table for each kind that has several, and that does not repeat the one before."""
    shown: list[list[list[str]]] = []
    for by, title in GROUPINGS.items():
        own = [one for one in found.groups if one.by == by]
        rows = list(map(_row, own if by == "size" else own[:most]))
        if len(own) < 2 or rows in shown:
            continue
        shown.append(rows)
        if more := len(own) - len(rows):
            title += f" ({len(rows)} of {len(rows) + more:,})"
        waits = ["jobs", "average\nwait", "of all\nwaiting"]
        hours = ["GPU-hours", "failed, timed\nout, cancelled", "held but idle,\nat least"]
        yield Grid([title, "mostly waited", *waits, *hours], rows, left=2)


def _row(group: JobGroup) -> list[str]:
    return [
        group.name or "(none)",
        CAUSE_NAMES.get(group.main_cause or "", ""),
        f"{group.jobs:,}",
        long_time(group.avg_wait_s),
        percent(group.wait_share, 0),
        *map(_hours, (group.gpu_hours, group.unfinished_gpu_hours, group.held_idle_gpu_hours)),
    ]


def _hours(hours: float | None) -> str:
    return "0" if hours == 0 else figure(hours)


def _change(remedy: Remedy) -> str:
    return "" if remedy.gain is None else change(-remedy.gain)
