"""Landlock: the kernel refuses all writes outside some folders. It needs no privilege."""

import os
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress

from elastic.sandbox import libc

RENAMES_VERSION = 2
"""Before it, no file can move from one folder to another."""
AIRTIGHT_VERSION = 3
"""Of Linux 6.2. Before it, any file can still be truncated."""

# From linux/landlock.h. Bits 4 to 12 are for removing and making each kind of file.
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0b111111111 << 4, 1 << 13, 1 << 14
_ASK_FOR_VERSION, _RULE_PATH_BENEATH = 1, 1
_PR_SET_NO_NEW_PRIVS = 38


def version() -> int:
    """The version of Landlock that this kernel offers, or 0 for none."""
    if sys.platform == "linux":
        with suppress(OSError):
            return libc.call("syscall", libc.LANDLOCK_CREATE_RULESET, None, 0, _ASK_FOR_VERSION)
    return 0


def confine(writable: Iterable[str]) -> None:
    """From now on, this process and those that it starts can write only there, and to devices."""
    rights = _WRITE_FILE | _REMOVE_AND_MAKE
    if version() >= RENAMES_VERSION:
        rights |= _REFER
    if version() >= AIRTIGHT_VERSION:
        rights |= _TRUNCATE
    handled = struct.pack("=Q", rights)
    ruleset = libc.call("syscall", libc.LANDLOCK_CREATE_RULESET, handled, len(handled), 0)
    rules = dict.fromkeys(("/dev", "/proc"), rights & (_WRITE_FILE | _TRUNCATE))
    for folder, allowed in (rules | dict.fromkeys(writable, rights)).items():
        with suppress(FileNotFoundError):
            descriptor = os.open(folder, os.O_PATH)
            rule = struct.pack("=Qi", allowed, descriptor)
            libc.call("syscall", libc.LANDLOCK_ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0)
            os.close(descriptor)
    libc.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    libc.call("syscall", libc.LANDLOCK_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
