"""A trace made ready for one cluster: every job's request complete, and its work known."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from elastic.errors import InputError
from elastic.profiles.profile import Profile
from elastic.sched.beliefs import Scaling, Throughputs
from elastic.sched.limits import Limits, Request
from elastic.sched.spec import ClusterSpec
from elastic.sim.pace import Pace, Paced
from elastic.sim.truth import TruthTable
from elastic.tables import Bools, Floats, Ints
from elastic.traces.assignment import Assignment
from elastic.traces.clock import MAX_TIME_S
from elastic.traces.draws import draws_for
from elastic.traces.trace import Trace

USUAL_RESTART_S = 30.0


class JobKind(NamedTuple):
    """All the jobs with one request and one profile."""

    limits: Limits
    beliefs: Sequence[Scaling]
    """What policies are told, in each phase of training."""
    pace: Paced
    restart_delay_s: float


@dataclass(frozen=True)
class Arrivals:
    """The jobs that can run, in order of arrival."""

    trace: Trace
    rows: Ints
    """Each job's row in the trace."""
    kinds: Sequence[JobKind]
    kind_of_job: Ints
    length_s: Floats
    """Run time on the requested GPUs and batch, on the fewest nodes."""

    def one_gpu_length_s(self) -> Floats:
        paces = (kind.pace for kind in self.kinds)
        ratios = np.array([pace.one_gpu_sample_s / pace.requested_sample_s for pace in paces])
        length_s: Floats = self.length_s * ratios[self.kind_of_job]
        return length_s


def rigid_rows(trace: Trace, elastic_share: float, seed: int) -> Bools | None:
    """With one seed, the elastic jobs of a smaller share are among those of a larger."""
    return draws_for(trace, seed, "elastic") >= elastic_share if elastic_share < 1 else None


def prepare(
    trace: Trace,
    assignment: Assignment,
    spec: ClusterSpec,
    truth: Path | None = None,
    is_rigid: Bools | None = None,
    restart_delay_s: float | None = None,
) -> Arrivals:
    """`is_rigid` marks the rows that may run only as they asked, whatever their ranges."""
    rows = np.flatnonzero(trace.runs_on(spec.gpus))
    rows = rows[np.argsort(trace.submit_time[rows], kind="stable")]
    fields = (
        assignment.of_job,
        trace.gpus,
        trace.batch,
        trace.min_gpus,
        trace.max_gpus,
        trace.min_batch,
        trace.max_batch,
        np.zeros(len(trace), bool) if is_rigid is None else is_rigid,
    )
    places: dict[tuple[int, ...], int] = {}
    keys = zip(*(field[rows].tolist() for field in fields), strict=True)
    kind_of_job = np.array([places.setdefault(key, len(places)) for key in keys], dtype=np.int64)

    kind_at: dict[int, JobKind] = {}
    for at, keys_of_profile in groupby(sorted(places), key=itemgetter(0)):
        profile, own_keys = assignment.profiles[at], list(keys_of_profile)
        requests = [_complete(profile, spec.gpus, *key[1:]) for key in own_keys]
        table = TruthTable.named(truth, profile.name) if truth else None
        made = _kinds(requests, profile, table, spec, restart_delay_of(profile, restart_delay_s))
        kind_at.update(zip((places[key] for key in own_keys), made, strict=True))
    kinds = [kind_at[place] for place in range(len(places))]
    sample_s = np.array([kind.pace.requested_sample_s for kind in kinds])[kind_of_job]
    duration_s = trace.duration[rows]
    length_s = np.where(np.isnan(duration_s), trace.samples[rows] * sample_s, duration_s)
    if (length_s > MAX_TIME_S).any():
        raise InputError(
            f"{trace.source}, line {trace.lines[rows[length_s.argmax()]]}, column samples: "
            "the job would run for thousands of years. Correct it."
        )
    return Arrivals(trace, rows, kinds, kind_of_job, length_s)


def _kinds(
    requests: list[Request],
    profile: Profile,
    truth: TruthTable | None,
    spec: ClusterSpec,
    delay_s: float,
) -> Iterator[JobKind]:
    noise, gpus_per_node = profile.noise, spec.gpus_per_node
    # With the noise table, a job's noise scale would tell how far along the job is.
    speeds = profile.model_copy(update={"noise": None}) if noise else profile
    limits = [Limits(request, profile.local_range, profile.batch_limits) for request in requests]
    for predicted in Throughputs.of_each(limits, speeds, gpus_per_node):
        beliefs = [Scaling(predicted)]
        if noise:
            beliefs = [Scaling(predicted, phase, noise.base_batch) for phase in noise.phases]
        pace = Pace(predicted, profile, truth, gpus_per_node)
        yield JobKind(predicted.limits, beliefs, pace, delay_s)


def restart_delay_of(profile: Profile, given_s: float | None) -> float:
    if given_s is not None:
        return given_s
    return profile.restart.total_s if profile.restart else USUAL_RESTART_S


def _complete(
    profile: Profile,
    cluster_gpus: int,
    gpus: int,
    batch: int,
    min_gpus: int,
    max_gpus: int,
    min_batch: int,
    max_batch: int,
    is_rigid: int,
) -> Request:
    """Fill in the zeros, which are what the trace does not say."""
    least_local, most_local = map(int, profile.local_range_on(gpus))
    if not batch:
        batch = max(min_batch, min(gpus * most_local, max_batch or gpus * most_local))
    if is_rigid:
        min_gpus, max_gpus, min_batch, max_batch = gpus, gpus, batch, batch
    max_batch = max_batch or batch
    # On more GPUs than this, even the largest batch splits below the profile's range.
    usable_gpus = max_batch if least_local == 1 else (max_batch - 1) // (least_local - 1)
    return Request(
        profile=profile.name,
        gpus=gpus,
        batch=batch,
        min_gpus=max(min_gpus, profile.min_gpus),
        max_gpus=max(gpus, min(max_gpus or cluster_gpus, cluster_gpus, usable_gpus)),
        min_batch=min_batch or batch,
        max_batch=max_batch,
    )
