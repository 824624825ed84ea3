"""Making a job for each combination of the values in its `matrix`."""

import math
import re
from collections.abc import Mapping
from itertools import product
from typing import Any

from elastic.common.errors import InputError

_PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}]+)\}")  # ${name} belongs to a shell


def expanded(entry: Mapping[str, Any], where: str, most_jobs: int) -> list[dict[str, Any]]:
    """The entry, with `{key}` filled in all of its text. The last key varies fastest.

    A name that leaves out a key with several values gets `-key=value` at its end.
    """
    template = dict(entry)
    matrix = _checked(template.pop("matrix", {}), where)
    if math.prod(map(len, matrix.values())) > most_jobs:
        raise InputError(f"{where}: with it, the file has too many jobs. Split the file.")
    if not matrix or not isinstance(template.get("name"), str):
        return [template]
    for key, values in matrix.items():
        if len(values) > 1 and _filled(template, {key: ""}) == template:
            raise InputError(
                f"{where}: its matrix varies {key}, but {{{key}}} is nowhere in the job, so all "
                "would do the same. Put it in the command."
            )
    for key, values in matrix.items():
        if len(values) > 1 and f"{{{key}}}" not in template["name"]:
            template["name"] += f"-{key}={{{key}}}"
    combinations = (dict(zip(matrix, values, strict=True)) for values in product(*matrix.values()))
    return [_filled(template, combination) for combination in combinations]


def _checked(matrix: object, where: str) -> dict[str, list[str]]:
    """With each value as the text that takes its key's place."""
    advice = "Write it as matrix = { lr = [0.1, 0.01] }."
    if not isinstance(matrix, dict):
        raise InputError(f"{where}: its matrix is not a table. {advice}")
    for key, values in matrix.items():
        is_list = isinstance(values, list) and values
        if not is_list or not all(isinstance(value, str | int | float) for value in values):
            raise InputError(f"{where}: matrix key {key} needs a list of values. {advice}")
    return {key: list(map(_as_text, values)) for key, values in matrix.items()}


def _as_text(value: str | float) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _filled(value: Any, combination: Mapping[str, str]) -> Any:
    if isinstance(value, str):
        return _PLACEHOLDER.sub(lambda found: combination.get(found[1], found[0]), value)
    if isinstance(value, list):
        return [_filled(one, combination) for one in value]
    if isinstance(value, dict):
        return {key: _filled(one, combination) for key, one in value.items()}
    return value
