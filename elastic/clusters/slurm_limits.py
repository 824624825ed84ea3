"""Limits from sacctmgr's rows. Each is of one field, since Slurm's order goes field by field."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from elastic.clusters.limits import ANY, Limit, SlurmLimit
from elastic.sites.slurm import tres
from elastic.sites.slurm.site import Row, count_in

_Scope = dict[str, tuple[str, ...]]
"""Whom a limit covers, as `Limit.on` has it."""


def association_limits(rows: Sequence[Row]) -> Iterator[Limit]:
    """The limits in `sacctmgr show assoc`. An account shares its Grp limits with those below it."""
    children = defaultdict(list)
    for row in rows:
        if not row.get("user") and row.get("account") != "root":
            children[row.get("parentname") or "root"].append(row.get("account", ""))
    accounts_with_users = {row.get("account") for row in rows if row.get("user")}
    for row in rows:
        scope: _Scope = {by: (row[by],) for by in ("account", "user", "partition") if row.get(by)}
        if not scope:
            continue
        group_scope = scope
        if "account" in scope and "user" not in scope:
            family = [row["account"]]
            for account in family:  # which grows, until it has all the descendants
                family += [child for child in children[account] if child not in family]
            group_scope = scope | {"account": tuple(family)}
        yield from _limits(row, group_scope, "GrpTRES", "GrpJobs")
        # An account's MaxJobs is each user's, and sacctmgr repeats it in their rows.
        if "user" in scope or row.get("account") not in accounts_with_users:
            yield from _limits(row, {"user": (ANY,), **scope}, "MaxJobs", "MaxTRES")


def qos_limits(rows: Sequence[Row], partitions: Sequence[Row]) -> Iterator[Limit]:
    """The limits in `sacctmgr show qos`: on each QOS's jobs, and on partitions that have it."""
    for row in rows:
        name = row["name"]
        attached = tuple(
            p["partitionname"] for p in partitions if p.get("qos", "").lower() == name.lower()
        )
        if attached:
            for limit in _limits_of_qos(row, {"partition": attached}):
                yield replace(limit, partition_qos=name)
        yield from _limits_of_qos(row, {"qos": (name,)})


def _limits_of_qos(row: Row, scope: _Scope) -> Iterator[Limit]:
    yield from _limits(row, scope, "GrpTRES", "GrpJobs", "MaxTRES")
    yield from _limits(row, scope | {"user": (ANY,)}, "MaxTRESPerUser", "MaxJobsPerUser")
    yield from _limits(row, scope | {"account": (ANY,)}, "MaxTRESPerAccount", "MaxJobsPerAccount")


def _limits(row: Row, scope: _Scope, *fields: SlurmLimit) -> Iterator[Limit]:
    """A limit for each of these fields that the row sets, and for each type of GPU in it."""
    for field in fields:
        if "Jobs" in field:
            if (jobs := count_in(row, field.lower())) is not None:
                yield Limit(scope, max_jobs=jobs, slurm_limit=field)
            continue
        for gpu_type, gpus in tres.stated_counts(row.get(field.lower(), "")).items():
            bound: dict[str, Any] = {"max_gpus_per_job" if field == "MaxTRES" else "max_gpus": gpus}
            on = scope | {"gpu_type": (gpu_type,)} if gpu_type else scope
            yield Limit(on, slurm_limit=field, **bound)
