"""SQLite opens its files in native code: the database, others beside it, and those attached."""

import os
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from elastic.sandbox.shadow import Shadow

_ATTACH, _ALLOW, _DENY = 24, 0, 1  # from sqlite3.h


def connect(
    shadow: Shadow, real: Callable[..., Any], database: Any, *given: Any, **named: Any
) -> Any:
    """Stands in for `sqlite3.connect`."""
    name = os.fsdecode(database)
    path, options = _parts_of(name)
    if path:
        place = shadow.find(path)
        has_log = os.access(f"{place.path}-wal", os.F_OK)
        if shadow.is_direct(place) and "mode=ro" in options:
            actual = place.path
        elif "mode=ro" in options and not (has_log or place.is_shadowed):
            # Even a reader would make files beside it, and a dataset is too large to copy.
            actual, options = place.path, [*options, "immutable=1"]
        else:
            actual = shadow.to_open(place, os.O_RDWR | os.O_CREAT)
            if has_log:
                shadow.to_change(shadow.find(f"{place.path}-wal"))
        is_uri = name.startswith("file:")
        name = f"file:{quote(actual)}?{'&'.join(options)}" if is_uri else actual
    connection = real(name, *given, **named)

    def authorize(action: int, attached: str | None, *_: object) -> int:
        """A path inside a statement cannot be redirected, so it can only be refused."""
        if action != _ATTACH:
            return _ALLOW
        if attached is None:  # it is a parameter, which is not shown
            return _DENY
        path, options = _parts_of(attached)
        is_harmless = not path or "mode=ro" in options or shadow.is_direct(shadow.find(path))
        return _ALLOW if is_harmless else _DENY

    if not shadow.is_airtight:
        connection.set_authorizer(authorize)
    return connection


def _parts_of(name: str) -> tuple[str, list[str]]:
    """The file's path, which is empty for a database in memory, and a URI's options."""
    options = []
    if name.startswith("file:"):
        parts = urlsplit(name)
        name, options = unquote(parts.path), parts.query.split("&")
    return "" if name == ":memory:" or "mode=memory" in options else name, options
