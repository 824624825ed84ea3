"""Opening users' files, and writing ours so that none is ever left half written."""

import io
import json
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, TypeAlias

from xopen import xopen

from elastic.destinations import is_stream, own_descriptor
from elastic.errors import InputError, ReaderGoneError
from elastic.run_files import note_input, recheck_output

if TYPE_CHECKING:
    from filelock import BaseFileLock

StrPath: TypeAlias = str | os.PathLike[str]

MAX_FILE_BYTES = 512 * 10**6
STANDARD_INPUT = Path("-")


def shown(path: Path) -> str:
    """A file's name, as messages give it."""
    return "standard input" if path == STANDARD_INPUT else str(path)


def will_read(path: Path) -> None:
    """Refuse an input that is also one of the run's outputs."""
    note_input(0 if path == STANDARD_INPUT else path, shown(path))


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """A file of UTF-8, compressed or not, as a stream that can seek. `-` is standard input."""
    will_read(path)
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
def _blamed_on(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise ReaderGoneError(f"{path}: its reader has closed the pipe.") from None
    except OSError as error:
        raise InputError(
            f"{path}: cannot be written ({error.strerror}). Choose another path."
        ) from None


class _Output(io.FileIO):
    """Its own errors name it. Those of whatever runs while it is open are left as they are."""

    def __init__(self, descriptor: int, shown_as: Path) -> None:
        self._shown_as = shown_as
        super().__init__(descriptor, "w")

    def write(self, content: Any, /) -> int:
        with _blamed_on(self._shown_as):
            return os.write(self.fileno(), content)

    def as_text(self) -> TextIO:
        return io.TextIOWrapper(io.BufferedWriter(self), encoding="utf-8", newline="")


@contextmanager
def atomic_writer(path: Path) -> Iterator[TextIO]:
    """Write to a neighbouring file, which takes the place of `path` only when it is whole.

    A pipe, a device or an open descriptor such as /dev/stdout is added to, and never replaced.
    """
    with _blamed_on(path):
        descriptor = _opened_stream(path) if is_stream(path) else None
    if descriptor is not None:
        with _Output(descriptor, path).as_text() as stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with _blamed_on(path):
            descriptor = _opened_draft(draft, target)
        with _Output(descriptor, path).as_text() as stream:
            yield stream
            with _blamed_on(path):
                stream.flush()
                os.fsync(descriptor)
        recheck_output(path)
        with _blamed_on(path):
            draft.replace(target)
    finally:
        with suppress(OSError):
            draft.unlink()


def _opened_stream(path: Path) -> int:
    if (descriptor := own_descriptor(path)) is None:
        return os.open(path, os.O_WRONLY | os.O_APPEND)
    if sys.stdout:
        sys.stdout.flush()  # what was printed earlier comes first
    # A copy shares the position, so what is printed later does not land on top.
    return os.dup(descriptor)


def _opened_draft(draft: Path, target: Path) -> int:
    """With the owner and permissions of the file that it will replace, and never wider ones."""
    target.parent.mkdir(parents=True, exist_ok=True)
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    try:
        old = target.stat()
    except FileNotFoundError:
        return os.open(draft, flags, 0o666)
    descriptor = os.open(draft, flags, 0o600)
    # Only root may give a file away, and some file systems have no owners or modes at all.
    for owner in (-1, old.st_uid) if hasattr(os, "fchown") else ():
        with suppress(OSError):
            os.fchown(descriptor, owner, old.st_gid)
    with suppress(OSError):
        shutil.copystat(target, draft)  # unlike copymode, with its access lists
        os.utime(draft)
        if draft.stat().st_gid != old.st_gid:  # another group gets no more than everyone does
            draft.chmod(old.st_mode & (0o707 | (old.st_mode & 0o7) << 3))
    return descriptor


def lock_for(path: Path, purpose: str, timeout_s: float = -1) -> "BaseFileLock":
    """The system holds it, so it ends with its process and is never broken by another."""
    from filelock import FileLock  # here, since it loads asyncio

    # The empty file stays, and the folder's other users must be able to lock it too.
    return FileLock(path.with_name(f".{path.name}.{purpose}"), timeout=timeout_s, mode=0o666)
