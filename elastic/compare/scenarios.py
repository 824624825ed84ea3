"""The things that a log does not say, and the values tried for them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Scenario:
    elastic_share: float
    mix: str
    restart_delay_s: float


def scenarios_from(
    shares: Sequence[float], mixes: Sequence[str], delays_s: Sequence[float]
) -> tuple[list[Scenario], Scenario]:
    """The first of each list, then one change at a time; and the least favourable of each."""
    central = Scenario(float(shares[0]), mixes[0], float(delays_s[0]))
    cautious = Scenario(
        float(min(shares)), "worst" if "worst" in mixes else mixes[0], float(max(delays_s))
    )
    tried = [
        *(replace(central, elastic_share=float(share)) for share in shares),
        *(replace(central, mix=mix) for mix in mixes),
        *(replace(central, restart_delay_s=float(delay_s)) for delay_s in delays_s),
        cautious,
    ]
    return list(dict.fromkeys(tried)), cautious
