"""A rank that torchrun started: `python -m elastic.profiler.script SCRATCH_FOLDER`."""

import os
import pickle
import sys
from pathlib import Path

from elastic.profiler.worker.lifeline import end_with_parent
from elastic.sandbox.inside import protect


def main() -> None:
    scratch, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    log = scratch / f"rank-{rank}.log"
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
    end_with_parent(str(scratch))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or a prompt would wait for ever
    protection = protect()  # done at Python's start, unless that failed and was only printed
    # Only now, since torch takes seconds to import.
    from elastic.profiler.script.rank import ScriptRun

    order = pickle.loads((scratch / "order").read_bytes())
    ScriptRun(order, rank, scratch / f"rank-{rank}.pipe", log, protection).run()


if __name__ == "__main__":
    main()
