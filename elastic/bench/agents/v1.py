"""What stored files of format version 1 were made with: PPO's encoding, and the model's prompt.

Weights mean nothing with other features, and a recorded reply is found by a digest of its prompt.
So nothing here may change. No default uses it.
"""

import math
from statistics import fmean
from typing import Any

from elastic.bench.interface import Action, Observation

# A choice sets the size to one of these shares of demand. One more choice holds it.
_SHARES = (0.1, 0.2, 0.28, 0.38, 0.5, 0.65, 0.85, 1.2)
CHOICES = len(_SHARES) + 1

INSTRUCTIONS = (
    "You size a cluster for batch jobs. Every worker costs money, and jobs should meet their "
    "deadlines. New workers take provisioning_s to arrive. Each job's seconds_left is an estimate "
    "for each count of workers. Reply with one JSON object and nothing else: "
    '{"direction": "up" or "down" or "hold", "target": the new size, "reason": one short sentence}'
)


def features_of(seen: Observation) -> list[float]:
    """A policy's 12 features. Counts of workers are shares of demand."""
    scale, jobs = _smoothed_demand(seen), seen.jobs
    needed = sum(min(job.demand, job.workers_within(job.deadline_in_s)) for job in jobs)
    peak_demand = max(moment.demand for moment in seen.history)
    return [
        *(count / scale for count in (seen.workers, seen.size, seen.demand, needed, peak_demand)),
        seen.utilisation,
        math.log1p(scale) / 3,
        math.log1p(len(jobs)) / 2,
        math.log1p(fmean([job.allowed_s for job in jobs] or [0]) / seen.terms.lead_s) / 2,
        fmean([job.fastest_s > job.deadline_in_s for job in jobs] or [0]),
        fmean([job.resize_s > 0 for job in jobs] or [0]),
        fmean([moment.arrivals for moment in seen.history]),
    ]


def action_for(choice: int, seen: Observation) -> Action:
    """The action that one of a policy's nine choices stands for."""
    if choice == len(_SHARES):
        return Action.towards(seen.size, seen, "")
    share = _SHARES[choice]
    return Action.towards(share * _smoothed_demand(seen), seen, f"{share:.0%} of demand")


def _smoothed_demand(seen: Observation) -> float:
    return max(1.0, (seen.demand + seen.mean_demand) / 2)


def prompt_state(seen: Observation) -> dict[str, Any]:
    """What a language model was told of the cluster, and of the 12 jobs due soonest."""
    return {
        "size": seen.size,
        "ready": seen.workers,
        "limits": [seen.terms.min_workers, seen.terms.max_workers],
        "provisioning_s": seen.terms.provisioning_s,
        "utilisation": round(seen.utilisation, 2),
        "demand": seen.demand,
        "earlier_demand": [moment.demand for moment in seen.history[::5]],
        "job_count": len(seen.jobs),
        "jobs": [
            {
                "workers": job.workers,
                "deadline_in_s": round(job.deadline_in_s),
                "seconds_left": {count: round(left_s) for count, left_s in job.curve[::-2][:3]},
            }
            for job in sorted(seen.jobs, key=lambda job: job.deadline_in_s)[:12]
        ],
    }
