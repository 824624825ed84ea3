"""What an output's path leads to: a file to replace, or a stream to add to."""

import os
import re
import sys
from os import readlink  # the real one, which a sandbox does not replace
from pathlib import Path

_DESCRIPTOR = re.compile(r"/(?:dev|proc/(?P<pid>\d+)(?:/task/\d+)?)/fd/(?P<number>\d{1,9})")
_MOST_LINKS = 40  # as Linux follows


def is_stream(path: Path) -> bool:
    """A pipe, a device, or whatever some process already has open, as with /dev/stdout."""
    return bool(_descriptor_behind(path)) or (path.exists() and not path.is_file())


def own_descriptor(path: Path) -> int | None:
    """1 for /dev/stdout, /dev/fd/1, /proc/self/fd/1 and any link to one of them."""
    found = _descriptor_behind(path)
    if found and found["pid"] in (None, Path(os.path.realpath("/proc/self")).name):
        return int(found["number"])
    return None


def path_of(descriptor: int) -> str:
    """Where an open file or folder is now."""
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return readlink(f"/proc/self/fd/{descriptor}")  # noqa: PTH115


def obstacle_to(path: Path) -> str | None:
    """Why writing there would fail and what to do, to follow the path in a message."""
    try:
        if (descriptor := own_descriptor(path)) is not None:
            return _obstacle_to_descriptor(descriptor)
        if path.is_dir():
            return "is a folder. Name a file."
        if is_stream(path):
            return None if os.access(path, os.W_OK) else "cannot be written. Choose another path."
        target = Path(os.path.realpath(path))
        if target.is_symlink():
            return "is a link that leads back to itself. Choose another path."
        folder = next(parent for parent in target.parents if parent.exists())
    except OSError as error:
        return f"cannot be written ({error.strerror}). Choose another path."
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        return f"cannot be written under {folder}. Choose another path."
    return None


def _obstacle_to_descriptor(descriptor: int) -> str | None:
    try:
        os.write(descriptor, b"")
    except OSError as error:
        return f"cannot be written ({error.strerror}). Redirect it to a file, or name one."
    return None


def _descriptor_behind(path: Path) -> re.Match[str] | None:
    """One link at a time, since the last leads on to the open file and hides how it was opened."""
    for _ in range(_MOST_LINKS):
        path = Path(os.path.realpath(path.parent), path.name)
        if (found := _DESCRIPTOR.fullmatch(str(path))) or not path.is_symlink():
            return found
        path = path.parent / path.readlink()
    return None
