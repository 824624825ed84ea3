"""Starting one node's ranks with torchrun, for a profiled script and for an elastic job.

The first node calls `serve_store` and tells the others its port. Every node then calls `run`.
"""

import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

LOOPBACK = "127.0.0.1"


class FailedRank(NamedTuple):
    """The first rank to fail, and its exit status, which is negative for a signal."""

    rank: int
    status: int


def run(
    command: Sequence[str], *, nodes: int, node: int, local_ranks: int, host: str, port: int
) -> FailedRank | None:
    """Run the command once for each of this node's ranks. Returns None if they all succeed.

    torchrun's own traceback is dropped, since it would bury that of the rank.
    """
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main

    options = [f"--nnodes={nodes}", f"--node-rank={node}", f"--nproc-per-node={local_ranks}"]
    options += [f"--master-addr={host}", f"--master-port={port}", "--no-python"]
    try:
        main([*options, "--", *command])
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        return FailedRank(rank, failure.exitcode)
    return None


def serve_store(host: str) -> Any:
    """Serve the rendezvous `TCPStore` on a free port, for as long as the result is kept.

    torchrun shares it. Its own store would need a port beforehand, and listen on every interface.
    """
    import torch.distributed

    stores: Any = torch.distributed
    options = {"is_master": True, "wait_for_workers": False, "multi_tenant": True}
    if host not in (LOOPBACK, "localhost"):
        return stores.TCPStore(host, 0, **options)
    listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return stores.TCPStore(host, port, master_listen_fd=listener.detach(), **options)


def address_towards(host: str) -> str | None:
    """This machine's IP address on the route to `host`, or None if there is no route."""
    with suppress(OSError):
        family, *_, target = min(socket.getaddrinfo(host, 9), key=lambda found: found[0])
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # this only looks up the route, and sends nothing
            return str(probe.getsockname()[0])
    return None


def interface_towards(host: str) -> str | None:
    """The name of the network interface on the route to `host`, or None if there is no route."""
    address, interfaces = address_towards(host), psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if address in [a.address for a in own]), None)
