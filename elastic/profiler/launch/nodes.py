"""Where torchrun or Slurm has put this process, and how the nodes of a run hear from each other."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

from elastic.common.errors import ElasticError, InputError
from elastic.common.torchrun import address_towards, interface_towards
from elastic.sites.slurm import allocation

_FIRST_PORT, _PORTS = 20_000, 10_000
_POLL_S = 0.1
_JOINING_TIMEOUTS = 5  # nodes start at different times, and may import torch from a slow disk
_LEAVING_S = 5.0


class LaunchEnvironment(NamedTuple):
    """This task's place among those that a launcher started. The default is a task on its own."""

    node: int = 0
    nodes: int = 1
    local_rank: int = 0
    """This task's index on its node. Only the first acts: it starts workers of its own."""
    tasks_per_node: int = 1
    host: str = ""
    port: int = 0
    has_store: bool = False
    """Whether the launcher already serves a key-value store at that host and port."""
    attempt: str = ""
    """torchrun's count of restarts, which keeps one attempt's keys apart from another's."""


def launch_environment(env: Mapping[str, str] = os.environ) -> LaunchEnvironment:
    """Read this task's place from the variables that torchrun or srun sets."""
    if "TORCHELASTIC_RUN_ID" in env:
        return LaunchEnvironment(
            node=int(env["GROUP_RANK"]),
            nodes=int(env["GROUP_WORLD_SIZE"]),
            local_rank=int(env["LOCAL_RANK"]),
            tasks_per_node=int(env["LOCAL_WORLD_SIZE"]),
            host=env["MASTER_ADDR"],
            port=int(env["MASTER_PORT"]),
            has_store=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
            attempt=env.get("TORCHELASTIC_RESTART_COUNT", ""),
        )
    if not (task := allocation.step_task(env)):
        return LaunchEnvironment()
    port = _FIRST_PORT + (16 * task.job_id + task.step_id) % _PORTS
    return LaunchEnvironment(
        node=task.node,
        nodes=task.nodes,
        local_rank=task.local_id,
        tasks_per_node=max(1, task.tasks // task.nodes),
        host=env.get("MASTER_ADDR") or task.first_host,
        port=int(env.get("MASTER_PORT", port)),
    )


class NodeChannel:
    """Shares each node's state with the others, and notices when a node is lost.

    Each node keeps a JSON object of its state in the launcher's key-value store. The first node
    reads all the others', and they read its. Only a thread touches the store, so that no wait is
    unbounded.
    """

    def __init__(self, env: LaunchEnvironment, timeout_s: float) -> None:
        self.env = env
        self.others = [0] if env.node else list(range(1, env.nodes))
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

    def publish(self, **state: Any) -> None:
        """Set these keys of this node's state. The others see them a moment later."""
        self._own = self._own | state

    def read(self, node: int, key: str) -> Any:
        """The latest value of one key of another node's state, or None."""
        return self._states.get(node, {}).get(key)

    def name(self, node: int) -> str:
        """What to call a node in a message."""
        host = self.read(node, "host")
        return f"node {node}" + (f" ({host})" if host else "")

    def check(self) -> None:
        """Raise if a node has failed or is lost."""
        for node in self.others:
            if (left := self.read(node, "left")) and left["error"]:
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
        """Wait until `is_ready` is true or the time is up. Raises as `check` does."""
        ends_s = None if at_most_s is None else time.monotonic() + at_most_s
        while not is_ready() and (ends_s is None or time.monotonic() < ends_s):
            self.check()
            time.sleep(_POLL_S / 2)

    def hellos(self) -> dict[int, Any]:
        """Wait until all the other nodes have published a `hello`, and return them by node."""
        self.wait(lambda: all(self.read(node, "hello") for node in self.others))
        return {node: self.read(node, "hello") for node in self.others}

    def interface(self) -> str | None:
        """The network interface that leads to the others.

        Gloo's own guess, from the host's name, is often the loopback.
        """
        target = self.env.host if self.env.node else self.read(1, "address")
        return interface_towards(target)

    def leave(self, error: BaseException | None) -> None:
        """Tell the others that this node is leaving, and with which error if any."""
        if not self.others:
            return
        message = None if error is None else str(error) or "it was interrupted."
        self.publish(left={"error": message, "is_input": isinstance(error, InputError)})
        # The first node may be serving the store, so it stays until the others have read that.
        live = [n for n in self._states if time.monotonic() - self._heard_s[n] < _LEAVING_S]
        awaited = [] if self.env.node else live
        ends_s = time.monotonic() + _LEAVING_S
        while self._thread.is_alive() and time.monotonic() < ends_s:
            if "left" in self._published and all(self.read(node, "left") for node in awaited):
                break
            time.sleep(_POLL_S / 2)
        self._is_over.set()
        self._thread.join(1)

    def _exchange(self) -> None:
        """The thread's loop: write this node's state with a rising heartbeat, and read others'."""
        from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

        node, host, port = self.env.node, self.env.host, self.env.port
        try:
            shared = TCPStore(
                host,
                port,
                is_master=not (node or self.env.has_store),
                timeout=timedelta(seconds=_JOINING_TIMEOUTS * self._timeout_s),
                wait_for_workers=False,
            )
            store = PrefixStore(f"elastic{self.env.attempt}", shared)
            address, beat = address_towards(host), 0
            while not self._is_over.wait(_POLL_S):
                beat, own = beat + 1, self._own
                store.set(str(node), json.dumps(own | {"beat": beat, "address": address}))
                self._published = own
                for other in self.others:
                    if other in self._states or store.check([str(other)]):
                        state = json.loads(store.get(str(other)))
                        if state["beat"] != self.read(other, "beat"):
                            self._heard_s[other] = time.monotonic()
                        self._states[other] = state
        except (RuntimeError, OSError) as error:
            self._fault = f"the store at {host}:{port} failed ({str(error).splitlines()[0]})"


@contextmanager
def join_nodes(env: LaunchEnvironment, timeout_s: float) -> Iterator[NodeChannel]:
    """Open the channel to the other nodes, and tell them how the block ends.

    On one node there are no others, and nothing is sent.
    """
    if env.nodes > 1:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or each fault prints a C++ stack
        import torch.distributed  # noqa: F401  (here, so that its seconds do not count as silence)

        if "MASTER_ADDR" not in os.environ:
            env = env._replace(host=allocation.node_address(env.host))
    channel = NodeChannel(env, timeout_s)
    try:
        yield channel
    except BaseException as error:
        channel.leave(error)
        raise
    channel.leave(None)
