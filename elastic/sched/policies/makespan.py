"""Finishing the whole queue soonest, and not the average job."""

from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from elastic.profiles.batching import fewest_nodes, round_up_to_replicas
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.replanning import apply, pinned_jobs
from elastic.sched.policy import Policy
from elastic.sched.throughput.scaling import Option, Scaling

_MOVE_PENALTY = 1.02  # on a running job's time with any other count, so that small gains move none
_BISECTIONS = 20


class _Candidate(NamedTuple):
    """One of a job's options, with the time that the job would need on it, restart included."""

    gpus: int
    left_s: float
    option: Option


class Makespan(Policy):
    """Finds the earliest end by which all the work fits, with each job on its most efficient GPUs.

    Then it starts the longest jobs first, and gives what is left to those that would end last.
    """

    knows_lengths = event_driven = True

    def schedule(self, cluster: Cluster) -> None:
        pinned = dict.fromkeys(pinned_jobs(cluster))
        candidates = {job: _candidates(job, cluster) for job in cluster.jobs if job not in pinned}
        candidates = {job: own for job, own in candidates.items() if own}
        pinned_gpu_seconds = sum(job.gpus * cluster.remaining_s(job) for job in pinned)
        end_s = _least_makespan_s(list(candidates.values()), pinned_gpu_seconds, cluster.gpus)
        wanted = {job: _most_efficient(own, end_s) for job, own in candidates.items()}

        # A waiting job that could start after a running one has ended does not displace any.
        soonest_s = min((one.left_s for job, one in wanted.items() if job.gpus), default=0.0)
        can_wait = {
            job for job in wanted if not job.gpus and wanted[job].left_s + soonest_s < end_s
        }
        spare_gpus = cluster.gpus - sum(job.gpus for job in pinned)
        chosen: dict[Job, _Candidate] = {}
        for job in sorted(wanted, key=lambda job: (job in can_wait, -wanted[job].left_s)):
            most_gpus = min(spare_gpus, wanted[job].gpus)
            if fitting := [one for one in candidates[job] if one.gpus <= most_gpus]:
                chosen[job] = min(fitting, key=attrgetter("left_s"))
                spare_gpus -= chosen[job].gpus
        _grow_the_last(chosen, candidates, spare_gpus)

        for job in cluster.jobs:
            if job.gpus and job.is_pausable and job not in chosen:
                cluster.preempt(job, reason="longer jobs must start first")
        options = {job: candidate.option for job, candidate in chosen.items()}
        apply(cluster, options, "so that the last job ends soonest")


def _candidates(job: Job, cluster: Cluster) -> list[_Candidate]:
    samples, candidates = cluster.remaining_samples(job), []
    most_gpus = min(cluster.gpus, max(job.request.gpus, cluster.most_for(job)))
    penalty = _MOVE_PENALTY if job.gpus else 1.0
    for option in _sparse_options(job.scaling, cluster.gpus_per_node):
        if option.gpus == job.gpus:
            delay_s = max(0.0, job.placed_s + job.restart_delay_s - cluster.now_s)
            candidates.append(_Candidate(option.gpus, delay_s + samples / option.goodput, option))
        elif option.gpus <= most_gpus:
            left_s = job.restart_delay_s + penalty * samples / option.goodput
            candidates.append(_Candidate(option.gpus, left_s, option))
    return candidates


@lru_cache(maxsize=4096)
def _sparse_options(scaling: Scaling, gpus_per_node: int) -> tuple[Option, ...]:
    """A job's options on every count up to 8 GPUs, and on four counts in each doubling after."""
    request = scaling.limits.request
    counts, gpus = {request.gpus, request.max_gpus}, request.min_gpus
    while gpus < request.max_gpus:
        counts.add(gpus)
        gpus += 2 ** max(0, gpus.bit_length() - 3)
        gpus = round_up_to_replicas(gpus, scaling.limits.replica_gpus)
    return scaling.options_on(tuple((n, fewest_nodes(n, gpus_per_node)) for n in sorted(counts)))


def _most_efficient(candidates: list[_Candidate], end_s: float) -> _Candidate:
    """The candidate with the fewest GPU-seconds that ends by `end_s`, or else the fastest."""
    return min(candidates, key=lambda one: (max(one.left_s, end_s), one.left_s * one.gpus))


def _least_makespan_s(jobs: list[list[_Candidate]], pinned_gpu_seconds: float, gpus: int) -> float:
    """Bisect for the least time within which the cluster has the GPU-seconds for every job."""

    def needed_s(end_s: float) -> float:
        chosen = (_most_efficient(candidates, end_s) for candidates in jobs)
        return (pinned_gpu_seconds + sum(one.left_s * one.gpus for one in chosen)) / max(gpus, 1)

    low_s = max((min(one.left_s for one in candidates) for candidates in jobs), default=0.0)
    high_s = needed_s(low_s)
    if high_s <= low_s:
        return low_s
    for _ in range(_BISECTIONS):
        middle_s = (low_s + high_s) / 2
        if needed_s(middle_s) > middle_s:
            low_s = middle_s
        else:
            high_s = middle_s
    return high_s


def _grow_the_last(
    chosen: dict[Job, _Candidate], candidates: dict[Job, list[_Candidate]], spare_gpus: int
) -> None:
    """Give the spare GPUs, a step at a time, to whichever job would end last and can gain."""
    growing = list(chosen)
    while spare_gpus and growing:
        job = max(growing, key=lambda job: chosen[job].left_s)
        present = chosen[job]
        for larger in candidates[job]:
            if 0 < larger.gpus - present.gpus <= spare_gpus and larger.left_s < present.left_s:
                chosen[job] = larger
                spare_gpus -= larger.gpus - present.gpus
                break
        else:
            growing.remove(job)
