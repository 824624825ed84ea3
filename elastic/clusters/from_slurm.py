"""A cluster's nodes and rules, from the output of sinfo, sacctmgr and scontrol."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC
from pathlib import Path
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from pydantic import ValidationError

from elastic.clusters.limits import ANY, Limit
from elastic.clusters.slurm_limits import association_limits, qos_limits
from elastic.clusters.spec import USUAL_TIER, Outage, Partition, Pool, PreemptMode, Qos, Reservation
from elastic.common.diagnostics import WARNING, Diagnostic
from elastic.common.errors import InputError, suggest
from elastic.common.files import open_text, shown
from elastic.common.records import first_error
from elastic.sites.slurm import site
from elastic.sites.slurm.hostlist import expand_hostlist
from elastic.sites.slurm.sacctmgr import sacctmgr_rows
from elastic.sites.slurm.settings import SlurmSettings
from elastic.sites.slurm.site import Row, count_in
from elastic.sites.slurm.unmodelled import unmodelled_settings

_USUAL_BATCH_SCHED_DELAY_S, _USUAL_REQUEUE_DELAY_S = 3, 121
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
_CLOSED_STATES = ("down", "drain", "drng", "fail")


class Nodes(NamedTuple):
    """A cluster's pools, and the numbers that they give to each named node."""

    pools: tuple[Pool, ...]
    numbers: dict[str, list[int]]
    """A node with two types of GPU is in two pools."""

    def numbers_in(self, hostlist: str) -> tuple[int, ...]:
        """The numbers of those nodes of a hostlist that have GPUs, in order."""
        names = self.numbers if hostlist.upper() == "ALL" else expand_hostlist(hostlist)
        return tuple(sorted({at for name in names for at in self.numbers.get(name, ())}))


def read_nodes(sinfo: Path) -> Nodes:
    """The pools in sinfo's output. A pool's nodes have the same GPUs, CPUs and partitions."""
    partitions_by_node = defaultdict(set)
    for node in site.gpu_nodes(*_read(sinfo)):
        partitions_by_node[node._replace(partition="")].add(node.partition or ANY)
    alike: dict[tuple[Any, ...], list[site.GpuNode]] = defaultdict(list)
    for node, own in partitions_by_node.items():
        # Nodes of one make report memories that differ a little.
        memory_class = node.memory_gb and round(2 * math.log2(node.memory_gb))
        alike[tuple(sorted(own)), node.gpu_type, node.gpus, node.cpus, memory_class].append(node)
    if not alike:
        raise InputError(f"{shown(sinfo)}: no node has a GPU. Save `{site.SINFO}`.")

    pools, numbers, uses = list[Pool](), defaultdict(list), Counter[str]()
    for (partitions, gpu_type, gpus, cpus, _), nodes in alike.items():
        name = gpu_type or "+".join(partitions).replace(ANY, "all")
        is_whole_partition = sum(other == partitions for other, *_ in alike) == 1
        if len(partitions) == 1 and partitions != (ANY,) and is_whole_partition:
            name = partitions[0]
        uses[name] += 1
        if uses[name] > 1:
            name += f"-{uses[name]}"
        for number, node in enumerate(nodes, sum(pool.nodes for pool in pools)):
            numbers[node.name].append(number)
        host: dict[str, Any] = {
            "cpus_per_node": cpus,
            "memory_gb_per_node": max(node.memory_gb or 0 for node in nodes) or None,
            "shards_per_gpu": nodes[0].shards // gpus or None,
        }
        pools.append(Pool(name, len(nodes) * gpus, gpus, gpu_type, partitions, **host))
    return Nodes(tuple(pools), dict(numbers))


class Site:
    """What sacctmgr and scontrol say of one cluster's rules.

    Args:
        sacctmgr: Files of its associations, QOSs, events and reservations.
        configs: Files of scontrol's configuration, partitions and reservations; or slurm.conf.
        name: The cluster's name, where sacctmgr's rows are of several. By default, ClusterName.
    """

    def __init__(self, sacctmgr: Sequence[Path], configs: Sequence[Path], name: str | None) -> None:
        self._configs, self._config, records = configs, Row(), list[Row]()
        for keys, own_records in (site.parse_config(*_read(path)) for path in configs):
            self._config, records = self._config | keys, records + own_records
        self._partitions = [
            one for one in records if "partitionname" in one and "reservationname" not in one
        ]

        rows = [row for path in sacctmgr for row in sacctmgr_rows(*_read(path))]
        self.name, rows = _of_one_cluster(rows, name or self._config.get("clustername", ""))
        periods, rules = [r for r in rows if "start" in r], [r for r in rows if "start" not in r]
        self._events = [row for row in periods if "name" not in row]
        self._reservations = [row for row in periods if "name" in row]
        reservations = [one for one in records if "reservationname" in one]
        self._reservations += [_as_sacctmgr_row(r) for r in reservations if "coreids" not in r]
        self._reserves_cores = any("coreids" in one for one in reservations)
        self._qos = [row for row in rules if "name" in row]
        self._associations = [row for row in rules if "name" not in row]

    @property
    def has_limits(self) -> bool:
        """Whether sacctmgr has said what the limits are, even if there are none."""
        return bool(self._qos or self._associations)

    @property
    def has_preemption(self) -> bool:
        """Whether the files say who preempts whom, even if nobody does."""
        kind = self._config.get("preempttype")
        if kind == "preempt/qos":
            return any("preempt" in row for row in self._qos)
        return bool(self._partitions) if kind == "preempt/partition_prio" else kind is not None

    @property
    def has_reservations(self) -> bool:
        """Whether any reservation is given with its nodes."""
        return any(row.get("nodes") for row in self._reservations)

    @property
    def ignores_memory(self) -> bool:
        """Whether Slurm schedules on cores, CPUs or sockets alone."""
        consumed = self._config.get("selecttypeparameters", "").upper()
        return "MEMORY" not in consumed and bool(re.search("CR_(CORE|CPU|SOCKET)", consumed))

    def limits(self, notes: list[Diagnostic]) -> tuple[Limit, ...]:
        """The limits on GPUs and on running jobs. Warnings are added to `notes`."""
        limits = [*association_limits(self._associations), *qos_limits(self._qos, self._partitions)]
        enforced = self._config.get("accountingstorageenforce", "limits").lower()
        if limits and not any(word in enforced for word in ("limits", "safe", "all")):
            notes.append(Diagnostic("clusters.limits_not_enforced", WARNING))
            return ()
        return tuple({repr(limit): limit for limit in limits}.values())

    def partitions(self) -> tuple[Partition, ...]:
        """The partitions that rank above or below the others, with how each is preempted."""
        defaults = next(
            (p for p in self._partitions if p["partitionname"].upper() == "DEFAULT"), {}
        )
        rows = [defaults | row for row in self._partitions if row is not defaults]
        tiers = [USUAL_TIER if (n := count_in(row, "prioritytier")) is None else n for row in rows]
        if len(set(tiers)) < 2:
            return ()
        is_by_tier = self._config.get("preempttype") == "preempt/partition_prio"
        modes = [
            self._mode_of(row) if is_by_tier and tier < max(tiers) else None
            for row, tier in zip(rows, tiers, strict=True)
        ]
        found = map(Partition, (row["partitionname"] for row in rows), tiers, modes)
        return tuple(one for one in found if one != Partition(one.name))

    def qos(self) -> tuple[Qos, ...]:
        """The QOSs that preempt others, or are preempted."""
        if self._config.get("preempttype", "preempt/qos") != "preempt/qos":
            return ()
        modes = {row["name"]: self._mode_of(row) for row in self._qos}
        victims = {
            row["name"]: tuple(
                name for name in row.get("preempt", "").split(",") if modes.get(name)
            )
            for row in self._qos
        }
        preempted = {name for names in victims.values() for name in names}
        return tuple(
            Qos(name, own, (name in preempted and modes[name]) or "cancel")
            for name, own in victims.items()
            if own or name in preempted
        )

    def settings(self) -> dict[str, Any]:
        """The parameters of the `slurm` policy."""
        settings = _settings(self._config) if self._config else {}
        if settings.get("priority_weight_fairshare"):
            settings |= _fair_tree(self._associations)
        if settings.get("priority_weight_qos"):
            priorities = {row["name"]: count_in(row, "priority") for row in self._qos}
            settings["qos_priorities"] = {
                name: n for name, n in priorities.items() if n is not None
            }
        modes = [one.preempt for one in self.partitions()] + [one.preempt for one in self.qos()]
        if settings and "requeue" in modes:
            settings["requeue_delay_s"] = _USUAL_REQUEUE_DELAY_S
        try:
            SlurmSettings(**settings)
        except ValidationError as error:
            field, problem = first_error(error)
            raise InputError(f"{self._configs[0]}: {field} is wrong. {problem}.") from None
        return settings

    def unmodelled(self) -> Iterator[Diagnostic]:
        """A warning that names each setting which was read, and which no replay follows."""
        rows = self._qos + self._associations
        names = unmodelled_settings(self._config, self._partitions, rows)
        if self._reserves_cores:
            names.append("reservations of cores")
        if names:
            yield Diagnostic("clusters.unmodelled", WARNING, names=names)

    def periods(
        self, nodes: Nodes, timezone: str | None, last_s: float, notes: list[Diagnostic]
    ) -> tuple[tuple[Reservation, ...], tuple[Outage, ...]]:
        """The reservations and the drains of GPU nodes. One with no end lasts until `last_s`."""
        zone = ZoneInfo(timezone) if timezone else UTC

        def period(row: Row) -> Outage | None:
            start_s = site.parse_moment_s(row.get("start", ""), zone)
            end_s = site.parse_moment_s(row.get("end", ""), zone) or last_s
            numbers = nodes.numbers_in(row.get("nodes", ""))
            if numbers and start_s and start_s < end_s:
                return Outage(start_s, end_s, numbers, is_dated=True)
            return None

        if not nodes.numbers and (self._events or self._reservations):
            notes.append(Diagnostic("clusters.unnamed_nodes", WARNING))
        elif self._reservations and not self.has_reservations:
            notes.append(Diagnostic("clusters.reservations_without_nodes", WARNING))
        named = ((row["name"], period(row)) for row in self._reservations)
        reservations = [Reservation(**vars(one), name=name) for name, one in named if one]
        closed = [
            r
            for r in self._events
            if any(s in r.get("state", "down").lower() for s in _CLOSED_STATES)
        ]
        return tuple(dict.fromkeys(reservations)), tuple(filter(None, map(period, closed)))

    def _mode_of(self, row: Row) -> PreemptMode | None:
        """How a partition's or a QOS's jobs are preempted: by its own mode, or the cluster's."""
        mode = row.get("preemptmode", "cluster").lower()
        if mode in ("cluster", ""):
            mode = self._config.get("preemptmode", "cancel").lower()
        return "requeue" if "requeue" in mode else "cancel" if "cancel" in mode else None


def _read(path: Path) -> tuple[str, str]:
    """A file's name as messages show it, and its text."""
    with open_text(path) as stream:
        return shown(path), stream.read()


def _of_one_cluster(rows: list[Row], name: str) -> tuple[str, list[Row]]:
    """The cluster's name, and its rows. sacctmgr lists every cluster of its database."""
    names = {row["cluster"].lower() for row in rows if row.get("cluster")}
    if name and names and name.lower() not in names:
        raise InputError(f"sacctmgr has no row of the cluster {name}. {suggest(name, names)}")
    if not name and len(names) > 1:
        raise InputError(
            f"sacctmgr's rows are of several clusters: {', '.join(sorted(names))}. Choose one with "
            "--cluster-name, or give its --config."
        )
    name = name or next(iter(names), "")
    return name, [row for row in rows if row.get("cluster", "").lower() in ("", name.lower())]


def _as_sacctmgr_row(record: Row) -> Row:
    """A reservation of scontrol's, under the keys that sacctmgr's have."""
    keys = {"name": "reservationname", "start": "starttime", "end": "endtime", "nodes": "nodes"}
    return {ours: record.get(theirs, "") for ours, theirs in keys.items()}


def _fair_tree(associations: Sequence[Row]) -> dict[str, Any]:
    """The shares of accounts and users, and each account's parent."""
    shares, parents = {}, {}
    for row in associations:
        account, user, share = row.get("account", ""), row.get("user"), count_in(row, "share")
        if share is not None and not (user and share == 1):
            shares[f"{account}/{user}" if user else account] = share
        if not user and row.get("parentname", "") not in ("", "root"):
            parents[account] = row["parentname"]
    # An account whose share is `parent` is no level of the tree: its children stand in its place.
    skipped = {
        r.get("account") for r in associations if not r.get("user") and r.get("share") == "parent"
    }
    for account in parents:
        for _ in skipped:
            if parents[account] in skipped:
                parents[account] = parents.get(parents[account], "root")
    return {"shares": shares} | ({"parents": parents} if parents else {})


def _settings(keys: dict[str, str]) -> dict[str, Any]:
    """The fields of `SlurmSettings` that the keys of `scontrol show config` give."""
    if "basic" in keys.get("prioritytype", ""):  # first come, first served
        keys = {key: value for key, value in keys.items() if not key.startswith("priority")}
    settings: dict[str, Any] = {}
    if "builtin" in keys.get("schedulertype", "") or keys.get("bf_interval") == "-1":
        settings["backfill"] = False
    delay_s = count_in(keys, "batch_sched_delay")
    settings["batch_sched_delay_s"] = _USUAL_BATCH_SCHED_DELAY_S if delay_s is None else delay_s
    if keys.get("priorityfavorsmall", "").lower() in ("yes", "true", "1"):
        settings["priority_favor_small"] = True
    settings |= {field: count_in(keys, key) for key, field in _COUNTS.items()}
    settings |= {field: site.parse_time_s(keys.get(key, "")) for key, field in _TIMES.items()}
    return {field: value for field, value in settings.items() if value is not None}
