"""Replacements for `cp`, `mkdir`, `mv`, `rm` and `touch`, where Landlock would refuse their writes.

Each runs as `python -m` with this module, `NAME` and its arguments, so it writes to the shadow.
"""

import os
import shlex
import shutil
import sys
from pathlib import Path

from elastic.common.sandbox.plan import PLAN_VARIABLE, SandboxPlan

_KNOWN_FLAGS = {"cp": "Rafprv", "mkdir": "pv", "mv": "fv", "rm": "Rfrv", "touch": ""}


def install(plan: SandboxPlan) -> None:
    """Write a command for each, into the folder that the sandbox puts first on PATH."""
    plan.commands_folder.mkdir()
    for name in _KNOWN_FLAGS:
        line = shlex.join([sys.executable, "-P", "-m", __name__, name])
        (command := plan.commands_folder / name).write_text(f'#!/bin/sh\nexec {line} "$@"\n')
        command.chmod(0o700)


def main() -> None:
    """Do what the command would, or run the real one if it has a flag that is not known here."""
    name, *arguments = sys.argv[1:]
    flags = {letter for word in arguments if word.startswith("-") for letter in word[1:]}
    paths = [word for word in arguments if not word.startswith("-")]
    if not paths or not flags <= set(_KNOWN_FLAGS[name]):
        _exec_real_command(name, arguments)
    try:
        if name in ("cp", "mv"):
            *sources, target = paths
            for source in sources:
                _copy_or_move(name, flags, source, Path(target))
        else:
            for path in map(Path, paths):
                _change(name, flags, path)
    except OSError as error:
        sys.exit(f"{name}: {error}")


def _copy_or_move(name: str, flags: set[str], source: str, target: Path) -> None:
    if target.is_dir():
        target /= os.path.basename(source.rstrip("/"))  # noqa: PTH119, as Path drops a last `.`
    if name == "mv":
        shutil.move(source, target)
    elif Path(source).is_dir() and flags.intersection("Rar"):
        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
    else:
        shutil.copy(source, target)


def _change(name: str, flags: set[str], path: Path) -> None:
    if name == "mkdir":
        path.mkdir(parents="p" in flags, exist_ok="p" in flags)
    elif name == "touch":
        path.touch()
    elif flags.intersection("Rr") and path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok="f" in flags)


def _exec_real_command(name: str, arguments: list[str]) -> None:
    ours = str(SandboxPlan.load(os.environ[PLAN_VARIABLE]).commands_folder)
    others = os.pathsep.join(folder for folder in os.get_exec_path() if folder != ours)
    os.execv(shutil.which(name, path=others) or name, [name, *arguments])


if __name__ == "__main__":
    main()
