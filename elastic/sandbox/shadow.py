"""Copy-on-write in Python, for the writes that no overlay takes.

A file that the script writes gets a copy in the shadow folder, under its whole path. One that it
removes gets a marker. All of that is on disk, so the script's processes see each other's changes.
"""

# `redirect` replaces the functions of `os`, and with them those of `os.path` and `pathlib` that
# touch the disk. This module takes the real ones first, and uses no others.

import errno
import hashlib
import os
import stat
from contextlib import suppress
from functools import lru_cache
from io import FileIO
from itertools import accumulate
from os import (
    chmod,
    chown,
    getcwd,
    link,
    listdir,
    lstat,
    mkdir,
    readlink,
    rename,
    rmdir,
    symlink,
    unlink,
    utime,
)
from os import open as open_descriptor
from os.path import dirname, join, split
from threading import get_ident
from typing import NamedTuple

from elastic.sandbox.plan import KERNEL_FOLDERS, SHARED_MEMORY, SandboxPlan, is_within, path_of

_MOST_LINKS = 40  # as Linux follows
_COPY_BYTES = 2**20


class Place(NamedTuple):
    """A name in the script's view of the files. There may be nothing by that name."""

    path: str
    """Absolute, with its links followed."""
    actual: str
    """Where to read it: `path` itself, or its copy. A real folder is always read in place."""
    has_copy: bool
    """For a real folder, whether anything under it has changed."""
    is_detour: bool = False
    """Whether the way to it led through a folder or a link that is only in the shadow."""

    @property
    def is_shadowed(self) -> bool:
        return self.actual != self.path


_ROOT = Place("/", "/", has_copy=True)


class Shadow:
    def __init__(self, plan: SandboxPlan) -> None:
        self._plan, self._root = plan, str(plan.shadow_root)
        self.is_airtight = plan.is_airtight
        self._markers, self._journal = f"{plan.folder}/removed", f"{plan.folder}/journal"
        self._cached_folder = lru_cache(maxsize=4096)(lambda path, version: self._walk(path))

    # Finding things.

    def find(self, path: str, dir_fd: int | None = None, *, follow: bool = True) -> Place:
        """With `follow`, a last part that is a symbolic link is followed too."""
        folder, name = self._split(path, dir_fd)
        return self._step(self._walk(folder), name, follow)

    def find_to_read(self, path: str, dir_fd: int | None, *, follow: bool) -> Place | None:
        """None if the real thing will do. It is quick, since data loaders come this way."""
        if not (path and (version := self._version())):
            return None
        folder, name = self._split(path, dir_fd)
        place = self._step(self._cached_folder(folder, version), name, follow)
        return place if place.has_copy or place.is_shadowed or place.is_detour else None

    def names_in(self, folder: Place) -> list[str]:
        names = listdir(folder.actual)
        if folder.is_shadowed or not folder.has_copy:
            return names
        kept = (name for name in names if not _mode(self._marker(join(folder.path, name))))
        return list(dict.fromkeys([*kept, *listdir(self._root + folder.path)]))

    def as_seen(self, actual: str) -> str:
        """The script's name for a path that the kernel gave, which may be that of a copy."""
        path = actual.removeprefix(self._root)
        is_copy = path != actual and path.startswith("/") and self.find(path).actual == actual
        return path if is_copy else actual

    def is_direct(self, place: Place) -> bool:
        """Whether making, removing or replacing it for real does no harm."""
        plan, path = self._plan, place.path
        if place.is_shadowed:
            return False
        if is_within(path, plan.writable):
            return True
        if is_within(dirname(path), plan.overlaid):
            return _can_copy_up(dirname(path))
        if path.startswith(f"{SHARED_MEMORY}/"):
            return path.split("/")[3] not in plan.old_shared_memory
        return is_within(path, KERNEL_FOLDERS)

    # Changing things.

    def to_create(self, place: Place) -> str:
        """Where to make it. Call `changed` once a folder or a link has been made there."""
        if self.is_direct(place):
            return place.path
        folder = self.find(dirname(place.path))
        if not stat.S_ISDIR(_mode(folder.actual)):
            raise _missing(place)
        self._make_folders(folder.path)
        return self._root + place.path

    def to_change(self, place: Place, *, keeps_content: bool = True) -> str:
        """Where to write to something that exists. It is copied first, if it has to be."""
        if not (mode := _mode(place.actual)):
            raise _missing(place)
        if place.is_shadowed:
            return place.actual
        plan = self._plan
        if is_within(place.path, plan.overlaid) and not is_within(place.path, plan.writable):
            if _can_copy_up(place.path, keeps_content=keeps_content or not stat.S_ISREG(mode)):
                return place.path
        elif self.is_direct(place):
            return place.path
        copy = self._root + place.path
        if stat.S_ISDIR(mode):
            self._make_folders(place.path)
        elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            self._make_folders(dirname(place.path))
            # Ranks may race to append to one log. The first copy wins.
            draft = f"{copy}.{os.getpid()}-{get_ident()}"
            _copy(place.path, draft, keeps_content=keeps_content)
            with suppress(FileExistsError):
                link(draft, copy, follow_symlinks=False)
            unlink(draft)
        else:
            raise _error(errno.EACCES, place)
        return copy

    def to_open(self, place: Place, flags: int) -> str:
        """Where to open it for writing, with these flags of `os.open`."""
        if not _mode(place.actual):
            if flags & os.O_CREAT:
                return self.to_create(place)
        elif flags & os.O_CREAT and flags & os.O_EXCL:
            raise _error(errno.EEXIST, place)
        return self.to_change(place, keeps_content=not flags & os.O_TRUNC)

    def require_absent(self, place: Place) -> None:
        if _mode(place.actual):
            raise _error(errno.EEXIST, place)

    def remove(self, place: Place, *, is_folder: bool) -> None:
        if not (mode := _mode(place.actual)):
            raise _missing(place)
        if stat.S_ISDIR(mode) != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, place)
        if is_folder and self.names_in(place):
            raise _error(errno.ENOTEMPTY, place)
        remove = rmdir if is_folder else unlink
        if self.is_direct(place) and not place.has_copy:
            remove(place.path)
            return
        self._hide(place)
        if place.has_copy:
            remove(self._root + place.path)
        self.changed()

    def rename(self, source: Place, target: Place) -> None:
        mode, old_mode = _mode(source.actual), _mode(target.actual)
        is_folder = stat.S_ISDIR(mode)
        if not mode:
            raise _missing(source)
        if source.path == target.path:
            return
        if is_within(target.path, [source.path]):
            raise _error(errno.EINVAL, target)
        if old_mode and stat.S_ISDIR(old_mode) != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, target)
        if is_folder:
            self._rename_folder(source, target)
            return
        old, new = self.to_change(source), self.to_create(target)
        try:
            rename(old, new)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _copy(old, draft := f"{new}.{os.getpid()}-{get_ident()}")
            rename(draft, new)
            unlink(old)
        if old != source.path:
            self._hide(source)
        if (old, new) != (source.path, target.path):
            self.changed()

    def changed(self) -> None:
        """Have every process look its folders up anew."""
        with FileIO(self._journal, "a") as journal:
            journal.write(b".")

    def _rename_folder(self, source: Place, target: Place) -> None:
        if all(self.is_direct(one) and not one.has_copy for one in (source, target)):
            try:
                rename(source.path, target.path)
                return
            except OSError as error:
                # An overlay cannot rename a folder that was there before it.
                if error.errno not in (errno.EXDEV, errno.EOVERFLOW):
                    raise
        if not _mode(target.actual):
            mkdir(self.to_create(target), _mode(source.actual) | stat.S_IRWXU)
            self.changed()
        elif self.names_in(target):
            raise _error(errno.ENOTEMPTY, target)
        for name in self.names_in(source):
            old, new = (self.find(join(one.path, name), follow=False) for one in (source, target))
            self.rename(old, new)
        self.remove(self.find(source.path), is_folder=True)

    def _hide(self, place: Place) -> None:
        if _mode(place.path):
            self._make_folders(dirname(place.path))
            FileIO(self._marker(place.path), "w").close()

    def _make_folders(self, path: str) -> None:
        """Copy a folder and those above it, without their content."""
        for folder in (self._markers, *accumulate([self._root, *path.split("/")[1:]], join)):
            with suppress(FileExistsError):
                mkdir(folder)
        self.changed()

    def _marker(self, path: str) -> str:
        return join(self._markers, hashlib.sha256(os.fsencode(path)).hexdigest())

    def _version(self) -> int:
        try:
            return lstat(self._journal).st_size
        except FileNotFoundError:
            return 0

    def _split(self, path: str, dir_fd: int | None) -> tuple[str, str]:
        if not path:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        if not path.startswith("/"):
            path = join(self.as_seen(getcwd() if dir_fd is None else path_of(dir_fd)), path)
        return split(path.rstrip("/"))

    def _walk(self, path: str, links: int = 0, after: Place = _ROOT) -> Place:
        """`after` is the link that holds this path, or the folder that it is the parent of."""
        place = _ROOT._replace(is_detour=after.is_detour or after.is_shadowed)
        for name in path.split("/"):
            place = self._step(place, name, True, links)
        return place

    def _step(self, folder: Place, name: str, follow: bool, links: int = 0) -> Place:
        """From a folder to a name in it."""
        if name in ("", "."):
            return folder
        if name == "..":
            return self._walk(dirname(folder.path), links, folder)
        path = join(folder.path, name)
        copy = self._root + path
        copy_mode = _mode(copy) if folder.has_copy else 0
        is_hidden = folder.is_shadowed or (folder.has_copy and _mode(self._marker(path)))
        is_real_folder = stat.S_ISDIR(copy_mode) and stat.S_ISDIR(_mode(path))
        is_shadowed = is_hidden or (copy_mode and not is_real_folder)
        place = Place(path, copy if is_shadowed else path, bool(copy_mode), folder.is_detour)
        if not follow or (target := _link_target(place.actual)) is None:
            return place
        if links == _MOST_LINKS:
            raise _error(errno.ELOOP, place)
        if path.startswith("/proc/") and not _mode(join(folder.path, target)):
            return place  # an open pipe, or an open file that has no name
        return self._walk(join(folder.path, target), links + 1, place)


def _mode(path: str) -> int:
    """0 if there is nothing there."""
    try:
        return lstat(path).st_mode
    except OSError:
        return 0


def _link_target(path: str) -> str | None:
    try:
        return readlink(path)
    except OSError:
        return None


def _can_copy_up(path: str, *, keeps_content: bool = True) -> bool:
    """Have an overlay copy something up. It cannot, if another user or group owns it."""
    try:
        if keeps_content:
            chown(path, -1, -1, follow_symlinks=False)
        else:
            os.close(open_descriptor(path, os.O_WRONLY | os.O_TRUNC))
    except OSError as error:
        return error.errno != errno.EOVERFLOW
    return True


def _copy(source: str, target: str, *, keeps_content: bool = True) -> None:
    """Of a file or a symbolic link, with its mode and times."""
    if (link_target := _link_target(source)) is not None:
        symlink(link_target, target)
        return
    with FileIO(target, "x") as new:
        if keeps_content:
            with FileIO(source) as old:
                while block := old.read(_COPY_BYTES):
                    while block:
                        block = block[new.write(block) :]
    facts = lstat(source)
    utime(target, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    chmod(target, stat.S_IMODE(facts.st_mode))


def _missing(place: Place) -> OSError:
    """The kernel's own error: a folder on the way may be a file, or be shut."""
    try:
        lstat(place.actual)
    except OSError as error:
        return _error(error.errno or errno.ENOENT, place)
    return _error(errno.ENOENT, place)


def _error(number: int, place: Place) -> OSError:
    return OSError(number, os.strerror(number), place.path)
