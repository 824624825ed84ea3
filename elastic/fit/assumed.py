"""What a profile assumes about the communication that its rows never saw."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from elastic.common.diagnostics import ASSUMPTION, WARNING, Diagnosed, Diagnostic
from elastic.common.errors import InputError, suggest
from elastic.common.files import StrPath, open_text
from elastic.fit import presets
from elastic.fit.nccl import is_json_report
from elastic.fit.nccl_log import parse_nccl_log
from elastic.fit.network import AllReduceCurve, curves_of, link_from
from elastic.profiles.link import Link
from elastic.profiles.measurements import Measurements
from elastic.profiles.profile import Coverage

# Cautious guesses at an ordinary server.
_INSIDE_GB_PER_S = 10.0
DEFAULT_INSIDE = Link(
    source="a PCIe-class link of 10 GB/s",
    latency_s=2e-5,
    gpus_per_node=(1, 8),
    busbw_gb_per_s=(_INSIDE_GB_PER_S, _INSIDE_GB_PER_S),
    doubt=5,
)
DEFAULT_ACROSS = presets.ACROSS_NODES["ethernet-25g"].model_copy(update={"doubt": 5})
_UNKNOWN_GRADIENT_SHARE = 0.1
_SATURATING_BYTES = 2**25  # nccl-tests' own default size
INSIDE, ACROSS = "on several devices of one node", "across nodes"


@dataclass(frozen=True)
class Communication(Diagnosed):
    """The links that stand in for the runs that were not measured."""

    gradient_bytes: float
    inside_node: Link | None
    across_nodes: Link | None


@dataclass
class Networks:
    """All that `--network` gave."""

    curves: list[AllReduceCurve] = field(default_factory=list)
    presets: dict[str, Link] = field(default_factory=dict)
    diagnostics: list[Diagnostic] = field(default_factory=list)


def assume_communication(
    measurements: Measurements,
    coverage: Coverage,
    networks: Sequence[StrPath],
    gradient_bytes: float | None,
    compute_s: float,
) -> Communication:
    """`compute_s` is one GPU's step at a middling batch."""
    told = read_networks(networks, gradient_bytes or 0, "--network")
    size_known = gradient_bytes is not None
    if gradient_bytes is None:
        if networks:
            raise size_is_needed("--network")
        gradient_bytes = guessed_bytes(compute_s)

    own = curves_of(measurements.all_reduce, "these measurements")
    given = given_links(told, gradient_bytes, "--network")
    links = _links(own, gradient_bytes) | given
    links.setdefault(INSIDE, inside_given(links.get(ACROSS)))
    links.setdefault(ACROSS, DEFAULT_ACROSS)

    notes, size = [], size_in_words(gradient_bytes)
    for where, was_measured in measured_kinds(coverage).items():
        if not was_measured:
            link = links[where].source
            notes.append(
                Diagnostic("fit.assumed_link", ASSUMPTION, where=where, size=size, link=link)
            )
            continue
        del links[where]
        if where in given:
            notes.append(
                Diagnostic("fit.option_unused", ASSUMPTION, where=where, option="--network")
            )
    if links and not size_known:
        notes.append(Diagnostic("fit.unknown_size", ASSUMPTION))
    notes += told.diagnostics
    return Communication(gradient_bytes, links.get(INSIDE), links.get(ACROSS), diagnostics=notes)


def guessed_bytes(compute_s: float) -> float:
    """Tied to the step, so that communication is neither free nor absurd for any model."""
    return _UNKNOWN_GRADIENT_SHARE * compute_s * _INSIDE_GB_PER_S * 1e9


def measured_kinds(coverage: Coverage) -> dict[str, bool]:
    return {INSIDE: coverage.max_gpus_on_one_node > 1, ACROSS: coverage.max_nodes > 1}


def size_is_needed(option: str) -> InputError:
    return InputError(
        f"{option} needs the gradients' size, which these measurements do not hold. "
        "Give the model's parameter count with --parameters."
    )


def given_links(told: Networks, size_bytes: float, option: str) -> dict[str, Link]:
    timed = _links(told.curves, size_bytes)
    if both := set(timed) & set(told.presets):
        raise InputError(f"{option} gives both a preset and a log for runs {both.pop()}. Drop one.")
    return timed | told.presets


def read_networks(networks: Sequence[StrPath], size_bytes: float, option: str) -> Networks:
    told = Networks()
    for network in dict.fromkeys(networks):
        path, name = Path(network), str(network).lower()
        if path.exists():
            _add_file(told, path, size_bytes)
        elif link := presets.INSIDE_NODE.get(name) or presets.ACROSS_NODES.get(name):
            where = INSIDE if name in presets.INSIDE_NODE else ACROSS
            if told.presets.setdefault(where, link) is not link:
                raise InputError(f"{option} names two presets for runs {where}. Drop one.")
        else:
            known = suggest(name, presets.INSIDE_NODE | presets.ACROSS_NODES)
            raise InputError(f"{option} {network} is neither a file nor a preset. {known}")
    return told


def _add_file(told: Networks, path: Path, size_bytes: float) -> None:
    with open_text(path) as stream:
        text = stream.read()
    if path.suffix.lower() == ".json" and not ("nThread" in text or is_json_report(text)):
        told.curves += _measured_curves(path)
        return
    log = parse_nccl_log(path, text)
    curves = curves_of(log.timings, path.name)
    told.curves += curves
    told.diagnostics += log.diagnostics
    largest_bytes = min(curve.sizes_bytes[-1] for curve in curves)
    if largest_bytes < min(size_bytes / 4, _SATURATING_BYTES):
        sizes = {"largest_bytes": largest_bytes, "gradient_mb": size_bytes / 1e6}
        told.diagnostics.append(Diagnostic("fit.small_messages", WARNING, log=path.name, **sizes))


def _measured_curves(path: Path) -> list[AllReduceCurve]:
    measurements = Measurements.load(path)
    on_cpu = measurements.setup and measurements.setup.hardware.device == "cpu"
    if curves := curves_of(measurements.all_reduce, path.name + " (CPU workers)" * bool(on_cpu)):
        return curves
    raise InputError(f"{path}: it holds no all-reduce timings. Profile on two or more GPUs.")


def _links(curves: list[AllReduceCurve], size_bytes: float) -> dict[str, Link]:
    kinds = {
        INSIDE: [curve for curve in curves if curve.nodes == 1],
        ACROSS: [curve for curve in curves if curve.nodes > 1],
    }
    return {where: link_from(group, size_bytes) for where, group in kinds.items() if group}


def inside_given(across: Link | None) -> Link:
    """A cluster with a fast network does not have slower links inside its nodes."""
    if across is None:
        return DEFAULT_INSIDE
    fastest = max(across.by_nodes or [across], key=lambda table: max(table.busbw_gb_per_s))
    if max(fastest.busbw_gb_per_s) <= _INSIDE_GB_PER_S:
        return DEFAULT_INSIDE
    return Link(
        source=f"a link as fast as {across.source}",
        latency_s=across.latency_s,
        gpus_per_node=fastest.gpus_per_node,
        busbw_gb_per_s=fastest.busbw_gb_per_s,
        doubt=5,
    )


def size_in_words(size_bytes: float) -> str:
    return f"{size_bytes / 1e6:,.1f} MB" if size_bytes >= 1e6 else f"{size_bytes:,.0f} bytes"
