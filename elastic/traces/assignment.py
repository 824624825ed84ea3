"""Giving every job a profile: the one it names, or else an assumed one."""

import re
import zlib
from collections import Counter
from dataclasses import dataclass

import numpy as np

from elastic.errors import InputError
from elastic.profiles.profile import Profile
from elastic.profiles.store import ProfileStore
from elastic.tables import Ints
from elastic.traces.trace import Trace

_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Assignment:
    profiles: list[Profile]
    of_job: Ints
    """Each job's place in `profiles`."""
    assumptions: list[str]
    warnings: list[str]


def assign_profiles(trace: Trace, store: ProfileStore, seed: int) -> Assignment:
    """A job that names no profile draws one, evenly, from the user's own or else the bundled."""
    own = store.own_names()
    pool = own or store.bundled_names()
    named = {name: _named(trace, store, name) for name in dict.fromkeys(trace.profile) if name}
    models = Counter(
        m for m, name in zip(trace.model, trace.profile, strict=True) if m and not name
    )
    matched = {model: store.find(model) for model in models}
    stand_ins = {model: _stand_in(model, pool, seed) for model in models if not matched[model]}
    draws = np.random.default_rng(seed).integers(len(pool), size=len(trace)).tolist()

    places: dict[str, int] = {}
    of_job, drawn = [], 0
    for name, model, draw in zip(trace.profile, trace.model, draws, strict=True):
        if name:
            chosen = named[name]
        elif model:
            chosen = matched[model] or stand_ins[model]
        else:
            chosen, drawn = pool[draw], drawn + 1
        of_job.append(places.setdefault(chosen, len(places)))

    assumptions, warnings = [], []
    if drawn:
        whose = f"your profiles in {store.directory}" if own else "the bundled profiles"
        assumptions.append(
            f"{drawn:,} jobs name no profile. Each is assumed to scale like one drawn evenly "
            f"(seed {seed}) from {whose}: {', '.join(pool)}."
        )
    if stand_ins:
        pairs = [f"{model} as {name}" for model, name in stand_ins.items()]
        more = f", and {len(pairs) - _NAMES_SHOWN:,} more" if len(pairs) > _NAMES_SHOWN else ""
        warnings.append(
            f"{sum(models[model] for model in stand_ins):,} jobs name a model that has no profile. "
            f"Assumed instead: {', '.join(pairs[:_NAMES_SHOWN])}{more}. "
            "Fit a profile under the model's name to replace one."
        )
    return Assignment(
        [store.load(name) for name in places], np.array(of_job), assumptions, warnings
    )


def _named(trace: Trace, store: ProfileStore, name: str) -> str:
    if found := store.find(name):
        return found
    line = trace.lines[trace.profile.index(name)]
    raise InputError(
        f"{trace.source}, line {line}, column profile: {name!r} {store.explain_missing(name)}"
    )


def _stand_in(model: str, pool: list[str], seed: int) -> str:
    """One profile for all of a model's jobs, with the model in its name if the pool has one."""
    model = model.casefold()
    choices = [name for name in pool if model in re.split(r"[-_ ]", name.casefold())] or pool
    return choices[zlib.crc32(f"{seed} {model}".encode()) % len(choices)]
