"""A cluster's spec, in sentences."""

from collections import Counter
from collections.abc import Iterable

from elastic.phrases import counted, first_few
from elastic.sched.spec import ANY, ClusterSpec, Limit


def without_users(limits: Iterable[Limit]) -> list[str]:
    """For a page, which may be sent on. Limits that then read alike are counted."""
    alike = Counter[str]()
    for limit in limits:
        users = limit.on.get("user", ())
        whom = "one user" if len(users) == 1 else f"{len(users):,} users together"
        is_named = users and ANY not in users
        alike[
            str(limit).replace(f"user {' + '.join(users)}", whom) if is_named else str(limit)
        ] += 1
    return [text + f" ({count:,} such limits)" * (count > 1) for text, count in alike.items()]


def in_words(spec: ClusterSpec, *, names_users: bool = False) -> list[str]:
    limits = list(map(str, spec.limits)) if names_users else without_users(spec.limits)
    pools = [
        f"{pool.name} ({pool.gpus:,} GPUs, {pool.gpus_per_node} a node)" for pool in spec.pools
    ]
    down_h = sum(one.end_s - one.start_s for one in spec.outages) / 3600
    parts = (
        ("Pools", spec.pools, first_few(pools, 8)),
        ("Limits", spec.limits, first_few(limits, 8)),
        (
            "Outages",
            spec.outages,
            f"{counted(len(spec.outages), 'period')}, {down_h:,.1f} h in all",
        ),
    )
    return [
        f"{what}{', inferred from the log' * any(one.is_inferred for one in things)}: {text}."
        for what, things, text in parts
        if things
    ]
