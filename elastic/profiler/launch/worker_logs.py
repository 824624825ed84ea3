"""What failed workers wrote, which is often the only trace of the cause."""

import re
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

# PyTorch's error names only a kind, such as "unhandled system error", and quotes NCCL further down.
_NCCL_CAUSES = (re.compile(r"Last error:[ \n]?(\S.*)"), re.compile(r"NCCL WARN (.+)"))
_TAIL_BYTES = 10**6


def tail(log: Path) -> str:
    with log.open("rb") as stream:
        stream.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        return stream.read().decode(errors="replace")


def nccl_cause(logs: Sequence[Path]) -> str | None:
    """From the first log that has one."""
    texts = [tail(log) for log in logs]
    found = (cause.search(text) for text in texts for cause in _NCCL_CAUSES)
    return next((match[1].strip()[:1000] for match in found if match), None)


def keep(logs: Sequence[Path], under: Path | None, label: str = "elastic") -> str | None:
    """Copy them to a new folder and give its name, unless the disk refuses."""
    try:
        if under:
            under.mkdir(parents=True, exist_ok=True)
        folder = tempfile.mkdtemp(prefix=label + time.strftime("-%Y%m%d-%H%M%S-"), dir=under)
        for log in logs:
            shutil.copy(log, folder)
    except OSError:
        return None
    return folder
