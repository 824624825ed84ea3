"""The protections that every Python process in a sandbox installs as it starts."""

import errno
import os
import sys
from functools import cache
from typing import Any, NamedTuple

from elastic.common.sandbox.native import NativeOpeners
from elastic.common.sandbox.plan import PLAN_VARIABLE, SandboxPlan, path_of
from elastic.common.sandbox.programs import ProgramGuard
from elastic.common.sandbox.redirect import WRITING, FileFunctions
from elastic.common.sandbox.shadow import Shadow

# Python's audit events that change a file, with the places of their paths among the arguments.
_PATHS_BY_EVENT = {
    "open": (0,),
    "os.rename": (0, 1),
    "os.link": (0, 1),
    "os.symlink": (1,),
    **{f"os.{name}": (0,) for name in ("remove", "rmdir", "mkdir", "truncate", "utime")},
    **{f"os.{name}": (0,) for name in ("chmod", "chown", "chflags", "setxattr", "removexattr")},
}


class Protection(NamedTuple):
    """The sandbox that this process is in, and the guard on the programs that it starts."""

    plan: SandboxPlan
    programs: ProgramGuard


@cache
def protect() -> Protection:
    """Redirect this process's writes, and watch the programs that it starts."""
    plan = SandboxPlan.load(os.environ[PLAN_VARIABLE])
    shadow = Shadow(plan)
    FileFunctions(shadow).install()
    NativeOpeners(shadow).install()
    (programs := ProgramGuard(plan, shadow)).install()
    if not plan.is_airtight:  # a hook slows every call of `id`, so the kernel's check is preferred
        _refuse_stray_writes(shadow)
    return Protection(plan, programs)


def _refuse_stray_writes(shadow: Shadow) -> None:
    """Add an audit hook that refuses writes by code that holds one of the real file functions."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _PATHS_BY_EVENT or (event == "open" and not arguments[2] & WRITING):
            return
        changes_content = event in ("open", "os.truncate")
        for path in (arguments[at] for at in _PATHS_BY_EVENT[event]):
            if isinstance(path, int):
                path = None if changes_content else path_of(path)
            if path and not shadow.is_direct(
                shadow.find(os.fsdecode(path), follow=changes_content)
            ):
                raise PermissionError(errno.EACCES, "elastic profile protects this file", path)

    sys.addaudithook(hook)
