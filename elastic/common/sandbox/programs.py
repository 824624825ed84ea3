"""Stopping a script before it starts a program that could change files outside the sandbox."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from elastic.common.sandbox.plan import PLAN_VARIABLE, SandboxPlan
from elastic.common.sandbox.redirect import replace_in_os
from elastic.common.sandbox.shadow import Shadow

_HOW_TO_ALLOW = "To let it run, and really change what it writes to, give --allow-subprocesses."

# They have another machine or a daemon do the writing, which no sandbox here can confine.
_REMOTE_PROGRAMS = {
    *("aws", "az", "azcopy", "gcloud", "gsutil", "rclone", "s3cmd", "s5cmd"),
    *("docker", "kubectl", "qsub", "sbatch", "scp", "sftp", "srun", "ssh"),
}
_READ_ONLY_PROGRAMS = {
    *("cat", "date", "df", "du", "echo", "free", "getconf", "hostname", "id", "ls", "lscpu"),
    *("nproc", "nvidia-smi", "pwd", "rocm-smi", "sw_vers", "true", "uname", "which", "whoami"),
}
_GIT_QUERIES = {"rev-parse", "rev-list", "ls-files", "version", "--version"}
# What these modules start either asks about the machine, or compiles into the kernel cache.
_TRUSTED_CALLERS = (
    *("cpuinfo.", "ctypes.util.", "joblib.", "matplotlib.font_manager.", "numpy.", "platform."),
    *("torch._dynamo.", "torch._inductor.", "torch.utils.collect_env.", "uuid."),
    *("torch.utils.cpp_extension.", "triton."),
)
_WRAPPER_MODULES = ("asyncio.", "elastic.common.sandbox.", "os.", "subprocess.")
_SHELL_SYNTAX = re.compile(r"[|&;<>()$`\n]")
_SKIPS_OUR_STARTUP = re.compile(r"-[A-Za-z]*[EIS]")


class Stop(NamedTuple):
    """Why a script may not go on."""

    event: str
    """What happened, worded to follow the script's name: "was about to run `rm`"."""
    advice: str


class ProgramGuard:
    """Checks each program that this process starts, and stops the script before an unsafe one."""

    def __init__(self, plan: SandboxPlan, shadow: Shadow) -> None:
        self._plan, self._shadow = plan, shadow
        self._startup = os.environ.get("PYTHONPATH", "").split(os.pathsep)[0]
        self.on_stop: Callable[[Stop], None] = lambda stop: None
        """Called on a stop. If it returns, the reason is written to the plan's `stop_file`."""

    def install(self) -> None:
        """Wrap `subprocess.Popen`, and the functions of `os` that start programs."""
        real_init = subprocess.Popen.__init__

        @wraps(real_init)
        def init(process: Any, args: Any, *more: Any, **kwargs: Any) -> None:
            is_one_word = isinstance(args, str | bytes | os.PathLike)
            args = args if is_one_word else list(args)
            words = [args] if is_one_word else args
            if kwargs.get("shell"):
                self._check(["sh", "-c", words[0]], kwargs.get("env"))
            else:
                self._check([kwargs.get("executable") or words[0], *words[1:]], kwargs.get("env"))
                if not (is_one_word or kwargs.get("cwd") or self._sees_the_shadow(words[0])):
                    args = [self._actual_argument(word) for word in words]
            if kwargs.get("cwd"):
                kwargs["cwd"] = self._shadow.find(os.fsdecode(kwargs["cwd"])).actual
            real_init(process, args, *more, **kwargs)

        def system(real: Any, command: Any) -> Any:
            self._check(["sh", "-c", command], None)
            return real(command)

        def spawn(real: Any, path: Any, argv: Any, *env: Any, **kwargs: Any) -> Any:
            self._check([path, *argv[1:]], env[0] if env else kwargs.get("env"))
            return real(path, argv, *env, **kwargs)

        subprocess.Popen.__init__ = init  # type: ignore[method-assign,assignment]
        replace_in_os("system", system)
        for name in ("execv", "execve", "posix_spawn", "posix_spawnp"):
            replace_in_os(name, spawn)

    def _sees_the_shadow(self, program: Any) -> bool:
        found = Path(shutil.which(os.fsdecode(program)) or "/")
        return found.parent == self._plan.commands_folder or found.samefile(sys.executable)

    def _actual_argument(self, word: Any) -> Any:
        """An argument as a program that cannot see the shadow needs it: with a copy's real path."""
        if re.search("[./]", text := os.fsdecode(word)):
            resolved = self._shadow.find_to_read(text, None, follow=False)
            if resolved and resolved.is_shadowed:
                return resolved.actual
        return word

    def _check(self, command: Sequence[Any], env: Mapping[Any, Any] | None) -> None:
        """Return if the command may run, and otherwise stop the script."""
        if self._plan.allows_subprocesses:
            return
        words = [os.fsdecode(word) for word in command]
        if Path(words[0]).name in ("sh", "bash") and words[1:2] == ["-c"]:
            line = " ".join(words[2:3])
            programs = re.findall(r"(?:^|[|&;(`\n])\s*([^\s|&;()]+)", line)
            words = [] if _SHELL_SYNTAX.search(line) else _split(line)
        else:
            line, programs = " ".join(words), words[:1]
        names = [Path(program).name for program in programs]
        for name in names:
            if name in _REMOTE_PROGRAMS or (name == "rsync" and ":" in line):
                self._stop(name, "It can change files on other machines.")
        if not (self._plan.is_airtight or self._is_harmless(words, env) or _has_trusted_caller()):
            self._stop(
                names[0] if words and names else "sh",
                "This machine's kernel cannot keep another program from changing your files.",
            )

    def _is_harmless(self, words: list[str], env: Mapping[Any, Any] | None) -> bool:
        if not words:
            return False
        program, *arguments = words
        is_git_query = program == "git" and _GIT_QUERIES.intersection(arguments[:1])
        if program in _READ_ONLY_PROGRAMS or is_git_query:
            return True
        found = shutil.which(program)
        if not found or not Path(found).samefile(sys.executable):
            return False
        # This same Python protects itself as it starts, unless it is told not to.
        variables = os.environ if env is None else env
        return (
            variables.get(PLAN_VARIABLE) == str(self._plan.file)
            and self._startup in variables.get("PYTHONPATH", "").split(os.pathsep)
            and not any(map(_SKIPS_OUR_STARTUP.match, arguments))
        )

    def _stop(self, program: str, reason: str) -> None:
        """Report the stop and wait to be killed. The script could catch an exception, and go on."""
        stop = Stop(f"was about to run `{program}`", f"{reason} {_HOW_TO_ALLOW}")
        self.on_stop(stop)
        self._plan.stop_file.write_text(f"{stop.event}. {stop.advice}")
        threading.Event().wait()


def _split(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        return []


def _has_trusted_caller() -> bool:
    """Whether the code that is starting a program is in one of `_TRUSTED_CALLERS`."""
    frame: FrameType | None = sys._getframe()
    while frame and f"{frame.f_globals.get('__name__')}.".startswith(_WRAPPER_MODULES):
        frame = frame.f_back
    return bool(frame and f"{frame.f_globals.get('__name__')}.".startswith(_TRUSTED_CALLERS))
