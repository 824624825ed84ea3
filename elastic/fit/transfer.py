"""Predicting several GPUs of one type from one of them, and the same workload on another type.

What a step loses on several GPUs has two parts. The all-reduce belongs to the network, and is
replaced. The waits for slower workers and shared loaders belong to the workload, and are kept.
"""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple, TypeAlias

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, WARNING, Diagnostic, sentences
from elastic.common.errors import InputError
from elastic.common.files import StrPath
from elastic.common.tables import Floats
from elastic.fit import assumed
from elastic.fit.assumed import ACROSS, INSIDE, Communication
from elastic.fit.learned import (
    Witness,
    all_reduce_s,
    counts_up_to,
    learned_link,
    smooth_times_s,
    solved_s,
)
from elastic.fit.likeness import WorkloadFacts, differences, unlikeness_warnings
from elastic.profiles.link import Link
from elastic.profiles.profile import Coverage, MergedPoint, Profile, layout_of
from elastic.profiles.transfer import Transfer, usual_step_s

Network: TypeAlias = StrPath | Profile
"""A log, a measurement file, a preset's name, or the profile of another workload that ran on it."""

_LEARNED_DOUBT = 2.0
_UNSIZED_DOUBT = 3.0  # where the gradients' sizes are guessed too
_BATCHES = 6


class Target(NamedTuple):
    """What was measured on the new type."""

    points: Sequence[MergedPoint]
    coverage: Coverage
    traffic_bytes: float | None
    compute_s: float
    """One GPU's step at a middling batch."""


class _Fabric(NamedTuple):
    """One type's network."""

    told: assumed.Networks
    named: dict[str, Link]
    witnesses: list[Witness]
    is_sized: bool
    """Whether our gradients' size is known, and that of every witness."""

    def link(self, where: str, size_bytes: float, shrink: float = 1.0) -> Link | None:
        if where in self.named:
            return self.named[where]
        shrunk = [one._replace(scale=shrink * one.scale) for one in self.witnesses]
        doubt = _LEARNED_DOUBT if self.is_sized else _UNSIZED_DOUBT
        return learned_link(shrunk, size_bytes, is_across=where == ACROSS, doubt=doubt)


def transfer_communication(
    target: Target, like: Profile, networks: Sequence[Network], like_networks: Sequence[Network]
) -> tuple[Communication, Transfer | None]:
    if like.coverage.max_gpus < 2:
        raise InputError(
            f"--like {like.name} was measured on one GPU only, so it cannot show how the workload "
            "scales. Name a profile that was measured on several."
        )
    known_bytes = target.traffic_bytes or _traffic_bytes(like)
    size_bytes = known_bytes or assumed.guessed_bytes(target.compute_s)
    ours = _fabric("--network", networks, target.points, known_bytes)
    theirs = _fabric("--like-network", like_networks, like.points, known_bytes)
    if ours.witnesses and not (ours.is_sized or theirs.witnesses):
        # Sync times alone misjudge a size severalfold, unless the old type can correct them.
        raise _sizes_are_needed("--network", ours.witnesses[0].profile)
    shrink = _shrink(like, theirs, size_bytes)
    given = {where: ours.link(where, size_bytes, shrink) for where in (INSIDE, ACROSS)}
    usual = {INSIDE: assumed.inside_given(given[ACROSS]), ACROSS: assumed.DEFAULT_ACROSS}

    links, notes = dict[str, Link](), list[Diagnostic]()
    size = assumed.size_in_words(size_bytes) if known_bytes else None
    for where, was_measured in assumed.measured_kinds(target.coverage).items():
        if was_measured:
            notes.append(Diagnostic("fit.option_unused", ASSUMPTION, where=where, option="--like"))
            continue
        links[where] = given[where] or usual[where]
        link = {"where": where, "link": links[where].source, "is_guess": given[where] is None}
        notes.append(
            Diagnostic("fit.transferred_link", ASSUMPTION, like=like.name, size=size, **link)
        )
    if links and not ours.is_sized:
        code = "fit.sizes_by_sync" if ours.witnesses else "fit.unknown_size"
        notes.append(Diagnostic(code, ASSUMPTION))
    notes += ours.told.diagnostics + theirs.told.diagnostics
    if links and not networks:
        notes.append(Diagnostic("fit.unnamed_network", WARNING, like=like.name))
    communication = Communication(
        size_bytes, links.get(INSIDE), links.get(ACROSS), diagnostics=notes
    )
    if not links:
        return communication, None
    their_bytes = known_bytes or like.gradient_bytes
    their_inside = theirs.link(INSIDE, their_bytes, shrink) or _unnamed_inside(like)
    most_gpus = max(one.coverage.max_gpus for one in (like, *(w.profile for w in ours.witnesses)))
    gpus, batches, waits_s = _waits_s(like, their_inside, their_bytes)
    return communication, Transfer(
        like=like.name,
        max_gpus_on_one_node=most_gpus if given[INSIDE] else 0,
        max_gpus_across_nodes=most_gpus if given[ACROSS] else 0,
        gpus=tuple(gpus),
        local_batches=tuple(batches),
        waits_s=waits_s.tolist(),
    )


def with_workload_of(profile: Profile, like: Profile) -> Profile:
    """Warns where the two differ. If they do not, what only `like` knows holds for both."""
    warnings = list(unlikeness_warnings([profile, like]))
    if bool(profile.sharding) != bool(like.sharding):
        warnings.append(Diagnostic("fit.one_sharded", WARNING, like=like.name))
    if profile.transfer and (like.is_poor or like.warnings):
        warnings += [Diagnostic("fit.doubtful_source", WARNING, doubt=d) for d in like.diagnostics]
    update: dict[str, object] = {"warnings": (*profile.warnings, *sentences(warnings))}
    if not differences(WorkloadFacts.of(profile), WorkloadFacts.of(like)):
        for field in ("parameters", "tokens_per_sample", "epoch_samples", "noise"):
            update[field] = getattr(profile, field) or getattr(like, field)
    return profile.model_copy(update=update)


def _fabric(
    option: str,
    networks: Sequence[Network],
    points: Sequence[MergedPoint],
    known_bytes: float | None,
) -> _Fabric:
    """`points` are of our workload, on this network's GPU type."""
    named = [one for one in networks if not isinstance(one, Profile)]
    told = assumed.read_networks(named, known_bytes or 0, option)
    if named and not known_bytes:
        raise assumed.size_is_needed(option)
    witnesses = []
    for other in (one for one in networks if isinstance(one, Profile)):
        if other.coverage.max_gpus < 2:
            raise InputError(
                f"{option} {other.name} was measured on one GPU only, so it shows no network. "
                "Name a profile that was measured on several."
            )
        # Alone, a GPU still copies the gradients into buckets, which takes as long as they are big.
        by_sync = _lone_sync_s(points), _lone_sync_s(other.points)
        pairs = [(a, b) for a, b in ((known_bytes, _traffic_bytes(other)), by_sync) if a and b]
        if not pairs:
            raise _sizes_are_needed(option, other)
        witnesses.append(Witness(other, pairs[0][0] / pairs[0][1]))
    is_sized = bool(known_bytes) and all(_traffic_bytes(one.profile) for one in witnesses)
    return _Fabric(told, assumed.given_links(told, known_bytes or 0, option), witnesses, is_sized)


def _sizes_are_needed(option: str, other: Profile) -> InputError:
    return InputError(
        f"{option} {other.name} is another workload, so every model's size is needed. "
        "Fit each with its parameter count, in --parameters."
    )


def _shrink(like: Profile, theirs: _Fabric, size_bytes: float) -> float:
    """If other workloads overstate this one's all-reduce on the old type, they do on the new."""
    is_across = like.coverage.max_nodes > 1
    link = learned_link(theirs.witnesses, size_bytes, is_across=is_across, doubt=1)
    if link is None:
        return 1.0
    nodes = 1 + is_across
    gpus = nodes * np.array(link.gpus_per_node)
    expected_s = link.all_reduce_s(size_bytes, layout_of(gpus, nodes, 1)[0])
    return min(1.0, float(np.median(all_reduce_s(Witness(like, 1), gpus, nodes) / expected_s)))


def _unnamed_inside(like: Profile) -> Link:
    """As the profiler timed it, or else so slow that only sure waits remain."""
    usual = assumed.DEFAULT_INSIDE
    timed = [one.timed_gb_per_s for one in like.bandwidths if one.nodes == 1 and one.timed_gb_per_s]
    gb_per_s = timed[0] if timed else usual.busbw_gb_per_s[0] / usual.doubt
    return usual.model_copy(update={"latency_s": 0, "busbw_gb_per_s": (gb_per_s, gb_per_s)})


def _waits_s(like: Profile, inside: Link, size_bytes: float) -> tuple[list[int], list[int], Floats]:
    """What `like` lost inside a node beyond its all-reduce, by GPUs and local batch."""
    gpus = counts_up_to(max(1, like.coverage.max_gpus_on_one_node))
    batches = np.unique(np.geomspace(*like.local_range, _BATCHES).round().astype(int))
    at, shape = layout_of(np.array(gpus)[:, None], 1, batches)
    step_s, alone_s = smooth_times_s(like, at)
    network_s = inside.all_reduce_s(size_bytes, at)
    busy_s = solved_s(lambda time_s: usual_step_s(time_s, network_s), step_s)
    return gpus, batches.tolist(), np.maximum(busy_s - alone_s, 0).round(9).reshape(shape)


def _traffic_bytes(profile: Profile) -> float | None:
    """None where the fit only guessed it."""
    if profile.sharding:
        return profile.sharding.traffic_bytes
    return profile.gradient_bytes if profile.parameters or profile.bandwidths else None


def _lone_sync_s(points: Sequence[MergedPoint]) -> float | None:
    times_s = [p.sync_time for p in points if p.gpus == 1 and p.sync_time is not None]
    return median(times_s) if times_s else None
