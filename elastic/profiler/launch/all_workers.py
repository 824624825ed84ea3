"""One layout's workers on all of its nodes. The first node gives commands, and the others follow.

A command is the first node's request to its own workers, as JSON. It has a `number`, which the
other nodes' reports repeat, and a `group`, which changes whenever new workers are needed.
"""

import itertools
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, get_args

from elastic.profiler.grid import RankLayout
from elastic.profiler.launch import messages
from elastic.profiler.launch.failures import Failed, WorkerError
from elastic.profiler.launch.local_workers import LocalWorkers
from elastic.profiler.launch.nodes import NodeChannel
from elastic.profiler.launch.script_workers import ScriptWorkers

_REQUEST_TYPES = {kind.__name__: kind for kind in get_args(messages.Request)}
_REPORTS_WAIT_S = 1.0  # after a failure, for the other nodes to say what they saw
_numbers = itertools.count(1)


class AllWorkers:
    """The first node's handle on the workers, which start on first use and after a failure."""

    def __init__(
        self,
        spec: messages.WorkerSpec,
        layout: RankLayout,
        channel: NodeChannel,
        on_progress: Callable[[str], None] = lambda activity: None,
    ) -> None:
        self._spec, self._layout, self._channel = spec, layout, channel
        self._on_progress, self._other_nodes = on_progress, range(1, layout.real.nodes)
        self._local: LocalWorkers | None = None
        self._group = self._command_number = 0
        self.start_s = 0.0
        """How long the present workers took to be ready."""

    def start(self) -> LocalWorkers:
        """Start the workers unless they are running, and return those of this node."""
        if not self._local:
            began_s, self._group = time.monotonic(), next(_numbers)
            self._local = _local_workers(
                self._spec, self._layout, self._channel, self._group, self._check, self._on_progress
            )
            self._command(self._local, None)
            self.start_s = time.monotonic() - began_s
        return self._local

    def ask(self, request: messages.Request) -> Any:
        """Rank 0's answer, once all ranks have answered. Raises `WorkerError` if one cannot."""
        return self._command(self.start(), request)

    def close(self) -> None:
        """End the workers on every node."""
        self._channel.publish(command=None)
        if self._local:
            self._local.close()
        self._local = None

    def _command(self, local: LocalWorkers, request: messages.Request | None) -> Any:
        self._command_number = next(_numbers)
        command = {"number": self._command_number, "group": self._group, "layout": self._layout}
        encoded = (type(request).__name__, request) if request else None
        self._channel.publish(command=command | {"request": encoded})
        try:
            answer = local.ask(request)
            self._channel.wait(self._all_reported)
            self._check()
        except WorkerError as error:
            if error.failure.recovered:
                raise
            self._channel.wait(self._all_reported, _REPORTS_WAIT_S)
            failures = [error.failure, *self._failures_elsewhere()]
            self.close()
            raise WorkerError(max(failures, key=Failed.precedence)) from None
        return answer

    def _reports(self) -> dict[int, Any]:
        """The other nodes' reports on the present command, by node."""
        reports = {node: self._channel.read(node, "report") for node in self._other_nodes}
        return {node: r for node, r in reports.items() if r and r["number"] == self._command_number}

    def _all_reported(self) -> bool:
        return len(self._reports()) == len(self._other_nodes)

    def _failures_elsewhere(self) -> list[Failed]:
        failures = []
        for node, report in self._reports().items():
            if report["failure"]:
                failure, where = Failed(**report["failure"]), self._channel.name(node)
                failures.append(replace(failure, message=f"{failure.message}, on {where}"))
        return failures

    def _check(self) -> None:
        self._channel.check()
        if failures := self._failures_elsewhere():
            raise WorkerError(failures[0])


class _OutdatedError(Exception):
    """The first node has given up on the command under way."""


def follow(spec: messages.WorkerSpec, channel: NodeChannel) -> None:
    """On a node other than the first, run its share of each command until the first is done."""
    local: LocalWorkers | None = None
    command: Any = None

    def is_outdated() -> bool:
        return bool(channel.read(0, "command") != command or channel.read(0, "left"))

    def check() -> None:
        channel.check()
        if is_outdated():
            raise _OutdatedError

    try:
        while True:
            channel.wait(is_outdated)
            channel.check()
            if channel.read(0, "left"):
                return
            last, command = command, channel.read(0, "command")
            if local and not (command and command["group"] == last["group"]):
                local.close()
                local = None
            if not command:
                continue
            layout = RankLayout(*command["layout"])
            if channel.env.node >= layout.real.nodes:
                continue
            local = local or _local_workers(spec, layout, channel, command["group"], check)
            request, failure = command["request"], None
            try:
                local.ask(_REQUEST_TYPES[request[0]](*request[1]) if request else None)
            except WorkerError as error:
                failure = asdict(error.failure)
            except _OutdatedError:
                local.keep_logs()  # what stopped the first node may show only here
                continue
            channel.publish(report={"number": command["number"], "failure": failure})
    finally:
        if local:
            local.close()


def _local_workers(
    spec: messages.WorkerSpec,
    layout: RankLayout,
    channel: NodeChannel,
    group: int,
    check_nodes: Callable[[], None],
    on_progress: Callable[[str], None] = lambda activity: None,
) -> LocalWorkers:
    env, rendezvous, interface = channel.env, None, None
    if layout.real.nodes > 1:
        rendezvous = messages.Rendezvous(env.host, env.port, f"elastic{env.attempt}-group{group}")
        interface = channel.interface()
    launch = messages.WorkerLaunch(spec, layout, env.node, rendezvous)
    if isinstance(spec, messages.TrainingSpec) and spec.script:
        return ScriptWorkers(launch, on_progress, check_nodes, interface)
    return LocalWorkers(launch, on_progress, check_nodes, interface)
