"""Checking the entries of a JSON log, with errors that name the entry and the field."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from elastic.errors import InputError
from elastic.profiles.documents import first_fault


class Entry(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


E = TypeVar("E", bound=Entry)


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
