"""Many independent runs, on this machine's cores or a Dask cluster, and resumable."""

from elastic.common.sweep.payload import digest_of
from elastic.common.sweep.runner import Execution, Sweep

__all__ = ["Execution", "Sweep", "digest_of"]
