"""The two places where a sweep's tasks can run: this machine's cores, and a Dask cluster."""

import logging
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, TypeAlias

import joblib

from elastic.common.errors import ElasticError, InputError
from elastic.common.plugins import import_extra
from elastic.common.sweep.payload import run_task

Results: TypeAlias = Generator[tuple[Any, Any], None, None]
"""Each task with its result, in the order in which they finish."""
Backend: TypeAlias = Callable[[Sequence[Any]], Results]

_PARENT_POLL_S = 0.5
_CONNECT_TIMEOUT_S = 10
_FIRST_WORKER_TIMEOUT_S = 60


class WorkerLostError(ElasticError):
    """A worker process died while it ran a task, most often for lack of memory."""


def run_on_cores(payload: bytes, workers: int, tasks: Sequence[Any]) -> Results:
    """Run tasks in this many processes of this machine."""
    # joblib replaces a worker that has grown, as one does on a large log. No run is lost by it.
    warnings.filterwarnings("ignore", "A worker stopped while some jobs", UserWarning)
    # Ctrl-C between two results drops the unfinished tasks, which joblib takes for a mistake.
    warnings.filterwarnings("ignore", ".*adjusting the input task iterator", UserWarning)
    parallel = joblib.Parallel(
        n_jobs=workers,
        batch_size=1,
        return_as="generator_unordered",
        initializer=exit_with_parent,
        initargs=(os.getpid(),),
    )
    try:
        yield from parallel(joblib.delayed(run_task)(payload, task) for task in tasks)
    except BrokenExecutor:
        raise WorkerLostError(
            "A worker process died, most likely for lack of memory. "
            "Run the command again with fewer --workers."
        ) from None


def exit_with_parent(parent_pid: int) -> None:
    """Make this worker ignore Ctrl-C, which its parent handles, and exit once that is gone."""

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_S)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def dask_backend(payload: bytes, address: str) -> Iterator[Backend]:
    """Connect to a Dask scheduler, and give a function that runs tasks on its workers.

    It uses Dask's own client, since joblib's backend waits for ever on a task that Dask gives up.
    """
    distributed = import_extra("dask", "distributed", "--dask")
    # Our own messages say what failed.
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)

    def run(tasks: Sequence[Any]) -> Results:
        futures = [client.submit(run_task, remote_payload, task, pure=False) for task in tasks]
        fault = None
        try:
            for future in distributed.as_completed(futures, loop=client.loop):
                if future.status == "error":
                    fault = future.exception().with_traceback(future.traceback())
                    break
                yield future.result()
        except (CancelledError, OSError) as error:
            raise ElasticError(
                f"The Dask scheduler at {address} was lost ({type(error).__name__}). "
                "Start it, and run the command again."
            ) from None
        if isinstance(fault, distributed.KilledWorker):
            raise WorkerLostError(
                "One run killed several Dask workers in turn. Give them more memory."
            )
        if fault:  # the task's own error, raised here so that it is not taken for Dask's
            raise fault

    with _connect(distributed, address) as client:
        # A task's result can be made again when its worker is lost. Scattered data cannot.
        remote_payload = client.submit(bytes, payload, pure=False)
        yield run


@contextmanager
def _connect(distributed: Any, address: str) -> Iterator[Any]:
    """Open a client, once the cluster has a worker and all of it can import elastic."""
    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"--dask {address}: no scheduler answers ({error}). "
            "Give the address that `dask scheduler` prints."
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_FIRST_WORKER_TIMEOUT_S)
        except TimeoutError:
            raise ElasticError(
                f"The Dask scheduler at {address} got no worker in {_FIRST_WORKER_TIMEOUT_S} s. "
                "Start some with `dask worker`."
            ) from None

        def has_elastic() -> bool:  # nested, so that it travels as code
            return find_spec("elastic") is not None

        found = client.run(has_elastic, on_error="ignore")
        for name, has_it in {"scheduler": client.run_on_scheduler(has_elastic), **found}.items():
            if not has_it:
                raise ElasticError(f"Dask's {name} cannot import elastic. Install it there.")
        yield client
