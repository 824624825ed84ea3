"""One node's torchrun: `python -m elastic.profiler.script.launcher SCRATCH_FOLDER`."""

import pickle
import signal
import sys
from pathlib import Path
from typing import Any

from elastic import torchrun
from elastic.profiler.launch.messages import NEVER, ScriptOrder
from elastic.profiler.worker.lifeline import end_with_parent


def main() -> None:
    end_with_parent(scratch := sys.argv[1])
    order: ScriptOrder = pickle.loads(Path(scratch, "order").read_bytes())
    host = order.meeting.host if order.meeting else torchrun.LOOPBACK
    server = None if order.node else torchrun.serve_store(host)
    failed = torchrun.run(
        [sys.executable, "-P", "-u", "-m", __package__, scratch],
        nodes=order.layout.nodes,
        node=order.node,
        local_ranks=len(order.layout.ranks_on(order.node)),
        host=host,
        port=_agreed_port(order, server),
    )
    if failed and failed.status < 0:
        sys.exit(f"rank {failed.rank} was ended by a signal ({signal.strsignal(-failed.status)})")
    if failed:
        sys.exit(f"rank {failed.rank} exited with status {failed.status}")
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
