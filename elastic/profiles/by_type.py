"""Profiles by GPU type: `bert.a100` is the workload `bert` on a pool of that type."""

from collections.abc import Iterable, Sequence

from elastic.profiles.profile import Profile
from elastic.profiles.store import ProfileStore


class TypedStore(ProfileStore):
    """A store in which a workload is also known by the stem of its typed profiles."""

    def __init__(self, store: ProfileStore, gpu_types: Sequence[str]) -> None:
        super().__init__(store.directory)
        self._store, self._own = store, store.own_names()
        self._typed: dict[str, dict[str, str]] = {}
        for gpu_type in filter(None, map(str.casefold, gpu_types)):
            for name in self._own:
                if name.casefold().endswith(f".{gpu_type}"):
                    self._typed.setdefault(name[: -len(gpu_type) - 1], {})[gpu_type] = name

    def own_names(self) -> list[str]:
        typed = {name for by_type in self._typed.values() for name in by_type.values()}
        return sorted({*self._own, *self._typed} - typed)

    def stand_in_names(self) -> list[str]:
        return self.own_names() if self._store.stand_in_names() else []

    def find(self, names: Iterable[str]) -> dict[str, str]:
        names = list(names)
        return super().find(names) | self._store.find(names)

    def load(self, name: str) -> Profile:
        """A stem with no profile of its own has that of the first type."""
        typed = list(self.by_type(name).values())
        if typed and not self._store.find([name]):
            return typed[0].model_copy(update={"name": name})
        return self._store.load(name)

    def by_type(self, name: str) -> dict[str, Profile]:
        return {kind: self._store.load(own) for kind, own in self._typed.get(name, {}).items()}

    def type_of(self, name: str) -> str:
        """The type that `load` took it from, or "" for a profile of its own."""
        return "" if self._store.find([name]) else next(iter(self._typed.get(name, ())), "")
