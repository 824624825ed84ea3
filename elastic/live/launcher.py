"""One node's torchrun for an elastic job: `python -m elastic.live.launcher`."""

import os
import socket
import sys
import time
from ipaddress import ip_address
from typing import Any

from elastic.live.mailbox import Mailbox
from elastic.rendezvous import LOOPBACK, address_towards, interface_towards, serve_store
from elastic.slurm import commands

_MEETING_S = 600.0


def main() -> None:
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    mailbox = Mailbox.of_this_process()
    assert mailbox
    orders = mailbox.orders()
    node, ranks = 0, orders.gpus
    if orders.nodes > 1:
        node, ranks = int(os.environ["SLURM_NODEID"]), int(os.environ["SLURM_GPUS_ON_NODE"])
    if not node:
        host = first_nodes_address() if orders.nodes > 1 else LOOPBACK
        server = serve_store(host)
        mailbox.write("meeting", [host, server.port])
    host, port = _meeting(mailbox)
    # Gloo's own guess goes by the host's name, and so may be the loopback.
    interface, address = interface_towards(host), address_towards(host)
    if interface and host == LOOPBACK:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    if interface and address and (host == LOOPBACK or not ip_address(address).is_loopback):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    options = {"nnodes": orders.nodes, "node-rank": node, "nproc-per-node": ranks}
    flags = [f"--{name}={value}" for name, value in options.items()]
    flags += [f"--master-addr={host}", f"--master-port={port}", "--no-python", "--"]
    start: Any = torchrun.main
    try:
        start([*flags, *orders.command])
    except ChildFailedError as error:
        # The rank's own traceback is in the log, and torchrun's would bury it.
        rank, failure = error.get_first_failure()
        status = failure.exitcode
        print(f"elastic: rank {rank} ended with status {status}", file=sys.stderr)
        sys.exit(status if status > 0 else 128 - status)


def first_nodes_address() -> str:
    """By which a Slurm job's other nodes can reach this one.

    Slurm's own is the loopback where a host's name maps to 127.0.1.1, as on Debian.
    """
    if not ip_address(launched_from := os.environ["SLURM_LAUNCH_NODE_IPADDR"]).is_loopback:
        return launched_from
    try:
        routes = list(
            map(address_towards, commands.node_addresses(os.environ["SLURM_JOB_NODELIST"]))
        )
    except (commands.SlurmError, KeyError):
        routes = []
    for address in routes:
        if address and not ip_address(address).is_loopback:
            return address
    is_one_machine = routes and all(routes)
    return LOOPBACK if is_one_machine else socket.gethostname()


def _meeting(mailbox: Mailbox) -> tuple[str, int]:
    until_s = time.monotonic() + _MEETING_S
    while not (found := mailbox.read("meeting")):
        if time.monotonic() > until_s:
            sys.exit(f"elastic: this node never saw the first one's note in {mailbox.folder}")
        time.sleep(0.2)
        list(mailbox.folder.iterdir())  # or a network file system would go on missing it
    return found[0], found[1]


if __name__ == "__main__":
    main()
