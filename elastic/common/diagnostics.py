"""Assumptions, warnings and doubts as data, so that their wording decides nothing.

The code that finds a condition makes a `Diagnostic`, and chooses its severity. The sentence for
the code `traces.repeated_ids` is the template `repeated_ids` in `report/messages/traces.toml`.
"""

import string
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from enum import StrEnum, auto
from functools import cache
from pathlib import Path
from typing import Any

from elastic.common.formatting import counted, first_few, format_duration

MESSAGES = Path(__file__).parents[1] / "report" / "messages"


class Severity(StrEnum):
    """Which of a result's lists holds a diagnostic, and where a report shows it."""

    ASSUMPTION = auto()
    """In `assumptions`, and shown at the foot."""
    KEY_ASSUMPTION = auto()
    """In `assumptions`, and shown as a caution beside the answer, which it could undo."""
    DOUBT = auto()
    """In `doubts` as well as `assumptions`, and shown as a caution."""
    NOTICE = auto()
    """In `warnings`, and shown at the foot, since it leaves the answer standing."""
    WARNING = auto()
    """In `warnings`, and shown as a caution."""
    CRITICAL = auto()
    """In `warnings`, and shown before the answer, which cannot be trusted."""


ASSUMPTION, KEY_ASSUMPTION, DOUBT, NOTICE, WARNING, CRITICAL = Severity
ANY_ASSUMPTION = (ASSUMPTION, KEY_ASSUMPTION, DOUBT)
ANY_WARNING = (NOTICE, WARNING, CRITICAL)


@dataclass(frozen=True, init=False)
class Diagnostic:
    """One assumption, warning or doubt about a result. `str()` gives its sentence.

    Args:
        code: Names the condition and its template, as `package.name`.
        severity: How much the condition matters to the answer.
        figures: What fills the template: numbers, text, other diagnostics, or lists of those.
    """

    code: str
    severity: Severity
    figures: Mapping[str, Any]

    def __init__(self, code: str, severity: Severity, /, **figures: Any) -> None:
        frozen = {name: _frozen(value) for name, value in figures.items()}
        vars(self).update(code=code, severity=severity, figures=frozen)

    def __hash__(self) -> int:
        return hash((self.code, self.severity, frozenset(self.figures.items())))

    def __str__(self) -> str:
        package, name = self.code.split(".")
        return _Formatter().vformat(templates_of(package)[name], (), self.figures)

    def with_severity(self, severity: Severity) -> "Diagnostic":
        """A copy, for a result to which the same condition matters more or less."""
        return Diagnostic(self.code, severity, **self.figures)

    def with_text(self, change: Callable[[str], str]) -> "Diagnostic":
        """A copy with `change` applied to all the text in its figures, as to mask names."""

        def changed(value: Any) -> Any:
            if isinstance(value, Diagnostic):
                return value.with_text(change)
            if isinstance(value, tuple):
                return tuple(map(changed, value))
            return change(value) if isinstance(value, str) else value

        figures = {name: changed(value) for name, value in self.figures.items()}
        return Diagnostic(self.code, self.severity, **figures)

    @staticmethod
    def from_dict(content: Mapping[str, Any]) -> "Diagnostic":
        """The inverse of `dataclasses.asdict`, also after a trip through JSON."""
        return Diagnostic(content["code"], Severity(content["severity"]), **content["figures"])


def _frozen(value: Any) -> Any:
    """A figure in a form that can be hashed, and saved as JSON."""
    if isinstance(value, dict):
        return Diagnostic.from_dict(value)
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return value.item() if hasattr(value, "item") else value  # a NumPy scalar


@dataclass(frozen=True, eq=False, kw_only=True)
class Diagnosed:
    """The base of every result that has diagnostics. It gives them as lists of sentences too."""

    diagnostics: Sequence[Diagnostic] = ()

    @property
    def assumptions(self) -> list[str]:
        """What the result takes for granted, including its `doubts`."""
        return sentences(self.select(*ANY_ASSUMPTION))

    @property
    def warnings(self) -> list[str]:
        """What seems wrong with the input or the result."""
        return sentences(self.select(*ANY_WARNING))

    @property
    def doubts(self) -> list[str]:
        """What could undo the result, such as a profile that is a poor fit."""
        return sentences(self.select(DOUBT))

    def select(self, *severities: Severity) -> list[Diagnostic]:
        """The diagnostics that have any of these severities, in their own order."""
        return [one for one in self.diagnostics if one.severity in severities]

    def _summary(self, *lists: str, omit: Sequence[str] = ()) -> dict[str, Any]:
        """The fields for JSON, less those to `omit`, and with `lists` in place of diagnostics."""
        omitted = dict.fromkeys(["diagnostics", *omit], ())
        fields = asdict(replace(self, **omitted))
        shown = {name: value for name, value in fields.items() if name not in omitted}
        return shown | {name: getattr(self, name) for name in lists}


def sentences(diagnostics: Iterable[Diagnostic]) -> list[str]:
    """The wording of each diagnostic, as it is printed or stored."""
    return [str(one) for one in diagnostics]


def merged(by_name: Mapping[str, Sequence[Diagnostic]]) -> list[Diagnostic]:
    """The assumptions of several policies or profiles. One that some lack names the others."""
    found = []
    for one in dict.fromkeys(one for own in by_name.values() for one in own):
        names = [name for name, own in by_name.items() if one in own]
        if len(names) < len(by_name):
            one = Diagnostic("common.only_for", ASSUMPTION, names=names, diagnostic=one)
        found.append(one)
    return found


@cache
def templates_of(package: str) -> dict[str, str]:
    """One package's part of the message catalogue, which is read when it is first needed."""
    return tomllib.loads((MESSAGES / f"{package}.toml").read_text(encoding="utf-8"))


class _Formatter(string.Formatter):
    """`str.format`, with the further format specs that `report/messages/common.toml` lists."""

    def format_field(self, value: Any, format_spec: str) -> str:
        match format_spec.removesuffix(")").split("(", 1):
            case ["count", noun]:
                return counted(value, noun)
            case ["first", most]:
                return first_few(value, int(most))
            case ["join", separator]:
                return separator.join(map(str, value))
            case ["if", text]:
                return text if value else ""
            case ["unless", text]:
                return "" if value else text
            case ["time"]:
                return format_duration(value)
        return format(value, format_spec)
