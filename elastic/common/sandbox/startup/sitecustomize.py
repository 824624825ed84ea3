"""Python runs this as it starts, since a sandbox puts this folder first on PYTHONPATH."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

_HERE = Path(__file__).parent


def _protect() -> None:
    # Another virtual environment's Python may not have elastic installed.
    sys.path.insert(0, str(_HERE.parents[3]))
    try:
        from elastic.common.sandbox.protection import protect
    finally:
        del sys.path[0]
    protect()


def _run_the_sites_own() -> None:
    spec = PathFinder.find_spec("sitecustomize", [one for one in sys.path if one != str(_HERE)])
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if "ELASTIC_SANDBOX" in os.environ:
    _protect()
_run_the_sites_own()
