"""Many independent runs, on this machine's cores or a Dask cluster, and resumable."""

from elastic.sweep.parcel import digest_of
from elastic.sweep.runner import Execution, Sweep

__all__ = ["Execution", "Sweep", "digest_of"]
