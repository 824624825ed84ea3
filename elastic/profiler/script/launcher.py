"""One node's torchrun: `python -m elastic.profiler.script.launcher SCRATCH_FOLDER`."""

import pickle
import signal
import sys
from pathlib import Path
from typing import Any

from elastic.profiler.launch.messages import NEVER, ScriptOrder
from elastic.profiler.worker.lifeline import end_with_parent
from elastic.rendezvous import LOOPBACK, serve_store


def main() -> None:
    end_with_parent(scratch := sys.argv[1])
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    order: ScriptOrder = pickle.loads(Path(scratch, "order").read_bytes())
    host = order.meeting.host if order.meeting else LOOPBACK
    server = None if order.node else serve_store(host)
    options = {
        "nnodes": order.layout.nodes,
        "node-rank": order.node,
        "nproc-per-node": len(order.layout.ranks_on(order.node)),
        "master-addr": host,
        "master-port": _agreed_port(order, server),
    }
    rank = sys.executable, "-P", "-u", "-m", __package__, scratch
    try:
        torchrun.main([*(f"--{k}={v}" for k, v in options.items()), "--no-python", *rank])
    except ChildFailedError as error:
        first, failure = error.get_first_failure()
        if (status := failure.exitcode) < 0:
            sys.exit(f"rank {first} was ended by a signal ({signal.strsignal(-status)})")
        sys.exit(f"rank {first} exited with status {status}")
    sys.exit("the script left by os._exit")


def _agreed_port(order: ScriptOrder, server: Any) -> int:
    import torch.distributed

    if order.meeting is None:
        return int(server.port)
    stores: Any = torch.distributed
    host, port, key = order.meeting
    shared = stores.TCPStore(host, port, timeout=NEVER)
    if server:
        shared.set(key, str(server.port))
    return int(shared.get(key))


if __name__ == "__main__":
    main()
