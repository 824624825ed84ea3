"""Aliases for a log's users and for what is named after them, for a page that may be sent on."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count, product
from string import ascii_uppercase

from elastic.clusters.limits import ANY, Limit
from elastic.clusters.spec import ClusterSpec
from elastic.common.diagnostics import Diagnostic
from elastic.traces.trace import Trace

_WORD = re.compile(r"[^\W\d_]+")
# Sites name a group's account after its principal investigator, who may never submit a job.
_INVESTIGATORS_ACCOUNT = re.compile(r"(?:pi|def|rrg|rpp|ctb)[-_.]([^\W_]+)", re.I)
_GROUP_AFFIX = re.compile("^(?:ag|grp|group|lab|pi|team)|(?:gpus?|grp|group|labs?|team)$")
_MIN_LETTERS = 4  # a shorter name, such as `li`, counts only as a word, or as in `lilab`
_NOT_NAMES = {"admin", "cpu", "default", "gpu", "guest", "lab", "normal", "test", "user"}


class Aliases:
    """What a page shows in place of the names in one log and its clusters.

    Users are A, B and so on, in the order of their first rows in the log. An account, partition,
    QOS or pool that holds a user's name is #1, #2 and so on. Both depend only on the log, so all of
    its pages agree. Nothing is worked out until a page needs it.
    """

    def __init__(self, trace: Trace, clusters: Iterable[ClusterSpec]) -> None:
        self._trace, self._clusters = trace, list(clusters)
        self.limits = [limit for cluster in self._clusters for limit in cluster.limits]

    def __deepcopy__(self, memo: object) -> "Aliases":
        """Copy nothing, or `dataclasses.asdict` of a result would copy the whole log."""
        return self

    def of(self, by: str, name: str) -> str:
        """What a page shows for a name. `by` is its kind, such as `user` or `account`."""
        if by == "user" and name not in ("", ANY):
            return self._letters.get(name) or self._letters.get(name.casefold(), "unnamed")
        return self.in_text(name)

    def of_limit(self, limit: Limit) -> Limit:
        """A copy of a limit, with an alias for each name that needs one."""
        on = {by: tuple(self.of(by, name) for name in names) for by, names in limit.on.items()}
        return replace(limit, on=on)

    def in_text(self, text: str) -> str:
        """The text, with each personal account, partition, QOS and pool masked."""
        if not self._masks:
            return text
        return self._masked_names.sub(lambda found: self._masks[found[0].casefold()], text)

    def in_diagnostics(self, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
        """Copies of the diagnostics, with `in_text` applied to their figures, and no user named."""

        def masked(figure: str) -> str:
            by, _, name = figure.partition(" ")
            is_a_user = by == "user" and name in self._letters
            return f"user {self._letters[name]}" if is_a_user else self.in_text(figure)

        return [one.with_text(masked) for one in diagnostics]

    def in_paths(self, text: str) -> str:
        """A file's path or a command line, masked as by `in_text`, and users' own names too."""

        def masked(word: re.Match[str]) -> str:
            name = word[0].casefold()
            if name.isdecimal() or (word.start() == 0 and name == "elastic"):
                return word[0]
            if name in self._letters:
                return self._letters[name]
            return "#" if self._holds_a_name(name) else word[0]

        return re.sub(r"[^\W_]+", masked, self.in_text(text))

    @cached_property
    def _letters(self) -> dict[str, str]:
        """Each user's letter, under their name as the log spells it and in lower case."""
        users = filter(None, dict.fromkeys(self._trace.user))
        letters = dict(zip(users, _column_letters(), strict=False))
        return {user.casefold(): letter for user, letter in reversed(letters.items())} | letters

    @cached_property
    def _name_words(self) -> set[str]:
        """The words of all known people's names: `Jane.Doe2` gives `jane` and `doe`."""
        limited = (name for one in self.limits for name in one.on.get("user", ()))
        accounts = filter(None, map(_INVESTIGATORS_ACCOUNT.match, self._labels()))
        investigators = (account[1] for account in accounts)
        users = {name.casefold() for name in (*self._letters, *limited, *investigators)}
        return {word for one in users for word in _WORD.findall(one) if len(word) > 1} - _NOT_NAMES

    @cached_property
    def _name_parts(self) -> set[str]:
        """Parts of names that are long enough to look for in a word: `jsmith` gives `smith`."""
        parts = {word for word in self._name_words if len(word) >= _MIN_LETTERS}
        for word in self._name_words:
            # Cut off initials or a first name. Any more would leave endings that many words share.
            parts.update(word[at:] for at in range(1, len(word) - _MIN_LETTERS))
            if len(word) > _MIN_LETTERS + 1:
                parts.add(word[:-1])
        return parts - _NOT_NAMES

    def _holds_a_name(self, label: str) -> bool:
        """Whether any word of a label is a person's name, or has a part of one in it."""
        for word in _WORD.findall(label):
            spans = product(range(len(word)), range(_MIN_LETTERS, len(word) + 1))
            pieces = (word[start : start + length] for start, length in spans)
            is_a_name = not self._name_words.isdisjoint([word, _GROUP_AFFIX.sub("", word)])
            if is_a_name or not self._name_parts.isdisjoint(pieces):
                return True
        return False

    @cached_property
    def _masks(self) -> dict[str, str]:
        """The alias of each label that is named after a person, under that label in lower case."""
        masks, numbers = {}, count(1)
        for label in dict.fromkeys(label.strip().casefold() for label in self._labels()):
            if not label or label.isdecimal():  # logs that number users number accounts too
                continue
            logins = re.findall(r"[^\W\d_]+\d+", label)  # such as u4711
            if label in self._letters:
                masks[label] = self._letters[label]
            elif self._holds_a_name(label) or any(login in self._letters for login in logins):
                masks[label] = f"#{next(numbers)}"
        return masks

    @cached_property
    def _masked_names(self) -> re.Pattern[str]:
        """A pattern that finds the labels of `_masks`, as whole words."""
        longest_first = sorted(self._masks, key=len, reverse=True)
        names = "|".join(map(re.escape, longest_first))
        return re.compile(rf"(?<![^\W_])(?:{names})(?![^\W_])", re.I)

    def _labels(self) -> Iterator[str]:
        """Every name but the users'. The log's come first, so no cluster file renumbers them."""
        for by in ("account", "partition", "qos", "reservation"):
            for names in dict.fromkeys(getattr(self._trace, by) or ()):
                yield from names.split(",")
        for cluster in self._clusters:
            for pool in cluster.pools:
                yield from (*pool.partitions, pool.name)
            yield from (one.name for one in cluster.partitions)
            yield from (one.name for one in cluster.qos)
            yield from (one.name for one in cluster.reservations)
        for limit in self.limits:
            for by, names in limit.on.items():
                if by != "user":
                    yield from names


def limits_without_users(limits: Iterable[Limit]) -> list[str]:
    """Each limit in words that name no user. Limits that then read alike are counted as one."""
    alike = Counter[str]()
    for limit in limits:
        text, users = str(limit), limit.on.get("user", ())
        if users and ANY not in users:
            whom = "one user" if len(users) == 1 else f"{len(users):,} users together"
            text = text.replace(f"user {' + '.join(users)}", whom)
        alike[text] += 1
    return [f"{text} ({n:,} such limits)" if n > 1 else text for text, n in alike.items()]


def _column_letters() -> Iterator[str]:
    """A to Z, then AA, AB and so on."""
    for length in count(1):
        yield from map("".join, product(ascii_uppercase, repeat=length))
