"""The store at which torchrun's ranks meet, and the route by which they reach it."""

import socket
from contextlib import suppress
from typing import Any

import psutil

LOOPBACK = "127.0.0.1"


def serve_store(host: str) -> Any:
    """torchrun shares it. Its own would need a port beforehand, and listen on every interface."""
    import torch.distributed

    stores: Any = torch.distributed
    options = {"is_master": True, "wait_for_workers": False, "multi_tenant": True}
    if host not in (LOOPBACK, "localhost"):
        return stores.TCPStore(host, 0, **options)
    listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return stores.TCPStore(host, port, master_listen_fd=listener.detach(), **options)


def address_towards(host: str) -> str | None:
    """This machine's own, on the route to that host."""
    with suppress(OSError):
        family, *_, target = min(socket.getaddrinfo(host, 9), key=lambda found: found[0])
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # this only looks up the route, and sends nothing
            return str(probe.getsockname()[0])
    return None


def interface_towards(host: str) -> str | None:
    address, interfaces = address_towards(host), psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if address in [a.address for a in own]), None)
