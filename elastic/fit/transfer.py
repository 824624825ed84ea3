"""Predicting several GPUs of one type from one of them, and the same workload on another type.

What a step loses on several GPUs has two parts. The all-reduce belongs to the network, and is
replaced. The waits for slower workers and shared loaders belong to the workload, and are kept.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, WARNING, Diagnostic, sentences
from elastic.common.errors import InputError
from elastic.common.files import StrPath
from elastic.common.tables import Floats
from elastic.fit import links
from elastic.fit.links import ACROSS, DEFAULT_INSIDE, INSIDE, AssumedNetwork, was_measured
from elastic.fit.points import median_of_known
from elastic.fit.workload_facts import WorkloadFacts, mismatch_warnings
from elastic.profiles.equations import overlapped_s, ring_factor
from elastic.profiles.link import BandwidthOnNodes, Link
from elastic.profiles.measurements import Coverage, MergedPoint
from elastic.profiles.parallel import Numbers, ParallelConfig
from elastic.profiles.predictors import Transfer
from elastic.profiles.profile import Profile

Network: TypeAlias = StrPath | Profile
"""A log, a measurement file, a preset's name, or the profile of another workload that ran on it."""

_INFERRED_ERROR_FACTOR = 2.0
_UNSIZED_ERROR_FACTOR = 3.0  # where the gradients' sizes are guessed too
# A workload's own waits only ever add to what looks like its network, so the quicker count more.
_REFERENCE_QUANTILE = 0.25
_LEAST_NETWORK_SHARE = 1e-3  # of a step: an all-reduce that is wholly hidden still takes some time
_WAIT_TABLE_BATCHES = 6
_BISECTIONS = 40


class ReferenceProfile(NamedTuple):
    """Another workload's profile, whose step times show the speed of the network that it ran on."""

    profile: Profile
    size_ratio: float
    """The size of our gradients, as a multiple of that workload's."""

    def all_reduce_s(self, gpus: Floats, nodes: int) -> Floats:
        """The all-reduce of our gradients, inferred at the batch that hides the least of it."""
        config = ParallelConfig(gpus, nodes, self.profile.local_range[0]).flattened()
        step_s, alone_s = _fitted_and_alone_s(self.profile, config)
        network_s = _solve_s(lambda time_s: overlapped_s(alone_s, time_s), step_s)
        return self.size_ratio * np.maximum(network_s, _LEAST_NETWORK_SHARE * step_s)


class _GivenNetwork:
    """What one option says of a GPU type's network: links that it names, and reference profiles.

    `points` are of our workload on that type, and `size_bytes` is our gradients' size, if known.
    """

    def __init__(
        self,
        option: str,
        networks: Sequence[Network],
        points: Sequence[MergedPoint],
        size_bytes: float | None,
    ) -> None:
        named = [one for one in networks if not isinstance(one, Profile)]
        profiles = [one for one in networks if isinstance(one, Profile)]
        self._named_links, self.diagnostics = links.read_networks(named, size_bytes, option)
        self.references = [_reference(option, one, points, size_bytes) for one in profiles]
        self.has_all_sizes = bool(size_bytes) and all(map(_known_traffic_bytes, profiles))

    def link(self, where: str, size_bytes: float, correction: float) -> Link | None:
        """The link that is named, or else that which the references imply, or else None."""
        if where in self._named_links:
            return self._named_links[where]
        scaled = [ReferenceProfile(one, correction * ratio) for one, ratio in self.references]
        error_factor = _INFERRED_ERROR_FACTOR if self.has_all_sizes else _UNSIZED_ERROR_FACTOR
        return _infer_link(scaled, where, size_bytes, error_factor)


def require_transferable(
    profiles: Sequence[Profile], coverage: Coverage, *, is_emulated: bool
) -> None:
    """Raise unless the new measurements, and the profiles to learn from, are data-parallel runs."""
    if is_emulated or any(one.predicted_points for one in profiles):
        raise InputError(
            "--like learns from real runs, and some of these are emulated or estimated. Drop it."
        )
    if coverage.replica_gpus > 1 or any(one.replica_gpus > 1 for one in profiles):
        raise InputError(
            "--like is for data parallelism, and in some of these runs GPUs share a batch. Drop "
            "it, and use `elastic profile --emulate-gpus` on the new type of GPU."
        )


def transfer_network(
    points: Sequence[MergedPoint],
    coverage: Coverage,
    traffic_bytes: float | None,
    step_s: float,
    like: Profile,
    networks: Sequence[Network],
    like_networks: Sequence[Network],
) -> AssumedNetwork:
    """Choose the new GPU type's links, and take the workload's waits from `like`.

    The first four arguments are of the new type, and `step_s` is one GPU's at a middling batch.
    `networks` describe the new type's network, and `like_networks` that on which `like` ran.
    """
    if like.coverage.max_gpus < 2:
        raise InputError(
            f"--like {like.name} was measured on one GPU only, so it cannot show how the workload "
            "scales. Name a profile that was measured on several."
        )
    known_bytes = traffic_bytes or _known_traffic_bytes(like)
    size_bytes = known_bytes or links.guess_gradient_bytes(step_s)
    new = _GivenNetwork("--network", networks, points, known_bytes)
    old = _GivenNetwork("--like-network", like_networks, like.points, known_bytes)
    if new.references and not (new.has_all_sizes or old.references):
        # Sync times alone misjudge a size severalfold, unless the old type can correct them.
        raise _sizes_are_needed("--network", new.references[0].profile)
    correction = _reference_correction(like, old.references, size_bytes)
    found = {where: new.link(where, size_bytes, correction) for where in (INSIDE, ACROSS)}
    given = {where: link for where, link in found.items() if link}
    candidates = links.with_default_links(given)

    assumed, notes = {}, []
    shared = {"like": like.name, "size": links.size_in_words(size_bytes) if known_bytes else None}
    for where in (INSIDE, ACROSS):
        if was_measured(coverage, where):
            notes.append(links.unused_option("--like", where))
            continue
        assumed[where] = candidates[where]
        figures = {"where": where, "link": assumed[where].source, "is_guess": where not in given}
        notes.append(Diagnostic("fit.transferred_link", ASSUMPTION, **figures, **shared))
    if assumed and not new.has_all_sizes:
        code = "fit.sizes_by_sync" if new.references else "fit.unknown_size"
        notes.append(Diagnostic(code, ASSUMPTION))
    notes += new.diagnostics + old.diagnostics
    if not assumed:
        return AssumedNetwork(size_bytes, assumed, diagnostics=notes)
    if not networks:
        notes.append(Diagnostic("fit.unnamed_network", WARNING, like=like.name))

    old_bytes = known_bytes or like.gradient_bytes
    old_inside = old.link(INSIDE, old_bytes, correction) or _unnamed_inside_link(like)
    gpus = _counts_up_to(max(1, like.coverage.max_gpus_on_one_node))
    batches = np.unique(np.geomspace(*like.local_range, _WAIT_TABLE_BATCHES).round().astype(int))
    grid = ParallelConfig(np.array(gpus)[:, None], 1, batches).flattened()
    sources = [like, *(one.profile for one in new.references)]
    max_gpus = max(one.coverage.max_gpus for one in sources)
    transfer = Transfer(
        like=like.name,
        max_gpus_on_one_node=max_gpus if INSIDE in given else 0,
        max_gpus_across_nodes=max_gpus if ACROSS in given else 0,
        gpus=gpus,
        local_batches=batches.tolist(),
        waits_s=_waits_s(like, grid, old_inside, old_bytes).reshape(len(gpus), -1).tolist(),
    )
    return AssumedNetwork(size_bytes, assumed, transfer, diagnostics=notes)


def with_workload_of(profile: Profile, like: Profile) -> Profile:
    """The profile with what only `like` knows of the workload, or with warnings if they differ."""
    warnings = list(mismatch_warnings([profile, like]))
    if bool(profile.sharding) != bool(like.sharding):
        warnings.append(Diagnostic("fit.one_sharded", WARNING, like=like.name))
    if profile.transfer and (like.is_poor or like.warnings):
        warnings += [Diagnostic("fit.doubtful_source", WARNING, doubt=d) for d in like.diagnostics]
    update: dict[str, object] = {"warnings": (*profile.warnings, *sentences(warnings))}
    if not WorkloadFacts.of(profile).differences(WorkloadFacts.of(like)):
        sizes = "parameters", "tokens_per_sample", "epoch_samples", "flops_per_sample"
        for field in (*sizes, "noise"):
            update[field] = getattr(profile, field) or getattr(like, field)
    return profile.model_copy(update=update)


def _reference(
    option: str, other: Profile, points: Sequence[MergedPoint], size_bytes: float | None
) -> ReferenceProfile:
    """Take `other` as a reference, given our workload's points on the same GPU type."""
    if other.coverage.max_gpus < 2:
        raise InputError(
            f"{option} {other.name} was measured on one GPU only, so it shows no network. "
            "Name a profile that was measured on several."
        )
    if size_bytes and (other_bytes := _known_traffic_bytes(other)):
        return ReferenceProfile(other, size_bytes / other_bytes)
    # Alone, a GPU still copies the gradients into buckets, which takes as long as they are big.
    our_sync_s = median_of_known(p.sync_time for p in points if p.gpus == 1)
    other_sync_s = median_of_known(p.sync_time for p in other.points if p.gpus == 1)
    if not (our_sync_s and other_sync_s):
        raise _sizes_are_needed(option, other)
    return ReferenceProfile(other, our_sync_s / other_sync_s)


def _sizes_are_needed(option: str, other: Profile) -> InputError:
    return InputError(
        f"{option} {other.name} is another workload, so every model's size is needed. "
        "Fit each with its parameter count, in --parameters."
    )


def _known_traffic_bytes(profile: Profile) -> float | None:
    """The size of a profile's all-reduce, or None if its fit only guessed that."""
    if profile.sharding:
        return profile.sharding.traffic_bytes
    return profile.gradient_bytes if profile.parameters or profile.bandwidths else None


def _infer_link(
    references: Sequence[ReferenceProfile], where: str, size_bytes: float, error_factor: float
) -> Link | None:
    """The link that the references' step times imply, or None if none of them ran there."""
    references = [one for one in references if was_measured(one.profile.coverage, where)]
    if not references:
        return None
    coverages = [one.profile.coverage for one in references]
    if where == ACROSS:
        node_counts = _counts_up_to(max(one.max_nodes for one in coverages))[1:]
        per_node = _counts_up_to(math.ceil(max(one.max_gpus_per_node for one in coverages)))
    else:
        node_counts = (1,)
        per_node = _counts_up_to(max(one.max_gpus_on_one_node for one in coverages))[1:]
    tables = []
    for nodes in node_counts:
        gpus = nodes * np.array(per_node, dtype=float)
        each_s = [one.all_reduce_s(gpus, nodes) for one in references]
        time_s = np.quantile(each_s, _REFERENCE_QUANTILE, axis=0)
        busbw = (ring_factor(gpus) * size_bytes / 1e9 / time_s).tolist()
        tables.append(BandwidthOnNodes(nodes=nodes, gpus_per_node=per_node, busbw_gb_per_s=busbw))
    source = f"the network that {', '.join(one.profile.name for one in references)} ran on"
    return Link.from_tables(tables, source, latency_s=0, doubt=error_factor)


def _reference_correction(
    like: Profile, old_references: Sequence[ReferenceProfile], size_bytes: float
) -> float:
    """A factor, of at most 1, for the all-reduce times that references imply.

    If other workloads overstate this one's all-reduce on the old GPU type, they do on the new.
    """
    where, nodes = (ACROSS, 2) if like.coverage.max_nodes > 1 else (INSIDE, 1)
    link = _infer_link(old_references, where, size_bytes, error_factor=1)
    if link is None:
        return 1.0
    gpus = nodes * np.array(link.gpus_per_node)
    expected_s = link.all_reduce_s(size_bytes, ParallelConfig(gpus, nodes, 1).flattened())
    own_s = ReferenceProfile(like, 1).all_reduce_s(gpus, nodes)
    return min(1.0, float(np.median(own_s / expected_s)))


def _unnamed_inside_link(like: Profile) -> Link:
    """The old type's link as the profiler timed it, or else so slow that only sure waits remain."""
    timed = [one.timed_gb_per_s for one in like.bandwidths if one.nodes == 1 and one.timed_gb_per_s]
    gb_per_s = timed[0] if timed else DEFAULT_INSIDE.busbw_gb_per_s[0] / DEFAULT_INSIDE.doubt
    update = {"latency_s": 0, "busbw_gb_per_s": (gb_per_s, gb_per_s)}
    return DEFAULT_INSIDE.model_copy(update=update)


def _waits_s(like: Profile, config: ParallelConfig, inside: Link, size_bytes: float) -> Numbers:
    """What `like` lost in each of these runs on one node, beyond its all-reduce over `inside`."""
    step_s, alone_s = _fitted_and_alone_s(like, config)
    network_s = inside.all_reduce_s(size_bytes, config)
    busy_s = _solve_s(lambda time_s: overlapped_s(time_s, network_s), step_s)
    return np.maximum(busy_s - alone_s, 0).round(9)


def _fitted_and_alone_s(profile: Profile, config: ParallelConfig) -> tuple[Floats, Floats]:
    """The step, and one GPU's at the same batch, without the noise of single measurements."""
    curve = profile.without_points()
    step_s = curve.step_time(config.gpus, config.nodes, config.local_batch)
    return step_s, curve.step_time(1, 1, config.local_batch)


def _solve_s(step_s: Callable[[Floats], Floats], wanted_s: Floats) -> Floats:
    """The part of a step that makes it as long as wanted, by bisection. It is always above 0."""
    low_s, high_s = np.zeros_like(wanted_s), wanted_s
    for _ in range(_BISECTIONS):
        middle_s = (low_s + high_s) / 2
        is_over = step_s(middle_s) > wanted_s
        low_s, high_s = np.where(is_over, low_s, middle_s), np.where(is_over, middle_s, high_s)
    return high_s


def _counts_up_to(most: int) -> tuple[int, ...]:
    """The series 1, 2, 3, 4, 6, 8, 12 and so on, ending at `most`."""
    counts = {base * 2**power for base in (1, 3) for power in range(most.bit_length())}
    return (*sorted(count for count in counts if count < most), most)
