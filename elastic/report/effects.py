"""Who wins and who loses by a change, in words."""

from collections.abc import Iterable

from elastic.common.phrases import counted, long_time
from elastic.compare.what_if import JITTER, GroupEffect

GROUPINGS = {
    "account": "account",
    "user": "user",
    "partition": "partition",
    "gpu_type": "GPU type",
    "qos": "QOS",
    "size": "GPUs a job",
}


def group_name(by: str, name: str) -> str:
    if by == "size":
        return f"jobs of {name} GPU{'s' * (name != '1')}"
    return f"{GROUPINGS[by]} {name}" if name else f"jobs with no {GROUPINGS[by]}"


def about_scatter(scatter_s: float) -> str:
    return (
        f"Chance alone moves the average wait by up to about {long_time(scatter_s)}, as found by "
        f"changing each run time by up to {JITTER:.0%}."
    )


def later(change_s: float) -> str:
    if abs(change_s) < 0.5:
        return "no change"
    return f"{long_time(abs(change_s))} {'later' if change_s > 0 else 'sooner'}"


def foremost(effects: Iterable[GroupEffect], most: int = 2) -> str:
    """The first few of one kind, since the kinds overlap: accounts, if any are among them."""
    if not (effects := list(effects)):
        return ""
    order = ["account", "partition", "user", *GROUPINGS]
    by = min((one.by for one in effects), key=order.index)
    own = [one for one in effects if one.by == by][:most]
    return ", ".join(
        f"{group_name(by, one.name)} ({counted(one.jobs, 'job')}, {later(one.jct_change_s)})"
        for one in own
    )
