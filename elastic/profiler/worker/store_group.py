"""How the ranks of a script share their timings, without touching its own process group."""

import json
import os
import threading
from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np

from elastic.profiler.launch import messages


class StoreGroup:
    """A `RankGroup` that talks through torchrun's store."""

    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks, self._turns = rank, ranks, count()
        # Read now, since scripts often set these to something else.
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._rendezvous = messages.Rendezvous(host, port, "elastic-script")
        self._store = messages.connect_to_store(self._rendezvous)

    def barrier(self) -> None:
        """Nothing is needed: the exchange that ends each round lines the ranks up."""

    def max(self, values: Any) -> Any:
        return self._reduce(values, lambda each: np.max(each, axis=0).tolist())

    def gather(self, value: Any) -> list[Any]:
        return list(self._reduce(value, list))

    def announce_end(self) -> None:
        """Tell the other ranks that the first has its answer."""
        self._store.set("over", "")

    def on_end(self, callback: Callable[[], None]) -> None:
        """Call back from another thread at `announce_end`, since this one may be stuck waiting."""
        store = messages.connect_to_store(self._rendezvous)

        def wait() -> None:
            store.get("over")
            callback()

        threading.Thread(target=wait, daemon=True).start()

    def _reduce(self, own: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """The first rank combines all of the ranks' values, and every rank gets the result."""
        if self._ranks == 1:
            return combine([own])
        turn = next(self._turns)
        if self._rank:
            self._store.set(f"{turn}/{self._rank}", json.dumps(own))
            return json.loads(self._store.get(f"{turn}/all"))
        others = self._store.multi_get([f"{turn}/{rank}" for rank in range(1, self._ranks)])
        result = combine([own, *map(json.loads, others)])
        self._store.set(f"{turn}/all", json.dumps(result))
        return result
