"""The Linux system calls that Python does not wrap."""

import ctypes
import os

# These came after Linux gave new calls one number on every architecture.
MOUNT_SETATTR = 442
LANDLOCK_CREATE_RULESET, LANDLOCK_ADD_RULE, LANDLOCK_RESTRICT_SELF = 444, 445, 446


def call(function: str, *arguments: int | str | bytes | None) -> int:
    """Call a function of the C library. Raises `OSError` if it fails."""
    converted: list[object] = []
    for argument in arguments:
        if isinstance(argument, int):
            converted.append(ctypes.c_long(argument))
        else:
            converted.append(argument if argument is None else os.fsencode(argument))
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*converted)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
    return result
