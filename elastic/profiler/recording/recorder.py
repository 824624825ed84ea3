"""The three lines that a user adds to a training script."""

import logging
import threading
from collections.abc import Callable
from multiprocessing.util import Finalize
from typing import TYPE_CHECKING, Any, Self

from elastic.files import StrPath
from elastic.profiles.store import DEFAULT_DIRECTORY

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from elastic.profiler.recording.session import Session

_LOG = logging.getLogger("elastic")


class Recorder:
    """Adds this run's step time to `profiles/NAME.measurements.json`. Call `step` after each batch.

    Nothing here raises, or waits for another rank: a fault is logged, and recording stops.

    `local_batch` is the samples of one batch on one GPU. With `noise`, the gradient noise scale
    goes to `NAME.noise.csv`, by the share of `total_steps` of the optimizer that are done;
    `first_step` is how many were done before this run. `gpus` and `nodes` default to the process
    group's and the launcher's.
    """

    def __init__(
        self,
        name: str,
        optimizer: "Optimizer",
        local_batch: int,
        *,
        profiles: StrPath = DEFAULT_DIRECTORY,
        timed_steps: int = 100,
        tokens_per_sample: float | None = None,
        noise: bool = False,
        noise_every: int = 10,
        total_steps: int | None = None,
        first_step: int = 0,
        gpus: int | None = None,
        nodes: int | None = None,
    ) -> None:
        self._options: dict[str, Any] | None = {
            "name": name,
            "optimizer": optimizer,
            "local_batch": local_batch,
            "profiles": profiles,
            "timed_steps": timed_steps,
            "tokens_per_sample": tokens_per_sample,
            "noise_every": noise_every if noise else None,
            "total_steps": total_steps,
            "first_step": first_step,
            "gpus": gpus,
            "nodes": nodes,
        }
        self._session: Session | None = None
        self._writers: list[threading.Thread] = []
        # Unlike atexit, this also runs in the children of torch.multiprocessing.spawn.
        self._at_exit = Finalize(None, self.close, exitpriority=0)

    def step(self) -> None:
        """After every batch's backward pass, and after the optimizer's step if there is one."""
        try:
            if self._session:
                for write in self._session.step():
                    self._in_background(write)
            elif self._options:
                self._begin()
        except Exception as error:
            self._give_up(error)

    def close(self) -> None:
        """Save what a short run has measured. This is called when the process exits."""
        for writer in self._writers:
            writer.join()
        session, self._session, self._options = self._session, None, None
        self._at_exit.cancel()
        for write in session.finish() if session else ():
            _logging_faults(write)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin(self) -> None:
        """Only now, since the process group and the device may come after the recorder."""
        from elastic.profiler.recording.session import Session, is_first_rank

        options, self._options = self._options or {}, None
        if is_first_rank():
            self._session = Session(**options)

    def _in_background(self, write: Callable[[], None]) -> None:
        """A network disk may take seconds, and every rank would wait for this one."""
        earlier = [writer for writer in self._writers if writer.is_alive()]

        def in_turn() -> None:
            for writer in earlier:
                writer.join()
            _logging_faults(write)

        writer = threading.Thread(target=in_turn, name="elastic-recorder")
        writer.start()
        self._writers = [*earlier, writer]

    def _give_up(self, error: Exception) -> None:
        _LOG.warning("elastic has stopped recording, and training goes on: %s", error)
        session, self._session = self._session, None
        if session:
            _logging_faults(session.detach)


def _logging_faults(action: Callable[[], object]) -> None:
    try:
        action()
    except Exception as error:
        _LOG.warning("elastic could not save part of its recording: %s", error)
