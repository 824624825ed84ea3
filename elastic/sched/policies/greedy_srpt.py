"""`greedy`, told the work that each job has left."""

from elastic.sched.cluster import Cluster
from elastic.sched.policies.contender import Contender
from elastic.sched.policies.greedy import Greedy


class GreedySrpt(Greedy):
    knows_lengths = True

    def work_left_s(self, contender: Contender, cluster: Cluster) -> float:
        return cluster.remaining_samples(contender.job) / contender.job.scaling.one_gpu_goodput
