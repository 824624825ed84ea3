"""The errors that a user sees as one message, with no traceback, and the commonest checks."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

from elastic.phrases import first_few


class ElasticError(Exception):
    """The work could not be done. The command line exits 1."""


class InputError(ElasticError, ValueError):
    """A file or an option is wrong. The command line exits 2."""


class ReaderGoneError(ElasticError):
    """What reads an output has closed its pipe, as `head` does. The command line ends quietly."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known words, or else the first few."""
    choices = sorted(known)
    if close := get_close_matches(str(word).lower(), choices):
        return f"Did you mean {' or '.join(close)}?"
    return f"Choose from {first_few(choices, 12)}."


def require_known(option: str, value: str, known: Collection[str], otherwise: str = "") -> None:
    if value not in known:
        raise InputError(
            f"{option} {value} is unknown. {suggest(value, known)} {otherwise}".strip()
        )


def require_positive(option: str, value: float | None) -> None:
    if value is not None and not 0 < value <= 1e18:
        raise InputError(f"{option} must be a number above zero, not {value:g}.")


def require_seed(seed: int) -> None:
    if seed < 0:
        raise InputError(f"--seed must be 0 or more, not {seed}.")
