"""Many independent runs, on this machine's cores or a Dask cluster, and resumable."""

from elastic.sweep.runner import Execution, Sweep

__all__ = ["Execution", "Sweep"]
