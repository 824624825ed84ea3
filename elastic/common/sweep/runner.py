"""Running each task of a sweep once, in parallel, and keeping the results to resume from."""

import hashlib
import json
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import joblib

from elastic.common.errors import InputError
from elastic.common.files import StrPath, atomic_writer, open_text
from elastic.common.sweep.backends import Backend, dask_backend, run_on_cores
from elastic.common.sweep.payload import pack

Task = TypeVar("Task", bound=Hashable)

_JOURNAL_VERSION = 1


@dataclass(frozen=True)
class Execution:
    """Where the many runs of `compare`, `audit`, `bench` or `tune` are made, and what is kept.

    None of it changes a result. By default the runs use all of this machine's cores, print no
    progress, and leave no files.

    Args:
        workers: How many processes to run at once on this machine. None is one for each core, and
            1 makes the runs in the calling process.
        dask: The address of a Dask scheduler, whose workers then make the runs. Each must have
            this release of elastic installed.
        journal: A folder that gets a file for each finished run. A later sweep reuses those whose
            inputs and code are unchanged, so an interrupted one resumes.
        keeps_journal: Whether those files stay once the sweep is complete.
        on_progress: Called with the count of finished runs, and of those planned so far.
        on_notice: Called with a sentence for the user, such as that the sweep is resuming.

    Raises:
        InputError: `workers` is below 1, `dask` is blank, or both are given.
    """

    workers: int | None = None
    dask: str | None = None
    journal: StrPath | None = None
    keeps_journal: bool = True
    on_progress: Callable[[int, int], None] | None = None
    on_notice: Callable[[str], None] | None = None

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise InputError(f"--workers must be at least 1, not {self.workers}.")
        if self.dask is not None and (self.workers or not self.dask.strip()):
            raise InputError("--dask takes a scheduler's address, and cannot go with --workers.")


class Sweep(Generic[Task]):
    """A context manager that runs tasks in parallel, each once, and collects them in `results`.

    Args:
        function: Called as `function(shared, task)`. Its result must depend on nothing else, and
            be JSON. What it prints goes to standard error.
        shared: The inputs that all tasks have in common.
        digest_of: Gives a digest of all of `shared` that a task uses, or None if the task's result
            must not be journaled. The task itself is known by its `repr`.
        classes: The classes in `shared` that a user may have written.
        execution: Where the tasks run, and where the journal is.
        is_lasting: Whether a result would be the same another time, and so may be journaled.
    """

    def __init__(
        self,
        function: Callable[[Any, Task], Any],
        shared: object,
        digest_of: Callable[[Task], str | None],
        classes: Sequence[type],
        execution: Execution,
        is_lasting: Callable[[Any], bool] = lambda result: True,
    ) -> None:
        self.results: dict[Task, Any] = {}
        self._payload = pack(function, shared, classes)
        self._execution, self._digest_of, self._is_lasting = execution, digest_of, is_lasting
        self._journal = None if execution.journal is None else Path(execution.journal)
        self._notify = execution.on_notice or (lambda notice: None)
        self._report_progress = execution.on_progress or (lambda finished, planned: None)
        self._backend: Backend | None = None
        self._workers = execution.workers or joblib.cpu_count()
        self._planned: list[Task] = []
        self._connections = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._connections.close()
        if error_type is None and not self._execution.keeps_journal:
            for file in filter(None, map(self._journal_file, self.results)):
                with suppress(OSError):
                    file.unlink()
        elif self._journal and error_type is KeyboardInterrupt and self.results:
            self._notify(f"Finished runs ({len(self.results):,}) are kept. Run it again to go on.")

    def plan(self, tasks: Iterable[Task]) -> None:
        """Announce tasks that `run` will be asked for later, so that idle workers can take them."""
        self._planned = list(dict.fromkeys([*self._planned, *tasks]))

    def run(self, tasks: Iterable[Task]) -> None:
        """Add these tasks to `results`, from the journal or else by running them."""
        asked = dict.fromkeys(task for task in tasks if task not in self.results)
        later = [task for task in self._planned if task not in self.results and task not in asked]
        total, is_first_call = len(self.results) + len(asked) + len(later), not self.results
        idle_workers = len(later) if self._execution.dask else -len(asked) % self._workers
        to_run = []
        for task in (*asked, *later[:idle_workers]):
            if (result := self._load(task)) is None:
                to_run.append(task)
            else:
                self.results[task] = result
        if is_first_call and self.results:
            self._notify("Resuming: runs that finished earlier are not made again.")
        self._report_progress(len(self.results), total)
        if not to_run:
            return
        self._backend = self._backend or self._start_backend(len(to_run))
        with closing(self._backend(to_run)) as finished:
            for task, result in finished:
                self._save(task, result)
                self.results[task] = result
                self._report_progress(len(self.results), total)

    def _start_backend(self, task_count: int) -> Backend:
        if address := self._execution.dask:
            return self._connections.enter_context(dask_backend(self._payload, address))
        return partial(run_on_cores, self._payload, min(self._workers, max(task_count, 8)))

    def _journal_file(self, task: Task) -> Path | None:
        """The file for a task's result, named by all that decides it, so never a stale one."""
        if self._journal is None or (digest := self._digest_of(task)) is None:
            return None
        name = hashlib.sha256(f"{digest} {task!r}".encode()).hexdigest()[:32]
        return self._journal / f"{name}.run.json"

    def _load(self, task: Task) -> Any:
        """The task's result from the journal, or None if it is absent or damaged."""
        if file := self._journal_file(task):
            with suppress(ValueError, KeyError), open_text(file) as stream:
                return json.load(stream)["result"]
        return None

    def _save(self, task: Task, result: object) -> None:
        if (file := self._journal_file(task)) and self._is_lasting(result):
            try:
                with atomic_writer(file) as stream:
                    json.dump({"format_version": _JOURNAL_VERSION, "result": result}, stream)
            except InputError as error:
                self._journal = None
                self._notify(f"This sweep could not be resumed if it were interrupted: {error}")
