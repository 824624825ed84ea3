"""The parent's side of a group of workers: start them, watch them, and end them all."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elastic.profiler.messages import Done, Failed, Heartbeat, Request, Start
from elastic.profiles.measurements import FailureKind

if TYPE_CHECKING:
    from elastic.profiler.setup import Resolved

_POLL_S = 0.2
_LEAST_START_TIMEOUT_S = 300.0  # importing torch from a network disk can take minutes


class WorkerError(Exception):
    def __init__(self, kind: FailureKind, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class _Worker:
    def __init__(self, rank: int, scratch: Path, threads: int) -> None:
        self.rank = rank
        self._log = scratch / f"rank-{rank}.log"
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        ours, theirs = socket.socketpair()
        with theirs, self._log.open("wb") as log:
            module = "elastic.profiler.worker"
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(scratch)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches the parent alone
                env=os.environ
                | {
                    "OMP_NUM_THREADS": str(threads),
                    "GLOO_SOCKET_IFNAME": loopback,
                    "NCCL_SOCKET_IFNAME": loopback,
                    "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
                },
            )
        self.channel = Connection(ours.detach())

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
        last_words = " ".join(self._log.read_text(errors="replace").splitlines()[-1:])
        return f"rank {self.rank} exited with status {status}. {last_words}".strip()

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def reap(self) -> None:
        self.process.communicate()
        self.channel.close()


class WorkerGroup:
    """One process a rank. They start on first use, and again after a failure that ended them."""

    def __init__(
        self, resolved: "Resolved", ranks: int, timeout_s: float, heard: Callable[[str], None]
    ) -> None:
        self.ranks = ranks
        self.model_size: tuple[int, int] | None = None
        self._resolved = resolved
        self._timeout_s = timeout_s
        self._heard = heard
        self._workers: list[_Worker] = []
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def start(self) -> None:
        if self._workers:
            return
        self._heard("starting")
        setup, source = self._resolved.setup, self._resolved.source
        self._scratch = tempfile.TemporaryDirectory(prefix="elastic-", ignore_cleanup_errors=True)
        scratch = Path(self._scratch.name)
        for rank in range(self.ranks):
            self._workers.append(_Worker(rank, scratch, setup.workload.threads))
            self._workers[-1].send(Start(setup, source, rank, self.ranks, str(scratch / "store")))
        self.model_size = self._answer(max(self._timeout_s, _LEAST_START_TIMEOUT_S))

    def ask(self, request: Request) -> Any:
        """Rank 0's answer, once all ranks have answered. Raises `WorkerError` if one cannot."""
        self.start()
        for worker in self._workers:
            worker.send(request)
        return self._answer(self._timeout_s)

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        while self._workers:
            self._workers.pop().reap()
        if self._scratch:
            self._scratch.cleanup()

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
                    case Failed(kind, message, recovered=True):
                        raise WorkerError(kind, message)
                    case Failed() as failure:
                        raise self._end(failure)
                    case None:
                        raise self._end(Failed("crash", f"rank {worker.rank} closed its socket"))
            # A data loader that outlives its rank keeps the rank's socket open.
            if death := self._death():
                raise self._end(Failed("crash", death))
            if time.monotonic() - heard_s > timeout_s:
                hang = f"no progress for {timeout_s:g} s. If steps are that slow, raise --timeout"
                raise self._end(Failed("hang", hang))
        return answers[0]

    def _end(self, failure: Failed) -> WorkerError:
        """End the group and name the cause: one rank's death shows first as another's error."""
        time.sleep(_POLL_S)
        if failure.kind != "out_of_memory" and (death := self._death()):
            failure = Failed("crash", death)
        self.close()
        return WorkerError(failure.kind, failure.message)

    def _death(self) -> str | None:
        return next(filter(None, (worker.death() for worker in self._workers)), None)
