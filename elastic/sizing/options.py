"""Checking what the operator asked for, and making a rule of it for each resource."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias, TypeVar, get_args

from elastic.common.diagnostics import sentences
from elastic.common.errors import InputError, require_known, suggest
from elastic.sizing.diagnostics import left_out
from elastic.sizing.histogram import Mode
from elastic.sizing.rule import Rule
from elastic.sizing.usage import RESOURCES, Usage

T = TypeVar("T")
Each: TypeAlias = T | Mapping[str, T] | None
"""A value, or one for each resource, where `*` stands for a value given alone."""

_LARGEST = 1e12


def resource_named(option: str, name: str) -> str:
    resource = name.strip().lower().replace("-", "_").replace(" ", "_")
    if resource not in RESOURCES:
        raise InputError(f"{option}: {name} is not a resource. {suggest(resource, RESOURCES)}")
    return resource


def resources_to_size(usage: Usage, asked: str | Iterable[str] | None) -> list[str]:
    if asked is None:
        found = [r for r in RESOURCES if usage.has(r) and r not in usage.on_request]
        if not found:
            refuted = (r for r in RESOURCES if any(left_out(usage, r)))
            raise _unmeasured(usage, next(refuted, "memory"))
        return found
    names = [asked] if isinstance(asked, str) else asked
    found = list(dict.fromkeys(resource_named("--resource", name) for name in names))
    if not found:
        raise InputError(f"--resource is empty. Choose from {', '.join(RESOURCES)}.")
    for resource in found:
        if not usage.has(resource):
            raise _unmeasured(usage, resource)
    return found


def _unmeasured(usage: Usage, resource: str) -> InputError:
    fix = " ".join(sentences(left_out(usage, resource))) or usage.fixes.get(
        resource, "Leave it out."
    )
    return InputError(f"{usage.source}: no task has a reading of {resource}. {fix}")


def rules_for(
    resources: Sequence[str],
    mode: Mode | None,
    resolution: Each[float],
    time_resolution_s: float | None,
    headroom: Each[float],
    maximum: Each[float],
    sizes: Each[Sequence[float]],
    max_retry_rate: float | None,
) -> dict[str, Rule]:
    if mode is not None:
        require_known("--mode", mode, get_args(Mode))
    elif time_resolution_s is not None:
        raise InputError("--time-resolution is part of the paper's formula. Give --mode with it.")
    if max_retry_rate is not None and not 0 <= max_retry_rate <= 1:
        raise InputError("--max-retry-rate must be from 0 to 100%. Write it as 2% or 0.02.")
    # A step or a margin for sizes in MB means nothing for cores, and a node's size fits one only.
    in_mb = [r for r in resources if r != "cores"] or resources
    one = resources if len(resources) == 1 else ["memory"]
    resolutions = _by_resource("--resolution", resolution, resources, in_mb)
    headrooms = _by_resource("--headroom", headroom, resources, in_mb)
    nodes = _by_resource("--max", maximum, resources, one)
    allowed = _by_resource("--sizes", sizes, resources, one)

    _check_sizes("--time-resolution", [1 if time_resolution_s is None else time_resolution_s])
    _check_sizes("--resolution", resolutions.values())
    _check_sizes("--max", nodes.values())
    if not all(0 <= share <= 100 for share in headrooms.values()):
        raise InputError("--headroom must be from 0 to 10,000%. Write it as 10% or 0.1.")
    rules = {}
    for resource in resources:
        node, is_cores = nodes.get(resource), resource == "cores"
        _check_sizes("--sizes", allowed.get(resource, ()))
        fitting = sorted({float(s) for s in allowed.get(resource, ()) if s <= (node or math.inf)})
        if resource in allowed and not fitting:
            raise InputError(f"--sizes: none is within --max for {resource}. Add one that is.")
        rules[resource] = Rule(
            mode,
            resolution=resolutions.get(resource, 1 if is_cores else None),
            time_resolution_s=time_resolution_s or 1.0,
            headroom=headrooms.get(resource, 0 if is_cores else None),
            node=node and float(node),
            sizes=tuple(fitting),
            max_retry_rate=max_retry_rate,
        )
    return rules


def _by_resource(
    option: str, value: Each[T], sized: Sequence[str], bare: Sequence[str]
) -> dict[str, T]:
    if value is None:
        return {}
    given: dict[str, T] = dict(value) if isinstance(value, Mapping) else {"*": value}
    found = dict.fromkeys(bare, given.pop("*")) if "*" in given else {}
    found |= {resource_named(option, name): each for name, each in given.items()}
    for resource in found.keys() - set(sized):
        raise InputError(
            f"{option} is given for {resource}, but only {', '.join(sized)} can be sized here. "
            f"Write it as {option} {sized[0]}=..., or choose with --resource."
        )
    return found


def _check_sizes(option: str, values: Iterable[float]) -> None:
    for value in values:
        if not 1 / _LARGEST <= value <= _LARGEST:
            raise InputError(f"{option} must be above zero and at most 1e12, not {value:g}.")
