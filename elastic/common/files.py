"""Reading users' files, writing whole files, and keeping a run's outputs off its inputs.

Inside `one_run`, a command claims its outputs first, and every input is noted as it is opened. So
a clash stops the run while it is still loading, however the two paths were spelled.
"""

import errno
import io
import json
import os
import re
import shutil
import stat
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO, TypeAlias

from elastic.common.errors import InputError

if TYPE_CHECKING:
    from filelock import BaseFileLock

StrPath: TypeAlias = str | os.PathLike[str]

MAX_FILE_BYTES = 512 * 10**6
STANDARD_INPUT = Path("-")
WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF)
"""The ways in which a write to a file that is already open can fail, other than a broken pipe."""


# Reading.


def shown(path: Path) -> str:
    """The name by which messages call an input file."""
    return "standard input" if path == STANDARD_INPUT else str(path)


@contextmanager
def open_text(path: Path, errors: str = "strict") -> Iterator[TextIO]:
    """Open a UTF-8 file, compressed or not, as a stream that can seek. `-` is standard input.

    `errors` is as in `open`.
    """
    will_read(path)
    try:
        content = io.BytesIO(_read_bytes(path))
        yield io.TextIOWrapper(content, encoding="utf-8-sig", errors=errors, newline="")
    except UnicodeDecodeError:
        raise not_utf8(shown(path)) from None


def not_utf8(source: str) -> InputError:
    """The error for a file that is not text, or is in another encoding."""
    return InputError(
        f"{source}: not UTF-8 text. Save it as plain text in UTF-8. It may be compressed with "
        "gzip, bzip2, xz or zstd, but not be a workbook or a zip archive."
    )


def peek(stream: TextIO) -> str:
    """Read enough of a stream's start to tell its format by, and rewind it."""
    top = stream.read(2**16)
    stream.seek(0)
    return top


def is_json(top: str) -> bool:
    """Whether a file that starts with this text holds a JSON object, or a list of them."""
    return bool(re.match(r'\s*(\{\s*["}]|\[\s*[{\[\]])', top))


def parse_json(source: str, text: str, first_line: int = 1) -> Any:
    """Parse text that starts at `first_line` of the file `source`, which an error then names."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise InputError(
            f"{source}, line {line}: the JSON is truncated or damaged. Restore the file, or make "
            "it again in one piece."
        ) from None


def _read_bytes(path: Path) -> bytes:
    """Unpack a whole file at once, so that one that is too large is refused before any parsing."""
    from xopen import xopen  # here, since it would slow every command's start

    too_large = (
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
        raise InputError(f"{path}: {size_bytes / 1e6:,.0f} MB {too_large}")
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{shown(path)}: its text {too_large}")
    return content


# Writing.


@contextmanager
def atomic_writer(path: Path) -> Iterator[TextIO]:
    """Open a text stream whose content replaces `path` only if the block ends without an error.

    A pipe, a device or an open descriptor such as /dev/stdout is written directly instead.

    Raises:
        InputError: The path cannot be written, or the disk is full.
        BrokenPipeError: The reader of a pipe has left.
    """
    is_in_block = False
    try:
        with _open_output(path) as stream:
            is_in_block = True
            yield stream
            is_in_block = False
    except OSError as error:
        # The block may run a user's policy, whose own errors are not this file's fault.
        if error.errno == errno.EPIPE or (is_in_block and error.errno not in WRITE_ERRNOS):
            raise
        raise _cannot_write(str(path), error) from None


def lock_for(path: Path, purpose: str, timeout_s: float = -1) -> "BaseFileLock":
    """A lock on `path` for one purpose, held by the system, so that it ends with its process."""
    from filelock import FileLock  # here, since it loads asyncio

    # The empty file stays, and the folder's other users must be able to lock it too.
    return FileLock(path.with_name(f".{path.name}.{purpose}"), timeout=timeout_s, mode=0o666)


def _open_output(path: Path) -> AbstractContextManager[TextIO]:
    if (descriptor := _descriptor_named_by(path)) is not None:
        print(end="", flush=True)  # what was printed earlier comes first
        # Opened anew, a redirected file would have two positions, and prints would land on top.
        return open(descriptor, "w", encoding="utf-8", newline="", closefd=False)
    if path.exists() and not path.is_file():
        return path.open("a", encoding="utf-8", newline="")
    return _replace_when_whole(Path(os.path.realpath(path)))


@contextmanager
def _replace_when_whole(target: Path) -> Iterator[TextIO]:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.touch(0o600 if target.exists() else 0o666, exist_ok=False)
        with draft.open("w", encoding="utf-8", newline="") as stream:
            with suppress(OSError):  # the file is new, or its file system has no permissions
                _copy_permissions(target, draft)
            yield stream
            stream.flush()
            os.fsync(stream)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _copy_permissions(source: Path, draft: Path) -> None:
    old, new = source.stat(), draft.stat()
    shutil.copystat(source, draft)  # unlike copymode, with the access lists
    os.utime(draft)
    if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        try:
            os.chown(draft, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
        except OSError:  # so it has another group, which gets no more than everyone does
            draft.chmod(old.st_mode & (0o707 | (old.st_mode & 0o7) << 3))


def _descriptor_named_by(path: Path) -> int | None:
    """The open descriptor that a path stands for: 1 for /dev/stdout, /dev/fd/1 or a link to one."""
    if not path.exists():
        return None
    if path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve():
        return int(path.name)
    return _descriptor_named_by(path.parent / path.readlink()) if path.is_symlink() else None


def _cannot_write(name: str, error: OSError) -> InputError:
    return InputError(f"{name}: cannot be written ({error.strerror}). Choose another path.")


# Keeping outputs off inputs.

_FileId: TypeAlias = tuple[int, int] | str


class _RunFiles(NamedTuple):
    """The files that one run has used so far, each with the words that a message calls it by."""

    inputs: dict[_FileId, str]
    outputs: dict[_FileId, str]
    updated: set[_FileId]
    """The outputs that the run may also read."""


_run_files: ContextVar[_RunFiles | None] = ContextVar("run_files", default=None)


@contextmanager
def one_run() -> Iterator[None]:
    """Check the inputs and outputs in this block against each other, and an enclosing block's."""
    token = _run_files.set(_run_files.get() or _RunFiles({}, {}, set()))
    try:
        yield
    finally:
        _run_files.reset(token)


def will_read(path: Path) -> None:
    """Note an input of the current run, and refuse it if it is also one of the outputs."""
    run = _run_files.get()
    if run and (file := _file_id(0 if path == STANDARD_INPUT else path)):
        run.inputs.setdefault(file, f"{shown(path)}, which this run reads")
        if file in run.outputs and file not in run.updated:
            raise _would_overwrite(run.outputs[file], run.inputs[file])


def claim_output(label: str, path: Path, *, is_updated: bool = False) -> None:
    """Refuse an output that could not be written, or would destroy another file of the run.

    Args:
        label: What messages call the output, such as `--report page.html`.
        path: Where it will be written.
        is_updated: Whether the code that replaces the file may read it from now on.
    """
    try:
        _check_writable(path)
    except IsADirectoryError:
        raise InputError(f"{label} is a folder. Name a file.") from None
    except OSError as error:
        raise _cannot_write(label, error) from None
    if not ((run := _run_files.get()) and (file := _file_id(path))):
        return
    if file in run.inputs:
        raise _would_overwrite(label, run.inputs[file])
    if _descriptor_named_by(path) not in (1, 2):  # several outputs may be printed in turn
        if file in run.outputs:
            raise _would_overwrite(label, f"another output of this run ({run.outputs[file]})")
        for descriptor, name in ((1, "standard output"), (2, "standard error")):
            if file == _file_id(descriptor):
                raise _would_overwrite(label, f"the file that {name} goes to")
    run.outputs[file] = label
    if is_updated:
        run.updated.add(file)


def _check_writable(path: Path) -> None:
    """Raise the `OSError` that writing to `path` would, and leave nothing behind."""
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(path.stat().st_mode):
            raise IsADirectoryError
    if (descriptor := _descriptor_named_by(path)) is not None:
        os.write(descriptor, b"")
    elif path.is_file() or not path.exists():
        folder = next(parent for parent in path.resolve().parents if parent.exists())
        tempfile.TemporaryFile(dir=folder).close()
    elif not os.access(path, os.W_OK):  # opening a named pipe would end its reader's input
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def _file_id(file: Path | int) -> _FileId | None:
    """A key that all of a file's names share. None for a pipe or a device, which holds nothing."""
    try:
        found = os.stat(file)  # noqa: PTH116
    except (OSError, ValueError):
        return None if isinstance(file, int) or "\0" in str(file) else os.path.realpath(file)
    return (found.st_dev, found.st_ino) if stat.S_ISREG(found.st_mode) else None


def _would_overwrite(label: str, other: str) -> InputError:
    return InputError(f"{label} would overwrite {other}. Choose another path.")
