"""Copy-on-write in Python, for the writes that no overlay takes.

A file that the script writes gets a copy in the shadow folder, under its whole path. One that it
removes gets a marker. All of that is on disk, so the script's processes see each other's changes.
"""

import errno
import hashlib
import os
import stat
from contextlib import suppress
from functools import lru_cache
from io import BufferedWriter, FileIO
from itertools import accumulate
from os.path import dirname, join, split
from shutil import copyfileobj
from threading import get_ident
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

from elastic.common.sandbox.plan import (
    KERNEL_FOLDERS,
    SHARED_MEMORY,
    SandboxPlan,
    is_within,
    path_of,
)

# `redirect` replaces the functions of `os`, and with them those of `os.path` and `pathlib` that
# touch the disk. This module copies the real ones first, and uses no others.
if TYPE_CHECKING:
    import os as real_os
else:
    real_os = SimpleNamespace(**vars(os))

_MAX_SYMLINKS = 40  # as Linux follows


class ResolvedPath(NamedTuple):
    """A path as the script sees it, and where its content really is. It need not exist."""

    path: str
    """The absolute path, with its links followed."""
    actual: str
    """Where to read it: `path` itself, or its copy. A real folder is always read in place."""
    has_copy: bool
    """Whether the shadow has a copy. A real folder has one if anything under it has changed."""
    is_via_shadow: bool = False
    """Whether the way to it led through a folder or a link that is only in the shadow."""

    @property
    def is_shadowed(self) -> bool:
        """Whether the shadow hides what is really at this path."""
        return self.actual != self.path


_ROOT = ResolvedPath("/", "/", has_copy=True)


class Shadow:
    """The script's view of the files: the real ones, under its own copies and removals."""

    def __init__(self, plan: SandboxPlan) -> None:
        self._plan, self._root = plan, str(plan.shadow_root)
        self.is_airtight = plan.is_airtight
        self._markers, self._version_file = f"{plan.folder}/removed", f"{plan.folder}/version"
        self._cached_folder = lru_cache(maxsize=4096)(lambda path, version: self._walk(path))

    # Finding things.

    def find(self, path: str, dir_fd: int | None = None, *, follow: bool = True) -> ResolvedPath:
        """Resolve a path. With `follow`, a symbolic link at its end is followed too."""
        folder, name = self._split(path, dir_fd)
        return self._step(self._walk(folder), name, follow)

    def find_to_read(self, path: str, dir_fd: int | None, *, follow: bool) -> ResolvedPath | None:
        """Resolve a path to be read, or give None if the real file will do.

        It caches folders, since data loaders call it for every sample.
        """
        if not (path and (version := self._version())):
            return None
        folder, name = self._split(path, dir_fd)
        resolved = self._step(self._cached_folder(folder, version), name, follow)
        return (
            resolved
            if resolved.has_copy or resolved.is_shadowed or resolved.is_via_shadow
            else None
        )

    def names_in(self, folder: ResolvedPath) -> list[str]:
        """List a folder as the script sees it, with what it added and without what it removed."""
        names = real_os.listdir(folder.actual)
        if folder.is_shadowed or not folder.has_copy:
            return names
        kept = (name for name in names if not _mode(self._marker(join(folder.path, name))))
        return list(dict.fromkeys([*kept, *real_os.listdir(self._root + folder.path)]))

    def apparent_path(self, actual: str) -> str:
        """The script's name for a path that the kernel gave, which may be that of a copy."""
        path = actual.removeprefix(self._root)
        is_copy = path != actual and path.startswith("/") and self.find(path).actual == actual
        return path if is_copy else actual

    def is_direct(self, resolved: ResolvedPath) -> bool:
        """Whether the path can be made, removed or replaced for real, and harm no file."""
        plan, path = self._plan, resolved.path
        if resolved.is_shadowed:
            return False
        if is_within(path, plan.writable):
            return True
        if is_within(dirname(path), plan.overlaid):
            return _can_copy_up(dirname(path))
        if path.startswith(f"{SHARED_MEMORY}/"):
            return path.split("/")[3] not in plan.old_shared_memory
        return is_within(path, KERNEL_FOLDERS)

    # Changing things.

    def path_to_create(self, resolved: ResolvedPath) -> str:
        """The real path at which to make something. After a folder or link, call `mark_changed`."""
        if self.is_direct(resolved):
            return resolved.path
        folder = self.find(dirname(resolved.path))
        if not stat.S_ISDIR(_mode(folder.actual)):
            raise _missing(resolved)
        self._make_folders(folder.path)
        return self._root + resolved.path

    def path_to_change(self, resolved: ResolvedPath, *, keeps_content: bool = True) -> str:
        """The real path at which to change something that exists, copied there if need be."""
        if not (mode := _mode(resolved.actual)):
            raise _missing(resolved)
        if resolved.is_shadowed:
            return resolved.actual
        plan = self._plan
        if is_within(resolved.path, plan.overlaid) and not is_within(resolved.path, plan.writable):
            if _can_copy_up(resolved.path, keeps_content=keeps_content or not stat.S_ISREG(mode)):
                return resolved.path
        elif self.is_direct(resolved):
            return resolved.path
        copy = self._root + resolved.path
        if stat.S_ISDIR(mode):
            self._make_folders(resolved.path)
        elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            self._make_folders(dirname(resolved.path))
            # Ranks may race to append to one log. The first copy wins.
            draft = f"{copy}.{os.getpid()}-{get_ident()}"
            _copy(resolved.path, draft, keeps_content=keeps_content)
            with suppress(FileExistsError):
                real_os.link(draft, copy, follow_symlinks=False)
            real_os.unlink(draft)
        else:
            raise _error(errno.EACCES, resolved)
        return copy

    def path_to_write(self, resolved: ResolvedPath, flags: int) -> str:
        """The real path at which to open a file for writing, with these flags of `os.open`."""
        if not _mode(resolved.actual):
            if flags & os.O_CREAT:
                return self.path_to_create(resolved)
        elif flags & os.O_CREAT and flags & os.O_EXCL:
            raise _error(errno.EEXIST, resolved)
        return self.path_to_change(resolved, keeps_content=not flags & os.O_TRUNC)

    def require_absent(self, resolved: ResolvedPath) -> None:
        """Raise `FileExistsError` if the script sees something at this path."""
        if _mode(resolved.actual):
            raise _error(errno.EEXIST, resolved)

    def remove(self, resolved: ResolvedPath, *, is_folder: bool) -> None:
        """Remove a file or an empty folder from the script's view. A real one is only hidden."""
        if not (mode := _mode(resolved.actual)):
            raise _missing(resolved)
        if stat.S_ISDIR(mode) != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, resolved)
        if is_folder and self.names_in(resolved):
            raise _error(errno.ENOTEMPTY, resolved)
        remove = real_os.rmdir if is_folder else real_os.unlink
        if self.is_direct(resolved) and not resolved.has_copy:
            remove(resolved.path)
            return
        self._hide(resolved)
        if resolved.has_copy:
            remove(self._root + resolved.path)
        self.mark_changed()

    def rename(self, source: ResolvedPath, target: ResolvedPath) -> None:
        """Move a file or a folder in the script's view, with the errors of `os.replace`."""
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
        old, new = self.path_to_change(source), self.path_to_create(target)
        try:
            real_os.rename(old, new)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _copy(old, draft := f"{new}.{os.getpid()}-{get_ident()}")
            real_os.rename(draft, new)
            real_os.unlink(old)
        if old != source.path:
            self._hide(source)
        if (old, new) != (source.path, target.path):
            self.mark_changed()

    def mark_changed(self) -> None:
        """Make every process drop its cached folders. The version is the length of one file."""
        with FileIO(self._version_file, "a") as version:
            version.write(b".")

    def _rename_folder(self, source: ResolvedPath, target: ResolvedPath) -> None:
        if all(self.is_direct(one) and not one.has_copy for one in (source, target)):
            try:
                real_os.rename(source.path, target.path)
                return
            except OSError as error:
                # An overlay cannot rename a folder that was there before it.
                if error.errno not in (errno.EXDEV, errno.EOVERFLOW):
                    raise
        if not _mode(target.actual):
            real_os.mkdir(self.path_to_create(target), _mode(source.actual) | stat.S_IRWXU)
            self.mark_changed()
        elif self.names_in(target):
            raise _error(errno.ENOTEMPTY, target)
        for name in self.names_in(source):
            old, new = (self.find(join(one.path, name), follow=False) for one in (source, target))
            self.rename(old, new)
        self.remove(self.find(source.path), is_folder=True)

    def _hide(self, resolved: ResolvedPath) -> None:
        if _mode(resolved.path):
            self._make_folders(dirname(resolved.path))
            FileIO(self._marker(resolved.path), "w").close()

    def _make_folders(self, path: str) -> None:
        """Copy a folder and those above it, without their content."""
        for folder in (self._markers, *accumulate([self._root, *path.split("/")[1:]], join)):
            with suppress(FileExistsError):
                real_os.mkdir(folder)
        self.mark_changed()

    def _marker(self, path: str) -> str:
        return join(self._markers, hashlib.sha256(os.fsencode(path)).hexdigest())

    def _version(self) -> int:
        try:
            return real_os.lstat(self._version_file).st_size
        except FileNotFoundError:
            return 0

    def _split(self, path: str, dir_fd: int | None) -> tuple[str, str]:
        if not path:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        if not path.startswith("/"):
            path = join(
                self.apparent_path(real_os.getcwd() if dir_fd is None else path_of(dir_fd)), path
            )
        return split(path.rstrip("/"))

    def _walk(self, path: str, links: int = 0, after: ResolvedPath = _ROOT) -> ResolvedPath:
        """Resolve an absolute path, one name at a time, having followed `links` links so far.

        `after` is the link that holds this path, or the folder that it is the parent of.
        """
        resolved = _ROOT._replace(is_via_shadow=after.is_via_shadow or after.is_shadowed)
        for name in path.split("/"):
            resolved = self._step(resolved, name, True, links)
        return resolved

    def _step(self, folder: ResolvedPath, name: str, follow: bool, links: int = 0) -> ResolvedPath:
        """Resolve one name in a folder that is resolved already."""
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
        resolved = ResolvedPath(
            path, copy if is_shadowed else path, bool(copy_mode), folder.is_via_shadow
        )
        if not follow or (target := _link_target(resolved.actual)) is None:
            return resolved
        if links == _MAX_SYMLINKS:
            raise _error(errno.ELOOP, resolved)
        if path.startswith("/proc/") and not _mode(join(folder.path, target)):
            return resolved  # an open pipe, or an open file that has no name
        return self._walk(join(folder.path, target), links + 1, resolved)


def _mode(path: str) -> int:
    """The real `st_mode` of a path, or 0 if there is nothing there."""
    try:
        return real_os.lstat(path).st_mode
    except OSError:
        return 0


def _link_target(path: str) -> str | None:
    try:
        return real_os.readlink(path)
    except OSError:
        return None


def _can_copy_up(path: str, *, keeps_content: bool = True) -> bool:
    """Have an overlay copy something up. It cannot, if another user or group owns it."""
    try:
        if keeps_content:
            real_os.chown(path, -1, -1, follow_symlinks=False)
        else:
            os.close(real_os.open(path, os.O_WRONLY | os.O_TRUNC))
    except OSError as error:
        return error.errno != errno.EOVERFLOW
    return True


def _copy(source: str, target: str, *, keeps_content: bool = True) -> None:
    """Copy a file or a symbolic link, with its mode and times."""
    if (link_target := _link_target(source)) is not None:
        real_os.symlink(link_target, target)
        return
    with BufferedWriter(FileIO(target, "x")) as new:
        if keeps_content:
            with FileIO(source) as old:
                copyfileobj(old, new)
    status = real_os.lstat(source)
    real_os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
    real_os.chmod(target, stat.S_IMODE(status.st_mode))


def _missing(resolved: ResolvedPath) -> OSError:
    """The kernel's own error for a path that is not found: a parent may be a file, or private."""
    try:
        real_os.lstat(resolved.actual)
    except OSError as error:
        return _error(error.errno or errno.ENOENT, resolved)
    return _error(errno.ENOENT, resolved)


def _error(number: int, resolved: ResolvedPath) -> OSError:
    return OSError(number, os.strerror(number), resolved.path)
