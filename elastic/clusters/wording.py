"""A cluster's spec, in sentences."""

from elastic.phrases import counted, first_few
from elastic.sched.spec import ClusterSpec


def in_words(spec: ClusterSpec) -> list[str]:
    pools = [
        f"{pool.name} ({pool.gpus:,} GPUs, {pool.gpus_per_node} a node)" for pool in spec.pools
    ]
    down_h = sum(one.end_s - one.start_s for one in spec.outages) / 3600
    parts = (
        ("Pools", spec.pools, first_few(pools, 8)),
        ("Limits", spec.limits, first_few(list(map(str, spec.limits)), 8)),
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
