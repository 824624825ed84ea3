"""The results that a job reports, such as its final loss."""

import json
import math
import os
from pathlib import Path
from typing import Any, TypeAlias

from elastic.common.errors import InputError
from elastic.live.mailbox import RESULTS, Mailbox

Results: TypeAlias = dict[str, float | str | None]

_MOST_BYTES = 2**20


def report(**values: Any) -> None:
    """Note numbers or words for `elastic jobs list`. A later value replaces an earlier one.

    It does nothing outside `elastic run`, or on any rank but the first.
    """
    results = {name: _checked(name, value) for name, value in values.items()}
    mailbox = Mailbox.of_this_process()
    if not mailbox or RESULTS not in os.environ or os.environ.get("RANK", "0") != "0":
        return
    path = mailbox.results()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(json.dumps(read_results(path) | results) + "\n")
    draft.replace(path)


def read_results(path: Path) -> Results:
    """A file of JSON objects, one after another. Whatever else it holds is passed over."""
    try:
        with path.open("rb") as stream:
            stream.seek(max(0, path.stat().st_size - _MOST_BYTES))
            text = stream.read().decode(errors="replace")
    except OSError:
        return {}
    results: Results = {}
    decoder, at = json.JSONDecoder(), 0
    while (at := text.find("{", at)) >= 0:
        try:
            found, at = decoder.raw_decode(text, at)
            results |= {name: _plain(value) for name, value in found.items()}
        except (ValueError, RecursionError):
            at = text.find("\n", at) % (len(text) + 1)  # the next line, or else the end
    return results


def _checked(name: str, value: Any) -> float | str | None:
    if hasattr(value, "item") and math.prod(value.shape) == 1:  # a tensor, or NumPy's scalar
        value = value.item()
    if not isinstance(value, int | float | str | None):
        raise InputError(f"A result must be one number or some text, and {name} is neither.")
    return _plain(value)


def _plain(value: object) -> float | str | None:
    """JSON has no NaN, which a loss may well be."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, int | float | str | None) else json.dumps(value)
