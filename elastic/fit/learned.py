"""A network, as the step times of workloads that ran on it show it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from elastic.common.tables import Floats
from elastic.profiles.equations import Layout, ring_factor
from elastic.profiles.link import BandwidthOnNodes, Link
from elastic.profiles.profile import Profile, layout_of
from elastic.profiles.transfer import usual_step_s

# A workload's own waits only ever add to what looks like its network, so the quicker count more.
_QUANTILE = 0.25
_LEAST_SHARE = 1e-3  # of a step: an all-reduce that is wholly hidden still takes some time
_HALVINGS = 40


class Witness(NamedTuple):
    """A workload that was timed on the network."""

    profile: Profile
    scale: float
    """Our gradients' size, as a multiple of its own."""


def learned_link(
    witnesses: Sequence[Witness], size_bytes: float, *, is_across: bool, doubt: float
) -> Link | None:
    """None if no witness ran so."""
    useful = [one for one in witnesses if _has_run(one.profile, is_across=is_across)]
    if not useful:
        return None
    reaches = [one.profile.coverage for one in useful]
    if is_across:
        node_counts = counts_up_to(max(reach.max_nodes for reach in reaches))[1:]
        per_node = counts_up_to(math.ceil(max(reach.max_gpus_per_node for reach in reaches)))
    else:
        node_counts = [1]
        per_node = counts_up_to(max(reach.max_gpus_on_one_node for reach in reaches))[1:]
    tables = []
    for nodes in node_counts:
        gpus = nodes * np.array(per_node, dtype=float)
        each_s = [all_reduce_s(one, gpus, nodes) for one in useful]
        speeds = ring_factor(gpus) * size_bytes / 1e9 / np.quantile(each_s, _QUANTILE, axis=0)
        tables.append(
            BandwidthOnNodes(
                nodes=nodes, gpus_per_node=tuple(per_node), busbw_gb_per_s=speeds.tolist()
            )
        )
    return Link(
        source=f"the network that {', '.join(one.profile.name for one in useful)} ran on",
        latency_s=0,
        gpus_per_node=tuple(per_node),
        busbw_gb_per_s=tables[0].busbw_gb_per_s,
        doubt=doubt,
        by_nodes=tuple(tables) if len(tables) > 1 else (),
    )


def all_reduce_s(witness: Witness, gpus: Floats, nodes: int) -> Floats:
    """Of our gradients. It is read at the witness's smallest batch, which hides the least."""
    at, _ = layout_of(gpus, nodes, witness.profile.local_range[0])
    step_s, alone_s = smooth_times_s(witness.profile, at)
    network_s = solved_s(lambda time_s: usual_step_s(alone_s, time_s), step_s)
    return witness.scale * np.maximum(network_s, _LEAST_SHARE * step_s)


def smooth_times_s(profile: Profile, at: Layout) -> tuple[Floats, Floats]:
    """The step, and one GPU's at the same batch, without the noise of single rows."""
    curve = profile.model_copy(update={"points": ()})
    return curve.step_time(*at), curve.step_time(1, 1, at.local_batch)


def solved_s(step_s: Callable[[Floats], Floats], wanted_s: Floats) -> Floats:
    """The part of a step that makes it as long as wanted, by bisection. At least nearly 0."""
    low_s, high_s = np.zeros_like(wanted_s), wanted_s
    for _ in range(_HALVINGS):
        middle_s = (low_s + high_s) / 2
        is_over = step_s(middle_s) > wanted_s
        low_s, high_s = np.where(is_over, low_s, middle_s), np.where(is_over, middle_s, high_s)
    return high_s


def counts_up_to(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on, ending at `most`."""
    counts = {base * 2**power for base in (1, 3) for power in range(most.bit_length())}
    return sorted({count for count in counts if count < most} | {most})


def _has_run(profile: Profile, *, is_across: bool) -> bool:
    reach = profile.coverage
    return reach.max_nodes > 1 if is_across else reach.max_gpus_on_one_node > 1
