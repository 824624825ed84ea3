"""`python -m elastic.sandbox PLAN [PROGRAM ARGUMENT...]`: be confined, and become the program.

With no program, it only shows by its exit status whether the plan's confinement works here.
"""

import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from elastic.sandbox import caches, landlock, tools
from elastic.sandbox.plan import PLAN_VARIABLE, SHARED_MEMORY, SandboxPlan
from elastic.sandbox.shadow import Shadow


def main() -> None:
    tempfile.gettempdir()  # it remembers its answer, which it finds by writing there
    plan, command = _confined(SandboxPlan.load(sys.argv[1])), sys.argv[2:]
    if not command:
        return
    plan.save()
    startup = str(Path(__file__).parent / "startup")
    python_path = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
    own = {PLAN_VARIABLE: str(plan.file), "PYTHONPATH": python_path}
    if plan.confinement == "landlock":
        tools.install(plan)
        own["PATH"] = os.pathsep.join([str(plan.tools_folder), *os.get_exec_path()])
    os.execve(command[0], command, os.environ | _writable_places(plan) | own)


def _confined(plan: SandboxPlan) -> SandboxPlan:
    has_landlock = plan.confinement == "landlock"
    if plan.confinement == "overlay":
        from elastic.sandbox import overlay

        has_landlock = landlock.version() >= landlock.RENAMES_VERSION
        plan = plan._replace(overlaid=overlay.confine(plan, sees_later_mounts=has_landlock))
    if has_landlock:
        landlock.confine([*plan.writable, *plan.overlaid, SHARED_MEMORY])
    return plan


def _writable_places(plan: SandboxPlan) -> dict[str, str]:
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
        variables["TMPDIR"] = str(_stand_in_for(usual, plan))
    return variables


def _stand_in_for(temporary_folder: Path, plan: SandboxPlan) -> Path:
    """A new folder, with a link to each thing in the real one: jobs stage datasets there."""
    (stand_in := Path(plan.folder, "tmp")).mkdir()
    # Inductor keeps its precompiled headers here, wherever the rest of its cache is.
    (stand_in / caches.inductor_folder_name()).symlink_to(plan.kernel_cache)
    with suppress(PermissionError):
        for real in temporary_folder.iterdir():
            with suppress(FileExistsError):
                (stand_in / real.name).symlink_to(real)
    return stand_in


if __name__ == "__main__":
    main()
