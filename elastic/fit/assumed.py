"""What a profile assumes about the communication that its rows never saw."""

from typing import NamedTuple

from elastic.profiles.link import Link
from elastic.profiles.profile import Coverage

# Cautious guesses at an ordinary server, not measurements.
DEFAULT_INSIDE = Link(
    source="a PCIe-class link of 10 GB/s",
    latency_s=2e-5,
    gpus_per_node=(1,),
    busbw_gb_per_s=(10.0,),
    doubt=5,
)
DEFAULT_ACROSS = Link(
    source="a 25 Gb/s network, which carries 2.5 GB/s",
    latency_s=1e-4,
    gpus_per_node=(1,),
    busbw_gb_per_s=(2.5,),
    doubt=5,
)
_UNKNOWN_GRADIENT_SHARE = 0.1


class Communication(NamedTuple):
    gradient_bytes: float
    inside_node: Link | None
    across_nodes: Link | None
    assumptions: list[str]


def assume_communication(
    coverage: Coverage, gradient_bytes: float | None, compute_s: float
) -> Communication:
    """`compute_s` is one GPU's step at the largest batch."""
    inside = None if coverage.max_gpus_on_one_node > 1 else DEFAULT_INSIDE
    across = None if coverage.max_nodes > 1 else DEFAULT_ACROSS
    assumptions = [
        f"No run {where} was measured. Such steps are assumed to add an all-reduce over "
        f"{link.source}, with no overlap."
        for where, link in (("on several devices of one node", inside), ("across nodes", across))
        if link
    ]
    if gradient_bytes is None:
        # Tied to the step, so that communication is neither free nor absurd for any model.
        gradient_bytes = (
            _UNKNOWN_GRADIENT_SHARE * compute_s * DEFAULT_INSIDE.busbw_gb_per_s[0] * 1e9
        )
        if assumptions:
            assumptions.append(
                f"The gradients' size is unknown. It is assumed to be {gradient_bytes / 1e6:.3g} "
                "MB, what 10 GB/s carries in a tenth of a step. --parameters gives the real size."
            )
    return Communication(gradient_bytes, inside, across, assumptions)
