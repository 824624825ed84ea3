"""What a profile assumes about the communication that its rows never saw."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from elastic.errors import InputError, suggest
from elastic.files import StrPath
from elastic.fit import presets
from elastic.fit.nccl_log import read_nccl_log
from elastic.fit.network import AllReduceCurve, curves_of, link_from
from elastic.profiles.link import Link
from elastic.profiles.measurements import Measurements
from elastic.profiles.profile import Coverage

# Cautious guesses at an ordinary server.
_INSIDE_GB_PER_S = 10.0
_DEFAULT_INSIDE = Link(
    source="a PCIe-class link of 10 GB/s",
    latency_s=2e-5,
    gpus_per_node=(1, 8),
    busbw_gb_per_s=(_INSIDE_GB_PER_S, _INSIDE_GB_PER_S),
    doubt=5,
)
_DEFAULT_ACROSS = presets.ACROSS_NODES["ethernet-25g"].model_copy(update={"doubt": 5})
_UNKNOWN_GRADIENT_SHARE = 0.1
_INSIDE, _ACROSS = "on several devices of one node", "across nodes"


class Communication(NamedTuple):
    gradient_bytes: float
    inside_node: Link | None
    across_nodes: Link | None
    assumptions: list[str]


def assume_communication(
    measurements: Measurements,
    coverage: Coverage,
    networks: Sequence[StrPath],
    gradient_bytes: float | None,
    compute_s: float,
) -> Communication:
    """`compute_s` is one GPU's step at a middling batch."""
    curves, named = _read_networks(networks)
    size_known = gradient_bytes is not None
    if gradient_bytes is None:
        if networks:
            raise InputError(
                "--network needs the gradients' size, which these measurements do not hold. "
                "Give the model's parameter count with --parameters."
            )
        # Tied to the step, so that communication is neither free nor absurd for any model.
        gradient_bytes = _UNKNOWN_GRADIENT_SHARE * compute_s * _INSIDE_GB_PER_S * 1e9

    own = curves_of(measurements.all_reduce, "these measurements")
    given = _links(curves, gradient_bytes)
    if both := set(given) & set(named):
        raise InputError(
            f"--network gives both a preset and a log for runs {both.pop()}. Drop one."
        )
    given |= named
    links = _links(own, gradient_bytes) | given
    links.setdefault(_INSIDE, _inside_given(links.get(_ACROSS)))
    links.setdefault(_ACROSS, _DEFAULT_ACROSS)

    assumptions, megabytes = [], f"{gradient_bytes / 1e6:,.{1 if gradient_bytes > 1e6 else 4}f}"
    measured = {_INSIDE: coverage.max_gpus_on_one_node > 1, _ACROSS: coverage.max_nodes > 1}
    for where, was_measured in measured.items():
        if not was_measured:
            assumptions.append(
                f"No run {where} was measured. Such steps are assumed to add, with no overlap, "
                f"an all-reduce of {megabytes} MB over {links[where].source}."
            )
            continue
        del links[where]
        if where in given:
            assumptions.append(f"Runs {where} were measured, so --network is not used for them.")
    if links and not size_known:
        assumptions.append(
            "The gradients' size is unknown. It is assumed to be "
            "what 10 GB/s carries in a tenth of a step. --parameters gives the real size."
        )
    return Communication(gradient_bytes, links.get(_INSIDE), links.get(_ACROSS), assumptions)


def _read_networks(networks: Sequence[StrPath]) -> tuple[list[AllReduceCurve], dict[str, Link]]:
    curves: list[AllReduceCurve] = []
    named: dict[str, Link] = {}
    for network in dict.fromkeys(networks):
        path, name = Path(network), str(network).lower()
        if path.exists():
            curves += _curves_in(path)
        elif link := presets.INSIDE_NODE.get(name) or presets.ACROSS_NODES.get(name):
            where = _INSIDE if name in presets.INSIDE_NODE else _ACROSS
            if named.setdefault(where, link) is not link:
                raise InputError(f"--network names two presets for runs {where}. Drop one.")
        else:
            known = suggest(name, presets.INSIDE_NODE | presets.ACROSS_NODES)
            raise InputError(f"--network {network} is neither a file nor a preset. {known}")
    return curves, named


def _curves_in(path: Path) -> list[AllReduceCurve]:
    if path.suffix.lower() != ".json":
        return curves_of(read_nccl_log(path), path.name)
    measurements = Measurements.load(path)
    on_cpu = measurements.setup and measurements.setup.hardware.device == "cpu"
    if curves := curves_of(measurements.all_reduce, path.name + " (CPU workers)" * bool(on_cpu)):
        return curves
    raise InputError(f"{path}: it holds no all-reduce timings. Profile on two or more GPUs.")


def _links(curves: list[AllReduceCurve], size_bytes: float) -> dict[str, Link]:
    kinds = {
        _INSIDE: [curve for curve in curves if curve.nodes == 1],
        _ACROSS: [curve for curve in curves if curve.nodes > 1],
    }
    return {where: link_from(group, size_bytes) for where, group in kinds.items() if group}


def _inside_given(across: Link | None) -> Link:
    """A cluster with a fast network does not have slower links inside its nodes."""
    if across is None or max(across.busbw_gb_per_s) <= _INSIDE_GB_PER_S:
        return _DEFAULT_INSIDE
    source = f"a link as fast as {across.source}"
    return across.model_copy(update={"source": source, "left_out_error": None, "doubt": 5})
