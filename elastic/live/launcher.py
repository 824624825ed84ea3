"""One node's torchrun for an elastic job: `python -m elastic.live.launcher`."""

import os
import sys
import time
from typing import Any

from elastic.live.mailbox import Mailbox
from elastic.rendezvous import LOOPBACK, serve_store

_MEETING_S = 600.0


def main() -> None:
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    mailbox = Mailbox.of_this_process()
    assert mailbox
    orders, node, host = mailbox.orders(), 0, LOOPBACK
    ranks = orders.gpus
    if orders.nodes > 1:
        node, host = int(os.environ["SLURM_NODEID"]), os.environ["SLURM_LAUNCH_NODE_IPADDR"]
        ranks = int(os.environ["SLURM_GPUS_ON_NODE"])
    if host == LOOPBACK:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, loopback)
    if not node:
        server = serve_store(host)
        mailbox.write("meeting", [host, server.port])
    host, port = _meeting(mailbox)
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
