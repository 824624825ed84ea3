"""How the nodes of one run hear from each other, and notice when one is lost.

Each node keeps a JSON object of its state in the launcher's key-value store. The first node reads
all the others', and they read its. Only a thread touches the store, so no wait is unbounded.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from elastic.errors import ElasticError, InputError
from elastic.profiler.launch.environment import LaunchEnvironment, address_of
from elastic.torchrun import address_towards, interface_towards

_POLL_S = 0.1
_JOINING_TIMEOUTS = 5  # nodes start at different times, and may import torch from a slow disk
_PARTING_S = 5.0


class NodeChannel:
    def __init__(self, launched: LaunchEnvironment, timeout_s: float) -> None:
        self.launched = launched
        self.others = [0] if launched.node else list(range(1, launched.nodes))
        self._timeout_s = timeout_s
        self._own: dict[str, Any] = {"host": socket.gethostname()}
        self._published: dict[str, Any] = {}
        self._states: dict[int, dict[str, Any]] = {}
        self._heard_s = dict.fromkeys(self.others, time.monotonic())
        self._fault: str | None = None
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._exchange, daemon=True)
        if self.others:
            self._thread.start()

    def say(self, **state: Any) -> None:
        self._own = self._own | state

    def heard(self, node: int, key: str) -> Any:
        return self._states.get(node, {}).get(key)

    def name(self, node: int) -> str:
        host = self.heard(node, "host")
        return f"node {node}" + (f" ({host})" if host else "")

    def check(self) -> None:
        """Raise if a node has failed or is lost."""
        for node in self.others:
            if (left := self.heard(node, "left")) and left["error"]:
                kind = InputError if left["is_input"] else ElasticError
                raise kind(f"On {self.name(node)}: {left['error']}")
            limit_s = self._timeout_s * (1 if node in self._states else _JOINING_TIMEOUTS)
            if not left and (self._fault or time.monotonic() - self._heard_s[node] > limit_s):
                what = "was lost" if node in self._states else "never joined"
                cause = self._fault or f"nothing was heard from it for {limit_s:g} s"
                raise ElasticError(
                    f"{self.name(node).capitalize()} {what}: {cause}. Check it and the network, "
                    "or raise --node-timeout. What had been measured is saved, and a rerun resumes."
                )

    def wait(self, is_ready: Callable[[], object], at_most_s: float | None = None) -> None:
        ends_s = None if at_most_s is None else time.monotonic() + at_most_s
        while not is_ready() and (ends_s is None or time.monotonic() < ends_s):
            self.check()
            time.sleep(_POLL_S / 2)

    def greetings(self) -> dict[int, Any]:
        """What each of the others has said as its `hello`, once all have."""
        self.wait(lambda: all(self.heard(node, "hello") for node in self.others))
        return {node: self.heard(node, "hello") for node in self.others}

    def interface(self) -> str | None:
        """The network interface that leads to the others.

        Gloo's own guess, from the host's name, is often the loopback.
        """
        target = self.launched.host if self.launched.node else self.heard(1, "address")
        return interface_towards(target)

    def leave(self, error: BaseException | None) -> None:
        if not self.others:
            return
        message = None if error is None else str(error) or "it was interrupted."
        self.say(left={"error": message, "is_input": isinstance(error, InputError)})
        # The first node may be serving the store, so it stays until the others have read that.
        live = [n for n in self._states if time.monotonic() - self._heard_s[n] < _PARTING_S]
        awaited = [] if self.launched.node else live
        ends_s = time.monotonic() + _PARTING_S
        while self._thread.is_alive() and time.monotonic() < ends_s:
            if "left" in self._published and all(self.heard(node, "left") for node in awaited):
                break
            time.sleep(_POLL_S / 2)
        self._is_over.set()
        self._thread.join(1)

    def _exchange(self) -> None:
        from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

        node, host, port = self.launched.node, self.launched.host, self.launched.port
        try:
            shared = TCPStore(
                host,
                port,
                is_master=not (node or self.launched.has_store),
                timeout=timedelta(seconds=_JOINING_TIMEOUTS * self._timeout_s),
                wait_for_workers=False,
            )
            store = PrefixStore(f"elastic{self.launched.attempt}", shared)
            address, beat = address_towards(host), 0
            while not self._is_over.wait(_POLL_S):
                beat, own = beat + 1, self._own
                store.set(str(node), json.dumps(own | {"beat": beat, "address": address}))
                self._published = own
                for other in self.others:
                    if other in self._states or store.check([str(other)]):
                        self._note(other, json.loads(store.get(str(other))))
        except (RuntimeError, OSError) as error:
            self._fault = f"the store at {host}:{port} failed ({str(error).splitlines()[0]})"

    def _note(self, node: int, state: dict[str, Any]) -> None:
        if state["beat"] != self.heard(node, "beat"):
            self._heard_s[node] = time.monotonic()
        self._states[node] = state


@contextmanager
def joined(launched: LaunchEnvironment, timeout_s: float) -> Iterator[NodeChannel]:
    """The others are told how this node leaves. On one node there are none, and nothing is sent."""
    if launched.nodes > 1:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or each fault prints a C++ stack
        import torch.distributed  # noqa: F401  (here, so that its seconds do not count as silence)

        launched = launched._replace(host=address_of(launched))
    channel = NodeChannel(launched, timeout_s)
    try:
        yield channel
    except BaseException as error:
        channel.leave(error)
        raise
    channel.leave(None)
