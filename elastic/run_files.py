"""The files that one run reads and writes, so that no output takes the place of another.

A command claims its outputs first. Every input is noted as it is opened, so a clash stops the
run while it is still loading, however the input was found: by name, in a folder or through a link.
"""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias

from elastic.destinations import is_stream, obstacle_to
from elastic.errors import InputError

_PRINTED_TO = {1: "standard output", 2: "standard error"}

_Identity: TypeAlias = tuple[int, int] | str


class _Claim(NamedTuple):
    label: str
    is_stream: bool
    is_updated: bool


@dataclass
class _Ledger:
    inputs: dict[_Identity, str] = field(default_factory=dict)
    outputs: dict[_Identity, _Claim] = field(default_factory=dict)

    def check(self, file: _Identity) -> None:
        if file in self.inputs and file in self.outputs:
            raise _clash(self.outputs[file].label, f"{self.inputs[file]}, which this run reads")


_ledger: ContextVar[_Ledger | None] = ContextVar("ledger", default=None)


@contextmanager
def one_run() -> Iterator[None]:
    """Outside of this, nothing is noted or claimed. A run inside another is part of it."""
    token = _ledger.set(_ledger.get() or _Ledger())
    try:
        yield
    finally:
        _ledger.reset(token)


def note_input(source: Path | int, name: str) -> None:
    """`source` is a path or a descriptor."""
    if (ledger := _ledger.get()) and (file := _identity(source)):
        claim = ledger.outputs.get(file)
        if not (claim and claim.is_updated):
            ledger.inputs.setdefault(file, name)
            ledger.check(file)


def claim_output(label: str, path: Path, *, is_updated: bool = False) -> None:
    """Refuse a path that would fail, or would destroy another file of the run.

    One that `is_updated` may be read from now on, by the code that replaces it.
    """
    if obstacle := obstacle_to(path):
        raise InputError(f"{label} {obstacle}")
    if not ((ledger := _ledger.get()) and (file := _identity(path))):
        return
    claim = _Claim(label, is_stream(path), is_updated)
    other = ledger.outputs.setdefault(file, claim)
    if other is not claim and not (claim.is_stream and other.is_stream):
        raise _clash(label, f"another output of this run ({other.label})")
    for descriptor, name in _PRINTED_TO.items():
        if file == _identity(descriptor) and not claim.is_stream:
            raise _clash(label, f"the file that {name} goes to")
    recheck_output(path)


def recheck_output(path: Path) -> None:
    """Loaded code is an input too, and a user's policy may import more of it at any time."""
    ledger, file = _ledger.get(), _identity(path)
    if ledger and isinstance(file, tuple) and file in ledger.outputs:
        for module in list(sys.modules.values()):
            # Not getattr, which would make a lazy module load.
            with suppress(AttributeError, KeyError, TypeError):
                source = Path(object.__getattribute__(module, "__dict__")["__file__"])
                if _identity(source) == file:
                    ledger.inputs.setdefault(file, str(source))
        ledger.check(file)


def _identity(file: Path | int) -> _Identity | None:
    """The same for all of a file's names. None for a pipe or a device, which holds nothing."""
    try:
        found = os.stat(file)  # noqa: PTH116
    except (OSError, ValueError):
        return None if isinstance(file, int) or "\0" in str(file) else os.path.realpath(file)
    return (found.st_dev, found.st_ino) if stat.S_ISREG(found.st_mode) else None


def _clash(label: str, other: str) -> InputError:
    return InputError(f"{label} would overwrite {other}. Choose another path.")
