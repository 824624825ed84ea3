"""Python's own file functions, replaced by ones that go through the shadow."""

import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial, update_wrapper
from typing import Any

from elastic.common.sandbox.plan import path_of
from elastic.common.sandbox.shadow import ResolvedPath, Shadow

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_READERS = ("stat", "lstat", "access", "readlink", "chdir", "statvfs", "getxattr", "listxattr")
_MODIFIERS = ("chmod", "chown", "lchown", "utime", "truncate", "setxattr", "removexattr", "chflags")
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
    """A replacement for a built-in function. Like one, it is never bound, and pickles by name."""

    __name__: str

    def __init__(self, real: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        update_wrapper(self, real)
        self._call = partial(replacement, real)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__name__


def replace_in_os(name: str, replacement: Callable[..., Any]) -> None:
    """Replace a function of `os`. `replacement` gets the real one, then the caller's arguments."""
    if (real := getattr(os, name, None)) is None:
        return
    redirected = Redirected(real, replacement)
    for module in (os, sys.modules["posix"]):  # the import system uses the second
        setattr(module, name, redirected)
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if real in supported:
            supported.add(redirected)


class FileFunctions:
    """Replacements for Python's file functions. Each takes the real one as its first argument."""

    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow

    def install(self) -> None:
        """Replace `open`, `io.FileIO` and the file functions of `os`, in this whole process."""
        replacements: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(_READERS, self._read),
            **dict.fromkeys(_MODIFIERS, self._modify),
            **dict.fromkeys(("mkdir", "mkfifo", "mknod"), self._create),
            **dict.fromkeys(("remove", "unlink", "rmdir"), self._remove),
            **dict.fromkeys(("rename", "replace"), self._rename),
            "symlink": self._symlink,
            "link": self._link,
            "open": self._open_descriptor,
            "listdir": self._listdir,
            "scandir": self._scandir,
            "getcwd": lambda real: self._shadow.apparent_path(real()),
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
            resolved = self._shadow.find(os.fsdecode(path), dir_fd, follow=follow)
            return self._shadow.path_to_write(resolved, flags)
        found = self._shadow.find_to_read(os.fsdecode(path), dir_fd, follow=follow)
        return found.actual if found else path

    def _open(self, real: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        actual, has_opener = self._opened_or_redirected(file, mode, kwargs.pop("opener", None))
        try:
            stream = real(actual, mode, *args, **kwargs)
        except OSError as error:
            error.filename = file if isinstance(file, int) else os.fspath(file)
            raise
        if actual is not file or has_opener:
            buffer = getattr(stream, "buffer", stream)
            getattr(buffer, "raw", buffer).name = os.fspath(file)
        return stream

    def _opened_or_redirected(self, file: Any, mode: str, opener: Any) -> tuple[Any, bool]:
        """The path or descriptor to open, and whether it came from the caller's own opener.

        Such an opener calls `os.open` itself, so it gets the path unchanged.
        """
        if opener and not isinstance(file, int):
            return opener(os.fspath(file), flags_of(mode) | os.O_CLOEXEC), True
        return self.path_to_open(file, flags_of(mode)), False

    def _file_io_class(self) -> type:
        real, opened_or_redirected = io.FileIO, self._opened_or_redirected

        class AcceptsRealFileIO(type):
            def __instancecheck__(cls, thing: object) -> bool:
                return (
                    isinstance(thing, real) if cls is FileIO else super().__instancecheck__(thing)
                )

        class FileIO(io.FileIO, metaclass=AcceptsRealFileIO):  # type: ignore[metaclass]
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

    def _read(self, real: Any, path: Any = None, *args: Any, **kwargs: Any) -> Any:
        resolved = None
        if isinstance(path, str | bytes | os.PathLike):
            dir_fd, follow = kwargs.get("dir_fd"), _follows(real, kwargs)
            resolved = self._shadow.find_to_read(os.fsdecode(path), dir_fd, follow=follow)
        if resolved is None:
            return real(path, *args, **kwargs)
        try:
            return real(_same_type_as(path, resolved.actual), *args, **kwargs)
        except OSError as error:
            error.filename = os.fspath(path)
            raise

    def _modify(self, real: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(path, int):
            dir_fd, follow = kwargs.get("dir_fd"), _follows(real, kwargs)
            resolved = self._shadow.find(os.fsdecode(path), dir_fd, follow=follow)
            path = self._shadow.path_to_change(resolved)
        return real(path, *args, **kwargs)

    def _create(
        self, real: Any, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any
    ) -> None:
        self._shadow.require_absent(resolved := self._entry(path, dir_fd))
        real(actual := self._shadow.path_to_create(resolved), *args, **kwargs)
        if actual != resolved.path:
            self._shadow.mark_changed()

    def _symlink(
        self, real: Any, src: Any, dst: Any, target_is_directory: bool = False, **kwargs: Any
    ) -> None:
        self._create(partial(real, src), dst, **kwargs)

    def _link(self, real: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        """Link to a copy of the file, since a link to the real one would be a way to change it."""
        source = self._shadow.path_to_change(self._entry(src, kwargs.get("src_dir_fd")))
        self._create(partial(real, source), dst, dir_fd=kwargs.get("dst_dir_fd"))

    def _remove(self, real: Any, path: Any, *, dir_fd: int | None = None) -> None:
        self._shadow.remove(self._entry(path, dir_fd), is_folder=real.__name__ == "rmdir")

    def _rename(self, real: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source = self._entry(src, kwargs.get("src_dir_fd"))
        self._shadow.rename(source, self._entry(dst, kwargs.get("dst_dir_fd")))

    def _listdir(self, real: Any, path: Any = None) -> Any:
        if (folder := self._changed_folder(path)) is None:
            return real(path)
        return [_same_type_as(path, name) for name in self._shadow.names_in(folder)]

    def _scandir(self, real: Any, path: Any = None) -> Any:
        if (folder := self._changed_folder(path)) is None:
            return real(path)
        prefix = "" if isinstance(path, int) else os.fsdecode(path or ".")
        paths = [os.path.join(prefix, name) for name in self._shadow.names_in(folder)]
        return _ScandirIterator(_DirEntry(_same_type_as(path, one), folder.path) for one in paths)

    def _changed_folder(self, path: Any) -> ResolvedPath | None:
        if isinstance(path, int):
            path = self._shadow.apparent_path(path_of(path))
        return self._shadow.find_to_read(
            os.fsdecode("." if path is None else path), None, follow=True
        )

    def _entry(self, path: Any, dir_fd: int | None) -> ResolvedPath:
        """Resolve a path without following a symbolic link at its end."""
        return self._shadow.find(os.fsdecode(path), dir_fd, follow=False)


def _follows(real: Any, kwargs: dict[str, Any]) -> bool:
    return kwargs.get("follow_symlinks", True) and real.__name__ not in _NEVER_FOLLOW


def _same_type_as(path: Any, text: str) -> Any:
    """Encode a result if the caller gave its path as bytes, as the real functions do."""
    return os.fsencode(text) if isinstance(path, bytes) else text


class _DirEntry:
    """An imitation of `os.DirEntry`, which Python code cannot construct."""

    def __init__(self, path: Any, folder: str) -> None:
        self.name, self.path = os.path.basename(path), path
        self._whole_path = os.path.join(folder, os.fsdecode(self.name))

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


class _ScandirIterator(Iterator[_DirEntry], AbstractContextManager[Any]):
    """An imitation of the iterator that `os.scandir` returns."""

    def __init__(self, entries: Iterator[_DirEntry]) -> None:
        self._entries = entries

    def __next__(self) -> _DirEntry:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
