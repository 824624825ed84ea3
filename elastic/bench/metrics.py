"""An episode's cost, SLA, responsiveness and oscillation, and the score that ranks agents.

The fifth axis has its own module, `interpretability`.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any, TypeAlias

import numpy as np

from elastic.bench.episode import Episode, EpisodeRecord
from elastic.bench.interface import Direction, Moment, Terms, direction_of
from elastic.common.tables import Floats
from elastic.sched.sim.progress import SAME_TIME_S
from elastic.traces.steps import Steps

Measures: TypeAlias = dict[str, float | None]
"""One axis's measures by name. One that does not apply to the run is None."""
Runs: TypeAlias = Sequence[Mapping[str, Any]]
"""One agent's runs of one workload, a seed each. A run holds its measures by axis."""

SLA_TARGET = 0.95
_SHORTFALL_WEIGHT = 10.0
# Demand has changed when it has moved by this ratio, and by this many workers.
_CHANGE_RATIO, _CHANGE_WORKERS = 1.5, 2
_TIMELINE_POINTS = 240


def meets_sla(attainment: float) -> bool:
    """Whether this share of jobs on time reaches the target."""
    return attainment >= SLA_TARGET - 1e-9  # a mean of shares may be a hair under


def by_seed(runs: Runs, axis: str, measure: str) -> list[float]:
    """One measure's value in each run."""
    return [run[axis][measure] for run in runs]


def score(runs: Runs, sla_target: float = SLA_TARGET) -> float:
    """One figure for the runs' mean cost and attainment together. Lower is better.

    Each point of attainment short of the target weighs as 10% more cost. The cost is divided by
    the share of the work that was done, or abandoning the largest jobs would win.
    """
    work_done = max(fmean(by_seed(runs, "sla", "work_done")), 1e-3)
    full_cost = fmean(by_seed(runs, "cost", "total")) / work_done
    shortfall = max(0.0, sla_target - fmean(by_seed(runs, "sla", "attainment")))
    return math.log(full_cost or 1e-300) + _SHORTFALL_WEIGHT * shortfall


def measure(episode: Episode, llm_cost: float = 0.0, tokens: int = 0) -> dict[str, Measures]:
    """A finished episode's measures on four axes, given what its agent spent on deciding."""
    record, span_s = episode.record, _span_s(episode)
    return {
        "cost": _cost(episode, llm_cost, tokens),
        "sla": _sla(episode),
        "responsiveness": responsiveness(record, episode.terms, span_s),
        "oscillation": oscillation(record, float(_times_in_system_s(episode).sum()), span_s),
    }


def _cost(episode: Episode, llm_cost: float, tokens: int) -> Measures:
    terms, worker_hours = episode.terms, episode.record.billed_worker_s / 3600
    shuffle_gb = np.array([job.spec.shuffle_gb for job in episode.jobs])
    sent_gb = float(shuffle_gb[~np.isnan(episode.finish_s)].sum())
    parts = {
        "compute": worker_hours * terms.price_per_worker_hour,
        "storage": float(shuffle_gb @ _times_in_system_s(episode)) / 3600 * terms.price_per_gb_hour,
        "network": sent_gb * terms.price_per_network_gb,
        "llm": float(llm_cost),
    }
    measures: Measures = {"total": sum(parts.values()), **parts, "worker_hours": worker_hours}
    for use, worker_s in episode.worker_s_by_use().items():
        measures[f"{use}_hours"] = round(worker_s / 3600, 9) + 0.0  # adding 0.0 turns -0.0 to 0.0
    return measures | {"tokens": tokens}


def _sla(episode: Episode) -> Measures:
    finish_s = np.array(episode.finish_s)
    deadlines_s = np.array([job.deadline_s for job in episode.jobs])
    jcts_s = _times_in_system_s(episode)[~np.isnan(finish_s)]
    measures: Measures = {
        "attainment": float((finish_s <= deadlines_s + SAME_TIME_S).mean()),
        "work_done": round(episode.worker_s_by_use()["work"] / episode.work_s, 9),
        "success_rate": len(jcts_s) / len(finish_s),
    }
    for rank in (50, 95, 99):
        measures[f"p{rank}_jct_s"] = float(np.percentile(jcts_s, rank)) if len(jcts_s) else None
    return measures


def responsiveness(record: EpisodeRecord, terms: Terms, span_s: float) -> Measures:
    """How often and how soon the agent, and then the capacity, followed changes in demand.

    A change is answered by the first action in its direction, if that comes before demand turns.
    """
    resize_times_s: dict[Direction, list[float]] = {"up": [], "down": []}
    for (_, before), (time_s, after) in pairwise(record.capacity):
        resize_times_s[direction_of(after, before)].append(time_s)
    names = "up_action_s", "up_capacity_s", "down_action_s", "down_capacity_s"
    delays_s: dict[str, list[float]] = {name: [] for name in names}
    changes = _demand_changes(record.moments, terms)
    for number, (start, direction) in enumerate(changes):
        turns = (index for index, other in changes[number:] if other != direction)
        end = next(turns, len(record.moments))
        directions = [action.direction for action in record.actions[start:end]]
        if direction not in directions:
            continue
        changed_s = record.moments[start].time_s
        acted_s = record.moments[start + directions.index(direction)].time_s
        delays_s[f"{direction}_action_s"].append(acted_s - changed_s)
        # Workers that arrive sooner than this were ordered for something else.
        earliest_s = acted_s + terms.provisioning_s if direction == "up" else acted_s
        times_s = resize_times_s[direction]
        if times_s and times_s[-1] >= earliest_s:
            resized_s = times_s[bisect_left(times_s, earliest_s)]
            delays_s[f"{direction}_capacity_s"].append(resized_s - changed_s)
    answered = len(delays_s["up_action_s"]) + len(delays_s["down_action_s"])
    return {
        **{name: mean_or_none(values) for name, values in delays_s.items()},
        "answered": answered / len(changes) if changes else None,
        "decisions_per_hour": len(_resize_directions(record)) / span_s * 3600,
    }


def oscillation(record: EpisodeRecord, job_s: float, span_s: float) -> Measures:
    """How much the size moved in a run of `span_s`, whose jobs spent `job_s` in the system."""
    directions = _resize_directions(record)
    reversals = sum(first != second for first, second in pairwise(directions))
    times_s, sizes = np.array(record.capacity, float).T
    time_shares = np.diff([*times_s, span_s]) / span_s
    mean = float(sizes @ time_shares)
    return {
        "actions_per_job_minute": len(directions) / (job_s / 60) if job_s else None,
        "reversals_per_hour": reversals / span_s * 3600,
        "capacity_cv": math.sqrt((sizes - mean) ** 2 @ time_shares) / mean if mean else None,
    }


def timeline_of(episode: Episode) -> dict[str, list[float]]:
    """An episode's `capacity` and `demand` for a chart, as means from each `time_s` to the next."""
    record, span_s = episode.record, _span_s(episode)
    demand = [(moment.time_s, moment.demand) for moment in record.moments] or [(0, 0)]
    edges_s = np.linspace(0, span_s, min(_TIMELINE_POINTS, len(demand)) + 1)
    series = {"time_s": edges_s[:-1].tolist()}
    for name, levels in {"capacity": record.capacity, "demand": demand}.items():
        times_s, values = np.array(levels, float).T
        series[name] = Steps(np.r_[times_s, span_s], values).means(edges_s).round(1).tolist()
    return series


def mean_or_none(values: Sequence[float]) -> float | None:
    """The mean of some values, or None if there are none."""
    return fmean(values) if values else None


def _span_s(episode: Episode) -> float:
    """The run's length. One whose jobs were all declined at once counts as one interval."""
    return episode.now_s or episode.terms.interval_s


def _times_in_system_s(episode: Episode) -> Floats:
    return np.asarray(np.nan_to_num(episode.finish_s, nan=episode.now_s) - episode.submit_s)


def _resize_directions(record: EpisodeRecord) -> list[Direction]:
    return [action.direction for action in record.actions if action.direction != "hold"]


def _demand_changes(moments: Sequence[Moment], terms: Terms) -> list[tuple[int, Direction]]:
    """The index of each decision at which demand had changed since the last change, and how."""
    demands = [min(max(moment.demand, terms.min_workers), terms.max_workers) for moment in moments]
    changes, level = [], demands[0] if demands else 0
    for index, demand in enumerate(demands):
        low, high = sorted((level, demand))
        if high >= max(_CHANGE_RATIO * low, low + _CHANGE_WORKERS):
            changes.append((index, direction_of(demand, level)))
            level = demand
    return changes
