"""Masking users' names in the result that a page shows, since the page may be sent on."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

from elastic.audit import Audit, JobGroup, Remedy
from elastic.audit.proposals import CHECK_INFERRED, owner_of
from elastic.clusters.privacy import Aliases
from elastic.common.diagnostics import DOUBT
from elastic.compare import ClusterComparison, Comparison
from elastic.compare.what_if import GroupEffect
from elastic.sched import Outcome

_Result = TypeVar("_Result", bound=Audit | Comparison | ClusterComparison | Outcome)
_Group = TypeVar("_Group", JobGroup, GroupEffect)
_LINE_WITHHELD = "Its line for Slurm names a user, so it is only in the terminal's output."


def masked(found: _Result, command: str | None) -> tuple[_Result, str | None]:
    """A result and its command line, with an alias for each user's name that a page would show."""
    if (aliases := found.aliases) is None:
        return found, command
    result: Any = found
    if isinstance(found, Audit):
        result = _masked_audit(found)
    elif isinstance(found, ClusterComparison):
        result = _masked_clusters(found)
    if not isinstance(found, Outcome):  # which does not record its log's path
        result = replace(result, source=aliases.in_paths(result.source))
    notes = aliases.in_diagnostics(result.diagnostics)
    return replace(result, diagnostics=notes), command and aliases.in_paths(command)


def _masked_clusters(found: ClusterComparison) -> ClusterComparison:
    """A comparison of clusters, with aliases in their files' names and in their groups."""
    aliases = found.aliases
    today, *proposals = (
        replace(one, name=aliases.in_paths(one.name), groups=_renamed(one.groups, aliases))
        for one in (found.today, *found.proposals)
    )
    return replace(found, today=today, proposals=proposals)


def _masked_audit(found: Audit) -> Audit:
    """An audit with aliases in the parts that only an audit has."""
    aliases, recommended, waste = found.aliases, found.recommended(), found.waste
    cluster = found.cluster
    if cluster:
        pools = [pool | {"name": aliases.in_text(pool["name"])} for pool in cluster["pools"]]
        cluster = cluster | {"pools": pools}

    def mask_limits(text: str) -> str:
        for limit in aliases.limits:  # a failed replay's doubt may quote one
            text = text.replace(str(limit), str(aliases.of_limit(limit)))
        return text

    notes = [d.with_text(mask_limits) if d.severity is DOUBT else d for d in found.diagnostics]
    return replace(
        found,
        groups=_renamed(found.groups, aliases),
        limits=[replace(one, limit=aliases.of_limit(one.limit)) for one in found.limits],
        changes=[_masked_remedy(one, aliases, one in recommended) for one in found.changes],
        retirements=[replace(one, pool=aliases.in_text(one.pool)) for one in found.retirements],
        waste=replace(waste, pools=[replace(p, name=aliases.in_text(p.name)) for p in waste.pools]),
        cluster=cluster,
        diagnostics=notes,
    )


def _masked_remedy(remedy: Remedy, aliases: Aliases, is_recommended: bool) -> Remedy:
    """A change with aliases in its words, and without a line for Slurm that would need one."""
    limit = remedy.limit and aliases.of_limit(remedy.limit)
    action, subject, caveat, setting = remedy.action, remedy.subject, remedy.caveat, remedy.setting
    if limit:
        action, subject = action.replace(str(remedy.limit), str(limit)), owner_of(limit)
    # A line with an alias in it would be copied, and would change nothing or the wrong thing.
    if setting and (limit != remedy.limit or aliases.in_text(setting) != setting):
        setting = None
        if limit and caveat != CHECK_INFERRED:
            caveat = None  # it is about that line
        if is_recommended:
            caveat = f"{caveat or ''} {_LINE_WITHHELD}".strip()
    return replace(
        remedy,
        subject=aliases.in_text(subject),
        action=aliases.in_text(action),
        limit=limit,
        setting=setting,
        caveat=caveat and aliases.in_text(caveat),
        winners=tuple(_renamed(remedy.winners, aliases)),
        losers=tuple(_renamed(remedy.losers, aliases)),
    )


def _renamed(groups: Iterable[_Group], aliases: Aliases) -> list[_Group]:
    return [replace(one, name=aliases.of(one.by, one.name)) for one in groups]
