"""Keeping the controllers of one machine, whoever runs them, off each other's devices.

A lock is an open descriptor. A job inherits those of its devices, so they last as long as it does.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from elastic.common.errors import ElasticError

_VARIABLE, _USUAL_FOLDER = "ELASTIC_LOCK_DIR", "/tmp/elastic-devices"


def take(device: str) -> int | None:
    """Its lock, which closing releases. None if the device is taken."""
    folder = Path(os.environ.get(_VARIABLE) or _USUAL_FOLDER)
    try:
        descriptor = _opened(folder / f"{device}.lock")
    except OSError as error:
        raise ElasticError(
            f"Devices cannot be locked in {folder} ({error.strerror}). Set {_VARIABLE} to a "
            "folder that all who run jobs on this machine can write to."
        ) from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def _opened(path: Path) -> int:
    """Made if need be, so that any user can lock it."""
    with suppress(FileExistsError):
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o1777)
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    os.fchmod(descriptor, 0o644)
    return descriptor
