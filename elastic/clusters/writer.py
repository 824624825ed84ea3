"""Writing a cluster file, with comments that say how far to trust each part."""

import textwrap
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, TextIO

import tomli_w

from elastic.clusters.spec import ClusterSpec, Limit, Outage, Pool

_HEADER = (
    "A cluster, for the --cluster of elastic audit, replay and compare. Correct what you know."
)
_INFERRED = {
    "pools": "Inferred from the most GPUs that the log shows in use. The real pool may be larger.",
    "limits": "Inferred: these jobs never held more, and waited at that level beside idle GPUs.",
    "outages": "Inferred: nothing ran, although jobs waited.",
}


def write_cluster(spec: ClusterSpec, stream: TextIO) -> None:
    blocks = [_comment(text) for text in (_HEADER, *spec.notes)]
    for kind, tables in _tables_of(spec).items():
        for table in tables:
            why = _comment(_INFERRED[kind]) if table.get("inferred") else ""
            blocks.append(f"{why}[[{kind}]]\n{''.join(_lines(table))}")
    if spec.slurm:
        blocks.append(
            _comment("For the policy slurm.") + tomli_w.dumps({"slurm": dict(spec.slurm)})
        )
    stream.write("\n".join(blocks))


def summary_of(spec: ClusterSpec) -> dict[str, Any]:
    """The file's content, as JSON can hold it."""
    tables = {
        kind: [
            {k: v.isoformat() if isinstance(v, datetime) else v for k, v in t.items()} for t in own
        ]
        for kind, own in _tables_of(spec).items()
    }
    return tables | {"slurm": dict(spec.slurm)}


def _tables_of(spec: ClusterSpec) -> dict[str, list[dict[str, Any]]]:
    """The file's pools, limits and outages, less the keys that say nothing."""
    everything = len(spec.node_sizes())
    kinds = {
        "pools": list(map(_pool, spec.pools)),
        "limits": list(map(_limit, spec.limits)),
        "outages": [_outage(one, everything) for one in spec.outages],
    }
    return {
        kind: [{k: v for k, v in table.items() if v is not None} for table in tables]
        for kind, tables in kinds.items()
    }


def _pool(pool: Pool) -> dict[str, Any]:
    return {
        "name": pool.name,
        "gpu_type": pool.gpu_type or None,
        "nodes": pool.nodes,
        "gpus_per_node": pool.gpus_per_node,
        "gpus": pool.gpus if pool.gpus % pool.gpus_per_node else None,
        "partitions": None if pool.partitions == (pool.name,) else list(pool.partitions),
        "speed": None if pool.speed == 1 else pool.speed,
        "price": pool.price,
        "overflow": list(pool.overflow) or None,
        "inferred": pool.is_inferred or None,
    }


def _limit(limit: Limit) -> dict[str, Any]:
    return {label: list(names) if names[1:] else names[0] for label, names in limit.on.items()} | {
        "max_gpus": limit.max_gpus,
        "max_jobs": limit.max_jobs,
        "max_gpus_per_job": limit.max_gpus_per_job,
        "inferred": limit.is_inferred or None,
    }


def _outage(outage: Outage, all_nodes: int) -> dict[str, Any]:
    start, end = (
        datetime.fromtimestamp(time_s, UTC) if outage.is_dated else time_s
        for time_s in (outage.start_s, outage.end_s)
    )
    nodes = None if len(outage.nodes) == all_nodes else list(outage.nodes)
    return {"start": start, "end": end, "nodes": nodes, "inferred": outage.is_inferred or None}


def _lines(table: dict[str, Any]) -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, list):  # on one line
            items = (tomli_w.dumps({"x": item}).removeprefix("x = ").strip() for item in value)
            yield f"{key} = [{', '.join(items)}]\n"
        else:
            yield tomli_w.dumps({key: value})


def _comment(text: str) -> str:
    printable = "".join(char if char.isprintable() else " " for char in text)
    return "".join(f"# {line}\n" for line in textwrap.wrap(printable, 96))
