"""The parent's side of one node's workers: start them, watch them, and end them all."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from elastic.profiler.launch import worker_logs
from elastic.profiler.launch.layouts import RankLayout
from elastic.profiler.launch.messages import (
    Done,
    Failed,
    Heartbeat,
    Meeting,
    Request,
    Start,
    WorkerSpec,
)

_POLL_S = 0.2
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class WorkerError(Exception):
    def __init__(self, failure: Failed) -> None:
        where = f" (the workers' logs are in {failure.logs})" * bool(failure.logs)
        super().__init__(failure.message + where)
        self.failure = failure


def module_command(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-P", "-u", "-m", module, *map(str, arguments)]


def start_process(
    command: Sequence[str], log: Path, env: dict[str, str], fds: Sequence[int] = ()
) -> "subprocess.Popen[bytes]":
    with log.open("wb") as stream:
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=stream,
            stderr=stream,
            pass_fds=fds,
            start_new_session=True,  # Ctrl-C reaches the parent alone
            env=env,
        )


class RankProcess:
    def __init__(
        self, rank: int, log: Path, process: "subprocess.Popen[bytes]", channel: Connection
    ) -> None:
        self.rank, self.log, self.process, self.channel = rank, log, process, channel

    @staticmethod
    def started(rank: int, scratch: Path, env: dict[str, str]) -> "RankProcess":
        log, (ours, theirs) = scratch / f"rank-{rank}.log", socket.socketpair()
        with theirs:
            fds = [theirs.fileno()]
            command = module_command("elastic.profiler.worker", *fds, scratch)
            process = start_process(command, log, env, fds)
        return RankProcess(rank, log, process, Connection(ours.detach()))

    def send(self, message: Start | Request) -> None:
        with suppress(OSError):  # a dead worker is noticed while waiting for its answer
            self.channel.send(message)

    def receive(self) -> Heartbeat | Done | Failed | None:
        try:
            message: Heartbeat | Done | Failed = self.channel.recv()
        except (EOFError, OSError):
            return None
        return message

    def death(self) -> str | None:
        """How the process ended, if it has."""
        status = self.process.poll()
        if status is None:
            return None
        if status < 0:
            return f"rank {self.rank} was ended by a signal ({signal.strsignal(-status)})"
        last_words = " ".join(worker_logs.tail(self.log).splitlines()[-1:])
        return f"rank {self.rank} exited with status {status}. {last_words}".strip()

    def log_stack(self) -> None:
        self.process.send_signal(signal.SIGUSR1)

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def reap(self) -> None:
        self.process.communicate()
        self.channel.close()


class LocalWorkers:
    """One process for each of a layout's ranks on this node.

    `watch` is called during every wait, and may end it by raising.
    """

    def __init__(
        self,
        spec: WorkerSpec,
        layout: RankLayout,
        heard: Callable[[str], None],
        watch: Callable[[], None],
        node: int = 0,
        meeting: Meeting | None = None,
        interface: str | None = None,
    ) -> None:
        self._spec = spec
        self._layout = layout
        self._node, self._ranks = node, layout.ranks_on(node)
        self._meeting = meeting
        self._interface = interface
        self._heard = heard
        self._watch = watch
        self._workers: list[RankProcess] = []
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def _new_scratch(self) -> Path:
        self._scratch = tempfile.TemporaryDirectory(prefix="elastic-", ignore_cleanup_errors=True)
        return Path(self._scratch.name)

    def _start(self, spec: WorkerSpec) -> Any:
        self._heard("starting")
        scratch = self._new_scratch()
        rendezvous = self._meeting or str(scratch / "store")
        for local_rank, rank in enumerate(self._ranks):
            self._workers.append(
                RankProcess.started(rank, scratch, self._environment(rank, local_rank))
            )
        # Apart, since a worker may take its time to read, and the others can be importing.
        for local_rank, worker in enumerate(self._workers):
            worker.send(Start(spec, self._layout, worker.rank, local_rank, rendezvous))
        return self._answer(max(self._spec.timeout_s, self._spec.start_timeout_s))

    def ask(self, request: Request | None) -> Any:
        """The first rank's answer, once all have answered. Raises `WorkerError` if one cannot.

        The first request is None, which starts the workers.
        """
        if request is None:
            return self._start(self._spec)
        for worker in self._workers:
            worker.send(request)
        return self._answer(self._spec.timeout_s)

    def keep_logs(self) -> str | None:
        return worker_logs.keep([worker.log for worker in self._workers], self._spec.log_dir)

    def kill(self) -> None:
        for worker in self._workers:
            worker.kill()

    def close(self) -> None:
        self.kill()
        while self._workers:
            self._workers.pop().reap()
        if self._scratch:
            self._scratch.cleanup()

    def _environment(self, rank: int, local_rank: int) -> dict[str, str]:
        training = self._spec.training
        own = {
            "OMP_NUM_THREADS": training.workload.threads if training else 1,
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            # For a user's code, which would otherwise read the launcher's.
            "RANK": rank,
            "WORLD_SIZE": self._layout.gpus,
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": len(self._ranks),
        }
        if (
            training
            and training.workload.strategy == "fsdp"
            and training.workload.memory_limit_bytes
        ):
            # Or glibc keeps each gathered block after it is freed, which counts against the limit.
            own["MALLOC_MMAP_THRESHOLD_"] = 2**17
        if os.environ.get("NCCL_DEBUG", "VERSION").upper() == "VERSION":
            own["NCCL_DEBUG"] = "WARN"  # or NCCL does not log why it failed
        if self._meeting is None:
            own |= {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}
        elif self._interface and "GLOO_SOCKET_IFNAME" not in os.environ:
            own["GLOO_SOCKET_IFNAME"] = self._interface
        return os.environ | {name: str(value) for name, value in own.items()}

    def _answer(self, timeout_s: float) -> Any:
        pending = {worker.channel: worker for worker in self._workers}
        answers = {}
        heard_s = time.monotonic()
        while pending:
            ready = wait(list(pending), _POLL_S)
            for worker in [worker for channel, worker in pending.items() if channel in ready]:
                heard_s = time.monotonic()
                match worker.receive():
                    case Heartbeat(activity) if worker.rank == 0:
                        self._heard(activity)
                    case Done(answer):
                        answers[worker.rank] = answer
                        del pending[worker.channel]
                    case Failed(recovered=True) as failure:
                        raise WorkerError(failure)
                    case Failed() as failure:
                        raise self._end(failure, worker)
                    case None:
                        raise self._end(Failed("crash", f"rank {worker.rank} closed its socket"))
            # A data loader that outlives its rank keeps the rank's socket open.
            if death := self._death():
                raise self._end(Failed("crash", death, is_death=True))
            self._check()
            if time.monotonic() - heard_s > timeout_s:
                hang = f"no progress for {timeout_s:g} s. If steps are that slow, raise --timeout"
                for worker in self._workers:
                    worker.log_stack()
                raise self._end(Failed("hang", hang))
        return answers[self._ranks[0]]

    def _check(self) -> None:
        """Called during every wait for an answer."""
        self._watch()

    def _end(self, failure: Failed, teller: RankProcess | None = None) -> WorkerError:
        """End them all and name the cause: one rank's death shows first as another's error."""
        time.sleep(_POLL_S)
        if failure.kind != "out_of_memory":
            if failure.kind != "hang" and (death := self._death()):
                failure = Failed("crash", death, is_death=True)
            nearest = sorted(self._workers, key=lambda one: (not one.death(), one is not teller))
            message, cause = failure.message, worker_logs.nccl_cause([one.log for one in nearest])
            if cause and cause not in message and failure.traceback is None:
                message = f"{message.rstrip('.')}. NCCL last said: {cause}"
            failure = replace(failure, message=message, logs=self.keep_logs())
        self.close()
        return WorkerError(failure)

    def _death(self) -> str | None:
        return next(filter(None, (worker.death() for worker in self._workers)), None)
