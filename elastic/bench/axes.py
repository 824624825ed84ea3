"""Four of the five axes, from the record of a run. `probes` has the fifth."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean
from typing import TypeAlias

import numpy as np

from elastic.bench.episode import Episode, EpisodeRecord
from elastic.bench.interface import Agent, Direction, Moment, Terms, direction_of
from elastic.common.tables import Floats
from elastic.sched.sim.progress import SAME_TIME_S
from elastic.traces.steps import Steps

Axis: TypeAlias = dict[str, float | None]
"""A measure that a run gives no occasion for is None."""

_CHANGE_RATIO, _CHANGE_WORKERS = 1.5, 2


def cost(episode: Episode, agent: Agent) -> Axis:
    terms, worker_hours = episode.terms, episode.record.billed_worker_s / 3600
    sizes_gb = np.array([pace.job.shuffle_gb for pace in episode.paces])
    parts = {
        "compute": worker_hours * terms.price_per_worker_hour,
        "storage": float(sizes_gb @ _stays_s(episode)) / 3600 * terms.price_per_gb_hour,
        "network": float(sizes_gb[~np.isnan(episode.finish_s)].sum()) * terms.price_per_network_gb,
        "llm": float(agent.spent),
    }
    return {
        "total": sum(parts.values()),
        **parts,
        "worker_hours": worker_hours,
        **{f"{use}_hours": round(s / 3600, 9) + 0.0 for use, s in episode.uses_s().items()},
        "tokens": agent.tokens,
    }


def sla(episode: Episode) -> Axis:
    finish_s = np.array(episode.finish_s)
    deadlines_s = np.array([pace.deadline_s for pace in episode.paces])
    times_s = _stays_s(episode)[~np.isnan(finish_s)]
    return {
        "attainment": float((finish_s <= deadlines_s + SAME_TIME_S).mean()),
        "work_done": round(
            episode.uses_s()["work"] / sum(p.one_gpu_sample_s for p in episode.paces), 9
        ),
        "success_rate": len(times_s) / len(finish_s),
        **{
            f"p{n}_jct_s": float(np.percentile(times_s, n)) if len(times_s) else None
            for n in (50, 95, 99)
        },
    }


def responsiveness(record: EpisodeRecord, terms: Terms, span_s: float) -> Axis:
    """A change in demand is answered by the first action in its direction, before demand turns."""
    changes = list(_changes_in_demand(record.seen, terms))
    delays_s: dict[str, list[float]] = {
        f"{direction}_{what}_s": []
        for direction in ("up", "down")
        for what in ("action", "capacity")
    }
    moves = [(at_s, direction_of(b, a)) for (_, a), (at_s, b) in pairwise(record.capacity)]
    move_times_s = [at_s for at_s, _ in moves]
    for place, (first, direction) in enumerate(changes):
        turns = (at for at, other in changes[place:] if other != direction)
        last = next(turns, len(record.seen))
        acted = next(
            (at for at in range(first, last) if record.actions[at].direction == direction), None
        )
        if acted is None:
            continue
        changed_s, acted_s = record.seen[first].time_s, record.seen[acted].time_s
        delays_s[f"{direction}_action_s"].append(acted_s - changed_s)
        # Workers that arrive sooner were ordered for something else.
        earliest = np.searchsorted(
            move_times_s, acted_s + terms.provisioning_s * (direction == "up")
        )
        if moved := next((at_s for at_s, way in moves[earliest:] if way == direction), None):
            delays_s[f"{direction}_capacity_s"].append(moved - changed_s)
    answered = len(delays_s["up_action_s"]) + len(delays_s["down_action_s"])
    return {
        **{name: fmean(values) if values else None for name, values in delays_s.items()},
        "answered": answered / len(changes) if changes else None,
        "decisions_per_hour": sum(a.direction != "hold" for a in record.actions) / span_s * 3600,
    }


def oscillation(record: EpisodeRecord, job_s: float, span_s: float) -> Axis:
    directions = [action.direction for action in record.actions if action.direction != "hold"]
    times_s, sizes = np.array(record.capacity, float).T
    shares = np.diff([*times_s, span_s]) / span_s
    mean = float(sizes @ shares)
    return {
        "actions_per_job_minute": len(directions) / (job_s / 60) if job_s else None,
        "reversals_per_hour": sum(a != b for a, b in pairwise(directions)) / span_s * 3600,
        "capacity_cv": math.sqrt((sizes - mean) ** 2 @ shares) / mean if mean else None,
    }


def axes_of(episode: Episode, agent: Agent) -> dict[str, Axis]:
    record, span_s = episode.record, episode.now_s or episode.terms.interval_s
    return {
        "cost": cost(episode, agent),
        "sla": sla(episode),
        "responsiveness": responsiveness(record, episode.terms, span_s),
        "oscillation": oscillation(record, float(_stays_s(episode).sum()), span_s),
    }


def timeline_of(episode: Episode, periods: int = 240) -> dict[str, list[float]]:
    """Capacity and demand, each averaged over so many equal periods."""
    record, span_s = episode.record, episode.now_s or episode.terms.interval_s
    edges_s = np.linspace(0, span_s, min(periods, len(record.seen) or 1) + 1)
    levels = {
        "capacity": record.capacity,
        "demand": [(m.time_s, m.demand) for m in record.seen] or [(0, 0)],
    }
    means = {}
    for name, steps in levels.items():
        times_s, values = np.array(steps, float).T
        means[name] = Steps(np.r_[times_s, span_s], values).means(edges_s).round(1).tolist()
    return {"time_s": edges_s[:-1].tolist(), **means}


def _stays_s(episode: Episode) -> Floats:
    submit_s = np.array([pace.job.submit_s for pace in episode.paces])
    stays_s: Floats = np.nan_to_num(episode.finish_s, nan=episode.now_s) - submit_s
    return stays_s


def _changes_in_demand(seen: Sequence[Moment], terms: Terms) -> Iterator[tuple[int, Direction]]:
    """The decisions at which it has moved by half, and by two workers, since the last such."""
    demands = [min(max(moment.demand, terms.min_workers), terms.max_workers) for moment in seen]
    level = demands[0] if demands else 0
    for at, demand in enumerate(demands):
        low, high = sorted((level, demand))
        if high >= max(_CHANGE_RATIO * low, low + _CHANGE_WORKERS):
            yield at, direction_of(demand, level)
            level = demand
