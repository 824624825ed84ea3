"""Where attempts run: the interface that the `local` and `slurm` backends give the controller."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from elastic.live.jobs_file import JobSpec
from elastic.live.mailbox import Exit, Mailbox
from elastic.live.records import Attempt


class Termination(NamedTuple):
    """What is known of the end of an attempt whose processes are all gone."""

    exit: Exit | None = None
    """How its command ended, if that was recorded."""
    slurm_state: str = ""


class LaunchError(Exception):
    """An attempt cannot be launched, and trying again will not help."""


class Backend(Protocol):
    """Starts, signals and watches attempts. They go on when the backend is closed or killed."""

    is_contended: bool = False
    """Whether GPUs that a job gave up would go to someone else's job."""

    def find_orphans(self, jobs_folder: Path, known_ids: Collection[str]) -> list[str]:
        """Describe whatever is running from a mailbox in this folder whose id is not known."""

    def refresh(self, active: Sequence[Attempt]) -> None:
        """Look at the machine or cluster. Each tick calls this first, with all active attempts."""

    def allocate(self, gpus: int, active: Sequence[Attempt]) -> list[str] | None:
        """The devices for a new attempt beside the active ones, or None if it must wait."""

    def launch(self, spec: JobSpec, attempt: Attempt, mailbox: Mailbox) -> None:
        """Start a supervisor for the `LaunchSpec` in the mailbox, or raise `LaunchError`."""

    def poll(self, mailbox: Mailbox) -> Termination | None:
        """How the attempt with this mailbox ended, or None while any of it may be running."""

    def kill(self, attempt: Attempt, mailbox: Mailbox, *, force: bool) -> None:
        """Tell an attempt's processes to end. With `force`, give them no choice."""

    def request_save(self, attempt: Attempt, mailbox: Mailbox) -> None:
        """Ask an elastic attempt to save a checkpoint and exit."""
        mailbox.request_save()

    def unusable_gpus(self) -> int:
        """How many of the run's GPUs someone else is using."""
        return 0

    def environment(self, attempt: Attempt) -> dict[str, str]:
        """The variables that keep an attempt to its own devices."""
        return {}

    def close(self) -> None:
        """Release whatever the backend itself holds."""
        return
