"""Setting a sandbox up from outside, and keeping what was written in it."""

import math
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs

from elastic.common.sandbox import caches
from elastic.common.sandbox.confinement import LANDLOCK_AIRTIGHT_VERSION, landlock_version
from elastic.common.sandbox.plan import SHARED_MEMORY, SandboxPlan, is_within

LARGEST_KEPT_BYTES = 100 * 10**6
"""Larger files are only listed: a script runs many times, and checkpoints would fill the disk."""

_PROBE_S = 60
_UNFINISHED = ("lock", ".incomplete", ".tmp")  # a stale lock would stall the next real start


class Sandbox:
    """One run of a program, with the strongest confinement that this machine allows.

    `folder` is a new one on a local disk, for the caller to delete afterwards. Writes are real
    there and in `writable`, and nowhere else.
    """

    def __init__(
        self, folder: Path, writable: Iterable[Path] = (), *, allows_subprocesses: bool = False
    ) -> None:
        folder = folder.resolve()
        kernel_cache = _kernel_cache(otherwise=folder)
        shared_memory = Path(SHARED_MEMORY)
        plan = SandboxPlan(
            folder=str(folder),
            writable=[str(one.resolve()) for one in (folder, kernel_cache, *writable)],
            old_shared_memory=[one.name for one in shared_memory.glob("*")],
            kernel_cache=str(kernel_cache),
            allows_subprocesses=allows_subprocesses,
        )
        if sys.platform == "linux" and _works(plan._replace(confinement="overlay")):
            plan = plan._replace(confinement="overlay", is_airtight=True)
        elif landlock_version() and _works(plan._replace(confinement="landlock")):
            # Landlock must leave all of /dev/shm open, since it cannot tell new files from old.
            is_airtight = landlock_version() >= LANDLOCK_AIRTIGHT_VERSION
            is_airtight &= not Path.cwd().is_relative_to(shared_memory)
            plan = plan._replace(confinement="landlock", is_airtight=is_airtight)
        self.plan = plan
        plan.save()

    def command(self, program: Sequence[str]) -> list[str]:
        """What to start in place of `program`, whose first word is the path of an executable."""
        return [*_launch_command(self.plan), *program]

    def reason_to_stop(self) -> str | None:
        """What a process inside was about to do, if one is waiting to be killed."""
        with suppress(FileNotFoundError):
            return self.plan.stop_file.read_text() or None
        return None

    def keep_files(self, target: Path) -> None:
        """Once the program has ended, move what it wrote to `target`, or else to its caches.

        What it wrote under the working folder goes to `files`, and the rest to `files-elsewhere`.
        """
        too_large, working_folder = [], Path.cwd()
        kernels, downloads = (
            [str(one) for one in folders if not working_folder.is_relative_to(one)]
            for folders in (caches.kernel_caches().values(), caches.download_caches())
        )
        first_step = self.plan.first_step_file
        started_at_s = first_step.stat().st_ctime if first_step.exists() else math.inf
        for copy, path in self._written():
            with suppress(OSError):
                status = copy.lstat()
                # What comes after the start may be a checkpoint: some scripts keep theirs there.
                is_download = is_within(str(path), downloads) and status.st_ctime <= started_at_s
                if is_download or is_within(str(path), kernels):
                    _add_to_cache(copy, path)
                elif path.parent.name == "__pycache__":
                    if path.parent.parent.is_dir():
                        _add_to_cache(copy, path)
                elif status.st_size > LARGEST_KEPT_BYTES:
                    too_large.append(f"{status.st_size / 1e6:,.0f} MB\t{path}\n")
                elif path.is_relative_to(working_folder):
                    _move(copy, target / "files" / path.relative_to(working_folder))
                else:
                    _move(copy, target / "files-elsewhere" / path.relative_to("/"))
        if too_large:
            (target / "too-large-to-keep.txt").write_bytes(os.fsencode("".join(too_large)))

    def _written(self) -> Iterator[tuple[Path, Path]]:
        """Each file and link that the program wrote, with the path that it knew it by."""
        for root in (self.plan.overlay_root, self.plan.shadow_root):
            for folder, inner_folders, files in os.walk(root):
                for name in (*inner_folders, *files):
                    copy = Path(folder, name)
                    mode = copy.lstat().st_mode
                    if stat.S_ISDIR(mode):
                        copy.chmod(0o700)  # so that it can be walked, and then deleted
                    elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
                        yield copy, "/" / copy.relative_to(root)


def _kernel_cache(otherwise: Path) -> Path:
    """Our own lasting folder for compiled kernels, or `otherwise` if that cannot be written."""
    folder = platformdirs.user_cache_path("elastic") / "kernels"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder.resolve() if os.access(folder, os.W_OK) else otherwise


def _launch_command(plan: SandboxPlan) -> list[str]:
    return [sys.executable, "-P", "-m", "elastic.common.sandbox", str(plan.file)]


def _works(plan: SandboxPlan) -> bool:
    """Try the plan's confinement in a subprocess: a kernel may allow one step, and not the next."""
    with tempfile.TemporaryDirectory(dir=plan.folder, ignore_cleanup_errors=True) as folder:
        (trial := plan._replace(folder=folder)).save()
        env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        try:
            ended = subprocess.run(
                _launch_command(trial), env=env, capture_output=True, timeout=_PROBE_S
            )
        except subprocess.TimeoutExpired:
            return False
    return ended.returncode == 0


def _add_to_cache(copy: Path, path: Path) -> None:
    """Move a new file into a cache, atomically, since other jobs may be using the cache."""
    is_unfinished = path.name.endswith(_UNFINISHED) or path.parent.name.endswith(".incomplete")
    if not (is_unfinished or os.path.lexists(path)):
        _move(copy, draft := path.with_name(f".{path.name}.{os.getpid()}.tmp"))
        draft.rename(path)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, target)
