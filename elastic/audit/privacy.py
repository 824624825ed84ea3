"""An audit with letters in place of its users' names, for a page that may be sent on."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import count, product
from string import ascii_uppercase
from typing import TypeVar

from elastic.audit.findings import Audit, JobGroup, Remedy
from elastic.audit.proposals import CHECK_INFERRED, subject_of
from elastic.compare.what_if import GroupEffect
from elastic.sched.spec import ANY, Limit

_LINE_WITHHELD = "Its sacctmgr line names a user, so it is only in the terminal's output."
_Group = TypeVar("_Group", JobGroup, GroupEffect)


class Aliases:
    """Users are A, B and so on. So is an account or a QOS that is named after one."""

    def __init__(self, groups: Iterable[JobGroup | GroupEffect]) -> None:
        letters = ("".join(own) for n in count(1) for own in product(ascii_uppercase, repeat=n))
        users = dict.fromkeys(
            one.name.casefold() for one in groups if one.by == "user" and one.name
        )
        self._by_name = dict(zip(users, letters, strict=False))

    def of(self, by: str, name: str) -> str:
        if by == "user" and name not in ("", ANY):
            return self._by_name.get(name.casefold(), "unnamed")
        # Logs that number their users number their accounts too.
        is_personal = by in ("account", "qos") and not name.isdecimal()
        return self._by_name.get(name.casefold(), name) if is_personal else name

    def groups(self, groups: Iterable[_Group]) -> list[_Group]:
        return [replace(one, name=self.of(one.by, one.name)) for one in groups]

    def limit(self, limit: Limit) -> Limit:
        on = {by: tuple(self.of(by, name) for name in names) for by, names in limit.on.items()}
        return replace(limit, on=on)


def without_user_names(found: Audit) -> Audit:
    aliases, recommended = Aliases(found.groups), found.recommended()
    return replace(
        found,
        groups=aliases.groups(found.groups),
        limits=[replace(one, limit=aliases.limit(one.limit)) for one in found.limits],
        changes=[_renamed(one, aliases, one in recommended) for one in found.changes],
    )


def _renamed(remedy: Remedy, aliases: Aliases, is_recommended: bool) -> Remedy:
    winners, losers = (tuple(aliases.groups(one)) for one in (remedy.winners, remedy.losers))
    remedy = replace(remedy, winners=winners, losers=losers)
    if remedy.limit is None or (limit := aliases.limit(remedy.limit)) == remedy.limit:
        return remedy
    notes = [CHECK_INFERRED] * limit.is_inferred
    notes += [_LINE_WITHHELD] * bool(is_recommended and remedy.setting)
    return replace(
        remedy,
        subject=subject_of(limit),
        action=remedy.action.replace(str(remedy.limit), str(limit)),
        limit=limit,
        setting=None,
        caveat=" ".join(notes) or None,
    )
