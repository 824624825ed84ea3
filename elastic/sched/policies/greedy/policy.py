"""The greedy policies and their parameters. `Auction` does their work."""

from elastic.errors import InputError
from elastic.sched.cluster import Cluster
from elastic.sched.policies.greedy.auction import Auction
from elastic.sched.policies.greedy.contender import Contender
from elastic.sched.policies.greedy.exchange import Exchange
from elastic.sched.policy import Policy


class Greedy(Policy):
    """A job's weight falls with its work left to the power of `priority_exponent`.

    A new placement must repay its restart within `horizon_s`, and gain `least_gain` beyond that.
    Running jobs leave the share `headroom` of the cluster to newcomers.
    """

    event_driven = True
    pool_router = Exchange

    def __init__(
        self,
        *,
        priority_exponent: float = 0.18,
        horizon_s: float = 360.0,
        least_gain: float = 0.08,
        headroom: float = 0.04,
    ) -> None:
        for name, value, least, most in (
            ("priority_exponent", priority_exponent, 0.01, 4),
            ("horizon_s", horizon_s, 1, 1e9),
            ("least_gain", least_gain, 0, 100),
            ("headroom", headroom, 0, 0.5),
        ):
            if not least <= value <= most:
                raise InputError(f"greedy's {name} must be from {least} to {most:g}, not {value}.")
        self._parameters = priority_exponent, horizon_s, least_gain, headroom
        self._auction: Auction | None = None

    def work_left_s(self, contender: Contender, cluster: Cluster) -> float:
        """In one-GPU seconds: a guess from how far jobs of this profile have got before."""
        return contender.lifetimes.left_s(contender.bin, contender.work_s)

    def schedule(self, cluster: Cluster) -> None:
        self.auction(cluster).round(cluster)

    def auction(self, cluster: Cluster) -> Auction:
        if self._auction is None:
            self._auction = Auction(cluster, *self._parameters, self.work_left_s)
        return self._auction


class GreedySrpt(Greedy):
    """The same, told the work that each job has left."""

    knows_lengths = True

    def work_left_s(self, contender: Contender, cluster: Cluster) -> float:
        own_s = cluster.remaining_samples(contender.job) / contender.job.scaling.one_gpu_goodput
        return own_s * contender.pace
