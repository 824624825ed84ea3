"""Pools, limits and the scheduler's settings, from the output of sinfo, sacctmgr and scontrol."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from elastic.clusters.spec import ANY, Limit, Pool
from elastic.common.diagnostics import WARNING, Diagnostic
from elastic.common.errors import InputError
from elastic.common.files import open_text, shown
from elastic.common.records import first_error
from elastic.sites.slurm import site, tres
from elastic.sites.slurm.settings import SlurmSettings

_Row = dict[str, str]
_Scope = dict[str, tuple[str, ...]]
"""Whom a limit covers, as `Limit.on` has it."""

_USUAL_BATCH_SCHED_DELAY_S = 3
# From the keys of `scontrol show config`, in lower case, to the fields of `SlurmSettings`.
_COUNTS = {
    "bf_interval": "bf_interval_s",
    "bf_max_job_test": "bf_max_job_test",
    "priorityweightage": "priority_weight_age",
    "priorityweightfairshare": "priority_weight_fairshare",
    "priorityweightjobsize": "priority_weight_job_size",
    "priorityweightqos": "priority_weight_qos",
}
_TIMES = {
    "bf_window": "bf_window_s",
    "prioritymaxage": "priority_max_age_s",
    "prioritydecayhalflife": "priority_decay_half_life_s",
    "prioritycalcperiod": "priority_calc_period_s",
}


def read_pools(sinfo: Path) -> tuple[Pool, ...]:
    """The pools in sinfo's output. A pool's nodes have the same GPUs and the same partitions."""
    partitions_by_node = defaultdict(set)
    for node in site.gpu_nodes(*_read(sinfo)):
        partitions_by_node[node.name, node.gpu_type, node.gpus].add(node.partition)
    node_counts = Counter[tuple[str, int, tuple[str, ...]]]()
    for (_, gpu_type, gpus), own in partitions_by_node.items():
        node_counts[gpu_type, gpus, tuple(sorted(own))] += 1
    if not node_counts:
        raise InputError(f"{shown(sinfo)}: no node has a GPU. Save `{site.SINFO}`.")
    pools, uses = [], Counter[str]()
    for (gpu_type, gpus, partitions), nodes in node_counts.items():
        name = gpu_type or "+".join(partitions)
        if len(partitions) == 1 and sum(other == partitions for *_, other in node_counts) == 1:
            name = partitions[0]
        uses[name] += 1
        if uses[name] > 1:
            name += f"-{uses[name]}"
        pools.append(Pool(name, nodes * gpus, gpus, gpu_type, partitions))
    return tuple(pools)


def read_site(
    sacctmgr: Sequence[Path], config: Path | None
) -> tuple[tuple[Limit, ...], dict[str, Any], list[Diagnostic]]:
    """A site's limits, its parameters for the `slurm` policy, and warnings of what is left out."""
    rows = [row for path in sacctmgr for row in site.sacctmgr_rows(*_read(path))]
    qos_rows = [row for row in rows if "name" in row]
    associations = [row for row in rows if "name" not in row]
    qos_limits = [limit for row in qos_rows for limit in _qos_limits(row)]
    if any(limit.max_gpus_per_job for limit in qos_limits):  # Slurm puts a QOS's MaxTRES first
        associations = [row | {"maxtres": ""} for row in associations]
    limits = [*_association_limits(associations), *qos_limits]

    keys, notes = site.parse_config(*_read(config)) if config else {}, []
    enforced = keys.get("accountingstorageenforce", "limits").lower()
    if limits and not any(word in enforced for word in ("limits", "safe", "all")):
        limits = []
        notes.append(Diagnostic("clusters.limits_not_enforced", WARNING))
    if unused := [kind for kind in ("partition", "assoc") if _count(keys, f"priorityweight{kind}")]:
        notes.append(Diagnostic("clusters.priority_not_modelled", WARNING, kinds=unused))
    if "preempt/" in keys.get("preempttype", "").replace("preempt/none", ""):
        notes.append(Diagnostic("clusters.preemption_not_modelled", WARNING))

    settings = _settings(keys) if keys else {}
    if settings.get("priority_weight_fairshare"):
        accounts = [row for row in associations if not row.get("user")]
        settings["shares"] = _counts_by(accounts, "account", "share")
    if settings.get("priority_weight_qos"):
        settings["qos_priorities"] = _counts_by(qos_rows, "name", "priority")
    try:
        SlurmSettings(**settings)
    except ValidationError as error:
        raise InputError("{}: {} is wrong. {}.".format(config, *first_error(error))) from None
    distinct = {repr(limit): limit for limit in limits}
    return tuple(distinct.values()), settings, notes


def _read(path: Path) -> tuple[str, str]:
    """A file's name as messages show it, and its text."""
    with open_text(path) as stream:
        return shown(path), stream.read()


def _count(row: _Row, field: str) -> int | None:
    """A field as a whole number, or None if it is absent or is anything else."""
    text = row.get(field, "")
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 12 else None


def _counts_by(rows: Sequence[_Row], name: str, field: str) -> dict[str, int]:
    return {row[name]: count for row in rows if (count := _count(row, field)) is not None}


def _limits(row: _Row, scope: _Scope, **fields: str) -> Iterator[Limit]:
    """A row's limits, one for each type of GPU. `fields` gives sacctmgr's field for each bound."""
    bounds_by_type: dict[str, dict[str, Any]] = defaultdict(dict)
    for bound, field in fields.items():
        if bound != "max_jobs":
            for gpu_type, gpus in tres.stated_counts(row.get(field, "")).items():
                bounds_by_type[gpu_type][bound] = gpus
        elif (jobs := _count(row, field)) is not None:
            bounds_by_type[""][bound] = jobs
    for gpu_type, bounds in bounds_by_type.items():
        yield Limit(scope | {"gpu_type": (gpu_type,)} if gpu_type else scope, **bounds)


def _association_limits(rows: Sequence[_Row]) -> Iterator[Limit]:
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
        yield from _limits(row, group_scope, max_gpus="grptres", max_jobs="grpjobs")
        # An account's MaxJobs is each user's, and sacctmgr repeats it in their rows.
        if "user" in scope or row.get("account") not in accounts_with_users:
            each_user = {"user": (ANY,), **scope}
            yield from _limits(row, each_user, max_jobs="maxjobs", max_gpus_per_job="maxtres")


def _qos_limits(row: _Row) -> Iterator[Limit]:
    """The limits in a row of `sacctmgr show qos`: on all its jobs, each user and each account."""
    qos: _Scope = {"qos": (row["name"],)}
    yield from _limits(row, qos, max_gpus="grptres", max_jobs="grpjobs", max_gpus_per_job="maxtres")
    for who in ("user", "account"):
        fields = {"max_gpus": f"maxtresper{who}", "max_jobs": f"maxjobsper{who}"}
        yield from _limits(row, qos | {who: (ANY,)}, **fields)


def _settings(keys: dict[str, str]) -> dict[str, Any]:
    """The fields of `SlurmSettings` that the keys of `scontrol show config` give."""
    if "basic" in keys.get("prioritytype", ""):  # first come, first served
        keys = {key: value for key, value in keys.items() if not key.startswith("priority")}
    settings: dict[str, Any] = {}
    if "builtin" in keys.get("schedulertype", "") or keys.get("bf_interval") == "-1":
        settings["backfill"] = False
    delay_s = _count(keys, "batch_sched_delay")
    settings["batch_sched_delay_s"] = _USUAL_BATCH_SCHED_DELAY_S if delay_s is None else delay_s
    if keys.get("priorityfavorsmall", "").lower() in ("yes", "true", "1"):
        settings["priority_favor_small"] = True
    settings |= {field: _count(keys, key) for key, field in _COUNTS.items()}
    settings |= {field: site.parse_time_s(keys.get(key, "")) for key, field in _TIMES.items()}
    return {field: value for field, value in settings.items() if value is not None}
