"""Picking one GPU count for a deadline, a budget or an efficiency floor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from elastic.common.errors import InputError
from elastic.common.phrases import exact_time
from elastic.fit.choices import Choice, Estimate

_DEFAULT_EFFICIENCY = 0.7
_WORTH_MEASURING = 1.05


class Goal(NamedTuple):
    deadline_s: float | None
    budget: float | None
    min_efficiency: float | None

    def or_default(self) -> "Goal":
        return self if any(self) else self._replace(min_efficiency=_DEFAULT_EFFICIENCY)

    def aim(self, choice: Choice) -> Estimate:
        """What should be least once the goals are met: cost with a deadline, and otherwise time."""
        return choice.cost if self.deadline_s else choice.time_s

    def shortfall_at_best(self, choice: Choice) -> float:
        return self._missed_by(choice.time_s.low, choice.cost.low, choice.efficiency.high)

    def shortfall(self, choice: Choice, *, cautious: bool) -> float:
        """The factor by which the worst-met goal is missed; at most 1 if all are met."""
        time_s = choice.time_s.high if cautious else choice.time_s.value
        cost = choice.cost.high if cautious else choice.cost.value
        return self._missed_by(time_s, cost, choice.efficiency.value)

    def _missed_by(self, time_s: float, cost: float, efficiency: float) -> float:
        return max(
            time_s / self.deadline_s if self.deadline_s else 0,
            cost / self.budget if self.budget else 0,
            (self.min_efficiency or 0) / efficiency,
        )

    def in_words(self) -> str:
        clauses = (
            self.deadline_s and f"meets the deadline of {exact_time(self.deadline_s)}",
            self.budget and f"stays within the budget of {self.budget:g}",
            self.min_efficiency and f"is at least {self.min_efficiency:.0%} efficient",
        )
        return " and ".join(clause for clause in clauses if clause)


@dataclass(frozen=True)
class Recommendation:
    gpus: int
    batch: int
    meets_goal: bool
    reason: str


def recommend(choices: Sequence[Choice], goal: Goal) -> tuple[Recommendation, Choice | None]:
    """Among those that measurements support, if any; and one beyond them that might be better."""
    supported = [choice for choice in choices if choice.is_supported]
    if not 0 < len(supported) < len(choices):
        return _best_of(choices, goal), None
    pick, goal = _best_of(supported, goal, " within the measurements"), goal.or_default()
    chosen = next(choice for choice in supported if choice.gpus == pick.gpus)
    # These go by their predictions, since measuring is what would narrow their intervals.
    hopes = [c for c in choices if not c.is_supported and goal.shortfall(c, cautious=False) <= 1]
    if goal.shortfall(chosen, cautious=True) <= 1:
        hopes = [c for c in hopes if _WORTH_MEASURING * goal.aim(c).value <= goal.aim(chosen).value]
    elif pick.meets_goal:  # with no margin, so only a better or a safer run would be news
        hopes = [
            c
            for c in hopes
            if goal.aim(c).value < goal.aim(chosen).value or goal.shortfall(c, cautious=True) <= 1
        ]
    return pick, min(hopes, key=lambda choice: goal.aim(choice).value, default=None)


def _best_of(choices: Sequence[Choice], goal: Goal, where: str = "") -> Recommendation:
    """With a deadline the cheapest that meets every goal, and otherwise the fastest."""
    if (goal.min_efficiency or 0) > 1:
        raise InputError(f"--min-efficiency is a share, such as 0.8, not {goal.min_efficiency:g}.")
    goal = goal.or_default()
    timed = bool(goal.deadline_s or goal.budget)
    for cautious in (True, False):
        if fitting := [c for c in choices if goal.shortfall(c, cautious=cautious) <= 1]:
            best = min(fitting, key=lambda c: goal.aim(c).value)
            margin = "even at" if cautious else "but not at"
            reason = (
                f"the {'cheapest' if goal.deadline_s else 'fastest'}{where} that {goal.in_words()}"
            )
            reason += f", {margin} the slow end of its interval" if timed else ""
            return Recommendation(best.gpus, best.batch, True, reason)
    best = min(choices, key=lambda choice: goal.shortfall(choice, cautious=False))
    return Recommendation(
        best.gpus, best.batch, False, f"none{where} {goal.in_words()}; this is nearest"
    )
