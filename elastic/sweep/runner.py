"""Running each task once, in parallel, and keeping what finishes."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import joblib

from elastic.errors import InputError
from elastic.files import StrPath
from elastic.sweep.backends import Backend, on_cores, on_dask
from elastic.sweep.journal import Journal
from elastic.sweep.parcel import pack

Task = TypeVar("Task", bound=Hashable)


@dataclass(frozen=True)
class Execution:
    """Where a sweep runs, and what it keeps. None of it changes a result."""

    workers: int | None = None
    """Processes on this machine; by default, one a core."""
    dask: str | None = None
    """A Dask scheduler's address, to run on its workers instead."""
    journal: StrPath | None = None
    """A folder for finished runs, from which the same sweep resumes."""
    keeps_journal: bool = True
    """If not, a sweep that completes removes its runs."""
    on_progress: Callable[[int, int], None] | None = None
    """Told the runs finished, and those planned so far."""
    on_notice: Callable[[str], None] | None = None

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise InputError(f"--workers must be at least 1, not {self.workers}.")
        if self.dask is not None and (self.workers or not self.dask.strip()):
            raise InputError("--dask takes a scheduler's address, and cannot go with --workers.")


class Sweep(Generic[Task]):
    """Calls `function(shared, task)`, whose result must depend on nothing else and be JSON.

    `classes` are those in `shared` that a user may have written. `digest_of` a task stands for all
    of `shared` that it uses, and its `repr` for the task. A task with no digest is not kept,
    nor is a result that is not lasting.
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
        self._parcel = pack(function, shared, classes)
        self._execution, self._is_lasting = execution, is_lasting
        self._journal = None
        if execution.journal is not None:
            self._journal = Journal(Path(execution.journal), digest_of)
        self._backend: Backend | None = None
        self._workers = execution.workers or joblib.cpu_count()
        self._later: list[Task] = []
        self._open = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._open.close()
        if self._journal and error_type is None and not self._execution.keeps_journal:
            for task in self.results:
                self._journal.forget(task)
        elif self._journal and error_type is KeyboardInterrupt and self.results:
            self._notify(f"Finished runs ({len(self.results):,}) are kept. Run it again to go on.")

    def plan(self, tasks: Iterable[Task]) -> None:
        """These will be asked for in the end. Until then, they go to workers that would idle."""
        self._later = list(dict.fromkeys(tasks))

    def run(self, tasks: Iterable[Task]) -> None:
        """Put the tasks that are not yet there into `results`."""
        asked = dict.fromkeys(task for task in tasks if task not in self.results)
        later = [task for task in self._later if task not in self.results and task not in asked]
        planned, is_first = len(self.results) + len(asked) + len(later), not self.results
        idle = len(later) if self._execution.dask else -len(asked) % self._workers
        new = [*asked, *later[:idle]]
        if self._journal:
            self.results |= {t: kept for t in new if (kept := self._journal.read(t)) is not None}
            if is_first and self.results:
                self._notify("Resuming: runs that finished earlier are not made again.")
        self._report(planned)
        if not (new := [task for task in new if task not in self.results]):
            return
        with closing(self._started(len(new))(new)) as finished:
            for task, result in finished:
                self._keep(task, result)
                self._report(planned)

    def _started(self, tasks: int) -> Backend:
        if self._backend is None:
            address = self._execution.dask
            self._backend = self._open.enter_context(
                on_dask(self._parcel, address)
                if address
                else on_cores(self._parcel, min(self._workers, max(tasks, 8)))
            )
        return self._backend

    def _keep(self, task: Task, result: object) -> None:
        try:
            if self._journal and self._is_lasting(result):
                self._journal.write(task, result)
        except InputError as error:
            self._journal = None
            self._notify(f"This sweep could not be resumed if it were interrupted: {error}")
        self.results[task] = result

    def _report(self, planned: int) -> None:
        if self._execution.on_progress:
            self._execution.on_progress(len(self.results), planned)

    def _notify(self, notice: str) -> None:
        if self._execution.on_notice:
            self._execution.on_notice(notice)
