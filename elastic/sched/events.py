"""What a policy has yet to hear of."""

from mypy_extensions import mypyc_attr

from elastic.sched.job import Job


@mypyc_attr(serializable=True)
class Events:
    """Since the last round, and netted: a job that came and went between two rounds is in none.

    `Cluster` says what each list means.
    """

    __slots__ = (
        "arrived",
        "departed",
        "evicted",
        "nodes_joined",
        "nodes_lost",
        "rescaled",
        "submitted",
    )

    def __init__(self) -> None:
        self.submitted: list[Job] = []
        self.arrived: list[Job] = []
        self.departed: list[Job] = []
        self.evicted: list[Job] = []
        self.rescaled: list[Job] = []
        self.nodes_lost: list[int] = []
        self.nodes_joined: list[int] = []

    def heard(self) -> list[Job]:
        """Begin anew, and give the jobs that had arrived. A policy may have kept any list."""
        arrived = self.arrived
        self.submitted, self.arrived, self.departed = [], [], []
        if self.evicted or self.rescaled or self.nodes_lost or self.nodes_joined:
            self.evicted, self.rescaled, self.nodes_lost, self.nodes_joined = [], [], [], []
        return arrived

    def forget(self, job: Job) -> None:
        for jobs in (self.submitted, self.arrived, self.evicted, self.rescaled):
            if job in jobs:
                jobs.remove(job)

    def note_node(self, node: int, *, is_lost: bool) -> None:
        own, opposite = (self.nodes_lost, self.nodes_joined)[:: 1 if is_lost else -1]
        if opposite and node in opposite:
            opposite.remove(node)
        else:
            own.append(node)
