"""The settings that all processes of a sandbox share, and two helpers for paths."""

import json
import os
import sys
from collections.abc import Iterable
from os import readlink  # the real one, taken before `redirect` replaces it
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

PLAN_VARIABLE = "ELASTIC_SANDBOX"
"""The environment variable that holds the path of the plan's file, inside a sandbox."""
SHARED_MEMORY = "/dev/shm"
KERNEL_FOLDERS = ("/dev", "/proc", "/sys")

Confinement: TypeAlias = Literal["overlay", "landlock", "none"]


class SandboxPlan(NamedTuple):
    """A sandbox's folders and rules. Every path is absolute, and has no symbolic link in it."""

    folder: str
    """The sandbox's own folder, which is deleted afterwards."""
    writable: list[str]
    """The folders where writes are real. The sandbox's own is among them."""
    old_shared_memory: list[str]
    """The names that were in /dev/shm. Data loaders and NCCL must be free to add others."""
    kernel_cache: str
    """Where compiled kernels go, if their usual caches cannot be written."""
    confinement: Confinement = "none"
    is_airtight: bool = False
    """Whether the kernel keeps native code and other programs from harming files."""
    allows_subprocesses: bool = False
    overlaid: tuple[str, ...] = ()
    """The folders that have an overlay, once they are mounted."""

    @property
    def file(self) -> Path:
        """Where this plan is saved, for the processes in the sandbox to load."""
        return Path(self.folder, "plan.json")

    @property
    def overlay_root(self) -> Path:
        """The folder that holds each file written through an overlay, under its whole path."""
        return Path(self.folder, "overlay")

    @property
    def shadow_root(self) -> Path:
        """The folder that holds each file redirected inside Python, under its whole path."""
        return Path(self.folder, "shadow")

    @property
    def commands_folder(self) -> Path:
        """The folder of the replacements for `cp`, `mv` and so on, which Landlock needs."""
        return Path(self.folder, "bin")

    @property
    def stop_file(self) -> Path:
        """The file where a process that may not go on writes why, before it waits to be killed."""
        return Path(self.folder, "stopped")

    @property
    def first_step_file(self) -> Path:
        """An empty file that is made at the script's first step, to mark the time."""
        return Path(self.folder, "first-step")

    def save(self) -> None:
        self.file.write_text(json.dumps(self._asdict()))

    @classmethod
    def load(cls, file: str) -> "SandboxPlan":
        return cls(**json.loads(Path(file).read_text()))


def is_within(path: str, folders: Iterable[str]) -> bool:
    """Whether the path is one of the folders, or lies under one."""
    return any(f"{path}/".startswith(f"{folder.rstrip('/')}/") for folder in folders)


def path_of(descriptor: int) -> str:
    """The current path of an open file or folder, even if it was moved since it was opened."""
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return readlink(f"/proc/self/fd/{descriptor}")  # noqa: PTH115
