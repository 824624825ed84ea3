"""How a script's ranks agree, through torchrun's store and apart from its own process group."""

import json
import os
import threading
from collections.abc import Callable
from itertools import count
from typing import Any

import torch.distributed

from elastic.profiler.launch.messages import NEVER


class Peers:
    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks, self._turns = rank, ranks, count()
        # Now, since scripts often set these to something else.
        self._address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._store = self._connect()

    def combined(self, own: Any, combine: Callable[[list[Any]], Any] = list) -> Any:
        """Each rank gives a value that JSON can hold, and all get the same combination."""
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

    def say_over(self) -> None:
        self._store.set("over", "")

    def when_over(self, act: Callable[[], None]) -> None:
        """From another thread, since the first rank may stop while this one waits for it."""
        store = self._connect()

        def wait() -> None:
            store.get("over")
            act()

        threading.Thread(target=wait, daemon=True).start()

    def _connect(self) -> Any:
        stores: Any = torch.distributed
        return stores.PrefixStore("elastic-script", stores.TCPStore(*self._address, timeout=NEVER))
