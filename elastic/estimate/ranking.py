"""Ranking layouts for a deadline or a budget."""

from typing import NamedTuple

from elastic.estimate.results import Layout
from elastic.estimate.search import NEAR_TIE, complexity
from elastic.fit.advice import Goal


class Standing(NamedTuple):
    """A key that sorts layouts from the best. Its faults are in order, from the gravest."""

    misses_goal: bool
    is_tight: bool
    may_miss_goal: bool
    """Whether it misses at the slow end of its interval."""
    objective: float
    """Its cost or its time; or if it misses the goal, the factor by which it does."""


def wants_speed(goal: Goal) -> bool:
    """Whether the best run is the fastest, as with a budget alone, and not the cheapest."""
    return bool(goal.budget and not goal.deadline_s)


def standing(layout: Layout, goal: Goal) -> Standing:
    """How well a layout serves a goal."""
    time_s, cost = layout.time_s, layout.cost
    if (shortfall := goal.shortfall_of(time_s.value, cost.value)) > 1:
        return Standing(True, layout.is_tight, True, shortfall)
    may_miss = goal.shortfall_of(time_s.high, cost.high) > 1
    return Standing(False, layout.is_tight, may_miss, (time_s if wants_speed(goal) else cost).value)


def best_first(layouts: list[Layout], goal: Goal) -> list[Layout]:
    """Sort layouts by their standing, but with the simplest of the near ties first."""
    if not (ranked := sorted(layouts, key=lambda layout: standing(layout, goal))):
        return []
    best = standing(ranked[0], goal)
    if best.misses_goal:  # so the nearest must be the nearest
        return ranked
    limit = best._replace(objective=NEAR_TIE * best.objective)
    near = [layout for layout in ranked if standing(layout, goal) <= limit]
    first = min(near, key=lambda layout: complexity(layout.config))
    return [first, *(layout for layout in ranked if layout is not first)]
