"""The files under the folder that `make test-real DATA=DIR` names."""

import os
from pathlib import Path

DATA = Path(os.environ["ELASTIC_DATA"]).resolve() if os.environ.get("ELASTIC_DATA") else None


def files(*patterns):
    found = (path for pattern in patterns for path in DATA.glob(pattern)) if DATA else ()
    return sorted(path for path in found if path.is_file())


def name_of(path):
    return str(path.relative_to(DATA)) if isinstance(path, Path) else None
