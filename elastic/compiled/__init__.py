"""Loading the replay's inner loops as machine code, where an install could compile them.

The Python source is the only implementation. A build is named for the source that it came from,
so after an edit Python runs that source again, and never a stale build.
"""

import hashlib
import os
import sys
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path

PACKAGE = Path(__file__).parent.parent
LIBRARY = "elastic.compiled.core"
"""The shared library that holds the code of all the compiled modules."""
# A compiled class cannot be subclassed or patched, so `Cluster` and the policies are not here.
# Those that a policy can reach are marked `serializable`, so that it may deep-copy them.
MODULES = (
    "elastic.sched.closures",
    "elastic.sched.hosts",
    "elastic.sched.job",
    "elastic.sched.placement",
    "elastic.sched.policies.deadline.planning",
    "elastic.sched.policies.greedy.allocation",
    "elastic.sched.policies.greedy.curves",
    "elastic.sched.policies.greedy.heap",
    "elastic.sched.policies.greedy.life_table",
    "elastic.sched.policies.greedy.market",
    "elastic.sched.policies.greedy.placement",
    "elastic.sched.policies.greedy.valuation",
    "elastic.sched.policies.slurm.fair_share",
    "elastic.sched.policies.slurm.lending",
    "elastic.sched.policies.slurm.loans",
    "elastic.sched.policies.slurm.pending",
    "elastic.sched.policies.slurm.releases",
    "elastic.sched.policies.slurm.reservations",
    "elastic.sched.policies.slurm.scheduler",
    "elastic.sched.policies.slurm.timer",
    "elastic.sched.pool",
    "elastic.sched.queue",
    "elastic.sched.quotas",
    "elastic.sched.state",
    "elastic.sched.sim.cpu_jobs",
    "elastic.sched.sim.engine",
    "elastic.sched.sim.progress",
    "elastic.sched.sim.submissions",
)


@cache
def folder() -> Path:
    """The folder that holds, or would hold, the build of this source for this Python."""
    digest = hashlib.sha256(ascii((EXTENSION_SUFFIXES[0], MODULES)).encode())
    # More than the modules themselves: a build also fixes the order of the tuples that they use.
    for path in sorted([*PACKAGE.glob("sched/**/*.py"), *PACKAGE.glob("clusters/*.py")]):
        digest.update(path.read_bytes())
    return PACKAGE / "compiled" / f"built-{digest.hexdigest()[:16]}"


@cache
def is_in_use() -> bool:
    """Whether there is a build of this source, and `ELASTIC_COMPILED=0` does not turn it off."""
    return os.environ.get("ELASTIC_COMPILED") != "0" and folder().is_dir()


class _Finder:
    """An import hook that finds the compiled modules in the build's folder."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if (name in MODULES or name == f"{LIBRARY}__mypyc") and is_in_use():
            file = name.replace(".", "/") + EXTENSION_SUFFIXES[0]
            return spec_from_file_location(name, folder() / file)
        return None


def prefer() -> None:
    """Make later imports load the compiled modules in place of their source, if they are in use."""
    sys.meta_path.insert(0, _Finder())
