"""Where jobs run: on this machine, or through Slurm."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from elastic.live.jobs_file import JobSpec
from elastic.live.mailbox import Exit, Mailbox
from elastic.live.records import Run


class Gone(NamedTuple):
    """All of a run's processes are."""

    exit: Exit | None = None
    """Its command's, if that was noted."""
    slurm_state: str = ""


class RefusedError(Exception):
    """A run cannot be launched, and trying again will not help."""


class Backend(Protocol):
    is_crowded: bool
    """Whether GPUs that a job gave up would go to someone else's."""

    def close(self) -> None:
        """Let go of what it holds. Runs go on."""

    def strays(self, folder: Path, known_marks: Collection[str]) -> list[str]:
        """Names what is still running from this state folder, besides the runs with these marks."""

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
