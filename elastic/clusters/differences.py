"""How one cluster differs from another, in words."""

from collections.abc import Iterator, Sequence
from typing import Any

from elastic.clusters.limits import Limit
from elastic.clusters.spec import ClusterSpec
from elastic.common.formatting import counted

_NOT_SETTINGS = ("name", "is_inferred")


def differences(old: ClusterSpec, new: ClusterSpec) -> Iterator[str]:
    """A phrase for each part that is added, removed or changed, as `pool a100: gpus 32 → 40`."""
    yield from _of_named("pool", old.pools, new.pools)
    yield from _of_limits(old.limits, new.limits)
    yield from _of_named("partition", old.partitions, new.partitions)
    yield from _of_named("QOS", old.qos, new.qos)
    for kind in ("reservation", "outage", "drain"):
        before, after = (
            {(p.start_s, p.end_s, len(p.nodes)) for p in getattr(spec, f"{kind}s")}
            for spec in (old, new)
        )
        # An outage of every node grows with the cluster, which is no change of its own.
        is_grown = kind == "outage" and {one[:2] for one in before} == {one[:2] for one in after}
        if before != after and not (is_grown and old.gpus != new.gpus):
            for verb, own in (("removed", before - after), ("added", after - before)):
                if own:
                    yield f"{counted(len(own), kind)} {verb}"
    if changes := _changed_fields(dict(old.slurm), dict(new.slurm)):
        yield f"Slurm's settings: {changes}"


def _of_named(kind: str, old: Sequence[Any], new: Sequence[Any]) -> Iterator[str]:
    before, after = ({one.name.casefold(): one for one in parts} for parts in (old, new))
    for key, part in (before | after).items():
        if key not in after:
            yield f"{kind} {part.name} removed"
        elif key not in before:
            size = f", with {counted(part.gpus, 'GPU')}" if kind == "pool" else ""
            yield f"{kind} {part.name} added{size}"
        elif changes := _changed_fields(vars(before[key]), vars(part)):
            yield f"{kind} {part.name}: {changes}"


def _of_limits(old: Sequence[Limit], new: Sequence[Limit]) -> Iterator[str]:
    before, after = set(map(str, old)), set(map(str, new))
    added = [limit for limit in new if str(limit) not in before]
    for limit in old:
        if str(limit) not in after:
            successor = next((one for one in added if one.on == limit.on), None)
            if successor is None:
                yield f"the limit of {limit} removed"
            else:
                added.remove(successor)
                yield f"the limit of {limit} → {str(successor).partition(' for ')[0]}"
    yield from (f"a limit of {limit} added" for limit in added)


def _changed_fields(old: dict[str, Any], new: dict[str, Any]) -> str:
    def spelled(value: Any) -> str:
        if isinstance(value, tuple):
            return " + ".join(value) or "none"
        if value is None:
            return "none"
        return f"{value:,g}" if type(value) in (int, float) else str(value)

    changes = []
    for key in old | new:
        before, after = old.get(key), new.get(key)
        if before != after and key not in _NOT_SETTINGS:
            is_table = isinstance(before or after, dict)
            changes.append(
                f"{key} changed" if is_table else f"{key} {spelled(before)} → {spelled(after)}"
            )
    return " and ".join(changes)
