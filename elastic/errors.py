"""The errors that a user sees as one message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class ElasticError(Exception):
    """The work could not be done. The command line exits 1."""


class InputError(ElasticError, ValueError):
    """A file or an option is wrong. The command line exits 2."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known words, or else the first few."""
    choices = sorted(known)
    if close := get_close_matches(word.lower(), choices):
        return f"Did you mean {' or '.join(close)}?"
    more = f", and {len(choices) - 12} more" if len(choices) > 12 else ""
    return f"Choose from {', '.join(choices[:12])}{more}."
