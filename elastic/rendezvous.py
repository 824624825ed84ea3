"""The store at which torchrun's ranks meet."""

import socket
from typing import Any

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
