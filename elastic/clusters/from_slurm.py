"""Pools, limits and the scheduler's settings, from Slurm's own output."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from elastic.clusters.spec import ANY, Limit, Pool
from elastic.common.diagnostics import WARNING, Diagnostic
from elastic.common.errors import InputError
from elastic.common.files import open_text, shown
from elastic.common.records import first_error
from elastic.sites.slurm import site, tres
from elastic.sites.slurm.settings import SlurmSettings

_Row = dict[str, str]
_On = dict[str, tuple[str, ...]]
_USUAL_PASS_DELAY_S = 3
_WEIGHTS = {"age": "age", "fairshare": "fairshare", "jobsize": "job_size", "qos": "qos"}
_TIMES = {
    "bf_window": "bf_window_s",
    "prioritymaxage": "priority_max_age_s",
    "prioritydecayhalflife": "priority_decay_half_life_s",
    "prioritycalcperiod": "priority_calc_period_s",
}


class Site(NamedTuple):
    limits: tuple[Limit, ...]
    settings: dict[str, Any]
    notes: list[Diagnostic]


def pools_in(sinfo: Path) -> tuple[Pool, ...]:
    """Nodes are in one pool if they have the same GPUs and serve the same partitions."""
    partitions = defaultdict(set)
    for node in site.gpu_nodes(*_read(sinfo)):
        partitions[node.name, node.gpu_type, node.gpus].add(node.partition)
    counts = Counter(
        (kind, gpus, tuple(sorted(own))) for (_, kind, gpus), own in partitions.items()
    )
    if not counts:
        raise InputError(f"{shown(sinfo)}: no node has a GPU. Save `{site.SINFO}`.")
    pools, names = [], Counter[str]()
    for (kind, gpus, own), nodes in counts.items():
        is_sole = sum(other == own for *_, other in counts) == 1
        names[name := own[0] if len(own) == 1 and is_sole else kind or "+".join(own)] += 1
        name += f"-{names[name]}" * (names[name] > 1)
        pools.append(Pool(name, nodes * gpus, gpus, kind, own))
    return tuple(pools)


def read_site(sacctmgr: Sequence[Path], config: Path | None) -> Site:
    rows = [row for path in sacctmgr for row in site.manager_rows(*_read(path))]
    qos, associations = (
        [row for row in rows if ("name" in row) == is_qos] for is_qos in (True, False)
    )
    by_qos = [one for row in qos for one in _of_qos(row)]
    if any(one.max_gpus_per_job for one in by_qos):  # which Slurm takes in place of these
        associations = [row | {"maxtres": ""} for row in associations]
    limits = [*_of_associations(associations), *by_qos]
    keys, notes = site.config_in(*_read(config)) if config else {}, []
    enforced = keys.get("accountingstorageenforce", "limits").lower()
    if limits and not any(word in enforced for word in ("limits", "safe", "all")):
        limits = []
        notes.append(Diagnostic("clusters.limits_not_enforced", WARNING))
    settings = dict(_settings(keys))
    accounts = [row for row in associations if not row.get("user")]
    for weight, key, table, name, field in (
        ("priority_weight_fairshare", "shares", accounts, "account", "share"),
        ("priority_weight_qos", "qos_priorities", qos, "name", "priority"),
    ):
        if settings.get(weight):
            settings[key] = {r[name]: n for r in table if (n := _count(r, field)) is not None}
    if unused := [k for k in ("partition", "assoc") if _count(keys, f"priorityweight{k}")]:
        notes.append(Diagnostic("clusters.priority_not_modelled", WARNING, kinds=unused))
    if "preempt/" in keys.get("preempttype", "").replace("preempt/none", ""):
        notes.append(Diagnostic("clusters.preemption_not_modelled", WARNING))
    try:
        SlurmSettings(**settings)
    except ValidationError as error:
        raise InputError("{}: {} is wrong. {}.".format(config, *first_error(error))) from None
    return Site(tuple({repr(one): one for one in limits}.values()), settings, notes)


def _read(path: Path) -> tuple[str, str]:
    with open_text(path) as stream:
        return shown(path), stream.read()


def _count(row: _Row, field: str) -> int | None:
    text = row.get(field, "")
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 12 else None


def _limits(row: _Row, on: _On, **fields: str) -> Iterator[Limit]:
    """`fields` has sacctmgr's field for each of a limit's bounds."""
    by_type: dict[str, Limit] = {}
    for bound, field in fields.items():
        counts = tres.gpus_by_type(row.get(field, ""), with_total=True)
        if bound == "max_jobs":
            counts = {} if (jobs := _count(row, field)) is None else {"": jobs}
        for kind, most in counts.items():
            limit = by_type.get(kind) or Limit(on | ({"gpu_type": (kind,)} if kind else {}))
            bounds: dict[str, Any] = {bound: most}
            by_type[kind] = replace(limit, **bounds)
    yield from by_type.values()


def _of_associations(rows: Sequence[_Row]) -> Iterator[Limit]:
    children = defaultdict(list)
    for row in rows:
        if not row.get("user") and (name := row.get("account", "")) != "root":
            children[row.get("parentname") or "root"].append(name)
    with_users = {row.get("account") for row in rows if row.get("user")}
    for row in rows:
        on: _On = {key: (row[key],) for key in ("account", "user", "partition") if row.get(key)}
        if not on:
            continue
        family = list(on.get("account", ()))
        for account in family if "user" not in on else ():
            family += [child for child in children[account] if child not in family]
        whole = on | ({"account": tuple(family)} if family else {})
        yield from _limits(row, whole, max_gpus="grptres", max_jobs="grpjobs")
        # An account's MaxJobs is each user's, and sacctmgr repeats it in their rows.
        if "user" in on or row.get("account") not in with_users:
            each = {"user": (ANY,), **on}
            yield from _limits(row, each, max_jobs="maxjobs", max_gpus_per_job="maxtres")


def _of_qos(row: _Row) -> Iterator[Limit]:
    on: _On = {"qos": (row["name"],)}
    yield from _limits(row, on, max_gpus="grptres", max_jobs="grpjobs", max_gpus_per_job="maxtres")
    for who in ("user", "account"):
        fields = {"max_gpus": f"maxtresper{who}", "max_jobs": f"maxjobsper{who}"}
        yield from _limits(row, on | {who: (ANY,)}, **fields)


def _settings(keys: dict[str, str]) -> Iterator[tuple[str, Any]]:
    if "builtin" in keys.get("schedulertype", "") or keys.get("bf_interval") == "-1":
        yield "backfill", False
    counts = {"bf_interval": "bf_interval_s", "bf_max_job_test": "bf_max_job_test"}
    if keys:
        delay_s = _count(keys, "batch_sched_delay")
        yield "batch_sched_delay_s", _USUAL_PASS_DELAY_S if delay_s is None else delay_s
    times = {"bf_window": "bf_window_s"}
    if "basic" not in keys.get("prioritytype", ""):
        counts |= {
            f"priorityweight{own}": f"priority_weight_{ours}" for own, ours in _WEIGHTS.items()
        }
        times = _TIMES
        if keys.get("priorityfavorsmall", "").lower() in ("yes", "true", "1"):
            yield "priority_favor_small", True
    yield from ((ours, n) for own, ours in counts.items() if (n := _count(keys, own)) is not None)
    for own, ours in times.items():
        if (time_s := site.seconds_in(keys.get(own, ""))) is not None:
            yield ours, time_s
