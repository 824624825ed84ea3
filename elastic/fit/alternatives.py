"""Several profiles side by side: which is faster, and which is the cheaper way to a goal."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from elastic.common.diagnostics import DOUBT, WARNING, Diagnosed, Diagnostic
from elastic.common.errors import InputError, suggest
from elastic.fit.advice import Advice, Goal, advise, powers_of_two
from elastic.fit.choices import Choice, Estimate, cap_slowdown
from elastic.fit.workload_facts import WorkloadFacts, mismatch_warnings
from elastic.profiles.profile import Profile


@dataclass(frozen=True)
class Speed:
    """One profile's predicted speed on one GPU count, at its own best batch."""

    profile: str
    gpus: int
    nodes: int
    batch: int
    local_batch: int
    basis: str
    samples_per_s: Estimate
    against_first: Estimate | None
    """The speed as a multiple of the first profile's on as many GPUs. None for the first itself."""
    mfu: float | None = None


@dataclass(frozen=True)
class SideBySide(Diagnosed):
    """The speeds of several profiles. Its `warnings` say where their workloads may differ."""

    profiles: list[WorkloadFacts]
    """The model, inputs and hardware behind each profile."""
    speeds: list[Speed]
    """The speeds, ordered by GPU count and then as the profiles are."""

    def summary(self) -> dict[str, Any]:
        """What `elastic show --json` prints, given several profiles."""
        return self._summary("warnings", "doubts")


@dataclass(frozen=True)
class RecommendedProfile:
    """The profile that meets the goal best, with the fields of its own `Recommendation`."""

    profile: str
    gpus: int
    batch: int
    meets_goal: bool
    reason: str
    is_clear: bool
    """Whether the intervals separate it from every other profile's choices."""
    too_close: list[str]
    """The profiles that the intervals do not separate it from."""


@dataclass(frozen=True)
class AdviceBetween(Diagnosed):
    """Advice on each of several profiles, and which of them meets the goal best."""

    recommendation: RecommendedProfile
    advice: list[Advice]
    """The advice for each profile by itself."""
    profiles: list[WorkloadFacts]
    """The model, inputs and hardware behind each profile."""

    @property
    def best(self) -> Advice:
        """The advice for the profile that is recommended."""
        return next(one for one in self.advice if one.profile == self.recommendation.profile)

    def summary(self) -> dict[str, Any]:
        """What `elastic advise --json` prints, given several profiles."""
        return self._summary("warnings", "doubts") | {"advice": [a.summary() for a in self.advice]}


def side_by_side(profiles: Sequence[Profile]) -> SideBySide:
    """Predict several profiles' speeds, at powers of two GPUs as far as any of them was measured.

    Args:
        profiles: Two or more, with different names. The others are compared with the first.

    Returns:
        The speed of each at each count, and warnings if their workloads may differ.
    """
    _require_several(profiles)
    most = max(max(one.supported_gpus, one.min_gpus) for one in profiles)
    speeds, first_rates = [], dict[int, Estimate]()
    for profile in profiles:
        counts = [*powers_of_two(most), most]
        if profile.replica_gpus > 1:  # whose multiples may be none of those
            counts.append(profile.supported_gpus)
        advice = advise(profile, gpus=[one for one in counts if not profile.why_not_on(one)])
        for c in advice.choices:
            uncapped = float(profile.throughput(c.gpus, c.nodes, c.batch))
            rate = c.time_s.as_rate(uncapped / cap_slowdown(profile, c, advice.samples))
            ratio = _ratio(rate, first_rates[c.gpus]) if c.gpus in first_rates else None
            if profile is profiles[0]:
                first_rates[c.gpus] = rate
            run = c.gpus, c.nodes, c.batch, c.local_batch
            speeds.append(Speed(profile.name, *run, c.basis, rate, ratio, c.mfu))
    speeds.sort(key=lambda one: one.gpus)
    doubts = [doubt for profile in profiles for doubt in profile.diagnostics]
    facts = [WorkloadFacts.of(profile) for profile in profiles]
    return SideBySide(facts, speeds, diagnostics=[*mismatch_warnings(profiles), *doubts])


def _ratio(top: Estimate, bottom: Estimate) -> Estimate:
    """One estimate divided by another, taking their errors to be independent."""
    down = math.hypot(math.log(top.low / top.value), math.log(bottom.high / bottom.value))
    up = math.hypot(math.log(top.high / top.value), math.log(bottom.low / bottom.value))
    return Estimate(1, math.exp(-down), math.exp(up)).times(top.value / bottom.value)


def advise_between(
    profiles: Sequence[Profile], *, prices: Mapping[str, float] | None = None, **options: Any
) -> AdviceBetween:
    """Advise on each profile, and choose the cheapest for a deadline, or otherwise the fastest.

    Args:
        profiles: Two or more, with different names.
        prices: The price of a GPU-hour, by profile name. That under `*` serves for the rest.
        options: The keyword arguments of `advise`, which hold for every profile.

    Returns:
        The recommended profile, and the advice for each.
    """
    _require_several(profiles)
    prices, names = prices or {}, [one.name for one in profiles]
    for name in prices:
        if name not in (*names, "*"):
            raise InputError(
                f"--price {name}=: that is none of the profiles. {suggest(name, names)}"
            )
    default_price = prices.get("*", options.pop("price_per_gpu_hour", None))
    each: list[Advice] = []
    for profile in profiles:
        price = prices.get(profile.name, default_price)
        each.append(advise(profile, price_per_gpu_hour=price, others=profiles, **options))
        if not any(options.get(work) for work in ("samples", "epochs", "tokens")):
            options["samples"] = each[0].samples  # or each would assume its own

    facts, notes = list(map(WorkloadFacts.of, profiles)), list(mismatch_warnings(profiles))
    unpriced = [name for name in names if prices.get(name, default_price) is None]
    is_same_hardware = len({one.hardware for one in facts}) == 1 and facts[0].hardware
    if unpriced and not (is_same_hardware and unpriced == names):
        flags = [f"--price {name}=MONEY" for name in unpriced]
        notes.append(Diagnostic("fit.unpriced", DOUBT, names=unpriced, options=flags))
    notes += [doubt for profile in profiles for doubt in profile.diagnostics]
    if options.get("epochs") and len({one.samples for one in each}) > 1:
        sizes = [f"{one.samples:,.0f} samples for {one.profile}" for one in each]
        notes.append(Diagnostic("fit.unlike_datasets", WARNING, sizes=sizes))
    without_noise = [one.name for one in profiles if not one.noise]
    if 0 < len(without_noise) < len(profiles):
        notes.append(Diagnostic("fit.unlike_noise", WARNING, names=without_noise))
    goal = Goal(*map(options.get, Goal._fields)).or_default()
    return AdviceBetween(_recommend_profile(each, goal), each, facts, diagnostics=notes)


def _require_several(profiles: Sequence[Profile]) -> None:
    if len(profiles) < 2 or len({one.name for one in profiles}) < len(profiles):
        raise InputError("Give two or more profiles, and each only once.")


def _recommend_profile(each: Sequence[Advice], goal: Goal) -> RecommendedProfile:
    """The profile whose chosen run is best, and the others that might be as good."""
    best = min(each, key=lambda advice: _rank(advice.chosen, goal))
    too_close = []
    for advice in each:
        rivals = [c for c in advice.choices if c.is_supported or c is advice.chosen]
        if advice is not best and any(_might_beat(c, best.chosen, goal) for c in rivals):
            too_close.append(advice.profile)
    own = vars(best.recommendation)
    return RecommendedProfile(best.profile, **own, is_clear=not too_close, too_close=too_close)


def _rank(choice: Choice, goal: Goal) -> tuple[float, bool, float]:
    """A sort key: meeting the goal comes first, then meeting it safely, then the objective."""
    is_risky = goal.shortfall_at_worst(choice) > 1
    return max(1.0, goal.shortfall(choice)), is_risky, goal.objective(choice).value


def _might_beat(rival: Choice, best: Choice, goal: Goal) -> bool:
    """Whether the intervals allow a rival to be as good as the best choice."""
    if goal.shortfall(best) > 1:
        return goal.shortfall_at_best(rival) <= goal.shortfall_at_worst(best)
    is_risky = goal.shortfall_at_worst(best) > 1
    might_be_better = is_risky or goal.objective(rival).low <= goal.objective(best).high
    return goal.shortfall_at_best(rival) <= 1 and might_be_better
