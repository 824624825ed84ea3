"""Where measurements and profiles are kept, and how a name finds one."""

import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from elastic.common.errors import InputError, suggest
from elastic.common.files import StrPath
from elastic.profiles.profile import Profile

DEFAULT_DIRECTORY = Path("profiles")
BUNDLED_PREFIX = "bundled:"
_BUNDLED = Path(__file__).parent / "bundled"
_MEASUREMENTS = ".measurements"
_NOISE = ".noise.csv"
_LONGEST_NAME_BYTES = 200


class ProfileStore:
    """A folder of the user's own profiles, with the bundled ones behind it."""

    def __init__(self, directory: StrPath = DEFAULT_DIRECTORY) -> None:
        self.directory = Path(directory)

    def own_names(self) -> list[str]:
        return _names(self.directory)

    def bundled_names(self) -> list[str]:
        return _names(_BUNDLED)

    def stand_in_names(self) -> list[str]:
        """Those of the user's own that may be assumed for a job that names no profile."""
        return self.own_names()

    def find(self, names: Iterable[str]) -> dict[str, str]:
        """The stored name that each of these means, for those that mean one.

        Letter case matters only between two that exist.
        """
        stored = {*self.own_names(), *self.bundled_names()}
        found = {}
        for name in names:
            alike = [known for known in stored if known.casefold() == name.casefold()]
            if name in stored or len(alike) == 1:
                found[name] = name if name in stored else alike[0]
        return found

    def load(self, name: str) -> Profile:
        """By name, or by the path of its file. `bundled:NAME` passes over the user's own."""
        if name.startswith(BUNDLED_PREFIX):
            return ProfileStore(_BUNDLED).load(name.removeprefix(BUNDLED_PREFIX))
        found = self.find([name]).get(name)
        if found is None and name.lower().endswith(".json"):
            return Profile.load(name)
        if found is None:
            raise InputError(f"{name!r} {self.explain_missing(name)}")
        folder = self.directory if found in self.own_names() else _BUNDLED
        # A renamed file is known by its new name.
        return Profile.load(folder / f"{found}.json").model_copy(update={"name": found})

    def save(self, profile: Profile) -> Path:
        path = self.path(profile.name)
        profile.save(path)
        return path

    def explain_missing(self, name: str) -> str:
        """The cause and the fix, to follow the name in an error."""
        if name in map(name_of, self.measurement_files()):
            return "has measurements but no profile yet. Run `elastic fit`."
        known = self.own_names() + self.bundled_names()
        return f"is not a profile in {self.directory}, nor a bundled one. {suggest(name, known)}"

    def path(self, name: str) -> Path:
        return self.directory / f"{_checked(name)}.json"

    def measurements_path(self, name: str) -> Path:
        return self.directory / f"{_checked(name)}{_MEASUREMENTS}.json"

    def logs_path(self, name: str) -> Path:
        return self.directory / f"{_checked(name)}.logs"

    def noise_path(self, name: str) -> Path:
        return self.directory / f"{_checked(name)}{_NOISE}"

    def measurement_files(self) -> list[Path]:
        return sorted(
            path
            for suffix in (".json", ".csv")
            for path in self.directory.glob(f"[!.]*{_MEASUREMENTS}{suffix}")
        )


class RememberingStore(ProfileStore):
    """The store of `compare` and `audit`.

    It keeps what it has read, so that a copy gives the same on a machine without the folder.
    """

    def __init__(self, directory: StrPath = DEFAULT_DIRECTORY) -> None:
        super().__init__(directory)
        self._own_names = super().own_names()
        self.loaded: dict[str, Profile] = {}

    def own_names(self) -> list[str]:
        return self._own_names

    def stand_in_names(self) -> list[str]:
        """None: an answer about a whole cluster must not turn on what lies in the folder."""
        return []

    def digest(self) -> str:
        """Of every profile that it could load, whichever it has."""
        paths = [self.directory / f"{name}.json" for name in self._own_names]
        digest = hashlib.sha256()
        for path in [*paths, *sorted(_BUNDLED.iterdir())]:
            with suppress(OSError):  # one that cannot be read is not used
                digest.update(os.fsencode(path.name) + path.read_bytes())
        return digest.hexdigest()

    def load(self, name: str) -> Profile:
        if name not in self.loaded:
            self.loaded[name] = super().load(name)
        return self.loaded[name]


def name_of(measurements: Path) -> str:
    """A measurement file's stem, less any `.measurements`."""
    return measurements.stem.removesuffix(_MEASUREMENTS)


def noise_beside(measurements: Path) -> Path | None:
    """The noise table that a `Recorder` wrote along with these measurements, if there is one."""
    path = measurements.with_name(name_of(measurements) + _NOISE)
    return path if path.is_file() else None


def _names(folder: Path) -> list[str]:
    stems = (path.stem for path in folder.glob("[!.]*.json"))
    return sorted(stem for stem in stems if not stem.endswith(_MEASUREMENTS))


def _checked(name: str) -> str:
    if (
        not name.strip()
        or re.search(r"^\.|[/\\\x00-\x1f]|\.measurements$", name)
        or len(name.encode(errors="replace")) > _LONGEST_NAME_BYTES
    ):
        raise InputError(
            f"{name!r} cannot name a profile. Give a short name with no slash, no dot at its "
            f"start and no {_MEASUREMENTS} at its end."
        )
    return name
