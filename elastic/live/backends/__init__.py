"""Where jobs run: on this machine, or through Slurm."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from elastic.live.jobs_file import JobSpec
from elastic.live.ledger import Run
from elastic.live.mailbox import Mailbox


class Gone(NamedTuple):
    """All of a run's processes are."""

    status: int | None = None
    """Its command's, if that was noted."""
    slurm_state: str = ""


class RefusedError(Exception):
    """A run cannot be launched, and trying again will not help."""


class Backend(Protocol):
    is_crowded: bool
    """Whether GPUs that a job gave up would go to someone else's."""

    def look(self, runs: Sequence[tuple[Run, Mailbox]]) -> None:
        """Once a tick, before any other call, with all the runs that are not over."""

    def unusable_gpus(self) -> int:
        """Of ours, those that someone else is using."""

    def choose(self, gpus: int, runs: Sequence[Run]) -> list[str] | None:
        """The devices for a new run beside these, or None if it must wait."""

    def environment(self, run: Run) -> dict[str, str]: ...

    def launch(self, spec: JobSpec, run: Run, mailbox: Mailbox) -> None: ...

    def ask_to_save(self, run: Run, mailbox: Mailbox) -> None: ...

    def kill(self, run: Run, mailbox: Mailbox, *, is_forced: bool) -> None: ...

    def gone(self, run: Run, mailbox: Mailbox) -> Gone | None: ...
