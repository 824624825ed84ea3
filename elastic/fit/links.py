"""The links that a profile assumes where no run was measured: from `--network`, or by default."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from elastic.common.diagnostics import ASSUMPTION, WARNING, Diagnosed, Diagnostic
from elastic.common.errors import InputError, suggest
from elastic.common.files import StrPath, open_text
from elastic.fit.all_reduce import AllReduceCurve, curves_of, link_from
from elastic.fit.nccl import parse_nccl_log
from elastic.fit.nccl.json_report import is_json_report
from elastic.profiles.collectives import CollectiveKind, TimedKind
from elastic.profiles.link import Link
from elastic.profiles.measurements import Coverage, Measurements
from elastic.profiles.predictors import Transfer

INSIDE, ACROSS = "on several devices of one node", "across nodes"
"""The two places where a link is used. They key dictionaries of links, and stand in messages."""

STAND_INS: dict[TimedKind, tuple[TimedKind, ...]] = {
    "all_reduce": ("all_reduce", "all_gather", "reduce_scatter"),
    "all_gather": ("all_gather", "reduce_scatter", "all_reduce"),
    "reduce_scatter": ("reduce_scatter", "all_gather", "all_reduce"),
}
"""For each collective, the kinds of timing that may price it, the best first."""
_ALL_REDUCE_ONLY: tuple[TimedKind, ...] = ("all_reduce",)

_NOMINAL_SHARE = 0.8
_XXRJUN = "nccl-tests logs in github.com/xxrjun/nccl-tests-cluster"
_DEFAULT_GB_PER_S = 10.0  # a cautious guess at an ordinary server
_DEFAULT_ERROR_FACTOR = 5
_UNKNOWN_GRADIENT_SHARE = 0.1
_SATURATING_BYTES = 2**25  # nccl-tests' own default size


def _link(
    source: str, latency_s: float, busbw_gb_per_s: dict[float, float], error_factor: float = 2
) -> Link:
    """A link with these bandwidths by GPUs a node. A log's are those of `link_from` at 256 MiB."""
    return Link(
        source=source,
        latency_s=latency_s,
        gpus_per_node=tuple(busbw_gb_per_s),
        busbw_gb_per_s=tuple(busbw_gb_per_s.values()),
        doubt=error_factor,
    )


def _nominal(what: str, line_gb_per_s: float, latency_s: float) -> Link:
    """A link that is known only by its line rate."""
    usable = _NOMINAL_SHARE * line_gb_per_s
    source = f"{what}, at an assumed {_NOMINAL_SHARE:.0%} of its line rate ({usable:g} GB/s)"
    return _link(source, latency_s, {1: usable, 8: usable}, error_factor=3)


_INSIDE_PRESETS = {
    "pcie3": _nominal("PCIe 3.0 x16", 15.75, 2e-5),
    "pcie4": _nominal("PCIe 4.0 x16", 31.5, 2e-5),
    "nvlink-a100": _link(
        "a node of 8 A100s, from an nccl-tests log in github.com/microsoft/superbenchmark",
        1.2e-5,
        {8: 226},
    ),
    "nvlink-h100": _link(f"a node of H100s, from {_XXRJUN}", 9.4e-6, {4: 347, 8: 446}),
}
_ACROSS_PRESETS = {
    "ethernet-10g": _nominal("10 Gb/s Ethernet", 1.25, 1e-4),
    "ethernet-25g": _nominal("25 Gb/s Ethernet", 3.125, 1e-4),
    "ethernet-100g": _nominal("100 Gb/s Ethernet", 12.5, 1e-4),
    "infiniband-200g": _nominal("one 200 Gb/s InfiniBand card a node", 25, 3e-5),
    "infiniband-400g": _nominal("one 400 Gb/s InfiniBand card a node", 50, 3e-5),
    "efa-t4": _link(
        "EFA between two T4 hosts, from an nccl-tests log in github.com/aws-samples/aws-do-eks",
        6.6e-5,
        {1: 3.16},
    ),
    "cluster-h100": _link(
        f"ten nodes of H100s, from {_XXRJUN}", 2.9e-5, {1: 48.5, 2: 99.1, 4: 172, 8: 310}
    ),
}
PRESETS = _INSIDE_PRESETS | _ACROSS_PRESETS


def _ring(preset: str, latency_s: float, busbw_gb_per_s: dict[float, float]) -> Link:
    """A preset's link as the all-gathers in its source's logs found it, at 1 GiB."""
    link = _link(PRESETS[preset].source, latency_s, busbw_gb_per_s)
    return link.model_copy(update={"is_ring": True})


_GATHER_PRESETS = {
    "nvlink-a100": _ring("nvlink-a100", 5e-6, {8: 215}),
    "nvlink-h100": _ring("nvlink-h100", 6e-6, {4: 328, 8: 351}),
    "cluster-h100": _ring("cluster-h100", 4.3e-6, {1: 47.0, 2: 97.9, 4: 199, 8: 290}),
}

_DEFAULT_BUSBW: dict[float, float] = {1: _DEFAULT_GB_PER_S, 8: _DEFAULT_GB_PER_S}
DEFAULT_INSIDE = _link("a PCIe-class link of 10 GB/s", 2e-5, _DEFAULT_BUSBW, _DEFAULT_ERROR_FACTOR)
_DEFAULT_ACROSS = PRESETS["ethernet-25g"].model_copy(update={"doubt": _DEFAULT_ERROR_FACTOR})


def preset_link(name: str, kind: CollectiveKind) -> Link:
    """A preset's link for one kind of collective."""
    return PRESETS[name] if kind == "all_reduce" else _GATHER_PRESETS.get(name, PRESETS[name])


@dataclass(frozen=True)
class AssumedNetwork(Diagnosed):
    """What stands in for the runs on several GPUs that were not measured."""

    gradient_bytes: float
    links: dict[str, Link]
    """A link for `INSIDE` and for `ACROSS`, unless runs were measured there."""
    transfer: Transfer | None = None


def assume_network(
    measurements: Measurements,
    coverage: Coverage,
    networks: Sequence[StrPath],
    traffic_bytes: float | None,
    step_s: float,
    *,
    is_sharded: bool,
) -> AssumedNetwork:
    """Choose each link: from `networks`, else the measurements' own all-reduces, else a default.

    `step_s` is one GPU's step at a middling batch, from which unknown `traffic_bytes` are guessed.
    """
    kinds = STAND_INS["all_gather"] if is_sharded else _ALL_REDUCE_ONLY
    given, log_notes = read_networks(networks, traffic_bytes, "--network", kinds)
    size_bytes = traffic_bytes or guess_gradient_bytes(step_s)
    candidates = with_default_links(timed_links(measurements, size_bytes, kinds) | given)
    is_emulated = any(point.basis == "emulated" for point in measurements.points)

    links, notes, size = {}, [], size_in_words(size_bytes)
    for where in (INSIDE, ACROSS):
        if not was_measured(coverage, where):
            links[where] = candidates[where]
            figures = {"where": where, "size": size, "link": links[where].source}
            notes.append(Diagnostic("fit.assumed_link", ASSUMPTION, **figures))
        elif where in given and not is_emulated:
            notes.append(unused_option("--network", where))
    if links and not traffic_bytes:
        notes.append(Diagnostic("fit.unknown_size", ASSUMPTION))
    return AssumedNetwork(size_bytes, links, diagnostics=notes + log_notes)


def timed_links(
    measurements: Measurements, size_bytes: float, kinds: Sequence[TimedKind]
) -> dict[str, Link]:
    """The links that the profiler timed, by the first of these kinds of collective that it did."""
    return _links_from(_timed_curves(measurements, "these measurements", kinds), size_bytes)


def _timed_curves(
    measurements: Measurements, source: str, kinds: Sequence[TimedKind]
) -> list[AllReduceCurve]:
    by_kind = (curves_of(measurements.timed_collectives[kind], source, kind) for kind in kinds)
    return next(filter(None, by_kind), [])


def unused_option(option: str, where: str) -> Diagnostic:
    """A note that an option does not apply to some runs, since those were measured."""
    return Diagnostic("fit.option_unused", ASSUMPTION, where=where, option=option)


def guess_gradient_bytes(step_s: float) -> float:
    """A size in proportion to the step, so that communication is neither free nor absurd."""
    return _UNKNOWN_GRADIENT_SHARE * step_s * _DEFAULT_GB_PER_S * 1e9


def was_measured(coverage: Coverage, where: str) -> bool:
    """Whether any run had several replicas `INSIDE` a single node, or `ACROSS` nodes."""
    gpus = coverage.max_gpus_across_nodes if where == ACROSS else coverage.max_gpus_on_one_node
    return gpus > coverage.replica_gpus


def with_default_links(links: dict[str, Link]) -> dict[str, Link]:
    """Fill in the missing links. A node's own is taken to be no slower than that across nodes."""
    inside = DEFAULT_INSIDE
    if across := links.get(ACROSS):
        fastest = max(across.by_nodes or [across], key=lambda table: max(table.busbw_gb_per_s))
        if max(fastest.busbw_gb_per_s) > _DEFAULT_GB_PER_S:
            busbw = dict(zip(fastest.gpus_per_node, fastest.busbw_gb_per_s, strict=True))
            source = f"a link as fast as {across.source}"
            inside = _link(source, across.latency_s, busbw, _DEFAULT_ERROR_FACTOR)
            inside = inside.model_copy(update={"is_ring": across.is_ring})
    return {INSIDE: inside, ACROSS: _DEFAULT_ACROSS} | links


def read_networks(
    networks: Sequence[StrPath],
    size_bytes: float | None,
    option: str,
    kinds: Sequence[TimedKind] = _ALL_REDUCE_ONLY,
) -> tuple[dict[str, Link], list[Diagnostic]]:
    """The links that an option's logs, measurement files and presets give, and their doubts.

    From each file, the first of these `kinds` of collective that it times is taken.
    """
    curves, presets, notes = list[AllReduceCurve](), dict[str, Link](), list[Diagnostic]()
    for network in dict.fromkeys(networks):
        path, name = Path(network), str(network).lower()
        if path.exists():
            curves += _read_curves(path, size_bytes or 0, kinds, notes)
        elif name in PRESETS:
            link = preset_link(name, kinds[0])
            where = INSIDE if name in _INSIDE_PRESETS else ACROSS
            if presets.setdefault(where, link) is not link:
                raise InputError(f"{option} names two presets for runs {where}. Drop one.")
        else:
            known = suggest(name, PRESETS)
            raise InputError(f"{option} {network} is neither a file nor a preset. {known}")
    if networks and not size_bytes:
        raise InputError(
            f"{option} needs the gradients' size, which these measurements do not hold. "
            "Give the model's parameter count with --parameters."
        )
    timed = _links_from(curves, size_bytes or 0)
    if both := set(timed) & set(presets):
        raise InputError(f"{option} gives both a preset and a log for runs {both.pop()}. Drop one.")
    return timed | presets, notes


def _read_curves(
    path: Path, size_bytes: float, kinds: Sequence[TimedKind], notes: list[Diagnostic]
) -> list[AllReduceCurve]:
    """The timings in an nccl-tests log or a measurement file. Doubts are added to `notes`."""
    with open_text(path) as stream:
        text = stream.read()
    if path.suffix.lower() == ".json" and not ("nThread" in text or is_json_report(text)):
        measurements = Measurements.load(path)
        on_cpu = measurements.setup and measurements.setup.hardware.device == "cpu"
        source = f"{path.name} (CPU workers)" if on_cpu else path.name
        if curves := _timed_curves(measurements, source, kinds):
            return curves
        raise InputError(f"{path}: it holds no all-reduce timings. Profile on two or more GPUs.")
    log = parse_nccl_log(path, text, kinds)
    curves = curves_of(log.timings, path.name, log.kind)
    notes += log.diagnostics
    largest_bytes = min(curve.sizes_bytes[-1] for curve in curves)
    if largest_bytes < min(size_bytes / 4, _SATURATING_BYTES):
        sizes = {"largest_bytes": largest_bytes, "gradient_mb": size_bytes / 1e6}
        notes.append(Diagnostic("fit.small_messages", WARNING, log=path.name, **sizes))
    return curves


def _links_from(curves: list[AllReduceCurve], size_bytes: float) -> dict[str, Link]:
    groups = {
        INSIDE: [curve for curve in curves if curve.nodes == 1],
        ACROSS: [curve for curve in curves if curve.nodes > 1],
    }
    return {where: link_from(group, size_bytes) for where, group in groups.items() if group}


def size_in_words(size_bytes: float) -> str:
    """The gradients' size as a profile's assumptions give it."""
    return f"{size_bytes / 1e6:,.1f} MB" if size_bytes >= 1e6 else f"{size_bytes:,.0f} bytes"
