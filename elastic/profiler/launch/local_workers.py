"""The parent's side of one node's workers: start them, watch them, and end them all."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from elastic.profiler.launch import messages
from elastic.profiler.launch.failures import Failed, WorkerError, copy_logs, nccl_cause, tail

_POLL_S = 0.2
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def worker_command(role: str, scratch: Path, *arguments: object) -> list[str]:
    """The command that starts a process in one of the roles of `worker/__main__.py`."""
    python = sys.executable, "-P", "-u", "-m", "elastic.profiler.worker"
    return [*python, role, str(scratch), *map(str, arguments)]


def start_process(
    command: Sequence[str], log: Path, env: dict[str, str], fds: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Start a process in a session of its own, so that Ctrl-C reaches the parent alone."""
    with log.open("wb") as stream:
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,  # for its parent watchdog
            stdout=stream,
            stderr=stream,
            pass_fds=fds,
            start_new_session=True,
            env=env,
        )


def describe_exit(rank: int, status: int) -> str:
    """In words, how a rank's process ended. A negative status is a signal."""
    if status < 0:
        return f"rank {rank} was ended by a signal ({signal.strsignal(-status)})"
    return f"rank {rank} exited with status {status}"


@dataclass(eq=False)
class RankProcess:
    """The parent's handle on one rank."""

    rank: int
    log: Path
    process: subprocess.Popen[bytes]
    channel: Connection

    def exit_message(self) -> str | None:
        """How the process ended, or None if it is still running."""
        status = self.process.poll()
        if status is None:
            return None
        if status < 0:
            return describe_exit(self.rank, status)
        last_line = "".join(tail(self.log).splitlines()[-1:])
        return f"{describe_exit(self.rank, status)}. {last_line}".strip()

    def log_stack(self) -> None:
        """Have the rank write to its log where each of its threads is."""
        self.process.send_signal(signal.SIGUSR1)

    def kill(self) -> None:
        """End the rank and its data loaders."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)


class LocalWorkers:
    """One process for each of a layout's ranks on this node.

    `on_progress` is told what rank 0 is doing. `check_nodes` is called during every wait, and may
    end it by raising. `interface` is the network interface that leads to the other nodes.
    """

    def __init__(
        self,
        launch: messages.WorkerLaunch,
        on_progress: Callable[[str], None],
        check_nodes: Callable[[], None],
        interface: str | None,
    ) -> None:
        self._launch, self._spec, self._interface = launch, launch.spec, interface
        self._on_progress, self._check_nodes = on_progress, check_nodes
        self._workers: list[RankProcess] = []
        self._cleanup = ExitStack()

    def ask(self, request: messages.Request | None) -> Any:
        """The first rank's answer, once all have answered. Raises `WorkerError` if one cannot.

        The first request is None, which starts the workers.
        """
        if request is None:
            return self._start(self._launch)
        for worker in self._workers:
            with suppress(OSError):  # a dead worker is noticed while waiting for its answer
                worker.channel.send(request)
        return self._wait_for_answer(self._spec.timeout_s)

    def keep_logs(self) -> str | None:
        """Copy the workers' logs to where they will last, and return that folder."""
        return copy_logs([worker.log for worker in self._workers], self._spec.log_dir)

    def close(self) -> None:
        """End the workers, wait for them, and remove their temporary folders."""
        for worker in self._workers:
            worker.kill()
        while self._workers:
            worker = self._workers.pop()
            if worker.process.stdin and not worker.process.stdin.closed:
                worker.process.communicate()
            worker.channel.close()
        self._cleanup.close()

    def _start(self, launch: messages.WorkerLaunch) -> None:
        scratch = self._new_scratch(launch)
        for rank in launch.ranks:
            log, (ours, theirs) = scratch / f"rank-{rank}.log", socket.socketpair()
            with theirs:
                command = worker_command("recipe-rank", scratch, theirs.fileno())
                process = start_process(command, log, self._environment(rank), [theirs.fileno()])
            self._workers.append(RankProcess(rank, log, process, Connection(ours.detach())))
        self._wait_for_answer(max(self._spec.timeout_s, self._spec.start_timeout_s))

    def _new_scratch(self, launch: messages.WorkerLaunch) -> Path:
        """Make the folder of workers that are about to start, with their launch in it."""
        self._on_progress("starting")
        folder = tempfile.TemporaryDirectory(prefix="elastic-", ignore_cleanup_errors=True)
        scratch = Path(self._cleanup.enter_context(folder))
        (scratch / messages.LAUNCH_FILE).write_bytes(pickle.dumps(launch))
        return scratch

    def _environment(self, rank: int) -> dict[str, str]:
        workload = self._spec.workload if isinstance(self._spec, messages.TrainingSpec) else None
        own = {
            "OMP_NUM_THREADS": workload.threads if workload else 1,
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            # A user's code reads these too, and must not get the launcher's.
            "RANK": rank,
            "WORLD_SIZE": self._launch.layout.gpus,
            "LOCAL_RANK": self._launch.ranks.index(rank),
            "LOCAL_WORLD_SIZE": len(self._launch.ranks),
        }
        if workload and workload.strategy == "fsdp" and workload.memory_limit_bytes:
            # Or glibc keeps each gathered block after it is freed, which counts against the limit.
            own["MALLOC_MMAP_THRESHOLD_"] = 2**17
        if os.environ.get("NCCL_DEBUG", "VERSION").upper() == "VERSION":
            own["NCCL_DEBUG"] = "WARN"  # or NCCL does not log why it failed
        if self._launch.rendezvous is None:
            own["GLOO_SOCKET_IFNAME"] = own["NCCL_SOCKET_IFNAME"] = _LOOPBACK_INTERFACE
        elif self._interface and "GLOO_SOCKET_IFNAME" not in os.environ:
            own["GLOO_SOCKET_IFNAME"] = self._interface
        return os.environ | {name: str(value) for name, value in own.items()}

    def _wait_for_answer(self, timeout_s: float) -> Any:
        """The first rank's answer, once all have answered. Silence for `timeout_s` is a hang."""
        pending = {worker.channel: worker for worker in self._workers}
        answers, heard_s = {}, time.monotonic()
        while pending:
            ready = wait(list(pending), _POLL_S)
            for worker in [worker for channel, worker in pending.items() if channel in ready]:
                heard_s = time.monotonic()
                try:
                    message = worker.channel.recv()
                except (EOFError, OSError):
                    message = Failed("crash", f"rank {worker.rank} closed its socket")
                match message:
                    case messages.Heartbeat(activity) if worker.rank == 0:
                        self._on_progress(activity)
                    case messages.Done(answer):
                        answers[worker.rank] = answer
                        del pending[worker.channel]
                    case Failed(recovered=True):
                        raise WorkerError(message)
                    case Failed():
                        raise self._abort(message, worker)
            # A data loader that outlives its rank keeps the rank's socket open.
            if exited := self._first_exit():
                raise self._abort(exited)
            self._check()
            if time.monotonic() - heard_s > timeout_s:
                hang = f"no progress for {timeout_s:g} s. If steps are that slow, raise --timeout"
                for worker in self._workers:
                    worker.log_stack()
                raise self._abort(Failed("hang", hang))
        return answers[self._launch.ranks[0]]

    def _check(self) -> None:
        """Raise if there is a reason, other than the ranks' own messages, to stop waiting."""
        self._check_nodes()

    def _abort(self, failure: Failed, sender: RankProcess | None = None) -> WorkerError:
        """End all workers and name the cause: one rank's death shows first as another's error."""
        time.sleep(_POLL_S)
        if failure.kind == "crash":
            failure = self._first_exit() or failure
        if failure.kind != "out_of_memory":
            suspects = sorted(self._workers, key=lambda w: (not w.exit_message(), w is not sender))
            message, cause = failure.message, nccl_cause([worker.log for worker in suspects])
            if cause and cause not in message and failure.traceback is None:
                message = f"{message.rstrip('.')}. NCCL last said: {cause}"
            failure = replace(failure, message=message, logs=self.keep_logs())
        self.close()
        return WorkerError(failure)

    def _first_exit(self) -> Failed | None:
        for worker in self._workers:
            if message := worker.exit_message():
                return Failed("crash", message, has_exited=True)
        return None
