"""Opening users' files, and writing ours so that none is ever left half written."""

import io
import json
import os
import re
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, TypeAlias

from xopen import xopen

from elastic.errors import InputError

if TYPE_CHECKING:
    from filelock import BaseFileLock

StrPath: TypeAlias = str | os.PathLike[str]

MAX_FILE_BYTES = 512 * 10**6
STANDARD_INPUT = Path("-")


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
def _blamed_on(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{path}: cannot be written ({error.strerror}). Choose another path."
        ) from None


class _Output(io.FileIO):
    """Its own errors name it. Those of whatever runs while it is open are left as they are."""

    def __init__(self, path: Path, mode: str, shown_as: Path) -> None:
        self._shown_as = shown_as
        with _blamed_on(shown_as):
            super().__init__(path, mode)

    def write(self, content: Any, /) -> int:
        with _blamed_on(self._shown_as):
            return super().write(content)

    def as_text(self) -> TextIO:
        return io.TextIOWrapper(io.BufferedWriter(self), encoding="utf-8", newline="")


@contextmanager
def atomic_writer(path: Path) -> Iterator[TextIO]:
    """Write to a neighbouring file, which takes the place of `path` only when it is whole."""
    with _blamed_on(path):
        # A pipe or /dev/stdout must be written to, never replaced.
        is_special, target = path.exists() and not path.is_file(), path.resolve()
        if not is_special:
            target.parent.mkdir(parents=True, exist_ok=True)
    if is_special:
        with _Output(path, "w", path).as_text() as stream:
            yield stream
        return
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with _Output(draft, "x", path).as_text() as stream:
            yield stream
            with _blamed_on(path):
                stream.flush()
                os.fsync(stream.fileno())
        with _blamed_on(path):
            draft.replace(target)
    finally:
        with suppress(OSError):
            draft.unlink()


def lock_for(path: Path, purpose: str, timeout_s: float = -1) -> "BaseFileLock":
    """The system holds it, so it ends with its process and is never broken by another."""
    from filelock import FileLock  # here, since it loads asyncio

    # The empty file stays, and the folder's other users must be able to lock it too.
    return FileLock(path.with_name(f".{path.name}.{purpose}"), timeout=timeout_s, mode=0o666)
