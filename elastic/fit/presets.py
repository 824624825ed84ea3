"""Named networks, for when there is no timing of one's own."""

from elastic.profiles.link import Link

_NOMINAL_SHARE = 0.8
_XXRJUN = "nccl-tests logs in github.com/xxrjun/nccl-tests-cluster"


def _nominal(what: str, gb_per_s: float, latency_s: float) -> Link:
    usable = _NOMINAL_SHARE * gb_per_s
    return Link(
        source=f"{what}, at an assumed {_NOMINAL_SHARE:.0%} of its line rate ({usable:g} GB/s)",
        latency_s=latency_s,
        gpus_per_node=(1, 8),
        busbw_gb_per_s=(usable, usable),
        doubt=3,
    )


def _published(source: str, latency_s: float, busbw_gb_per_s: dict[int, float]) -> Link:
    """`link_from` on public logs, at 256 MiB."""
    return Link(
        source=source,
        latency_s=latency_s,
        gpus_per_node=tuple(busbw_gb_per_s),
        busbw_gb_per_s=tuple(busbw_gb_per_s.values()),
        doubt=2,
    )


INSIDE_NODE = {
    "pcie3": _nominal("PCIe 3.0 x16", 15.75, 2e-5),
    "pcie4": _nominal("PCIe 4.0 x16", 31.5, 2e-5),
    "nvlink-a100": _published(
        "a node of 8 A100s, from an nccl-tests log in github.com/microsoft/superbenchmark",
        1.2e-5,
        {8: 226},
    ),
    "nvlink-h100": _published(f"a node of H100s, from {_XXRJUN}", 9.4e-6, {4: 347, 8: 446}),
}
ACROSS_NODES = {
    "ethernet-10g": _nominal("10 Gb/s Ethernet", 1.25, 1e-4),
    "ethernet-25g": _nominal("25 Gb/s Ethernet", 3.125, 1e-4),
    "ethernet-100g": _nominal("100 Gb/s Ethernet", 12.5, 1e-4),
    "infiniband-200g": _nominal("one 200 Gb/s InfiniBand card a node", 25, 3e-5),
    "infiniband-400g": _nominal("one 400 Gb/s InfiniBand card a node", 50, 3e-5),
    "efa-t4": _published(
        "EFA between two T4 hosts, from an nccl-tests log in github.com/aws-samples/aws-do-eks",
        6.6e-5,
        {1: 3.16},
    ),
    "cluster-h100": _published(
        f"ten nodes of H100s, from {_XXRJUN}", 2.9e-5, {1: 48.5, 2: 99.1, 4: 172, 8: 310}
    ),
}
