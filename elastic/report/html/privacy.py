"""Masking users' names in the result that a page shows, since the page may be sent on."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from elastic.audit import Audit, JobGroup, Remedy
from elastic.audit.findings import GroupShift, Stranding
from elastic.audit.proposals import CHECK_INFERRED, owner_of
from elastic.audit.ranking import ONE_USER_GAINS
from elastic.clusters.privacy import Aliases
from elastic.common.diagnostics import DOUBT
from elastic.compare import ClusterComparison, Comparison
from elastic.compare.what_if import GroupEffect
from elastic.sched import Outcome

_Result = TypeVar("_Result", bound=Audit | Comparison | ClusterComparison | Outcome)
_Group = TypeVar("_Group", JobGroup, GroupEffect, GroupShift, Stranding)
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
    elif isinstance(found, Comparison):
        result = replace(found, elastic_accounts=list(map(aliases.in_text, found.elastic_accounts)))
    if not isinstance(found, Outcome):  # which does not record its log's path
        result = replace(result, source=aliases.in_paths(result.source))
    notes = aliases.in_diagnostics(result.diagnostics)
    return replace(result, diagnostics=notes), command and aliases.in_paths(command)


def _masked_clusters(found: ClusterComparison) -> ClusterComparison:
    """A comparison of clusters, with aliases in their files' names and in their groups."""
    aliases = found.aliases
    today, *proposals = (
        replace(
            one,
            name=aliases.in_paths(one.name),
            groups=_renamed(one.groups, aliases),
            differences=[aliases.in_text(_with_masked_limits(d, aliases)) for d in one.differences],
        )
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

    previous, growth = found.previous, found.growth
    if previous:
        previous = replace(previous, shifts=_renamed(previous.shifts, aliases))
    if growth and (purchase := growth.purchase):
        by_pool = {aliases.in_text(pool): gpus for pool, gpus in purchase.gpus_by_pool.items()}
        growth = replace(growth, purchase=replace(purchase, gpus_by_pool=by_pool))
    pools_used = [replace(one, name=aliases.in_text(one.name)) for one in waste.pools]
    mask_limits = partial(_with_masked_limits, aliases=aliases)  # a failed replay may quote one
    notes = [d.with_text(mask_limits) if d.severity is DOUBT else d for d in found.diagnostics]
    return replace(
        found,
        groups=_renamed(found.groups, aliases),
        limits=[replace(one, limit=aliases.of_limit(one.limit)) for one in found.limits],
        changes=[_masked_remedy(one, aliases, one in recommended) for one in found.changes],
        retirements=[replace(one, pool=aliases.in_text(one.pool)) for one in found.retirements],
        waste=replace(waste, pools=pools_used, stranded=_renamed(waste.stranded, aliases)),
        previous=previous,
        growth=growth,
        set_aside=list(map(aliases.in_text, found.set_aside)),
        cluster=cluster,
        diagnostics=notes,
    )


def _with_masked_limits(text: str, aliases: Aliases) -> str:
    for limit in aliases.limits:
        text = text.replace(str(limit), str(aliases.of_limit(limit)))
    return text


def _masked_remedy(remedy: Remedy, aliases: Aliases, is_recommended: bool) -> Remedy:
    """A change with aliases in its words, and without a line for Slurm that would need one."""
    limit = remedy.limit and aliases.of_limit(remedy.limit)
    action, subject, caveat, setting = remedy.action, remedy.subject, remedy.caveat, remedy.setting
    if limit:
        action, subject = action.replace(str(remedy.limit), str(limit)), owner_of(limit)
    # A line with an alias in it would be copied, and would change nothing or the wrong thing.
    if setting and (limit != remedy.limit or aliases.in_text(setting) != setting):
        setting = None
        if limit and caveat not in (CHECK_INFERRED, ONE_USER_GAINS):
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
