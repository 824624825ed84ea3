"""What is assumed of each job: its profile if it names none, and whether it is elastic."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from elastic.common.diagnostics import ASSUMPTION, WARNING, Diagnosed, Diagnostic
from elastic.common.errors import InputError, require_known
from elastic.common.tables import Bools, Floats, Ints
from elastic.profiles.profile import Profile
from elastic.profiles.store import BUNDLED_PREFIX, GpuTypeStore, ProfileStore
from elastic.traces.trace import Trace

_REDRAW_SHIFT = 2**20  # a second choice uses a draw's later digits, which did not make the first


@dataclass(frozen=True)
class Assignment(Diagnosed):
    """The profile of each job of a trace."""

    profiles: list[Profile]
    profile_index: Ints
    """The index in `profiles` of each job's. It is 0 for a job that is not replayed."""
    is_drawn: bool
    """Whether the mix decides any job's profile."""
    by_type: dict[str, tuple[dict[str, Profile], str]] = field(default_factory=dict)
    """For each profile that has variants by GPU type: those, and its own type if it is one."""

    def in_use(self) -> list[Profile]:
        """Every profile that some job may run by, on any type of GPU."""
        variants = [one for by_type, _ in self.by_type.values() for one in by_type.values()]
        among_variants = {name for name, (_, gpu_type) in self.by_type.items() if gpu_type}
        return [*(one for one in self.profiles if one.name not in among_variants), *variants]


def assign_profiles(
    trace: Trace, store: ProfileStore, seed: int, mix: str = "even", gpu_types: Sequence[str] = ()
) -> Assignment:
    """Choose a profile for each job: the one that it names, or its model's, or one from the mix.

    A model with no profile gets a stand-in, which is the same for all of its jobs.

    Args:
        trace: The jobs.
        store: Where the user's own profiles and the bundled ones are.
        seed: Decides which profile each job draws.
        mix: The profiles to draw from: `even`, `best`, `worst`, `own`, or names joined by `+`.
        gpu_types: The cluster's types of GPU, for each of which a profile may have a variant.
    """
    store = GpuTypeStore(store, gpu_types)
    load = cache(store.load)
    why_not_on = cache(lambda name, gpus: load(name).why_not_on(gpus))
    own, bundled = store.assignable_names(), _bundled_gpu_profiles(store)
    choices, choices_label = _mix_profiles(mix, store, own, bundled)
    by_name = _named_profiles(trace, store)
    rows = np.flatnonzero(trace.has_work() & (trace.gpus > 0)).tolist()
    models = Counter(trace.model[row] for row in rows if not trace.profile[row])
    jobs_drawn = models.pop("", 0)
    by_model = store.find(models)
    unknown = [model for model, _ in models.most_common() if model not in by_model]
    similar = {model: _similar(model, own) or _similar(model, bundled) for model in unknown}
    stand_ins = {model: _pick(model, similar[model] or choices, seed) for model in unknown}
    by_model |= stand_ins

    draws, gpus = uniform_per_job(trace, seed, "profile").tolist(), trace.gpus.tolist()
    index_by_name: dict[str, int] = {}
    profile_index, jobs_too_small = [0] * len(trace), 0
    for row in rows:
        name, model = trace.profile[row], trace.model[row]
        if name:
            chosen = by_name[name]
        elif model:
            chosen = by_model[model]
        else:
            chosen = choices[int(draws[row] * len(choices))]
        if why_not := why_not_on(chosen, gpus[row]):
            if name:
                raise InputError(
                    f"{trace.source}, line {trace.lines[row]}: the job asks for {gpus[row]} GPUs, "
                    f"and {chosen} {why_not}. Correct its gpus or its profile."
                )
            fitting = [one for one in choices if not why_not_on(one, gpus[row])] or bundled
            chosen = fitting[int(draws[row] * _REDRAW_SHIFT % 1 * len(fitting))]
            jobs_too_small += 1
        profile_index[row] = index_by_name.setdefault(chosen, len(index_by_name))

    notes = []
    if jobs_drawn:
        figures = {"jobs": jobs_drawn, "seed": seed, "source": choices_label, "profiles": choices}
        notes.append(Diagnostic("traces.drawn_profiles", ASSUMPTION, **figures))
    if jobs_too_small:
        notes.append(Diagnostic("traces.profile_too_large", ASSUMPTION, jobs=jobs_too_small))
    if stand_ins:
        pairs = [f"{model} like {name}" for model, name in stand_ins.items()]
        jobs = sum(models[model] for model in unknown)
        notes.append(Diagnostic("traces.stand_in_profiles", ASSUMPTION, pairs=pairs))
        notes.append(Diagnostic("traces.unknown_models", WARNING, jobs=jobs, models=unknown))
    names = list(index_by_name)
    is_drawn = jobs_drawn > 0 or not all(similar.values())
    by_type = {
        name: (typed, store.type_of(name)) for name in names if (typed := store.by_type(name))
    }
    return Assignment(
        list(map(load, names)), np.array(profile_index), is_drawn, by_type, diagnostics=notes
    )


def _bundled_gpu_profiles(store: ProfileStore) -> list[str]:
    """The names of the bundled profiles that were measured on GPUs."""
    # A user's own profile that may not stand in must not do so by having a bundled one's name.
    shadowing = set(store.own_names()) - set(store.assignable_names())
    names = (name for name in store.bundled_names() if not name.startswith("cpu-"))
    return [BUNDLED_PREFIX + name if name in shadowing else name for name in names]


def _mix_profiles(
    mix: str, store: ProfileStore, own: list[str], bundled: list[str]
) -> tuple[list[str], str]:
    """The names of the profiles in a mix, and what a message calls them."""
    if mix == "even":
        return (own, "your own") if own else (bundled, "the bundled GPU profiles")
    if mix == "own":
        if not store.own_names():
            raise InputError(f"--mix own: {store.directory} has no profile. Run `elastic fit`.")
        return store.own_names(), "your own"
    if mix in ("best", "worst"):
        # One or two of the user's own would give no range.
        names = own if len(own) >= 3 else list(dict.fromkeys(own + bundled))
        ranked = sorted(names, key=lambda name: _speedup(store.load(name)), reverse=mix == "best")
        return ranked[: len(ranked) // 3], f"the third of the profiles that scale {mix}"
    names = mix.split("+")
    found = store.find(names)
    for name in names:
        if name not in found:
            raise InputError(
                f"--mix takes even, best, worst, own, or profiles as a+b. "
                f"{name!r} {store.explain_missing(name)}"
            )
    return [found[name] for name in names], "--mix"


def _speedup(profile: Profile) -> float:
    """The speedup from four times the GPUs at one batch: that from 1 replica times that from 8."""
    replicas = np.array([1, 8])
    gpus, batch = replicas * profile.replica_gpus, replicas * profile.local_range[1]
    speedups = profile.throughput(4 * gpus, [1, 4], batch) / profile.throughput(gpus, 1, batch)
    return float(speedups.prod())


def _named_profiles(trace: Trace, store: ProfileStore) -> dict[str, str]:
    """The stored name for each name in the trace's profile column. An unknown one is an error."""
    names = [name for name in dict.fromkeys(trace.profile) if name]
    found = store.find(names)
    for name in names:
        if name not in found:
            line = trace.lines[trace.profile.index(name)]
            problem = store.explain_missing(name)
            raise InputError(f"{trace.source}, line {line}, column profile: {name!r} {problem}")
    return found


def _similar(model: str, profiles: list[str]) -> list[str]:
    """The profiles whose name has a word that the model's name starts with."""
    letters = "".join(_words(model))
    return [
        profile
        for profile in profiles
        if any(len(word) > 2 and letters.startswith(word) for word in _words(profile))
    ]


def _pick(model: str, choices: list[str], seed: int) -> str:
    """One of the choices, which depends only on the seed and the letters of the model's name."""
    return choices[zlib.crc32(f"{seed} {''.join(_words(model))}".encode()) % len(choices)]


def _words(name: str) -> list[str]:
    return re.split(r"[\W_]", name.casefold())


# Which jobs could be elastic.

ElasticJobs: TypeAlias = Literal["likely", "all"]
MIN_ELASTIC_S = 600
"""The shortest job that is likely to be worth resizing."""
_UNFINISHED_STATE = re.compile(
    r"fail|cancel|kill|abort|error|time.?out|timed|oom|out.of|preempt|requeue|deadline|stop|evict"
    r"|^(ca|f|to|nf|pr|exit)$",
    re.I,
)
_INTERACTIVE_NAME = re.compile(
    r"jupyter|notebook|interact|vs.?code|code.?server|rstudio|tensorboard|desktop|sys/dashboard"
    r"|ondemand|spawner|(?<![a-z])(ood|vnc|tunnel|ipython|salloc|sinteract)(?![a-z])"
    r"|^(.*/)?((ba|z|c|tc|k|fi)?sh|shell|stdin|tmux|screen|sshd?)$",
    re.I,
)


def could_be_elastic(trace: Trace, *, guesses: bool = True) -> Bools:
    """Whether each job could be resized.

    The `elastic` column decides where it is filled in. Other jobs could be, with one exception. If
    `guesses` and the log has states or names, a job that is short, is interactive or did not finish
    could not, unless it names a profile or gives a range of GPUs or batches.
    """
    is_likely = np.ones(len(trace), bool)
    if guesses and (trace.state or trace.job_name):
        is_likely &= ~(trace.duration < MIN_ELASTIC_S)
        is_likely &= ~_matching(_UNFINISHED_STATE, trace.texts("state"))
        is_likely &= ~_matching(_INTERACTIVE_NAME, trace.texts("job_name"))
        is_likely |= np.array(list(map(bool, trace.profile)), bool)
        is_likely |= _has_range(trace.min_gpus, trace.gpus, trace.max_gpus)
        is_likely |= _has_range(trace.min_batch, trace.batch, trace.max_batch)
    flags = trace.amounts("elastic")
    return np.where(np.isnan(flags), is_likely, flags == 1)


def of_accounts(trace: Trace, accounts: Sequence[str]) -> Bools:
    """Whether each job is of one of these accounts, which must all be in the log."""
    if not trace.account:
        raise InputError(
            f"--elastic-accounts: {trace.source} has no accounts. Export Account, or give "
            "--column account=NAME."
        )
    own = np.char.lower(trace.account)
    known = sorted(set(own.tolist()) - {""})
    for name in accounts:
        require_known("--elastic-accounts", name.lower(), known)
    return np.isin(own, [name.lower() for name in accounts])


def _matching(pattern: re.Pattern[str], texts: list[str]) -> Bools:
    matches = set(filter(pattern.search, set(texts)))
    return np.array([text in matches for text in texts], bool)


def _has_range(least: Ints, asked: Ints, most: Ints) -> Bools:
    """Whether each job gives bounds, other than two that pin it to what it asks for."""
    is_pinned: Bools = (least == asked) & (most == asked)
    return (least + most > 0) & ~is_pinned


# Random draws that follow the job.


def uniform_per_job(trace: Trace, seed: int, purpose: str) -> Floats:
    """A uniform draw from 0 up to 1 for each row, which other rows and their order do not change.

    It is a hash of the job's work and request, and of its rank among identical jobs. The id is not
    used, since it may be only a row's number; nor the submit time, which may count from another's.
    Draws for different `purpose`s are unrelated.
    """
    # Adding zero turns -0.0 into 0.0, whose bits differ.
    work = [np.nan_to_num(one, nan=-1).round(3) + 0.0 for one in (trace.duration, trace.samples)]
    bounds = trace.min_gpus, trace.max_gpus, trace.min_batch, trace.max_batch
    hashes = np.zeros(len(trace), np.uint64)
    for column in (trace.has_work(), *work, trace.gpus, trace.batch, *bounds):
        hashes = _splitmix64(hashes ^ np.asarray(column, float).view(np.uint64))
    order = np.lexsort((trace.submit_time, hashes))
    ranks = np.empty(len(trace), np.uint64)
    ranks[order] = np.arange(len(trace)) - np.searchsorted(hashes[order], hashes[order])
    salt = np.uint64(zlib.crc32(f"{purpose} {seed}".encode()))
    draws: Floats = (_splitmix64(_splitmix64(hashes ^ ranks) ^ salt) >> np.uint64(11)) / 2.0**53
    return draws


def _splitmix64(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One step of the SplitMix64 generator, after which every bit depends on all those before."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
