"""One node's ranks of a user's script, which torchrun starts anew for each point."""

import os
import pickle
import signal
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from elastic.profiler.launch import worker_logs
from elastic.profiler.launch.local_workers import (
    LocalWorkers,
    RankProcess,
    WorkerError,
    module_command,
    start_process,
)
from elastic.profiler.launch.messages import (
    Describe,
    Failed,
    Request,
    ScriptAnswer,
    ScriptOrder,
    TimePoint,
    TimeRestart,
    TryBatch,
)
from elastic.profiler.workloads.script import Script
from elastic.sandbox.runner import Sandbox

_DYING_S = 10.0


class _Torchrun:
    def __init__(self, scratch: Path, sandbox: Sandbox, env: dict[str, str]) -> None:
        self.log = scratch / "torchrun.log"
        command = sandbox.command(module_command("elastic.profiler.script.launcher", scratch))
        self.process = start_process(command, self.log, env)

    def ranks(self, *, with_loaders: bool) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self.process.poll() is None:
                return psutil.Process(self.process.pid).children(recursive=with_loaders)
        return []

    def end(self) -> None:
        """Each rank has a session of its own. The next point needs their GPUs, so this waits."""
        dying, ends_s = self.ranks(with_loaders=True), time.monotonic() + _DYING_S
        for process in dying:
            with suppress(psutil.Error):
                process.kill()
        self.process.kill()
        self.process.communicate()
        for process in dying:
            with suppress(psutil.Error):
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < ends_s:
                    time.sleep(0.02)


class _ScriptRank(RankProcess):
    """It has its order in a file, and answers through a named pipe."""

    def __init__(self, rank: int, scratch: Path, torchrun: _Torchrun) -> None:
        os.mkfifo(pipe := scratch / f"rank-{rank}.pipe")
        (log := scratch / f"rank-{rank}.log").touch()
        super().__init__(rank, log, torchrun.process, Connection(os.open(pipe, os.O_RDWR)))
        self._torchrun = torchrun

    def death(self) -> str | None:
        if self.process.poll() is None:
            return None
        return " ".join(worker_logs.tail(self._torchrun.log).splitlines()[-1:]) or "torchrun ended"

    def log_stack(self) -> None:
        for process in self._torchrun.ranks(with_loaders=False):
            with suppress(psutil.Error):
                if process.environ().get("RANK") == str(self.rank):
                    process.send_signal(signal.SIGUSR1)

    def kill(self) -> None:
        if self.process.stdin and not self.process.stdin.closed:  # the first rank ends them all
            self._torchrun.end()

    def reap(self) -> None:
        self.channel.close()


class ScriptWorkers(LocalWorkers):
    """A script's run answers for its facts and its restart too. Plain workers time all-reduces."""

    _found: ScriptAnswer | None = None
    _are_plain = False
    # Of the script's run that is under way.
    _sandbox: Sandbox | None = None
    _label = ""
    _checkpoints: "tempfile.TemporaryDirectory[str] | None" = None

    def ask(self, request: Request | None) -> Any:
        match request:
            case None:
                return None
            case TimePoint() | TryBatch():
                self._found = self._run_script(request)
                return self._found and self._found.point
            case Describe():
                return self._found and self._found.facts
            case TimeRestart():
                if isinstance(restart := self._found and self._found.restart, str):
                    raise WorkerError(Failed("crash", restart, recovered=True))
                return restart
        if not self._are_plain:
            self._begin_anew()
            self._start(self._spec._replace(training=None))
            self._are_plain = True
        return super().ask(request)

    def keep_logs(self) -> str | None:
        """End the script's run, and keep what it printed and wrote. Gives the folder."""
        if not (sandbox := self._sandbox):
            return super().keep_logs()
        self.kill()
        self._sandbox = None
        logs = [worker.log for worker in self._workers]
        if folder := worker_logs.keep(logs, self._spec.log_dir, self._label):
            sandbox.keep_files(Path(folder))
        return folder

    def close(self) -> None:
        try:
            if self._sandbox:
                self.keep_logs()
        finally:
            super().close()
            if self._checkpoints:
                self._checkpoints.cleanup()

    def _check(self) -> None:
        super()._check()
        if self._sandbox and (reason := self._sandbox.reason_to_stop()):
            raise self._end(Failed("crash", f"it {reason}".removesuffix("."), traceback=""))

    def _begin_anew(self) -> None:
        """The last run ends only now, since other nodes hear of its end through its store."""
        self.close()
        self._are_plain = False
        if self._meeting:
            self._meeting = self._meeting._replace(prefix=f"{self._meeting.prefix}+")

    def _run_script(self, request: TimePoint | TryBatch) -> Any:
        self._begin_anew()
        self._heard("starting")
        scratch, training = self._new_scratch(), self._spec.training
        assert training
        script = training.blueprint
        assert isinstance(script, Script)
        writable = list(script.writable)
        checkpoints = self._folder_for_checkpoints(request, training.checkpoint_dir)
        if checkpoints:
            writable.append(checkpoints)
        sandbox = Sandbox(scratch, writable, allows_subprocesses=script.allows_subprocesses)
        self._sandbox, self._label = sandbox, f"gpus{self._layout.gpus}"
        if script.takes_batch:
            self._label += f"-batch{request.local_batch}"
        order = ScriptOrder(
            self._spec, self._layout, self._node, self._meeting, request, time.time(), checkpoints
        )
        (scratch / "order").write_bytes(pickle.dumps(order))
        env = {"WANDB_MODE": "disabled"} | self._environment(self._ranks[0], 0)
        if self._spec.hardware.device == "cpu":
            env["CUDA_VISIBLE_DEVICES"] = ""
        torchrun = _Torchrun(scratch, sandbox, env)
        self._workers += [_ScriptRank(rank, scratch, torchrun) for rank in self._ranks]
        self._answer(max(self._spec.timeout_s, self._spec.start_timeout_s))
        return self._answer(self._spec.timeout_s)

    def _folder_for_checkpoints(self, request: TimePoint | TryBatch, under: Path) -> Path | None:
        """A restart is timed on the real disk, in a new folder that the sandbox leaves open."""
        if isinstance(request, TimePoint) and request.with_restart and not self._node:
            with suppress(OSError):
                self._checkpoints = tempfile.TemporaryDirectory(prefix=".elastic-", dir=under)
                return Path(self._checkpoints.name)
        return None
