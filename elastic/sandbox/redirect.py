"""Python's own file functions, replaced by ones that go through the shadow."""

import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from functools import partial, update_wrapper
from typing import Any, Self

from elastic.sandbox.plan import path_of
from elastic.sandbox.shadow import Place, Shadow

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_READERS = ("stat", "lstat", "access", "readlink", "chdir", "statvfs", "getxattr", "listxattr")
_CHANGERS = ("chmod", "chown", "lchown", "utime", "truncate", "setxattr", "removexattr", "chflags")
_NEVER_FOLLOW = ("lstat", "readlink", "lchown")
_FLAGS_BY_LETTER = {
    "w": os.O_CREAT | os.O_TRUNC,
    "a": os.O_CREAT | os.O_APPEND,
    "x": os.O_CREAT | os.O_EXCL,
}


def flags_of(mode: str) -> int:
    """The flags of `os.open` that a mode of `open` stands for."""
    flags = sum(own for letter, own in _FLAGS_BY_LETTER.items() if letter in mode)
    if "+" in mode:
        return flags | os.O_RDWR
    return flags | os.O_WRONLY if flags else os.O_RDONLY


class Redirected:
    """Stands in for a built-in function. Like one, it is never bound, and pickles by name."""

    __name__: str

    def __init__(self, real: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        update_wrapper(self, real)
        self._call = partial(replacement, real)

    def __call__(self, /, *given: Any, **named: Any) -> Any:
        return self._call(*given, **named)

    def __reduce__(self) -> str:
        return self.__name__


def replace_in_os(name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` gets the real function, and then the caller's arguments."""
    if (real := getattr(os, name, None)) is None:
        return
    redirected = Redirected(real, replacement)
    for module in (os, sys.modules["posix"]):  # the import system uses the second
        setattr(module, name, redirected)
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if real in able:
            able.add(redirected)


class FileFunctions:
    """Each method stands in for some functions, and takes the real one as its first argument."""

    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow

    def install(self) -> None:
        replacements: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(_READERS, self._read),
            **dict.fromkeys(_CHANGERS, self._change),
            **dict.fromkeys(("mkdir", "mkfifo", "mknod"), self._create),
            **dict.fromkeys(("remove", "unlink", "rmdir"), self._remove),
            **dict.fromkeys(("rename", "replace"), self._rename),
            "symlink": self._symlink,
            "link": self._link,
            "open": self._open_descriptor,
            "listdir": self._listdir,
            "scandir": self._scandir,
            "getcwd": lambda real: self._shadow.as_seen(real()),
        }
        for name, replacement in replacements.items():
            replace_in_os(name, replacement)
        real_open, redirected_open = open, Redirected(open, self._open)
        # Besides `builtins` and `io`, modules such as `bz2` have taken it under other names.
        for module in list(sys.modules.values()):
            for name, value in list(getattr(module, "__dict__", {}).items()):
                if value is real_open:
                    setattr(module, name, redirected_open)
        vars(io)["FileIO"] = self._file_io_class()

    def path_to_open(self, path: Any, flags: int, dir_fd: int | None = None) -> Any:
        """What to open in place of `path`. Anything that is not a path is left as it is."""
        if not isinstance(path, str | bytes | os.PathLike):
            return path
        follow = not flags & (os.O_NOFOLLOW | os.O_EXCL)
        if flags & WRITING:
            place = self._shadow.find(os.fsdecode(path), dir_fd, follow=follow)
            return self._shadow.to_open(place, flags)
        found = self._shadow.find_to_read(os.fsdecode(path), dir_fd, follow=follow)
        return found.actual if found else path

    def _open(self, real: Any, file: Any, mode: str = "r", *given: Any, **named: Any) -> Any:
        actual, opener = self._opened_or_redirected(file, mode, named.pop("opener", None))
        try:
            stream = real(actual, mode, *given, **named)
        except OSError as error:
            error.filename = file if isinstance(file, int) else os.fspath(file)
            raise
        if actual is not file or opener:
            buffer = getattr(stream, "buffer", stream)
            getattr(buffer, "raw", buffer).name = os.fspath(file)
        return stream

    def _opened_or_redirected(self, file: Any, mode: str, opener: Any) -> tuple[Any, bool]:
        """A caller's opener calls `os.open` itself, so it gets the path as it is."""
        if opener and not isinstance(file, int):
            return opener(os.fspath(file), flags_of(mode) | os.O_CLOEXEC), True
        return self.path_to_open(file, flags_of(mode)), False

    def _file_io_class(self) -> type:
        real, opened_or_redirected = io.FileIO, self._opened_or_redirected

        class LikeTheRealOne(type):
            def __instancecheck__(cls, thing: object) -> bool:
                return (
                    isinstance(thing, real) if cls is FileIO else super().__instancecheck__(thing)
                )

        class FileIO(io.FileIO, metaclass=LikeTheRealOne):  # type: ignore[metaclass]
            def __init__(
                self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None
            ) -> None:
                super().__init__(opened_or_redirected(file, mode, opener)[0], mode, closefd)
                self.name = file

        return FileIO

    def _open_descriptor(
        self, real: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> Any:
        return real(self.path_to_open(path, flags, dir_fd), flags, mode, dir_fd=dir_fd)

    def _read(self, real: Any, path: Any = None, *given: Any, **named: Any) -> Any:
        place = None
        if isinstance(path, str | bytes | os.PathLike):
            follow = _follows(real, named)
            place = self._shadow.find_to_read(os.fsdecode(path), named.get("dir_fd"), follow=follow)
        if place is None:
            return real(path, *given, **named)
        try:
            return real(_like(path, place.actual), *given, **named)
        except OSError as error:
            error.filename = os.fspath(path)
            raise

    def _change(self, real: Any, path: Any, *given: Any, **named: Any) -> Any:
        if not isinstance(path, int):
            place = self._shadow.find(
                os.fsdecode(path), named.get("dir_fd"), follow=_follows(real, named)
            )
            path = self._shadow.to_change(place)
        return real(path, *given, **named)

    def _create(
        self, real: Any, path: Any, *given: Any, dir_fd: int | None = None, **named: Any
    ) -> None:
        self._shadow.require_absent(place := self._entry(path, dir_fd))
        real(actual := self._shadow.to_create(place), *given, **named)
        if actual != place.path:
            self._shadow.changed()

    def _symlink(
        self, real: Any, src: Any, dst: Any, target_is_directory: bool = False, **named: Any
    ) -> None:
        self._create(partial(real, src), dst, **named)

    def _link(self, real: Any, src: Any, dst: Any, **named: Any) -> None:
        """A second name for a real file would be a way to write to it, so it names the copy."""
        source = self._shadow.to_change(self._entry(src, named.get("src_dir_fd")))
        self._create(partial(real, source), dst, dir_fd=named.get("dst_dir_fd"))

    def _remove(self, real: Any, path: Any, *, dir_fd: int | None = None) -> None:
        self._shadow.remove(self._entry(path, dir_fd), is_folder=real.__name__ == "rmdir")

    def _rename(self, real: Any, src: Any, dst: Any, **named: Any) -> None:
        source = self._entry(src, named.get("src_dir_fd"))
        self._shadow.rename(source, self._entry(dst, named.get("dst_dir_fd")))

    def _listdir(self, real: Any, path: Any = None) -> Any:
        if (folder := self._changed_folder(path)) is None:
            return real(path)
        return [_like(path, name) for name in self._shadow.names_in(folder)]

    def _scandir(self, real: Any, path: Any = None) -> Any:
        if (folder := self._changed_folder(path)) is None:
            return real(path)
        prefix = "" if isinstance(path, int) else os.fsdecode(path or ".")
        return _Entries(
            _Entry(_like(path, name), _like(path, os.path.join(prefix, name)), folder.path)
            for name in self._shadow.names_in(folder)
        )

    def _changed_folder(self, path: Any) -> Place | None:
        if isinstance(path, int):
            path = self._shadow.as_seen(path_of(path))
        return self._shadow.find_to_read(
            os.fsdecode("." if path is None else path), None, follow=True
        )

    def _entry(self, path: Any, dir_fd: int | None) -> Place:
        """The name itself, even if it is a symbolic link."""
        return self._shadow.find(os.fsdecode(path), dir_fd, follow=False)


def _follows(real: Any, named: dict[str, Any]) -> bool:
    return named.get("follow_symlinks", True) and real.__name__ not in _NEVER_FOLLOW


def _like(given: Any, text: str) -> Any:
    """Whoever gives a path as bytes gets bytes back."""
    return os.fsencode(text) if isinstance(given, bytes) else text


class _Entry:
    """As `os.DirEntry`, which Python code cannot make."""

    def __init__(self, name: Any, path: Any, folder: str) -> None:
        self.name, self.path = name, path
        self._whole_path = os.path.join(folder, os.fsdecode(name))

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._whole_path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISDIR(self._mode(follow_symlinks))

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISREG(self._mode(follow_symlinks))

    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self._mode(False))

    def is_junction(self) -> bool:
        return False

    def _mode(self, follow_symlinks: bool) -> int:
        try:
            return self.stat(follow_symlinks=follow_symlinks).st_mode
        except FileNotFoundError:
            return 0


class _Entries:
    """As the iterator that `os.scandir` returns."""

    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
