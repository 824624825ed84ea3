"""Checking JSON against a model, with errors that name the entry and the field."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from elastic.errors import InputError


class JsonEntry(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


E = TypeVar("E", bound=JsonEntry)


def checked(source: str, kind: type[E], entries: Iterable[Any]) -> Iterator[tuple[int, E]]:
    for number, entry in enumerate(entries, 1):
        try:
            yield number, kind.model_validate(entry)
        except ValidationError as error:
            field, problem = first_fault(error)
            raise InputError(
                f"{source}, job {number}, field {field}: {problem}. Correct it, or export the log "
                "again."
            ) from None


def first_fault(error: ValidationError) -> tuple[str, str]:
    """Which field is wrong, and how."""
    first = error.errors()[0]
    problem = "no such key is known" if first["type"] == "extra_forbidden" else first["msg"]
    field = ".".join(map(str, first["loc"])) or "the content"
    return field, problem.removeprefix("Value error, ")
