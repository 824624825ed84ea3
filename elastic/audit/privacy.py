"""An audit with aliases in place of its users' names, for a page that may be sent on."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from elastic.audit.findings import Audit, JobGroup, Remedy
from elastic.audit.proposals import CHECK_INFERRED, subject_of
from elastic.clusters.privacy import Aliases
from elastic.common.diagnostics import DOUBT
from elastic.compare.what_if import GroupEffect

_LINE_WITHHELD = "Its line for Slurm names a user, so it is only in the terminal's output."
_Group = TypeVar("_Group", JobGroup, GroupEffect)


def without_user_names(found: Audit) -> Audit:
    aliases, recommended, waste = found.aliases, found.recommended(), found.waste
    cluster = found.cluster
    if cluster:
        pools = [pool | {"name": aliases.in_text(pool["name"])} for pool in cluster["pools"]]
        cluster = cluster | {"pools": pools}

    def masked(text: str) -> str:
        for limit in aliases.limits():  # a failed replay's doubt may quote one
            text = text.replace(str(limit), str(aliases.of_limit(limit)))
        return text

    diagnostics = (
        one.with_text(masked) if one.severity is DOUBT else one for one in found.diagnostics
    )
    return replace(
        found,
        source=aliases.in_paths(found.source),
        groups=renamed_groups(found.groups, aliases),
        limits=[replace(one, limit=aliases.of_limit(one.limit)) for one in found.limits],
        changes=[_renamed(one, aliases, one in recommended) for one in found.changes],
        retirements=[replace(one, pool=aliases.in_text(one.pool)) for one in found.retirements],
        waste=replace(waste, pools=[replace(p, name=aliases.in_text(p.name)) for p in waste.pools]),
        cluster=cluster,
        diagnostics=aliases.in_diagnostics(diagnostics),
    )


def renamed_groups(groups: Iterable[_Group], aliases: Aliases) -> list[_Group]:
    return [replace(one, name=aliases.of(one.by, one.name)) for one in groups]


def _renamed(remedy: Remedy, aliases: Aliases, is_recommended: bool) -> Remedy:
    limit = remedy.limit and aliases.of_limit(remedy.limit)
    action, subject, caveat, setting = remedy.action, remedy.subject, remedy.caveat, remedy.setting
    if limit:
        action, subject = action.replace(str(remedy.limit), str(limit)), subject_of(limit)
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
        winners=tuple(renamed_groups(remedy.winners, aliases)),
        losers=tuple(renamed_groups(remedy.losers, aliases)),
    )
