"""The two ways in which Linux confines a process's writes. Neither needs any privilege.

With overlays, the process gets a mount namespace of its own. Each file system is covered with
overlays, whose writes land in the sandbox's folder, and what is left uncovered is made read-only.
With Landlock, the kernel only refuses the writes outside some folders.
"""

import ctypes
import os
import re
import struct
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from elastic.common.sandbox.plan import KERNEL_FOLDERS, SHARED_MEMORY, SandboxPlan, is_within

LANDLOCK_RENAMES_VERSION = 2
"""The first version of Landlock under which a file can move from one folder to another."""
LANDLOCK_AIRTIGHT_VERSION = 3
"""The first version of Landlock that can refuse to truncate a file. It came with Linux 6.2."""

# These system calls came after Linux gave new ones the same number on every architecture.
_MOUNT_SETATTR, _CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 442, 444, 445, 446
# From linux/sched.h, linux/mount.h and linux/fcntl.h.
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_PRIVATE, _MS_SLAVE = 0x1000, 0x4000, 0x40000, 0x80000
_MOUNT_ATTR_RDONLY, _AT_RECURSIVE, _AT_FDCWD = 1, 0x8000, -100
# From linux/landlock.h and linux/prctl.h. Bits 4 to 12 remove and make each kind of file.
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0b111111111 << 4, 1 << 13, 1 << 14
_ASK_FOR_VERSION, _RULE_PATH_BENEATH, _PR_SET_NO_NEW_PRIVS = 1, 1, 38


def landlock_version() -> int:
    """The version of Landlock that this kernel offers, or 0 for none."""
    if sys.platform == "linux":
        with suppress(OSError):
            return _libc("syscall", _CREATE_RULESET, None, 0, _ASK_FOR_VERSION)
    return 0


def apply_landlock(writable: Iterable[str]) -> None:
    """Let this process, and those that it starts, write only in these folders and to devices."""
    rights = _WRITE_FILE | _REMOVE_AND_MAKE
    if landlock_version() >= LANDLOCK_RENAMES_VERSION:
        rights |= _REFER
    if landlock_version() >= LANDLOCK_AIRTIGHT_VERSION:
        rights |= _TRUNCATE
    handled = struct.pack("=Q", rights)
    ruleset = _libc("syscall", _CREATE_RULESET, handled, len(handled), 0)
    rules = dict.fromkeys(("/dev", "/proc"), rights & (_WRITE_FILE | _TRUNCATE))
    for folder, allowed in (rules | dict.fromkeys(writable, rights)).items():
        with suppress(FileNotFoundError):
            descriptor = os.open(folder, os.O_PATH)
            rule = struct.pack("=Qi", allowed, descriptor)
            _libc("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0)
            os.close(descriptor)
    _libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _libc("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def mount_overlays(plan: SandboxPlan, *, sees_later_mounts: bool) -> tuple[str, ...]:
    """Move this process into a mount namespace, and return the folders that have an overlay there.

    The process must have one thread. A file system that the automounter adds later would be
    writable, so `sees_later_mounts` is only for a caller who adds Landlock.
    """
    working_folder = Path.cwd()
    _unshare()
    propagation = _MS_SLAVE if sees_later_mounts else _MS_PRIVATE
    _libc("mount", None, "/", None, _MS_REC | propagation, None)
    folders = [one for one in _folders_to_cover() if not is_within(one, plan.writable)]
    _make_upper_folders(plan, [working_folder, Path.home(), Path(tempfile.gettempdir())])
    with ExitStack() as held:
        # An overlay is about to hide these, so they are held open.
        sandbox = held.enter_context(_held_open(plan.folder))
        writable = {folder: held.enter_context(_held_open(folder)) for folder in plan.writable}
        sockets = {}
        for path in _listening_sockets():
            with suppress(OSError):
                sockets[path] = held.enter_context(_held_open(path))

        overlaid = [folder for folder in folders if _mount_overlay(folder, folder, sandbox)]
        if not overlaid:
            raise OSError("no overlay could be mounted")
        overlaid += _replace_shared_memory(plan, sandbox)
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
        _libc("unshare", _CLONE_NEWNS)
        return
    _libc("unshare", _CLONE_NEWNS | _CLONE_NEWUSER)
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
    """Make the overlay's upper copy of each of these folders, and of those above it.

    In a user namespace, the kernel cannot copy up a folder that another user or group owns, and
    such folders often lie above the user's own.
    """
    for folder in folders:
        if os.access(folder, os.X_OK):
            upper = plan.overlay_root / folder.resolve().relative_to("/")
            upper.mkdir(parents=True, exist_ok=True)


def _mount_overlay(folder: str, lower: str, sandbox: str) -> bool:
    """Mount an overlay on `folder`, with the content of `lower`. False if the kernel refuses."""
    upper = Path(f"{sandbox}/overlay{folder}")
    try:
        if not os.access(lower, os.X_OK):
            return False
        upper.mkdir(parents=True, exist_ok=True)
        upper.chmod(Path(lower).stat().st_mode | 0o700)
        work = Path(sandbox, "work", str(upper.stat().st_ino))
        work.mkdir(parents=True)
        with _held_open(lower) as lower_link, _held_open(str(upper)) as upper_link:
            options = f"lowerdir={lower_link},upperdir={upper_link},workdir={work},userxattr"
            _libc("mount", "overlay", folder, "overlay", 0, options)
    except OSError:
        return False
    return True


def _replace_shared_memory(plan: SandboxPlan, sandbox: str) -> list[str]:
    """Give /dev/shm a new tmpfs, in which what was there can be read. Returns its overlays."""
    overlaid = []
    with _held_open(SHARED_MEMORY) as old:
        _libc("mount", "tmpfs", SHARED_MEMORY, "tmpfs", 0, None)
        for name in plan.old_shared_memory:
            real, shown = Path(old, name), Path(SHARED_MEMORY, name)
            with suppress(OSError):  # they come and go
                if real.is_dir():
                    shown.mkdir()
                    if _mount_overlay(str(shown), str(real), sandbox):
                        overlaid.append(str(shown))
                        continue
                else:
                    shown.touch()
                _bind(str(real), str(shown))
    return overlaid


def _listening_sockets() -> set[str]:
    """The paths of daemons' sockets, such as the one that authenticates Slurm's commands."""
    lines = os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines()
    paths = (line.split(maxsplit=7)[-1] for line in lines if line)
    return {path for path in paths if path.startswith("/") and not path.startswith("/run/")}


@contextmanager
def _held_open(path: str) -> Iterator[str]:
    """Give a path that leads to this very file, whatever is mounted later, and has no comma."""
    descriptor = os.open(path, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _bind(source: str, target: str) -> None:
    _libc("mount", source, target, None, _MS_BIND | _MS_REC, None)


def _set_read_only(mount: str, *, is_read_only: bool, flags: int = 0) -> None:
    to_set, to_clear = (_MOUNT_ATTR_RDONLY, 0) if is_read_only else (0, _MOUNT_ATTR_RDONLY)
    change = struct.pack("=QQQQ", to_set, to_clear, 0, 0)
    _libc("syscall", _MOUNT_SETATTR, _AT_FDCWD, mount, flags, change, len(change))


def _libc(function: str, *arguments: int | str | bytes | None) -> int:
    """Call a function of the C library. Raises `OSError` if it fails."""
    encoded = [os.fsencode(one) if isinstance(one, str) else one for one in arguments]
    converted = [ctypes.c_long(one) if isinstance(one, int) else one for one in encoded]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*converted)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
    return result
