"""The things that a log does not say, and the values tried for them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Scenario:
    elastic_share: float
    mix: str
    restart_delay_s: float | None
    """None is what each profile measured."""


def scenarios_from(
    shares: Sequence[float], mixes: Sequence[str], delays_s: Sequence[float | None]
) -> tuple[list[Scenario], list[Scenario]]:
    """All the scenarios: the first of each list, then one change at a time. And the cautious ones.

    Those have the least share and the longest delay, with each mix that could be the least
    favourable: jobs that scale badly gain little from growing, but lose little from shrinking.
    """
    delays_s = [None if delay_s is None else float(delay_s) for delay_s in delays_s]
    longest_s = max(delays_s, key=lambda delay_s: -1 if delay_s is None else delay_s)
    central = Scenario(float(shares[0]), mixes[0], delays_s[0])
    extremes = sorted(set(mixes) - {"even"}, reverse=True) or mixes
    cautious = [Scenario(float(min(shares)), mix, longest_s) for mix in extremes]
    tried = [
        *(replace(central, elastic_share=float(share)) for share in shares),
        *(replace(central, mix=mix) for mix in mixes),
        *(replace(central, restart_delay_s=delay_s) for delay_s in delays_s),
        *cautious,
    ]
    return list(dict.fromkeys(tried)), [one for one in cautious if one != central]
