"""Measure how training scales over GPUs, and what elastic scheduling would buy a cluster."""

from elastic import compiled
from elastic.common.errors import ElasticError, InputError

__version__ = "0.1.0"
__all__ = ["ElasticError", "InputError", "__version__"]

compiled.prefer()
