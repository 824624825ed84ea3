"""The jobs that one policy sees, and what has happened to them since its last round."""

import math

from mypy_extensions import mypyc_attr

from elastic.sched.job import Job

_set_index = getattr(Job, "index").__set__  # noqa: B009


@mypyc_attr(serializable=True)
class Queue:
    """The whole cluster has one queue, and each pool whose policy sees only that pool has another.

    Events are netted: a job that came and went between two rounds is in no list. `Cluster`, which
    shows a queue to a policy, says what each list means.
    """

    def __init__(self) -> None:
        self.jobs: dict[Job, None] = {}
        """The jobs that wait or run, in order of arrival."""
        self.held: dict[Job, None] = {}
        """The jobs that have been submitted, and are not yet eligible to run."""
        self.declined: dict[Job, str] = {}
        """The jobs that the policy has turned away in this round, with its reasons."""
        self.wake_s = math.inf
        """When the policy wants its next round, if nothing happens sooner."""
        self.submitted: list[Job] = []
        self.arrived: list[Job] = []
        self.departed: list[Job] = []
        self.evicted: list[Job] = []
        self.rescaled: list[Job] = []
        self.nodes_lost: list[int] = []
        self.nodes_joined: list[int] = []
        self.has_new_room = False
        self._arrivals = 0

    @property
    def has_events(self) -> bool:
        """Whether anything has happened that the policy has not been shown."""
        return bool(self.arrived or self.departed) or self._has_rare_events()

    def submit(self, job: Job, is_eligible: bool = True) -> None:
        """Add a new job, which is held unless it is eligible to run."""
        self.submitted.append(job)
        if is_eligible:
            self._arrive(job)
        else:
            self.held[job] = None

    def make_eligible(self, job: Job) -> None:
        """Let a held job run."""
        del self.held[job]
        self._arrive(job)

    def remove(self, job: Job) -> None:
        """Take a job out. It counts as departed only if the policy has seen it arrive."""
        if job in self.jobs:
            del self.jobs[job]
            if job not in self.arrived:
                self.departed.append(job)
        else:
            del self.held[job]
        if self.submitted or self.arrived or self.evicted or self.rescaled:
            for events in (self.submitted, self.arrived, self.evicted, self.rescaled):
                if job in events:
                    events.remove(job)

    def note_rescaled(self, job: Job) -> None:
        """Record that a job's believed speeds have changed."""
        if job in self.jobs and job not in self.arrived and job not in self.rescaled:
            self.rescaled.append(job)

    def note_node_lost(self, node: int) -> None:
        """Record that a node has gone out of service."""
        if node in self.nodes_joined:
            self.nodes_joined.remove(node)
        else:
            self.nodes_lost.append(node)

    def note_node_joined(self, node: int) -> None:
        """Record that a node has come back into service."""
        if node in self.nodes_lost:
            self.nodes_lost.remove(node)
        else:
            self.nodes_joined.append(node)

    def end_round(self, drops: bool) -> list[tuple[Job, str | None]]:
        """Forget the events, and take out the waiting jobs that have been turned away.

        Returns those jobs: each that the policy declined, with its reason; and with `drops`, each
        new job that it did not start, with None.
        """
        rejected: list[tuple[Job, str | None]] = []
        if self.declined or drops:
            dropped = [job for job in self.arrived if drops and job not in self.declined]
            for job in [*self.declined, *dropped]:
                if not job.gpus:
                    del self.jobs[job]
                    rejected.append((job, self.declined.get(job)))
            self.declined = {}
        # New lists, since the policy may have kept the old ones.
        self.submitted, self.arrived, self.departed = [], [], []
        if self._has_rare_events():
            self.evicted, self.rescaled, self.nodes_lost, self.nodes_joined = [], [], [], []
            self.has_new_room = False
        return rejected

    def _has_rare_events(self) -> bool:
        has_node_events = self.has_new_room or bool(self.nodes_lost or self.nodes_joined)
        return has_node_events or bool(self.evicted or self.rescaled)

    def _arrive(self, job: Job) -> None:
        if job.index != self._arrivals:
            _set_index(job, self._arrivals)
        self._arrivals += 1
        self.jobs[job] = None
        self.arrived.append(job)
