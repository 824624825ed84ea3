"""Several profiles side by side: which is faster, and which is the cheaper way to a goal."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from elastic.common.diagnostics import DOUBT, WARNING, Diagnosed, Diagnostic
from elastic.common.errors import InputError, suggest
from elastic.fit.advice import Advice, advise
from elastic.fit.choices import Choice, Estimate, held_back_by
from elastic.fit.likeness import WorkloadFacts, unlikeness_warnings
from elastic.fit.recommendation import Goal
from elastic.profiles.profile import Profile


@dataclass(frozen=True)
class Speed:
    """At its own best batch."""

    profile: str
    gpus: int
    nodes: int
    batch: int
    local_batch: int
    basis: str
    samples_per_s: Estimate
    against_first: Estimate | None
    """Times the first profile's speed on as many GPUs."""


@dataclass(frozen=True)
class SideBySide(Diagnosed):
    """The speeds of several profiles. Its `warnings` say where their workloads may differ."""

    profiles: list[WorkloadFacts]
    speeds: list[Speed]
    """By count, and then in the order of the profiles."""

    def summary(self) -> dict[str, Any]:
        """What `elastic show --json` prints, given several profiles."""
        return self._summary("warnings", "doubts")


@dataclass(frozen=True)
class Winner:
    profile: str
    gpus: int
    batch: int
    meets_goal: bool
    reason: str
    is_clear: bool
    """Whether the intervals separate it from every other profile's choices."""
    too_close: list[str]
    """The profiles from which they do not."""


@dataclass(frozen=True)
class AdviceBetween(Diagnosed):
    """Advice on each of several profiles, and which of them meets the goal best."""

    recommendation: Winner
    advice: list[Advice]
    """For each profile by itself."""
    profiles: list[WorkloadFacts]

    def summary(self) -> dict[str, Any]:
        """What `elastic advise --json` prints, given several profiles."""
        return self._summary("warnings", "doubts") | {"advice": [a.summary() for a in self.advice]}


def side_by_side(profiles: Sequence[Profile]) -> SideBySide:
    """At powers of two, as far as any of them was measured."""
    _check(profiles)
    most = max(max(one.supported_gpus, one.min_gpus) for one in profiles)
    counts = {*(2**n for n in range(most.bit_length())), most}
    speeds: list[Speed] = []
    for profile in profiles:
        advice = advise(profile, gpus=sorted(counts))
        for c in advice.choices:
            rate = float(profile.throughput(c.gpus, c.nodes, c.batch))
            rate /= held_back_by(profile, c, advice.samples)
            time_s = c.time_s
            rates = Estimate(1, time_s.value / time_s.high, time_s.value / time_s.low).times(rate)
            first = [one for one in speeds if (one.profile, one.gpus) == (profiles[0].name, c.gpus)]
            ratio = ratio_of(rates, first[0].samples_per_s) if first else None
            where = c.gpus, c.nodes, c.batch, c.local_batch
            speeds.append(Speed(profile.name, *where, c.basis, rates, ratio))
    doubts = [doubt for profile in profiles for doubt in profile.diagnostics]
    return SideBySide(
        list(map(WorkloadFacts.of, profiles)),
        sorted(speeds, key=lambda one: one.gpus),
        diagnostics=[*unlikeness_warnings(profiles), *doubts],
    )


def ratio_of(top: Estimate, bottom: Estimate) -> Estimate:
    """Their errors are taken to be independent."""
    down = math.hypot(math.log(top.low / top.value), math.log(bottom.high / bottom.value))
    up = math.hypot(math.log(top.high / top.value), math.log(bottom.low / bottom.value))
    return Estimate(1, math.exp(-down), math.exp(up)).times(top.value / bottom.value)


def advise_between(
    profiles: Sequence[Profile], *, prices: Mapping[str, float] | None = None, **options: Any
) -> AdviceBetween:
    """`options` are those of `advise`. `prices` are of a GPU-hour by profile, or under `*`."""
    _check(profiles)
    prices, names = prices or {}, [one.name for one in profiles]
    for name in prices.keys() - {*names, "*"}:
        raise InputError(f"--price {name}=: that is none of the profiles. {suggest(name, names)}")
    usual = prices.get("*", options.pop("price_per_gpu_hour", None))
    each: list[Advice] = []
    for profile in profiles:
        price = prices.get(profile.name, usual)
        each.append(advise(profile, price_per_gpu_hour=price, others=profiles, **options))
        if not any(options.get(work) for work in ("samples", "epochs", "tokens")):
            options["samples"] = each[0].samples  # or each would assume its own
    goal = Goal(*map(options.get, Goal._fields))
    facts, notes = list(map(WorkloadFacts.of, profiles)), list(unlikeness_warnings(profiles))
    unpriced = [name for name in names if prices.get(name, usual) is None]
    is_same_hardware = len({one.hardware for one in facts}) == 1 and facts[0].hardware
    if unpriced and not (is_same_hardware and len(unpriced) == len(names)):
        flags = [f"--price {name}=MONEY" for name in unpriced]
        notes.append(Diagnostic("fit.unpriced", DOUBT, names=unpriced, options=flags))
    notes += [doubt for profile in profiles for doubt in profile.diagnostics]
    if options.get("epochs") and len({one.samples for one in each}) > 1:
        sizes = [f"{one.samples:,.0f} samples for {one.profile}" for one in each]
        notes.append(Diagnostic("fit.unlike_datasets", WARNING, sizes=sizes))
    if 0 < len(unweighed := [one.name for one in profiles if not one.noise]) < len(profiles):
        notes.append(Diagnostic("fit.unlike_noise", WARNING, names=unweighed))
    return AdviceBetween(_winner(each, goal), each, facts, diagnostics=notes)


def _check(profiles: Sequence[Profile]) -> None:
    if not 1 < len({one.name for one in profiles}) == len(profiles):
        raise InputError("Give two or more profiles, and each only once.")


def _winner(each: Sequence[Advice], goal: Goal) -> Winner:
    """As between counts: the cheapest for a deadline, and otherwise the fastest."""
    goal = goal.or_default()

    def rank(advice: Advice) -> tuple[float, bool, float]:
        missed_by = max(1.0, goal.shortfall(advice.chosen, cautious=False))
        is_risky = missed_by > 1 or goal.shortfall(advice.chosen, cautious=True) > 1
        return missed_by, is_risky, goal.aim(advice.chosen).value

    def might_win(other: Choice) -> bool:
        if not pick.meets_goal:
            return goal.shortfall_at_best(other) <= goal.shortfall(best.chosen, cautious=True)
        is_risky = goal.shortfall(best.chosen, cautious=True) > 1
        might_be_better = is_risky or goal.aim(other).low <= goal.aim(best.chosen).high
        return goal.shortfall_at_best(other) <= 1 and might_be_better

    best = min(each, key=rank)
    pick = best.recommendation
    too_close = [
        one.profile
        for one in each
        if one is not best
        and any(might_win(c) for c in one.choices if c.is_supported or c is one.chosen)
    ]
    why = pick.meets_goal, pick.reason
    return Winner(best.profile, pick.gpus, pick.batch, *why, not too_close, too_close)
