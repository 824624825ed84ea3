"""What a replay took for granted, in words."""

from collections.abc import Sequence

import numpy as np

from elastic.clusters.holds import Holds
from elastic.clusters.wording import in_words
from elastic.phrases import counted, first_few
from elastic.profiles.profile import Profile
from elastic.sched.learning import Scope
from elastic.sched.policies.slurm import Slurm
from elastic.sched.policy import Policy
from elastic.sched.spec import ClusterSpec
from elastic.sim.reports import NOISE
from elastic.sim.workload import Arrivals
from elastic.traces.elasticity import SHORTEST_S, ElasticJobs
from elastic.traces.trace import Trace


def assumptions_of(arrivals: Arrivals, profiles: Sequence[Profile], policy: Policy) -> list[str]:
    trace, rows = arrivals.trace, arrivals.rows
    no_noise = [
        not pace.has_phases and limits.request.min_batch < limits.request.max_batch
        for limits, _, pace, *_ in arrivals.kinds
    ]
    is_elastic = True if arrivals.is_rigid is None else ~arrivals.is_rigid[rows]
    about_jobs = {
        "No batch is given for {}. Each is assumed to fill its GPUs at its profile's largest "
        "local batch": (trace.batch[rows] == 0),
        "No GPU range is given for {}. Any count that suits the batch is allowed": (
            (trace.min_gpus[rows] == 0) & (trace.max_gpus[rows] == 0) & is_elastic
        ),
        "There is a batch range but no noise table for {}. A sample is assumed to be worth the "
        "same at every batch, which flatters large ones": np.array(no_noise, bool)[
            arrivals.kind_of_job
        ],
    }
    about_profiles = {
        "Measured on CPU workers, and standing in for GPUs": [
            profile.name for profile in profiles if profile.device == "cpu"
        ],
        "Communication inside a node is assumed, not measured, in": [
            profile.name for profile in profiles if profile.inside_node
        ],
        "Communication across nodes is assumed, not measured, in": [
            profile.name for profile in profiles if profile.across_nodes
        ],
    }
    said = [
        what.format(counted(jobs.sum(), "job")) + "."
        for what, jobs in about_jobs.items()
        if jobs.any()
    ]
    said += [
        f"{what}: {', '.join(sorted(names))}." for what, names in about_profiles.items() if names
    ]
    if isinstance(policy, Slurm):
        said += about_time_limits(int(np.isnan(trace.amounts("time_limit")[rows]).sum()))
    elif policy.knows_lengths:
        said.append("The policy is told each job's exact remaining work, which real ones are not.")
    return said


def about_time_limits(jobs_without: int) -> list[str]:
    return [
        f"No time limit is given for {counted(jobs_without, 'job')}. Backfilling plans on their "
        "exact run times, which a real scheduler does not know."
    ] * bool(jobs_without)


def about_cluster(trace: Trace, spec: ClusterSpec, *, is_described: bool) -> list[str]:
    if is_described:
        return in_words(spec)
    if len(kinds := sorted(set(trace.gpu_type or ()) - {""})) < 2:
        return []
    return [
        f"GPUs of {len(kinds)} types ({first_few(kinds, 8)}) are replayed as one pool. To keep "
        "them apart, give a --cluster file, which `elastic cluster` writes."
    ]


def about_elasticity(
    arrivals: Arrivals, elastic_share: float, elastic_jobs: ElasticJobs, pausable: bool
) -> list[str]:
    if arrivals.is_rigid is None:
        return []
    trace, why = arrivals.trace, []
    if trace.elastic is not None:
        why.append("The log's elastic column decides, where it is filled in.")
    if elastic_jobs == "likely" and (trace.state or trace.job_name):
        why.append(
            f"Jobs that were interactive, did not complete, or ran under {SHORTEST_S // 60} "
            "minutes are taken not to be, unless they have a profile or a range (--elastic-jobs)."
        )
    if elastic_share < 1:
        why.append(f"Of those that could be, {elastic_share:.0%} are, drawn by the seed.")
    rest = "though a policy may pause them" if pausable else "and are never paused or moved"
    return [
        f"Elastic jobs hold {arrivals.elastic_work_share():.0%} of the GPU-hours. {' '.join(why)} "
        f"The others run as they asked, {rest}."
    ]


def about_learning(learn: Scope | None, *, has_truth: bool) -> list[str]:
    if not learn:
        return []
    who = "Each job learns alone" if learn == "job" else "Jobs of one profile learn together"
    said = f"{who}, from reports of step time that are off by about {NOISE:.0%}."
    return [
        said
        + " With no --truth the profiles are right, so there is nothing to learn." * (not has_truth)
    ]


def about_holds(holds: Holds, held_share: float | None) -> list[str]:
    if not held_share:
        return []
    until = {
        "logged": "it became eligible",
        "inferred": "the last moment at which the log shows that it could have run, and did not",
    }
    return [
        f"Each job is held until {until[holds]}. That is {held_share:.0%} of the logged wait, "
        "which is given and not predicted, and which no policy can shorten."
    ]
