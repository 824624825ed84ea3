"""One node's torchrun for an elastic job: `python -m elastic.live.launcher [BORROWED_NODE]`."""

import os
import socket
import sys
import time
from collections.abc import Sequence
from ipaddress import ip_address

from elastic.common import torchrun
from elastic.common.torchrun import LOOPBACK, address_towards, interface_towards
from elastic.live.mailbox import MAILBOX_VARIABLE, Mailbox, open_mailbox
from elastic.sites.slurm import commands

_RENDEZVOUS_TIMEOUT_S = 600.0


def main() -> None:
    """Run this node's ranks of the job's command, and exit as the first one to fail did."""
    import torch.distributed  # noqa: F401  (now, so that no node does it after waiting for the first)

    mailbox = open_mailbox(os.environ[MAILBOX_VARIABLE])
    spec = mailbox.launch_spec()
    node, (base_nodes, ranks) = 0, spec.base_layout()
    if sys.argv[1:]:
        node = int(sys.argv[1])
        ranks = spec.loans[node - base_nodes][1]
    elif base_nodes > 1:
        node, ranks = int(os.environ["SLURM_NODEID"]), int(os.environ["SLURM_GPUS_ON_NODE"])
    if node == 0:
        host = first_nodes_address([name for name, _ in spec.loans]) if spec.nodes > 1 else LOOPBACK
        store = torchrun.serve_store(host)
        mailbox.write_json("rendezvous", [host, store.port])
    host, port = _wait_for_rendezvous(mailbox)
    # Gloo's own guess goes by the host's name, and so may be the loopback.
    interface, address = interface_towards(host), address_towards(host)
    if interface and host == LOOPBACK:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    if interface and address and (host == LOOPBACK or not ip_address(address).is_loopback):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    failed = torchrun.run(
        spec.command, nodes=spec.nodes, node=node, local_ranks=ranks, host=host, port=port
    )
    if failed:
        print(f"elastic: rank {failed.rank} ended with status {failed.status}", file=sys.stderr)
        sys.exit(failed.status if failed.status > 0 else 128 - failed.status)


def first_nodes_address(borrowed_nodes: Sequence[str] = ()) -> str:
    """The address by which a Slurm job's other nodes can reach this one, its first.

    Slurm's own is the loopback where a host's name maps to 127.0.1.1, as on Debian.
    """
    launched_from = os.environ.get("SLURM_LAUNCH_NODE_IPADDR", LOOPBACK)
    if not ip_address(launched_from).is_loopback:
        return launched_from
    try:
        nodes = commands.node_addresses(
            ",".join([os.environ["SLURM_JOB_NODELIST"], *borrowed_nodes])
        )
    except (commands.SlurmError, KeyError):
        nodes = []
    routes = [address_towards(node) for node in nodes]
    for address in routes:
        if address and not ip_address(address).is_loopback:
            return address
    is_one_machine = routes and all(routes)
    return LOOPBACK if is_one_machine else socket.gethostname()


def _wait_for_rendezvous(mailbox: Mailbox) -> tuple[str, int]:
    """The host and port of the first node's store, once it has written them."""
    until_s = time.monotonic() + _RENDEZVOUS_TIMEOUT_S
    while not (found := mailbox.read_json("rendezvous")):
        if time.monotonic() > until_s:
            sys.exit(f"elastic: this node never saw the first one's note in {mailbox.folder}")
        time.sleep(0.2)
        list(mailbox.folder.iterdir())  # or a network file system would go on missing it
    return found[0], found[1]


if __name__ == "__main__":
    main()
