"""Opening users' files, and writing ours so that none is ever left half written."""

import io
import json
import os
import random
import re
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO, TypeAlias

from xopen import xopen

from elastic.errors import InputError

StrPath: TypeAlias = str | os.PathLike[str]

MAX_FILE_BYTES = 512 * 10**6
STANDARD_INPUT = Path("-")
ABANDONED_LOCK_S = 30.0


def shown(path: Path) -> str:
    """A file's name, as messages give it."""
    return "standard input" if path == STANDARD_INPUT else str(path)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """A file of UTF-8, compressed or not, as a stream that can seek. `-` is standard input."""
    try:
        yield io.TextIOWrapper(io.BytesIO(_content(path)), encoding="utf-8-sig", newline="")
    except UnicodeDecodeError:
        raise InputError(
            f"{shown(path)}: not UTF-8 text. Save it as plain text in UTF-8. It may be compressed "
            "with gzip, bzip2, xz or zstd, but not be a workbook or a zip archive."
        ) from None


def top_of(stream: TextIO) -> str:
    """Enough to tell a file's format by."""
    top = stream.read(2**16)
    stream.seek(0)
    return top


def is_json(top: str) -> bool:
    return bool(re.match(r'\s*(\{\s*["}]|\[\s*[{\[\]])', top))


def parse_json(source: str, text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise InputError(
            f"{source}, line {line}: the JSON is truncated or damaged. Restore the file, or make "
            "it again in one piece."
        ) from None


def _content(path: Path) -> bytes:
    """All at once, so that what unpacks to too much is refused before any of it is parsed."""
    over = (
        f"is over the limit of {MAX_FILE_BYTES / 1e6:.0f} MB. "
        "Split the file, or drop unused columns."
    )
    if path == STANDARD_INPUT and sys.stdin.isatty():
        raise InputError("standard input is a terminal. Pipe a file in, or name one.")
    try:
        size_bytes = 0 if path == STANDARD_INPUT else path.stat().st_size
        if size_bytes <= MAX_FILE_BYTES:
            with xopen(str(path), "rb", threads=0) as stream:
                content = stream.read(MAX_FILE_BYTES + 1)
    except Exception as error:  # each decompressor has errors of its own
        if cause := getattr(error, "strerror", None):
            raise InputError(f"{shown(path)}: cannot be read ({cause}). Check the path.") from None
        raise InputError(
            f"{shown(path)}: cannot be unpacked ({error}). Copy it again, or correct its suffix."
        ) from None
    if size_bytes > MAX_FILE_BYTES:
        raise InputError(f"{path}: {size_bytes / 1e6:,.0f} MB {over}")
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{shown(path)}: its text {over}")
    return content


@contextmanager
def atomic_writer(path: Path) -> Iterator[TextIO]:
    """Write to a neighbouring file, which takes the place of `path` only when it is whole."""
    try:
        if path.exists() and not path.is_file():
            # A pipe or /dev/stdout must be written to, never replaced.
            with path.open("w", encoding="utf-8", newline="") as stream:
                yield stream
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with draft.open("x", encoding="utf-8", newline="") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"{path}: cannot be written ({error.strerror}). Choose another path."
        ) from None


@contextmanager
def briefly_locked(path: Path) -> Iterator[None]:
    """Around reading, changing and writing a file that other machines may write too.

    The lock is a folder, since making one is atomic even on file systems whose locks are local.
    """
    lock, holder, since_s = path.with_name(f".{path.name}.writing"), None, time.monotonic()
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        try:
            lock.mkdir()
            break
        except FileExistsError:
            time.sleep(random.SystemRandom().uniform(0.005, 0.05))
        # Machines' clocks differ, so a dead holder shows by its lock not changing.
        with suppress(FileNotFoundError):
            if (stamp := lock.stat().st_mtime_ns) != holder:
                holder, since_s = stamp, time.monotonic()
            elif time.monotonic() - since_s > ABANDONED_LOCK_S:
                lock.rmdir()
    try:
        yield
    finally:
        with suppress(FileNotFoundError):
            lock.rmdir()
