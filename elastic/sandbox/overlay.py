"""A private view of the files, in which every write lands in the sandbox's folder.

The process gets a mount namespace of its own. Each file system is covered with overlays, and
whatever is left uncovered is made read-only.
"""

import os
import re
import struct
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from elastic.sandbox import libc
from elastic.sandbox.plan import KERNEL_FOLDERS, SHARED_MEMORY, SandboxPlan, is_within

# From linux/sched.h, linux/mount.h and linux/fcntl.h.
_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE, _FOLLOWER = 0x1000, 0x4000, 0x40000, 0x80000
_READ_ONLY, _AT_RECURSIVE, _AT_CWD = 1, 0x8000, -100


def confine(plan: SandboxPlan, *, sees_later_mounts: bool) -> tuple[str, ...]:
    """Move this process into the view, and return the folders that have an overlay.

    The process must have one thread. A file system that the automounter adds later would be
    writable, so `sees_later_mounts` is only for a caller who adds Landlock.
    """
    working_folder = Path.cwd()
    _unshare()
    propagation = _FOLLOWER if sees_later_mounts else _PRIVATE
    libc.call("mount", None, "/", None, _RECURSIVE | propagation, None)
    folders = [one for one in _folders_to_cover() if not is_within(one, plan.writable)]
    _make_upper_folders(plan, [working_folder, Path.home(), Path(tempfile.gettempdir())])
    with ExitStack() as held:
        # An overlay is about to hide these, so they are held open.
        sandbox = held.enter_context(_opened(plan.folder))
        writable = {folder: held.enter_context(_opened(folder)) for folder in plan.writable}
        sockets = {}
        for path in _listening_sockets():
            with suppress(OSError):
                sockets[path] = held.enter_context(_opened(path))

        overlaid = [folder for folder in folders if _cover(folder, folder, sandbox)]
        if not overlaid:
            raise OSError("no overlay could be mounted")
        overlaid += _renew_shared_memory(plan, sandbox)
        for path, real in sockets.items():  # one that is seen through an overlay does not answer
            with suppress(OSError):
                _bind(real, path)
        for folder in sorted(writable):
            _bind(writable[folder], folder)

    _set_read_only("/", is_read_only=True, flags=_AT_RECURSIVE)
    for folder in (*overlaid, *plan.writable, "/proc", SHARED_MEMORY):
        with suppress(OSError):  # it was read-only to begin with
            _set_read_only(folder, is_read_only=False)
            if folder in plan.writable:
                _set_read_only(folder, is_read_only=False, flags=_AT_RECURSIVE)
    os.chdir(working_folder)  # or it would still be the real one
    return tuple(overlaid)


def _unshare() -> None:
    user, group = os.geteuid(), os.getegid()
    if user == 0:  # in a user namespace, root could no longer read other users' files
        libc.call("unshare", _NEW_MOUNTS)
        return
    libc.call("unshare", _NEW_MOUNTS | _NEW_USER)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def _folders_to_cover() -> Iterator[str]:
    """The largest folders that hold no mount, since an overlay would hide one."""
    is_writable = {}
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines():
        fields = line.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), fields[4])
        kind = fields[fields.index("-") + 1]
        is_writable[point] = "rw" in fields[5].split(",") and kind != "autofs"
    holds_a_mount = {str(parent) for point in is_writable for parent in Path(point).parents}

    folders = [point for point, writable in is_writable.items() if writable]
    while folders:
        folder = folders.pop()
        if is_within(folder, KERNEL_FOLDERS) or folder == "/run":
            continue
        if folder not in holds_a_mount:
            yield folder
            continue
        with suppress(OSError), os.scandir(folder) as entries:
            inner = (entry.path for entry in entries if entry.is_dir(follow_symlinks=False))
            folders += [path for path in inner if path not in is_writable]


def _make_upper_folders(plan: SandboxPlan, folders: Iterable[Path]) -> None:
    """In a user namespace, the kernel cannot copy up a folder that another user or group owns.

    Such folders often lie above the user's own, so those on the way to these are made for it.
    """
    for folder in folders:
        if os.access(folder, os.X_OK):
            upper = plan.overlay_root / folder.resolve().relative_to("/")
            upper.mkdir(parents=True, exist_ok=True)


def _cover(folder: str, lower: str, sandbox: str) -> bool:
    """Mount an overlay on `folder`, with the content of `lower`. False if the kernel refuses."""
    upper = Path(f"{sandbox}/overlay{folder}")
    try:
        if not os.access(lower, os.X_OK):
            return False
        upper.mkdir(parents=True, exist_ok=True)
        upper.chmod(Path(lower).stat().st_mode | 0o700)
        work = Path(sandbox, "work", str(upper.stat().st_ino))
        work.mkdir(parents=True)
        with _opened(lower) as lower_link, _opened(str(upper)) as upper_link:
            options = f"lowerdir={lower_link},upperdir={upper_link},workdir={work},userxattr"
            libc.call("mount", "overlay", folder, "overlay", 0, options)
    except OSError:
        return False
    return True


def _renew_shared_memory(plan: SandboxPlan, sandbox: str) -> list[str]:
    """Give /dev/shm a new tmpfs, in which what was there can be read. Returns its overlays."""
    overlaid = []
    with _opened(SHARED_MEMORY) as old:
        libc.call("mount", "tmpfs", SHARED_MEMORY, "tmpfs", 0, None)
        for name in plan.old_shared_memory:
            real, shown = Path(old, name), Path(SHARED_MEMORY, name)
            with suppress(OSError):  # they come and go
                if real.is_dir():
                    shown.mkdir()
                    if _cover(str(shown), str(real), sandbox):
                        overlaid.append(str(shown))
                        continue
                else:
                    shown.touch()
                _bind(str(real), str(shown))
    return overlaid


def _listening_sockets() -> set[str]:
    """Such as the name service's, and the one that authenticates Slurm's commands."""
    lines = os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines()
    paths = (line.split(maxsplit=7)[-1] for line in lines if line)
    return {path for path in paths if path.startswith("/") and not path.startswith("/run/")}


@contextmanager
def _opened(path: str) -> Iterator[str]:
    """A name that leads to this very file, whatever is mounted later, and has no comma in it."""
    descriptor = os.open(path, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _bind(source: str, target: str) -> None:
    libc.call("mount", source, target, None, _BIND | _RECURSIVE, None)


def _set_read_only(mount: str, *, is_read_only: bool, flags: int = 0) -> None:
    to_set, to_clear = (_READ_ONLY, 0) if is_read_only else (0, _READ_ONLY)
    change = struct.pack("=QQQQ", to_set, to_clear, 0, 0)
    libc.call("syscall", libc.MOUNT_SETATTR, _AT_CWD, mount, flags, change, len(change))
