"""What a replay took for granted, in words."""

from collections.abc import Sequence

import numpy as np

from elastic.phrases import counted
from elastic.profiles.profile import Profile
from elastic.sched.policy import Policy
from elastic.sim.workload import Arrivals


def assumptions_of(arrivals: Arrivals, profiles: Sequence[Profile], policy: Policy) -> list[str]:
    trace, rows = arrivals.trace, arrivals.rows
    no_noise = [
        not pace.has_phases and limits.request.min_batch < limits.request.max_batch
        for limits, _, pace, _ in arrivals.kinds
    ]
    about_jobs = {
        "No batch is given for {}. Each is assumed to fill its GPUs at its profile's largest "
        "local batch": (trace.batch[rows] == 0),
        "No GPU range is given for {}. Any count that suits the batch is allowed": (
            (trace.min_gpus[rows] == 0) & (trace.max_gpus[rows] == 0)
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
    if policy.knows_lengths:
        said.append("The policy is told each job's exact remaining work, which real ones are not.")
    return said
