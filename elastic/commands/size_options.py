"""The values of `elastic size`'s options, most of which may name their resource."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from elastic.commands import options
from elastic.common.errors import InputError

T = TypeVar("T")


def read(
    resolution: list[str] | None,
    time_resolution: str | None,
    headroom: list[str] | None,
    maximum: list[str] | None,
    max_retry_rate: str | None,
) -> dict[str, Any]:
    """As arguments of `sizing.size`."""
    found: dict[str, Any] = {
        "resolution": _each("--resolution", resolution, _size),
        "headroom": _each("--headroom", headroom, _share),
        "maximum": _each("--max", maximum, _size),
    }
    if time_resolution is not None:
        found["time_resolution_s"] = options.seconds("--time-resolution", time_resolution)
    if max_retry_rate is not None:
        found["max_retry_rate"] = _share("--max-retry-rate", max_retry_rate)
    return found


def allowed_sizes(values: list[str] | None) -> tuple[dict[str, list[float]], dict[float, str]]:
    """The sizes of each resource, and the types of GPU that some were given."""
    gpu_types = {}

    def listed(option: str, text: str) -> list[float]:
        sizes = []
        for part in options.names(text):
            kind, _, amount = part.rpartition(":")
            if re.fullmatch(r"\d+g\.\d+gb.*", amount, re.I):
                raise InputError(
                    f"{option} {part}: a slice holds less than its name says. Add what "
                    f"`nvidia-smi mig -lgip` shows for it, as in 1g.10gb:9.5G."
                )
            if not re.fullmatch(r"[\w.+-]*", kind):
                raise InputError(f"{option} {part}: {kind} is not a type of GPU. Write a100:40G.")
            sizes.append(_size(option, amount))
            if kind:
                gpu_types[sizes[-1]] = kind
        return sizes

    given = options.pairs("--sizes", values, "A,B,C or RESOURCE=A,B,C", bare="*")
    for resource, text in given.items():
        if ":" in text and resource != "*" and not resource.lower().startswith("gpu"):
            raise InputError(f"--sizes {resource}={text}: only gpu_memory has types. Drop them.")
    named = [f"{'gpu_memory' if ':' in text else key}={text}" for key, text in given.items()]
    return _each("--sizes", named, listed), gpu_types


def _each(option: str, values: list[str] | None, read: Callable[[str, str], T]) -> dict[str, T]:
    given = options.pairs(option, values, "VALUE or RESOURCE=VALUE", bare="*")
    for resource, text in given.items():
        if resource.lower() == "cores" and re.search("[a-z]", text, re.I):
            raise InputError(f"{option} {resource}={text}: cores have no unit. Write cores=16.")
    return {resource: read(option, text) for resource, text in given.items()}


def _size(option: str, text: str) -> float:
    from elastic.common.tables.sizes import split_unit

    number, unit_mb = split_unit(text)
    try:
        return float(number) * (unit_mb or 1)
    except ValueError:
        raise InputError(
            f"{option} {text} is not a size. Write MB as 512, or 512M or 4G."
        ) from None


def _share(option: str, text: str) -> float:
    try:
        value = float(text.strip().removesuffix("%"))
    except ValueError:
        raise InputError(f"{option} {text} is not a share. Write it as 10% or 0.1.") from None
    if "%" not in text and value >= 1:
        raise InputError(f"{option} {text} could be a percentage or a factor. Write it with a %.")
    return value / 100 if "%" in text else value
