"""What measurement files and profiles share: a kind, a version, and errors that name the field."""

import re
from collections.abc import Iterable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from elastic.common.errors import InputError
from elastic.common.files import StrPath, atomic_writer, open_text, parse_json
from elastic.common.records import validated

FORMAT_VERSION = 5
"""The version that is written. Each earlier one only lacks fields, so it is read as it is."""
_NUMBER_LIST = re.compile(r"\[\n[-+\d.e,\s]+\]")


class Record(BaseModel):
    """The base of everything that is stored: immutable, and with no NaN or infinity."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy with some fields changed. It drops cached properties, which would be stale."""
        copy = super().model_copy(update=update, deep=deep)
        for name in vars(copy).keys() - type(copy).model_fields.keys():
            del vars(copy)[name]
        return copy


class Document(Record):
    """A whole JSON file. Each subclass gives `kind` its default."""

    kind: str
    format_version: int = FORMAT_VERSION

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read the file at `path`, in this format version or any earlier one.

        Raises:
            InputError: If it is missing or damaged, of another kind, or from a newer release.
        """
        path = Path(path)
        content = _read_json(path)
        cls._check_kind_and_version(path, content)
        return validated(cls, content, str(path), "Correct the field, or make the file again.")

    def save(self, path: StrPath) -> None:
        """Write the file at `path`, whole or not at all, in the current format version.

        Raises:
            InputError: If `path` holds JSON of another kind or a newer version, which is kept.
        """
        path = Path(path)
        try:
            existing = _read_json(path)
        except InputError:
            pass  # absent or damaged: there is nothing to lose
        else:
            self._check_kind_and_version(path, existing)
        text = self.model_copy(update={"format_version": FORMAT_VERSION}).model_dump_json(indent=2)
        with atomic_writer(path) as stream:
            stream.write(_NUMBER_LIST.sub(_on_one_line, text) + "\n")

    @classmethod
    def _check_kind_and_version(cls, path: Path, content: Any) -> None:
        kind = cls.model_fields["kind"].default
        version = content.get("format_version") if isinstance(content, dict) else None
        if not isinstance(version, int) or version < 1:
            raise InputError(
                f"{path}: not a {kind} file of elastic's, since it has no valid format_version. "
                "Use another file or name."
            )
        if version > FORMAT_VERSION:
            raise InputError(
                f"{path}: its format_version is {version}, newer than the {FORMAT_VERSION} that "
                "this release reads. Upgrade elastic."
            )
        if content.get("kind", kind) != kind:
            raise InputError(
                f"{path}: a {content['kind']} file, where a {kind} file belongs. "
                "Use another file or name."
            )


def is_increasing(values: Iterable[float]) -> bool:
    """Whether each value is above the one before it."""
    return all(a < b for a, b in pairwise(values))


def _read_json(path: Path) -> Any:
    with open_text(path) as stream:
        return parse_json(str(path), stream.read())


def _on_one_line(numbers: re.Match[str]) -> str:
    return "[" + " ".join(numbers[0][1:-1].split()) + "]"
