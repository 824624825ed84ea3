"""Matching a file's column headings to our names for the columns that a reader wants."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches

from elastic.common.diagnostics import WARNING, Diagnostic
from elastic.common.errors import InputError, suggest
from elastic.common.tables.cells import UNIT_S

_GPU_COUNT = re.compile(r"(?:gpus?\W*_?)?(\d+(?:\.\d*)?(?:e\+?\d+)?)[\sx_]*(?:gpus?)?", re.I)


def plain(heading: str) -> str:
    """Normalise a heading: `Submit Time (s)`, `submit-time` and `SubmitTime` are `submittime`."""
    words = _words(heading)
    if len(words) > 1 and words[-1] in ("s", "sec", "seconds") and words[-2] != "per":
        words.pop()
    return "".join(words)


def heading_unit(heading: str, units: Mapping[str, float] = UNIT_S) -> float | None:
    """The size of the unit that ends a heading such as `duration (ms)`, or None if none does."""
    words = _words(heading)
    return units.get(words[-1]) if len(words) > 1 else None


def listed(header: Sequence[str]) -> str:
    """A file's headings as an error lists them."""
    return ", ".join(name.strip() for name in header if name.strip())[:600]


@dataclass(frozen=True)
class Headings:
    """The columns that a reader wants, and the headings by which to find them in a file."""

    spellings: Mapping[str, Sequence[str]]
    """For our name of each column, its other names, the likeliest first."""
    chosen: Mapping[str, str] = field(default_factory=dict)
    """For our name of a column, the heading that the user gave for it."""
    units: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """For our name of a column, the units that may end its heading."""
    numbered: bool = False
    """Whether columns that are headed by a count of GPUs are wanted too, under that number."""
    numeric: Collection[str] = ()
    """The columns that hold numbers, beside those with `units`."""
    chosen_by: Mapping[str, str] = field(default_factory=dict)
    """For a column that was chosen by an option other than `--column`, that option."""

    def __post_init__(self) -> None:
        for ours in self.chosen.keys() - self.spellings.keys():
            cause = f"our name comes first, and {ours} is not one. {suggest(ours, self.spellings)}"
            raise InputError(f"--column {ours}={self.chosen[ours]}: {cause}")

    def known(self) -> set[str]:
        """Every normalised heading that names a wanted column, by which to tell the header."""
        known = set(map(plain, self.chosen.values()))
        for name, ours in self._our_names().items():
            known.update(name + unit for unit in ("", *self.units.get(ours, ())))
        return known

    def is_numeric(self, column: str) -> bool:
        """Whether one of our columns is meant to hold numbers."""
        return column in self.units or column in self.numeric or column.isdecimal()

    def locate(self, source: str, header: Sequence[str]) -> dict[str, int]:
        """The position in the header of each wanted column that the file `source` has."""
        names, wanted = list(map(plain, header)), dict(self.spellings)
        if self.numbered:
            names = [_gpu_count(cell) or plain(cell) for cell in header]
            wanted |= {name: () for name in names if name.isdecimal()}
        positions = {ours: self._chosen_position(source, header, ours) for ours in self.chosen}
        for ours, others in wanted.items():
            if ours in positions:
                continue
            found = _find(names, (ours, *others))
            if not found and ours in self.units:
                found = _find([_stem(cell, self.units[ours]) for cell in header], (ours, *others))
            if len(found) > 1:
                twice = header[found[0]].strip()
                raise InputError(f"{source}: two columns are named {twice}. Rename or remove one.")
            if found:
                positions[ours] = found[0]
        return positions

    def misspellings(self, header: Sequence[str], found: Mapping[str, int]) -> Iterator[Diagnostic]:
        """Warn of each unused heading that is close to a wanted one that was not `found`."""
        absent = {name: ours for name, ours in self._our_names().items() if ours not in found}
        for position, cell in enumerate(header):
            close = get_close_matches(plain(cell), absent, n=1, cutoff=0.85)
            if close and position not in found.values():
                column, meant = cell.strip(), absent[close[0]]
                yield Diagnostic("tables.misspelt_column", WARNING, column=column, meant=meant)

    def _our_names(self) -> dict[str, str]:
        """Our name for a column, by each of its normalised spellings."""
        spellings = self.spellings
        return {plain(name): ours for ours in spellings for name in (ours, *spellings[ours])}

    def _chosen_position(self, source: str, header: Sequence[str], ours: str) -> int:
        theirs = self.chosen[ours]
        for normalise in (str.strip, plain):
            found = [at for at, cell in enumerate(header) if normalise(cell) == normalise(theirs)]
            if len(found) == 1:
                return found[0]
        option = self.chosen_by.get(ours, f"--column {ours}=") + theirs
        cause = f"{option} matches {len(found) or 'no'} columns"
        raise InputError(f"{source}: {cause}. The header has: {listed(header)}. Name one of them.")


def _words(heading: str) -> list[str]:
    """Split a heading in lower case: `Submit Time (s)` gives submit, time and s."""
    heading = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", unicodedata.normalize("NFKC", heading))
    return re.findall(r"[^\W_]+", heading.lower().replace("/", " per "))


def _find(names: Sequence[str], spellings: Sequence[str]) -> list[int]:
    """Every position in `names` of the first of the spellings that is there at all."""
    for spelling in map(plain, spellings):
        if spelling in names:
            return [position for position, name in enumerate(names) if name == spelling]
    return []


def _stem(heading: str, units: Mapping[str, float]) -> str:
    """A normalised heading without the unit that ends it, or "" if it has no unit."""
    return "".join(_words(heading)[:-1]) if heading_unit(heading, units) else ""


def _gpu_count(heading: str) -> str | None:
    """The count in a heading such as `8`, `8.0` or `8 GPUs`, which are all `8`."""
    number = _GPU_COUNT.fullmatch(heading.strip())
    return str(int(float(number[1]))) if number and float(number[1]).is_integer() else None
