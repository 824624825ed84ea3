"""Opening users' files, and writing ours so that none is ever left half written."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO, TypeAlias

from elastic.errors import InputError

StrPath: TypeAlias = str | os.PathLike[str]

MAX_FILE_BYTES = 512 * 10**6


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a UTF-8 file for reading; whatever prevents that becomes an `InputError`."""
    try:
        if (size_bytes := path.stat().st_size) > MAX_FILE_BYTES:
            raise InputError(
                f"{path}: {size_bytes / 1e6:,.0f} MB is over the limit of "
                f"{MAX_FILE_BYTES / 1e6:.0f} MB. Split the file, or drop unused columns."
            )
        with path.open(encoding="utf-8-sig", newline="") as stream:
            yield stream
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text. Save it as plain text in UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None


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
