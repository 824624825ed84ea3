"""Running a command as on other machines, by real limits on what the kernel lets it do.

python machines.py MACHINE COMMAND...
"""

import ctypes
import errno
import os
import platform
import struct
import subprocess
import sys
from functools import cache
from pathlib import Path

UNSHARE = {"x86_64": 272, "aarch64": 97}.get(platform.machine())
LANDLOCK_CREATE_RULESET = 444
# The system calls that each refuses, and the confinement that a sandbox should then have.
MACHINES = {
    "namespaces": ([], "overlay"),
    "namespaces-only": ([LANDLOCK_CREATE_RULESET], "overlay"),
    "landlock": ([UNSHARE], "landlock"),
    "neither": ([UNSHARE, LANDLOCK_CREATE_RULESET], "none"),
}
ORDINARY_ID = 4711
libc = ctypes.CDLL(None, use_errno=True)


def on(machine, *command):
    """With `user:` before the machine's name, root runs the command as an ordinary user."""
    return [sys.executable, __file__, machine, *map(str, command)]


@cache
def lacks(machine):
    """Why this machine cannot stand in for that one, if it cannot."""
    if sys.platform != "linux" or UNSHARE is None:
        return "needs Linux"
    if machine.startswith("user:") and os.geteuid():
        return "the other cases already run as an ordinary user"
    confinement = MACHINES[machine.removeprefix("user:")][1]
    if confinement == "landlock" and libc.syscall(LANDLOCK_CREATE_RULESET, None, 0, 1) < 3:
        return "needs the Landlock of Linux 6.2"
    if confinement == "overlay" or machine.startswith("user:"):
        trial = ["unshare", "--map-root-user", "--mount", "true"]
        for command in [trial, ["unshare", "--mount", "true"]][: 1 if os.geteuid() else 2]:
            if subprocess.run(command, capture_output=True).returncode:
                return "needs user namespaces"
    return None


def give_to_the_user(machine, folder):
    if machine.startswith("user:"):
        for path in [folder, *Path(folder).rglob("*")]:
            os.lchown(path, ORDINARY_ID, ORDINARY_ID)


def _checked(result):
    assert result == 0, os.strerror(ctypes.get_errno())


def _refuse(calls):
    """A seccomp filter, as a container's runtime installs."""
    load_number, jump_if_equal, give = 0x20, 0x15, 0x06
    program = [(load_number, 0, 0, 0)]
    for call in calls:
        program += [(jump_if_equal, 0, 1, call), (give, 0, 0, 0x50000 | errno.EPERM)]
    program.append((give, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *one) for one in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    _checked(libc.prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0))))  # no new privileges
    _checked(libc.prctl(22, ctypes.c_ulong(2), header))  # seccomp, with a filter


def _become_ordinary():
    """Python and the test's folder may lie under root's own, so those get a way through."""
    _checked(libc.unshare(0x20000))
    _checked(libc.mount(None, b"/", None, ctypes.c_ulong(0x44000), None))  # private, recursively
    here = Path.cwd()
    needed = {Path(one).resolve() for one in (sys.base_prefix, sys.prefix, here)}
    needed.add(Path(__file__).resolve().parents[1])
    held = {path: os.open(path, os.O_PATH) for path in needed}
    shut = {one for path in needed for one in path.parents if not one.stat().st_mode & 0o001}
    for folder in sorted(shut):
        if folder.exists():
            _checked(libc.mount(b"tmpfs", bytes(folder), b"tmpfs", ctypes.c_ulong(0), b"mode=755"))
    for path in sorted(needed):
        if shut.intersection(path.parents):
            path.mkdir(parents=True, exist_ok=True)
            source = f"/proc/self/fd/{held[path]}".encode()
            _checked(libc.mount(source, bytes(path), None, ctypes.c_ulong(0x5000), None))  # rbind
    os.chdir(here)
    os.setgroups([ORDINARY_ID + 1])
    os.setgid(ORDINARY_ID)
    os.setuid(ORDINARY_ID)
    os.environ.update(HOME=str(here / "home"), USER="ordinary", LOGNAME="ordinary")


if __name__ == "__main__":
    if sys.argv[1].startswith("user:"):
        _become_ordinary()
    _refuse(MACHINES[sys.argv[1].removeprefix("user:")][0])
    os.execvp(sys.argv[2], sys.argv[2:])
