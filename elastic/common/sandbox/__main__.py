"""`python -m elastic.common.sandbox PLAN [PROGRAM ARGUMENT...]`: run a program, confined.

With no program, it only shows by its exit status whether the plan's confinement works here.
"""

import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from elastic.common.sandbox import caches, confinement, file_commands
from elastic.common.sandbox.plan import PLAN_VARIABLE, SHARED_MEMORY, SandboxPlan
from elastic.common.sandbox.shadow import Shadow


def main() -> None:
    """Confine this process as the plan says, and replace it with the program."""
    tempfile.gettempdir()  # it remembers its answer, which it finds by writing there
    plan, command = _confine(SandboxPlan.load(sys.argv[1])), sys.argv[2:]
    if not command:
        return
    plan.save()
    startup = str(Path(__file__).parent / "startup")
    python_path = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
    own = {PLAN_VARIABLE: str(plan.file), "PYTHONPATH": python_path}
    if plan.confinement == "landlock":
        file_commands.install(plan)
        own["PATH"] = os.pathsep.join([str(plan.commands_folder), *os.get_exec_path()])
    os.execve(command[0], command, os.environ | _cache_variables(plan) | own)


def _confine(plan: SandboxPlan) -> SandboxPlan:
    """Apply the kernel's confinement, and return the plan with the folders that got overlays."""
    has_landlock = plan.confinement == "landlock"
    if plan.confinement == "overlay":
        has_landlock = confinement.landlock_version() >= confinement.LANDLOCK_RENAMES_VERSION
        overlaid = confinement.mount_overlays(plan, sees_later_mounts=has_landlock)
        plan = plan._replace(overlaid=overlaid)
    if has_landlock:
        confinement.apply_landlock([*plan.writable, *plan.overlaid, SHARED_MEMORY])
    return plan


def _cache_variables(plan: SandboxPlan) -> dict[str, str]:
    """Variables that move native code's temporary files and caches to where it can write."""
    shadow, variables = Shadow(plan), {}

    def is_writable(folder: Path) -> bool:
        nearest = next(one for one in (folder, *folder.parents) if os.access(one, os.F_OK))
        return shadow.is_direct(shadow.find(str(nearest / "new")))

    for name, folder in caches.kernel_caches().items():
        if not is_writable(folder):
            (own := Path(plan.kernel_cache, name.lower())).mkdir(exist_ok=True)
            variables[name] = str(own)
    if not all(map(is_writable, caches.download_caches())):
        variables["HF_HUB_DISABLE_XET"] = "1"  # so that Python does the downloading
    if not is_writable(usual := Path(tempfile.gettempdir())):
        variables["TMPDIR"] = str(_mirror_temporary_folder(usual, plan))
    return variables


def _mirror_temporary_folder(temporary_folder: Path, plan: SandboxPlan) -> Path:
    """Make a writable TMPDIR that links to all in the real one, where jobs stage datasets."""
    (mirror := Path(plan.folder, "tmp")).mkdir()
    # Inductor keeps its precompiled headers here, wherever the rest of its cache is.
    (mirror / caches.inductor_folder_name()).symlink_to(plan.kernel_cache)
    with suppress(PermissionError):
        for real in temporary_folder.iterdir():
            with suppress(FileExistsError):
                (mirror / real.name).symlink_to(real)
    return mirror


if __name__ == "__main__":
    main()
