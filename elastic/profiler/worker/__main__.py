"""The start of each process of the profiler: `python -m elastic.profiler.worker ROLE SCRATCH`.

The scratch folder holds the pickled `WorkerLaunch`. Torch takes seconds to import, so each role
first starts its parent watchdog.
"""

import faulthandler
import os
import pickle
import shutil
import signal
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from elastic.common import torchrun
from elastic.common.sandbox.protection import protect
from elastic.profiler.launch.local_workers import describe_exit, worker_command
from elastic.profiler.launch.messages import LAUNCH_FILE, WorkerLaunch, connect_to_store


def _run_recipe_rank(scratch: Path, socket_fd: str) -> None:
    """Answer the parent's requests, which come through the socket."""
    watchdog = _start_parent_watchdog(scratch)
    from elastic.profiler.worker.recipe_rank import serve

    serve(Connection(int(socket_fd)), _read_launch(scratch), scratch)
    watchdog.join()  # an exit would look to the parent like this rank being killed


def _run_torchrun(scratch: Path) -> None:
    """Start this node's ranks of a script. They never end by themselves, so any end is a fault."""
    _start_parent_watchdog(scratch)
    launch = _read_launch(scratch)
    host = launch.rendezvous.host if launch.rendezvous else torchrun.LOOPBACK
    store = torchrun.serve_store(host) if launch.node == 0 else None
    failed = torchrun.run(
        worker_command("script-rank", scratch),
        nodes=launch.layout.real.nodes,
        node=launch.node,
        local_ranks=len(launch.ranks),
        host=host,
        port=_share_port(launch, store),
    )
    sys.exit(describe_exit(*failed) if failed else "the script left by os._exit")


def _share_port(launch: WorkerLaunch, store: Any) -> int:
    """The port of torchrun's store, which the first node serves and tells to the others."""
    if launch.rendezvous is None:
        return int(store.port)
    shared = connect_to_store(launch.rendezvous)
    if store:
        shared.set("port", str(store.port))
    return int(shared.get("port"))


def _run_script_rank(scratch: Path) -> None:
    """Run the user's script in this process, which torchrun has started."""
    rank = int(os.environ["RANK"])
    log = scratch / f"rank-{rank}.log"
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
    _start_parent_watchdog(scratch)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or a prompt would wait for ever
    protection = protect()  # done at Python's start, unless that failed and was only printed
    from elastic.profiler.worker.script_rank import ScriptRank

    ScriptRank(_read_launch(scratch), rank, log, protection).run()


def _read_launch(scratch: Path) -> Any:
    return pickle.loads((scratch / LAUNCH_FILE).read_bytes())


def _start_parent_watchdog(scratch: Path) -> threading.Thread:
    """End this process when its parent ends, which closes our standard input however it dies."""
    pipe = os.dup(0)

    def watch() -> None:
        os.read(pipe, 1)
        shutil.rmtree(scratch, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)  # our own group, so that data loaders go too

    # So that the log shows where a rank crashed, or where it hung.
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    watchdog = threading.Thread(target=watch, daemon=True)
    watchdog.start()
    return watchdog


if __name__ == "__main__":
    role, folder, *arguments = sys.argv[1:]
    if role == "recipe-rank":
        _run_recipe_rank(Path(folder), *arguments)
    elif role == "torchrun":
        _run_torchrun(Path(folder))
    else:
        _run_script_rank(Path(folder))
