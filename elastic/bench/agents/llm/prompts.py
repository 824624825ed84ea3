"""What a model is asked, and how its answer is read. Recorded replies keep their own prompt."""

import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from elastic.bench.interface import Action, Observation, Terms, direction_of

_MOST_JOBS, _FIRST_MOST_JOBS = 3, 12


class Prompt(NamedTuple):
    mark: str
    """Begins the key of each of its replies."""
    instructions: str
    state: Callable[[Observation], dict[str, Any]]
    """Of bounded length."""
    action: Callable[[Any, Observation], Action]

    def text(self, seen: Observation) -> str:
        return json.dumps(self.state(seen), separators=(",", ":"))


def schema_for(terms: Terms) -> dict[str, Any]:
    """Any reply that fits it is a valid action. The direction follows from the target."""
    return {
        "type": "object",
        "properties": {
            "target": {
                "type": "integer",
                "minimum": terms.min_workers,
                "maximum": terms.max_workers,
            },
            "reason": {"type": "string", "pattern": "^[A-Za-z0-9 .,%_-]{1,70}$"},
        },
        "required": ["target", "reason"],
        "additionalProperties": False,
    }


def _state(seen: Observation) -> dict[str, Any]:
    jobs = sorted(seen.jobs, key=lambda job: job.deadline_in_s)
    needs = [math.ceil(min(j.curve[-1][0], j.workers_within(j.deadline_in_s))) for j in jobs]
    return {
        "provisioning_s": round(seen.terms.provisioning_s),
        "size": seen.size,
        "busy": seen.busy,
        "jobs": len(jobs),
        "next_due_s": [round(job.deadline_in_s) for job in jobs[:_MOST_JOBS]],
        "earlier_demand": [moment.demand for moment in seen.history[:-1:13]],
        "demand": seen.demand,
        "deadlines_need": sum(needs),
    }


def _first_state(seen: Observation) -> dict[str, Any]:
    soonest = sorted(seen.jobs, key=lambda job: job.deadline_in_s)[:_FIRST_MOST_JOBS]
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
            for job in soonest
        ],
    }


PROMPT = Prompt(
    "2-",
    "You size a cluster for batch jobs. Every worker costs money, and 95% of jobs must meet their "
    "deadlines. size is the workers that you have. demand is the most that the jobs could use. "
    "deadlines_need is the fewest that would finish them just in time, by an estimate. New workers "
    "take provisioning_s to arrive, and more jobs will come before you are asked again. Reply in "
    'JSON: {"target": the new size, "reason": a few words on which figure decided it}',
    _state,
    lambda said, seen: Action(
        direction_of(said["target"], seen.size), said["target"], said["reason"]
    ),
)
FIRST_PROMPT = Prompt(
    "",
    "You size a cluster for batch jobs. Every worker costs money, and jobs should meet their "
    "deadlines. New workers take provisioning_s to arrive. Each job's seconds_left is an estimate "
    "for each count of workers. Reply with one JSON object and nothing else: "
    '{"direction": "up" or "down" or "hold", "target": the new size, "reason": one short sentence}',
    _first_state,
    lambda said, seen: Action(said["direction"], said["target"], said["reason"]),
)
