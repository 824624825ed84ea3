"""Profiles by GPU type: `bert.a100` is the workload `bert` on a pool of that type."""

from collections.abc import Iterable, Sequence

from elastic.profiles.profile import Profile
from elastic.profiles.store import ProfileStore


class TypedStore(ProfileStore):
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

    def stand_in_names(self) -> list[str]:
        return self.own_names() if self._store.stand_in_names() else []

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
