"""Validating parsed JSON with Pydantic, with errors that name the entry and the field."""

from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from elastic.common.errors import InputError


class JsonEntry(BaseModel):
    """The base of the models for one job in a JSON log. A text field also takes a number."""

    model_config = ConfigDict(coerce_numbers_to_str=True)


M = TypeVar("M", bound=BaseModel)


def validated(model: type[M], content: Any, where: str, fix: str) -> M:
    """Build a `model` from parsed JSON. An error gives `where`, the field, the fault and `fix`."""
    try:
        return model.model_validate(content)
    except ValidationError as error:
        field, problem = first_error(error)
        raise InputError(f"{where}, field {field}: {problem}. {fix}") from None


def validated_jobs(source: str, model: type[M], jobs: Iterable[Any]) -> list[M]:
    """Build a `model` from each job of the log `source`. An error counts the jobs from 1."""
    fix = "Correct it, or export the log again."
    return [validated(model, job, f"{source}, job {n}", fix) for n, job in enumerate(jobs, 1)]


def first_error(error: ValidationError) -> tuple[str, str]:
    """The first field that failed validation, as a dotted path, and what is wrong with it."""
    first = error.errors()[0]
    problem = "no such key is known" if first["type"] == "extra_forbidden" else first["msg"]
    field = ".".join(map(str, first["loc"])) or "the content"
    return field, problem.removeprefix("Value error, ")
