"""One node's ranks of a user's script, which torchrun starts anew for each point."""

import os
import re
import signal
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from elastic.common.sandbox.runner import Sandbox
from elastic.profiler.launch import local_workers, messages
from elastic.profiler.launch.failures import Failed, WorkerError, copy_logs, tail
from elastic.profiler.launch.messages import TimePoint, TryBatch, WorkerSpec

_EXIT_WAIT_S = 10.0
_TORCHRUN_LOG = "torchrun.log"
_WANTS_CUDA = re.compile(
    "no NVIDIA driver|no CUDA GPUs|not compiled with CUDA|_cuda_setDevice"
    "|NCCL is only supported with GPUs|doesn't have NCCL"
)


class _TorchrunRank(local_workers.RankProcess):
    """A rank of a script. Its `process` is the node's torchrun, and its channel a named pipe."""

    def exit_message(self) -> str | None:
        if self.process.poll() is None:
            return None
        last_line = "".join(tail(self.log.with_name(_TORCHRUN_LOG)).splitlines()[-1:])
        return last_line or "torchrun ended"

    def log_stack(self) -> None:
        for process in self._children(recursive=False):
            with suppress(psutil.Error):
                if process.environ().get("RANK") == str(self.rank):
                    process.send_signal(signal.SIGUSR1)

    def kill(self) -> None:
        """End torchrun and all of its ranks, and wait, since the next point needs their GPUs."""
        # Each rank has a session of its own, so killing torchrun's group would miss them.
        children, deadline_s = self._children(recursive=True), time.monotonic() + _EXIT_WAIT_S
        for process in children:
            with suppress(psutil.Error):
                process.kill()
        self.process.kill()
        self.process.wait()
        for process in children:
            with suppress(psutil.Error):
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline_s:
                    time.sleep(0.02)

    def _children(self, *, recursive: bool) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self.process.poll() is None:
                return psutil.Process(self.process.pid).children(recursive)
        return []


class ScriptWorkers(local_workers.LocalWorkers):
    """Runs the script in a sandbox for each point or trial. Plain workers time the collectives."""

    _spec: messages.TrainingSpec
    _sandbox: Sandbox | None = None
    """The sandbox of the script's run that is under way, if one is."""
    _log_label = ""
    _hides_torchrun = False

    def ask(self, request: messages.Request | None) -> Any:
        if request is None:
            return None
        if isinstance(request, TimePoint | TryBatch):
            return self._run_with_or_without_torchrun(request)
        if not self._workers or isinstance(self._workers[0], _TorchrunRank):
            self._end_last_run()
            plain = WorkerSpec(hardware=self._spec.hardware, timeout_s=self._spec.timeout_s)
            self._start(replace(self._launch, spec=plain))
        return super().ask(request)

    def keep_logs(self) -> str | None:
        """End the script's run, keep what it printed and wrote, and return that folder."""
        if not (sandbox := self._sandbox):
            return super().keep_logs()
        self._sandbox = None
        for worker in self._workers:
            worker.kill()
        logs = [worker.log for worker in self._workers]
        if folder := copy_logs(logs, self._spec.log_dir, self._log_label):
            sandbox.keep_files(Path(folder))
        return folder

    def close(self) -> None:
        try:
            if self._sandbox:
                self.keep_logs()
        finally:
            super().close()

    def _check(self) -> None:
        super()._check()
        if self._sandbox and (reason := self._sandbox.reason_to_stop()):
            raise self._abort(Failed("crash", f"it {reason}".removesuffix("."), traceback=""))

    def _end_last_run(self) -> None:
        """The last run ends only now, since other nodes hear of its end through its store."""
        self.close()
        if used := self._launch.rendezvous:
            self._launch = replace(self._launch, rendezvous=used._replace(prefix=f"{used.prefix}+"))

    def _run_with_or_without_torchrun(self, request: TimePoint | TryBatch) -> Any:
        """Some scripts, such as nanoGPT's, ask for CUDA whenever they are under torchrun.

        On a CPU, those can still be timed on one worker.
        """
        try:
            return self._run_script(request)
        except WorkerError as error:
            is_on_cpu = self._spec.hardware.device == "cpu"
            if self._hides_torchrun or not (
                is_on_cpu and _WANTS_CUDA.search(error.failure.message)
            ):
                raise
            if self._launch.layout.gpus > 1:  # which need not end the run, since one may do
                message = f"under torchrun, it needs a GPU ({error.failure.message})"
                raise WorkerError(replace(error.failure, message=message, traceback=None)) from None
        self._hides_torchrun = True
        return self._run_script(request)

    def _run_script(self, request: TimePoint | TryBatch) -> Any:
        self._end_last_run()
        script, checkpoints = self._spec.script, self._checkpoint_folder(request)
        assert script
        launch = messages.ScriptLaunch(
            **vars(self._launch),
            script=script,
            request=request,
            launched_at_s=time.time(),
            checkpoint_folder=checkpoints,
            hides_torchrun=self._hides_torchrun,
        )
        scratch = self._new_scratch(launch)
        writable = [*script.writable, checkpoints] if checkpoints else script.writable
        self._sandbox = Sandbox(scratch, writable, allows_subprocesses=script.allows_subprocesses)
        self._log_label = f"gpus{launch.layout.gpus}"
        if launch.layout.basis == "emulated":
            self._log_label += "-emulated"
        if script.takes_batch:
            self._log_label += f"-batch{request.local_batch}"
        env = {"WANDB_MODE": "disabled"} | self._environment(launch.ranks[0])
        if self._spec.hardware.device == "cpu":
            env["CUDA_VISIBLE_DEVICES"] = ""
        command = self._sandbox.command(local_workers.worker_command("torchrun", scratch))
        torchrun = local_workers.start_process(command, scratch / _TORCHRUN_LOG, env)
        for rank in launch.ranks:
            log, pipe = scratch / f"rank-{rank}.log", scratch / f"rank-{rank}.pipe"
            log.touch()
            os.mkfifo(pipe)
            channel = Connection(os.open(pipe, os.O_RDWR))
            self._workers.append(_TorchrunRank(rank, log, torchrun, channel))
        self._wait_for_answer(max(self._spec.timeout_s, self._spec.start_timeout_s))  # its start
        return self._wait_for_answer(self._spec.timeout_s)

    def _checkpoint_folder(self, request: TimePoint | TryBatch) -> Path | None:
        """A new folder on the real disk, which the sandbox leaves open, if a restart is timed."""
        if isinstance(request, TimePoint) and request.with_restart and self._launch.node == 0:
            with suppress(OSError):
                folder = tempfile.TemporaryDirectory(
                    prefix=".elastic-", dir=self._spec.checkpoint_dir
                )
                return Path(self._cleanup.enter_context(folder))
        return None
