"""The errors that a user sees as one message, with no traceback, and the commonest checks."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

from elastic.common.formatting import first_few


class ElasticError(Exception):
    """An expected failure, whose message gives the cause and the fix.

    The command line prints the message with no traceback, and exits 1.
    """


class InputError(ElasticError, ValueError):
    """A file or an option is wrong. The message names it, and the row or field where there is one.

    It is also a `ValueError`. The command line prints the message, and exits 2.
    """


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known words nearest to a misspelt one, or else the first few."""
    choices = sorted(known)
    if close := get_close_matches(str(word).lower(), choices):
        return f"Did you mean {' or '.join(close)}?"
    return f"Choose from {first_few(choices, 12)}."


def require_known(option: str, value: str, known: Collection[str], otherwise: str = "") -> None:
    """Refuse an option's value that is not among `known`. `otherwise` ends the message."""
    if value not in known:
        raise InputError(
            f"{option} {value} is unknown. {suggest(value, known)} {otherwise}".strip()
        )


def require_positive(option: str, value: float | None) -> None:
    """Refuse an option that is given, and is not a finite number above zero."""
    if value is not None and not 0 < value <= 1e18:
        raise InputError(f"{option} must be a number above zero, not {value:g}.")


def require_seed(seed: int) -> None:
    """Refuse a negative `--seed`, which NumPy cannot take."""
    if seed < 0:
        raise InputError(f"--seed must be 0 or more, not {seed}.")
