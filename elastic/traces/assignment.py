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
from elastic.traces.trace import Trace, job_count

_NAMES_SHOWN = 12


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
    bundled = [name for name in store.bundled_names() if not name.startswith("cpu-")]
    pool = own or bundled
    named = _named(trace, store)
    models = Counter(
        m for m, name in zip(trace.model, trace.profile, strict=True) if m and not name
    )
    matched = store.find(models)
    stand_ins = {
        model: _stand_in(model, pool, bundled, seed) for model in models if model not in matched
    }
    draws = np.random.default_rng(seed).integers(len(pool), size=len(trace)).tolist()

    places: dict[str, int] = {}
    of_job, drawn = [], 0
    for name, model, draw in zip(trace.profile, trace.model, draws, strict=True):
        if name:
            chosen = named[name]
        elif model:
            chosen = matched.get(model) or stand_ins[model]
        else:
            chosen, drawn = pool[draw], drawn + 1
        of_job.append(places.setdefault(chosen, len(places)))

    assumptions, warnings = [], []
    if drawn:
        whose = (
            "your own" if own else f"the bundled GPU profiles, since {store.directory}/ has none"
        )
        assumptions.append(
            f"No profile is named for {job_count(drawn)}. Each is assumed to scale like one drawn "
            f"evenly (seed {seed}) from {whose}: {', '.join(pool)}."
        )
    if stand_ins:
        pairs = [f"{model} like {name}" for model, name in stand_ins.items()]
        more = f", and {len(pairs) - _NAMES_SHOWN:,} more" if len(pairs) > _NAMES_SHOWN else ""
        assumptions.append(f"Models are assumed to scale: {', '.join(pairs[:_NAMES_SHOWN])}{more}.")
        warnings.append(
            f"The model of {job_count(sum(models[model] for model in stand_ins))} has no profile, "
            f"so one is assumed: {', '.join(list(stand_ins)[:_NAMES_SHOWN])}{more}. "
            "Fit a profile under the model's name to replace it."
        )
    return Assignment(
        [store.load(name) for name in places], np.array(of_job), assumptions, warnings
    )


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


def _stand_in(model: str, pool: list[str], bundled: list[str], seed: int) -> str:
    """One profile for all of a model's jobs, with the model in its name if there is one."""
    model = re.sub(r"[\W_]", "", model.casefold())

    def is_named(profile: str) -> bool:
        words = re.split(r"[\W_]", profile.casefold())
        return any(len(word) > 2 and model.startswith(word) for word in words)

    choices = list(filter(is_named, pool)) or list(filter(is_named, bundled)) or pool
    return choices[zlib.crc32(f"{seed} {model}".encode()) % len(choices)]
