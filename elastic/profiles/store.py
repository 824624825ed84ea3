"""Where measurements and profiles are kept, and how a name finds one."""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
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
    """A folder of the user's own profiles. A name that it lacks is sought among the bundled ones.

    Args:
        directory: The folder, which need not exist yet.
    """

    def __init__(self, directory: StrPath = DEFAULT_DIRECTORY) -> None:
        self.directory = Path(directory)

    def own_names(self) -> list[str]:
        """The names of the profiles in the folder, sorted."""
        return _profile_names(self.directory)

    def bundled_names(self) -> list[str]:
        """The names of the profiles that come with elastic, sorted."""
        return _profile_names(_BUNDLED)

    def assignable_names(self) -> list[str]:
        """The user's profiles that may be given to a job which names none."""
        return self.own_names()

    def find(self, names: Iterable[str]) -> dict[str, str]:
        """Map each of `names` to the stored profile that it means, leaving out any that means none.

        Letter case is ignored, unless two stored names differ only in that.
        """
        stored = {*self.own_names(), *self.bundled_names()}
        found = {}
        for name in names:
            alike = [known for known in stored if known.casefold() == name.casefold()]
            if name in stored:
                found[name] = name
            elif len(alike) == 1:
                found[name] = alike[0]
        return found

    def load(self, name: str) -> Profile:
        """Read a profile.

        Args:
            name: Its name, or the path of its file. `bundled:NAME` passes over the user's own.

        Raises:
            InputError: If there is no such profile, or its file is damaged.
        """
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
        """Write a profile into the folder under its own name, and return the file's path."""
        path = self.path(profile.name)
        profile.save(path)
        return path

    def explain_missing(self, name: str) -> str:
        """Why a name finds no profile, and the fix, as words to follow that name in an error."""
        if name in map(name_of, self.measurement_files()):
            return "has measurements but no profile yet. Run `elastic fit`."
        known = self.own_names() + self.bundled_names()
        return f"is not a profile in {self.directory}, nor a bundled one. {suggest(name, known)}"

    def path(self, name: str) -> Path:
        """The file that holds, or would hold, the user's profile of this name."""
        return self.directory / f"{_checked(name)}.json"

    def measurements_path(self, name: str) -> Path:
        """The file of the measurements that the profile of this name is fitted to."""
        return self.directory / f"{_checked(name)}{_MEASUREMENTS}.json"

    def logs_path(self, name: str) -> Path:
        """The folder for the workers' logs, while this name is being profiled."""
        return self.directory / f"{_checked(name)}.logs"

    def noise_path(self, name: str) -> Path:
        """The file of the noise table that goes with the measurements of this name."""
        return self.directory / f"{_checked(name)}{_NOISE}"

    def measurement_files(self) -> list[Path]:
        """Every measurement file in the folder, whether JSON or CSV, sorted."""
        paths = self.directory.glob(f"[!.]*{_MEASUREMENTS}.*")
        endings = f"{_MEASUREMENTS}.json", f"{_MEASUREMENTS}.csv"
        return sorted(path for path in paths if path.name.endswith(endings))


class CachingStore(ProfileStore):
    """A store that keeps every profile it has read, for `compare` and `audit`.

    A copy of it thus gives the same profiles on a machine that lacks the folder.
    """

    def __init__(self, directory: StrPath = DEFAULT_DIRECTORY) -> None:
        super().__init__(directory)
        self._own_names = super().own_names()
        self.loaded: dict[str, Profile] = {}

    def own_names(self) -> list[str]:
        return self._own_names

    def assignable_names(self) -> list[str]:
        """No names, since an answer about a cluster must not depend on what is in the folder."""
        return []

    def digest(self) -> str:
        """A hash of every profile that the store could load, whether it has or not."""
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
    """The profile name that a measurement file implies: its stem, less any `.measurements`."""
    return measurements.stem.removesuffix(_MEASUREMENTS)


def noise_beside(measurements: Path) -> Path | None:
    """The noise table that a `Recorder` wrote along with these measurements, if there is one."""
    path = measurements.with_name(name_of(measurements) + _NOISE)
    return path if path.is_file() else None


def _profile_names(folder: Path) -> list[str]:
    stems = (path.stem for path in folder.glob("[!.]*.json"))
    return sorted(stem for stem in stems if not stem.endswith(_MEASUREMENTS))


def _checked(name: str) -> str:
    """Return `name`, or refuse it if it cannot be part of a file's name in the folder."""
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


class GpuTypeStore(ProfileStore):
    """A store in which a workload's name also finds its profiles for the cluster's GPU types."""

    def __init__(self, store: ProfileStore, gpu_types: Sequence[str]) -> None:
        super().__init__(store.directory)
        self._store, self._stored_names = store, store.own_names()
        self._typed_names: dict[str, dict[str, str]] = {}
        """For each workload, the name of its profile on each GPU type."""
        for gpu_type in filter(None, map(str.casefold, gpu_types)):
            for name in self._stored_names:
                if name.casefold().endswith(f".{gpu_type}"):
                    workload = name[: -len(gpu_type) - 1]
                    self._typed_names.setdefault(workload, {})[gpu_type] = name

    def own_names(self) -> list[str]:
        """The user's profiles, with those of one workload's GPU types listed as that workload."""
        typed = {name for by_type in self._typed_names.values() for name in by_type.values()}
        return sorted({*self._stored_names, *self._typed_names} - typed)

    def assignable_names(self) -> list[str]:
        return self.own_names() if self._store.assignable_names() else []

    def find(self, names: Iterable[str]) -> dict[str, str]:
        names = list(names)
        return super().find(names) | self._store.find(names)

    def load(self, name: str) -> Profile:
        """The profile of this name, or else the workload's profile on its first GPU type."""
        if gpu_type := self.type_of(name):
            return self.by_type(name)[gpu_type].model_copy(update={"name": name})
        return self._store.load(name)

    def by_type(self, name: str) -> dict[str, Profile]:
        """A workload's profile on each GPU type that has one."""
        typed_names = self._typed_names.get(name, {})
        return {gpu_type: self._store.load(typed) for gpu_type, typed in typed_names.items()}

    def type_of(self, name: str) -> str:
        """The GPU type whose profile `load` gives for this name, or "" if it needs none."""
        if name not in self._typed_names or self._store.find([name]):
            return ""
        return next(iter(self._typed_names[name]))
