"""Validating parsed JSON with Pydantic, with errors that name the entry and the field."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from elastic.common.errors import InputError


class JsonEntry(BaseModel):
    """The base of the models for one job in a JSON log. A text field also takes a number."""

    model_config = ConfigDict(coerce_numbers_to_str=True)


E = TypeVar("E", bound=JsonEntry)


def checked(source: str, kind: type[E], entries: Iterable[Any]) -> Iterator[tuple[int, E]]:
    """Validate each job of the log `source` as a `kind`, and yield it with its number from 1."""
    for number, entry in enumerate(entries, 1):
        try:
            yield number, kind.model_validate(entry)
        except ValidationError as error:
            field, problem = first_error(error)
            raise InputError(
                f"{source}, job {number}, field {field}: {problem}. Correct it, or export the log "
                "again."
            ) from None


def first_error(error: ValidationError) -> tuple[str, str]:
    """The first field that failed validation, as a dotted path, and what is wrong with it."""
    first = error.errors()[0]
    problem = "no such key is known" if first["type"] == "extra_forbidden" else first["msg"]
    field = ".".join(map(str, first["loc"])) or "the content"
    return field, problem.removeprefix("Value error, ")
