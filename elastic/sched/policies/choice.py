"""The names of the built-in policies, and choosing a policy with its parameters."""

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
from elastic.common.tables.cells import parse_duration_s
from elastic.sched.policy import Policy

BUILT_IN = {
    "fifo": "fifo:Fifo",
    "backfill": "backfill:Backfill",
    "slurm": "slurm:Slurm",
    "slurm-elastic": "slurm_elastic:SlurmElastic",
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
"""Each built-in policy's module in this package, and its class. It is imported when chosen."""


@dataclass(frozen=True)
class PolicyChoice:
    """A policy with its parameters, from which each replay and each pool makes its own instance.

    Make one with `PolicyChoice.of`.

    Attributes:
        name: What results call it, such as `greedy:headroom=0`.
        kind: The policy's class.
        parameters: The keyword arguments of that class.
    """

    name: str
    kind: type[Policy]
    parameters: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, policy: "str | type[Policy] | Self", /, **parameters: Any) -> Self:
        """Choose a policy, and check that it has these parameters.

        Args:
            policy: A `Policy` subclass, another choice, or text as `--policy` takes it, such as
                `greedy:headroom=0` or `file.py:Class:limit_s=5m`.
            **parameters: Keyword arguments of the policy's class. They overrule those in `policy`.

        Returns:
            A choice that `replay` and `compare` accept.

        Raises:
            InputError: There is no such policy, or a parameter is unknown, missing or wrong.
        """
        if isinstance(policy, PolicyChoice):
            name, kind, given = policy.name, policy.kind, policy.parameters
        elif isinstance(policy, str):
            # A colon starts a parameter if `name=` follows, and no part of a path comes after.
            class_name, *pairs = re.split(r":(?=\w+=[^/\\]*$)", policy)
            name, kind = policy, policy_class(class_name)
            texts = dict(pair.split("=", 1) for pair in pairs)
            given = {key: _parse_value(name, kind, key, text) for key, text in texts.items()}
        else:
            name, kind, given = policy.__name__, policy, {}
        name += "".join(f":{key}={value}" for key, value in parameters.items())
        _check_parameters(name, kind, given | parameters)
        return cls(name, kind, given | parameters)

    def make(self) -> Policy:
        """Make a new instance of the policy."""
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


def _check_parameters(name: str, kind: type[Policy], parameters: dict[str, Any]) -> None:
    signature = inspect.signature(kind)
    try:
        signature.bind(**parameters)
    except TypeError as error:
        known = signature.parameters
        unknown = [key for key in parameters if key not in known]
        fix = "Give it as :NAME=VALUE."
        if unknown:
            fix = suggest(unknown[0], known) if known else "It takes no parameters."
        raise InputError(f"--policy {name}: {error}. {fix}") from None


def _parse_value(name: str, kind: type[Policy], key: str, text: str) -> Any:
    """Read a parameter as a time with a unit, as the type of its annotation, or else as JSON."""
    if (
        key.endswith("_s")
        and text[-1:].isalpha()
        and (time_s := parse_duration_s(text)) is not None
    ):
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
