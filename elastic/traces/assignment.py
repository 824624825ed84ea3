"""Giving every job a profile: the one it names, or else an assumed one."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import compress

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, WARNING, Diagnosed, Diagnostic
from elastic.common.errors import InputError
from elastic.common.tables import Ints
from elastic.profiles.by_type import TypedStore
from elastic.profiles.profile import Profile
from elastic.profiles.store import BUNDLED_PREFIX, ProfileStore
from elastic.traces.draws import draws_for
from elastic.traces.trace import Trace

_FINE = 2**20  # a draw's later digits, which did not choose its first profile


@dataclass(frozen=True)
class Assignment(Diagnosed):
    profiles: list[Profile]
    of_job: Ints
    """Each job's place in `profiles`."""
    is_drawn: bool
    """Whether the mix decides any job's profile."""
    by_type: dict[str, tuple[dict[str, Profile], str]] = field(default_factory=dict)
    """For a profile that has them: its own by GPU type, and which of those it is, if any."""

    def in_use(self) -> list[Profile]:
        typed = (one for by_type, _ in self.by_type.values() for one in by_type.values())
        own = (one for one in self.profiles if not self.by_type.get(one.name, ({}, ""))[1])
        return [*own, *typed]


def assign_profiles(
    trace: Trace, store: ProfileStore, seed: int, mix: str = "even", gpu_types: Sequence[str] = ()
) -> Assignment:
    """A job that names no profile draws one from the `mix`: see `_pool`."""
    store = TypedStore(store, gpu_types)
    own, bundled = store.stand_in_names(), _bundled_gpu_profiles(store)
    pool, whose = _pool(mix, store, own, bundled)
    named = _named(trace, store)
    replayed = (trace.has_work() & (trace.gpus > 0)).tolist()
    models = Counter(
        model
        for model, name in compress(zip(trace.model, trace.profile, strict=True), replayed)
        if model and not name
    )
    matched = store.find(models)
    unknown = [model for model, _ in models.most_common() if model not in matched]
    lookalikes = {
        model: _lookalikes(model, own) or _lookalikes(model, bundled) for model in unknown
    }
    stand_ins = {model: _pick(model, lookalikes[model] or pool, seed) for model in unknown}
    draws = draws_for(trace, seed, "profile").tolist()

    places: dict[str, int] = {}
    of_job, drawn = [], 0
    load, misfits = cache(store.load), 0
    rows = zip(trace.profile, trace.model, trace.gpus.tolist(), draws, replayed, strict=True)
    for row, (name, model, gpus, draw, runs) in enumerate(rows):
        if not runs:
            of_job.append(0)
            continue
        if name:
            chosen = named[name]
        elif model:
            chosen = matched.get(model) or stand_ins[model]
        else:
            chosen, drawn = pool[int(draw * len(pool))], drawn + 1
        if gpus < load(chosen).min_gpus:
            if name:
                raise InputError(
                    f"{trace.source}, line {trace.lines[row]}: the job asks for {gpus} GPUs, and "
                    f"{chosen} does not fit in fewer than {load(chosen).min_gpus}. "
                    "Correct its gpus or its profile."
                )
            fitting = [one for one in pool if load(one).min_gpus <= gpus] or bundled
            chosen, misfits = fitting[int(draw * _FINE % 1 * len(fitting))], misfits + 1
        of_job.append(places.setdefault(chosen, len(places)))

    notes = []
    if drawn:
        figures = {"jobs": drawn, "seed": seed, "source": whose, "profiles": pool}
        notes.append(Diagnostic("traces.drawn_profiles", ASSUMPTION, **figures))
    if misfits:
        notes.append(Diagnostic("traces.profile_too_large", ASSUMPTION, jobs=misfits))
    if stand_ins:
        pairs = [f"{model} like {name}" for model, name in stand_ins.items()]
        jobs = sum(models[model] for model in unknown)
        notes.append(Diagnostic("traces.stand_in_profiles", ASSUMPTION, pairs=pairs))
        notes.append(Diagnostic("traces.unknown_models", WARNING, jobs=jobs, models=unknown))
    profiles = list(map(load, places))
    is_drawn = bool(drawn) or not all(lookalikes.values())
    by_type = {
        name: (typed, store.type_of(name)) for name in places if (typed := store.by_type(name))
    }
    return Assignment(profiles, np.array(of_job), is_drawn, by_type, diagnostics=notes)


def _bundled_gpu_profiles(store: ProfileStore) -> list[str]:
    """One of the user's own that may not stand in must not do so by having a bundled one's name."""
    barred = set(store.own_names()) - set(store.stand_in_names())
    names = (name for name in store.bundled_names() if not name.startswith("cpu-"))
    return [BUNDLED_PREFIX + name if name in barred else name for name in names]


def _pool(
    mix: str, store: ProfileStore, own: list[str], bundled: list[str]
) -> tuple[list[str], str]:
    """The profiles to draw from, and what to call them."""
    if mix == "even" and own:
        return own, "your own"
    if mix == "even":
        return bundled, "the bundled GPU profiles"
    if mix == "own":
        if not store.own_names():
            raise InputError(f"--mix own: {store.directory} has no profile. Run `elastic fit`.")
        return store.own_names(), "your own"
    if mix in ("best", "worst"):
        # One or two of the user's own would give no range.
        names = own if len(own) >= 3 else list(dict.fromkeys(own + bundled))
        ranked = sorted(names, key=lambda name: _gain(store.load(name)), reverse=mix == "best")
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


def _gain(profile: Profile) -> float:
    """From four times the GPUs at the same batch, for a job that fills one GPU or a node of 8."""
    gpus = np.array([1, 8])
    batch = gpus * profile.local_range[1]
    gains = profile.throughput(4 * gpus, [1, 4], batch) / profile.throughput(gpus, 1, batch)
    return float(gains.prod())


def _named(trace: Trace, store: ProfileStore) -> dict[str, str]:
    """The stored name for each one in the profile column, where an unknown one is an error."""
    names = [name for name in dict.fromkeys(trace.profile) if name]
    found = store.find(names)
    for name in names:
        if name not in found:
            line = trace.lines[trace.profile.index(name)]
            problem = store.explain_missing(name)
            raise InputError(f"{trace.source}, line {line}, column profile: {name!r} {problem}")
    return found


def _lookalikes(model: str, profiles: list[str]) -> list[str]:
    """The profiles with a word that the model's name starts with."""
    model = _letters(model)
    return [
        profile
        for profile in profiles
        if any(len(word) > 2 and model.startswith(word) for word in _words(profile))
    ]


def _pick(model: str, choices: list[str], seed: int) -> str:
    """The same one for all of a model's jobs."""
    return choices[zlib.crc32(f"{seed} {_letters(model)}".encode()) % len(choices)]


def _words(name: str) -> list[str]:
    return re.split(r"[\W_]", name.casefold())


def _letters(name: str) -> str:
    return "".join(_words(name))
