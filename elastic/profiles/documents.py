"""What the JSON formats share: a kind, a version, and errors that name the field."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, field_serializer

from elastic.common.errors import InputError
from elastic.common.files import StrPath, atomic_writer, open_text, parse_json
from elastic.common.records import first_error

_NEWEST_VERSION = 4
_NUMBER_LIST = re.compile(r"\[\n[-+\d.e,\s]+\]")


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Without what was cached from the original's fields."""
        copy = super().model_copy(update=update, deep=deep)
        for name in vars(copy).keys() - type(copy).model_fields.keys():
            del vars(copy)[name]
        return copy


class Document(Record):
    """A stored file. Subclasses set the defaults of `kind` and `format_version`."""

    kind: str
    format_version: int

    @field_serializer("format_version")
    def _oldest_version_that_holds_it(self, _: int) -> int:
        """So that an earlier release still opens what it would read rightly."""
        return self._least_version()

    def _least_version(self) -> int:
        return 1

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read and check a file of this kind."""
        path = Path(path)
        content = cls._checked(path, _read_json(path))
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            field, problem = first_error(error)
            raise InputError(
                f"{path}, field {field}: {problem}. Correct the field, or make the file again."
            ) from None

    def save(self, path: StrPath) -> None:
        """Write the file atomically. JSON of another kind or a newer version is never replaced."""
        path = Path(path)
        try:
            existing = _read_json(path)
        except InputError:
            pass  # absent or damaged: there is nothing to lose
        else:
            self._checked(path, existing)
        with atomic_writer(path) as stream:
            stream.write(_NUMBER_LIST.sub(_one_line, self.model_dump_json(indent=2)) + "\n")

    @classmethod
    def _checked(cls, path: Path, content: Any) -> Any:
        kind = cls.model_fields["kind"].default
        version = content.get("format_version") if isinstance(content, dict) else None
        if not isinstance(version, int) or version < 1:
            raise InputError(
                f"{path}: not a {kind} file of elastic's, since it has no valid format_version. "
                "Use another file or name."
            )
        if version > _NEWEST_VERSION:
            raise InputError(
                f"{path}: its format_version is {version}, newer than the {_NEWEST_VERSION} that "
                "this release reads. Upgrade elastic."
            )
        if content.get("kind", kind) != kind:
            raise InputError(
                f"{path}: a {content['kind']} file, where a {kind} file belongs. "
                "Use another file or name."
            )
        return content


def _read_json(path: Path) -> Any:
    with open_text(path) as stream:
        return parse_json(str(path), stream.read())


def _one_line(numbers: re.Match[str]) -> str:
    return "[" + " ".join(numbers[0][1:-1].split()) + "]"
