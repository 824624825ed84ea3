"""Which of a file's columns is which of ours."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches

from elastic.common.diagnostics import WARNING, Diagnostic
from elastic.common.errors import InputError, suggest
from elastic.common.tables.times import UNIT_S

_COUNT_HEADING = re.compile(r"(?:gpus?\W*_?)?(\d+(?:\.\d*)?(?:e\+?\d+)?)[\sx_]*(?:gpus?)?", re.I)


def words(name: str) -> list[str]:
    """`Submit Time (s)` is submit, time, s."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W_]+", name.lower().replace("/", " per "))


def plain(name: str) -> str:
    """`Submit Time (s)`, `submit-time` and `SubmitTime` are all `submittime`."""
    parts = words(name)
    if parts[1:] and parts[-1] in ("s", "sec", "seconds") and parts[-2] != "per":
        parts.pop()
    return "".join(parts)


def unit_in(name: str, units: Mapping[str, float] = UNIT_S) -> float | None:
    """The unit that ends a heading such as `duration (ms)`; by default one of time, in seconds."""
    parts = words(name)
    return units.get(parts[-1]) if parts[1:] else None


@dataclass(frozen=True)
class Headings:
    """The columns that a reader wants."""

    spellings: Mapping[str, Sequence[str]]  # our name -> its other names, the likeliest first
    chosen: Mapping[str, str] = field(default_factory=dict)  # our name -> the one the user gave
    units: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # that may end a heading
    numbered: bool = False  # whether columns headed by a whole number are wanted, under that number
    numeric: Collection[str] = ()  # ours that hold numbers, beside those with units
    options: Mapping[str, str] = field(default_factory=dict)  # what chose one, if not --column

    def __post_init__(self) -> None:
        for ours in self.chosen.keys() - self.spellings.keys():
            cause = f"our name comes first, and {ours} is not one. {suggest(ours, self.spellings)}"
            raise InputError(f"--column {ours}={self.chosen[ours]}: {cause}")

    def known(self) -> set[str]:
        ours = (n + u for n, meant in self._meanings().items() for u in self.units.get(meant, ()))
        return {*self._meanings(), *ours, *map(plain, self.chosen.values())}

    def locate(self, source: str, header: Sequence[str]) -> dict[str, int]:
        """The place in the header of each column that it has."""
        names = [(self.numbered and _count_in(cell)) or plain(cell) for cell in header]
        positions = {ours: self._chosen_place(source, header, ours) for ours in self.chosen}
        wanted = {ours: (ours, *others) for ours, others in self.spellings.items()}
        if self.numbered:
            wanted |= {name: (name,) for name in names if name.isdecimal()}
        for ours, spellings in wanted.items():
            unitless = [_less_unit(cell, self.units[ours]) for cell in header if ours in self.units]
            places = (
                [at for at, name in enumerate(candidates) if name == spelling]
                for candidates in (names, unitless)
                for spelling in map(plain, spellings)
            )
            if ours in positions or not (found := next(filter(None, places), None)):
                continue
            if len(found) > 1:
                twice = header[found[0]].strip()
                raise InputError(f"{source}: two columns are named {twice}. Rename or remove one.")
            positions[ours] = found[0]
        return positions

    def near_misses(
        self, header: Sequence[str], positions: Mapping[str, int]
    ) -> Iterator[Diagnostic]:
        """A misspelt optional column would otherwise change the result without a word."""
        absent = {name: ours for name, ours in self._meanings().items() if ours not in positions}
        for at, cell in enumerate(header):
            close = get_close_matches(plain(cell), absent, n=1, cutoff=0.85)
            if close and at not in positions.values():
                column, meant = cell.strip(), absent[close[0]]
                yield Diagnostic("tables.misspelt_column", WARNING, column=column, meant=meant)

    def _meanings(self) -> dict[str, str]:
        return {plain(n): ours for ours, others in self.spellings.items() for n in (ours, *others)}

    def _chosen_place(self, source: str, header: Sequence[str], ours: str) -> int:
        theirs = self.chosen[ours]
        for same in (str.strip, plain):
            places = [at for at, cell in enumerate(header) if same(cell) == same(theirs)]
            if len(places) == 1:
                return places[0]
        option = self.options.get(ours, f"--column {ours}=") + theirs
        cause = f"{option} matches {len(places) or 'no'} columns"
        raise InputError(f"{source}: {cause}. The header has: {listed(header)}. Name one of them.")


def listed(header: Sequence[str]) -> str:
    return ", ".join(name.strip() for name in header if name.strip())[:600]


def _less_unit(name: str, units: Mapping[str, float]) -> str:
    return "".join(words(name)[:-1]) if unit_in(name, units) else ""


def _count_in(name: str) -> str | None:
    """`8`, `8.0` and `8 GPUs` are all `8`."""
    number = _COUNT_HEADING.fullmatch(name.strip())
    return str(int(float(number[1]))) if number and float(number[1]).is_integer() else None
