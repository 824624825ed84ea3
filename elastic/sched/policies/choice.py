"""Naming a policy, with its parameters."""

import inspect
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from elastic.common.errors import InputError, require_known, suggest
from elastic.common.plugins import load_class
from elastic.common.tables.times import spelled_s
from elastic.sched.policy import Policy

BUILT_IN = {
    "fifo": "fifo:Fifo",
    "backfill": "backfill:Backfill",
    "slurm": "slurm:Slurm",
    "tiresias": "tiresias:Tiresias",
    "optimus": "optimus:Optimus",
    "dp": "dp:Dp",
    "dp-fixed-batch": "dp:DpFixedBatch",
    "greedy": "greedy:Greedy",
    "greedy-srpt": "greedy:GreedySrpt",
    "gavel": "gavel:Gavel",
    "deadline": "deadline:Deadline",
    "makespan": "makespan:Makespan",
}


@dataclass(frozen=True)
class PolicyChoice:
    """A policy and the arguments of its class, from which each replay makes its own."""

    name: str
    kind: type[Policy]
    parameters: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, policy: "str | type[Policy] | Self", /, **parameters: Any) -> Self:
        """From a class, or from text such as `greedy:headroom=0` or `file.py:Class:limit_s=5m`."""
        if isinstance(policy, PolicyChoice):
            name, kind, given = policy.name, policy.kind, policy.parameters
        elif isinstance(policy, str):
            which, *pairs = re.split(r":(?=\w+=[^/\\]*$)", policy)
            name, kind = policy, policy_class(which)
            texts = dict(pair.split("=", 1) for pair in pairs)
            given = {key: _value(name, kind, key, text) for key, text in texts.items()}
        else:
            name, kind, given = policy.__name__, policy, {}
        name += "".join(f":{key}={value}" for key, value in parameters.items())
        _check(name, kind, given | parameters)
        return cls(name, kind, given | parameters)

    def make(self) -> Policy:
        return self.kind(**self.parameters)


def policy_class(name: str) -> type[Policy]:
    """A built-in policy by name, or a user's as `module:Class` or `path/to/file.py:Class`."""
    first, _, rest = name.partition(":")
    if first in BUILT_IN and rest and not rest[0].isupper():  # a user's module may be called `fifo`
        raise InputError(f"--policy {name}: write each parameter as :NAME=VALUE.")
    if ":" in name:
        return load_class(name, Policy, "--policy")  # type: ignore[type-abstract]
    require_known("--policy", name, BUILT_IN, "Give your own as module:Class.")
    module, _, attribute = BUILT_IN[name].partition(":")
    kind: type[Policy] = getattr(import_module(f"{__package__}.{module}"), attribute)
    return kind


def _check(name: str, kind: type[Policy], parameters: dict[str, Any]) -> None:
    signature = inspect.signature(kind)
    try:
        signature.bind(**parameters)
    except TypeError as error:
        known, unknown = (
            signature.parameters,
            [k for k in parameters if k not in signature.parameters],
        )
        fix = "Give it as :NAME=VALUE."
        if unknown:
            fix = suggest(unknown[0], known) if known else "It takes no parameters."
        raise InputError(f"--policy {name}: {error}. {fix}") from None


def _value(name: str, kind: type[Policy], key: str, text: str) -> Any:
    """Of the type of the parameter's annotation, or else as JSON would read it."""
    if key.endswith("_s") and text[-1:].isalpha() and (time_s := spelled_s(text)) is not None:
        return time_s
    parameter = inspect.signature(kind, eval_str=True).parameters.get(key)
    if parameter is None or parameter.annotation is parameter.empty:
        with suppress(ValueError):
            return json.loads(text.lower())
        return text
    try:
        return TypeAdapter(parameter.annotation).validate_python(text)
    except ValidationError as error:
        raise InputError(f"--policy {name}: {key} is wrong. {error.errors()[0]['msg']}.") from None
