"""One layout's workers on all of its nodes. The first node gives orders, and the others follow."""

import itertools
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, get_args

from elastic.profiler.launch.layouts import RankLayout
from elastic.profiler.launch.local_workers import LocalWorkers, WorkerError
from elastic.profiler.launch.messages import Failed, Meeting, Request, WorkerSpec
from elastic.profiler.launch.node_channel import NodeChannel
from elastic.profiler.launch.script_workers import ScriptWorkers
from elastic.profiler.workloads.script import Script

_REQUESTS = {kind.__name__: kind for kind in get_args(Request)}
_HEARING_OUT_S = 1.0
_numbers = itertools.count(1)


class AllWorkers:
    """The workers start on first use, and again after a failure that ended them."""

    def __init__(
        self,
        spec: WorkerSpec,
        layout: RankLayout,
        channel: NodeChannel,
        heard: Callable[[str], None],
    ) -> None:
        self.start_s = 0.0
        """How long the present workers took to be ready."""
        self._spec = spec
        self._layout = layout
        self._channel = channel
        self._heard = heard
        self._local: LocalWorkers | None = None
        self._set_number = self._order_number = 0

    def start(self) -> None:
        if self._local:
            return
        began_s, self._set_number = time.monotonic(), next(_numbers)
        self._local = _local_workers(
            self._spec, self._layout, self._channel, self._set_number, self._heard, self._watch
        )
        self._order(self._local, None)
        self.start_s = time.monotonic() - began_s

    def ask(self, request: Request) -> Any:
        """Rank 0's answer, once all ranks have answered. Raises `WorkerError` if one cannot."""
        self.start()
        assert self._local
        return self._order(self._local, request)

    def close(self) -> None:
        self._channel.say(order=None)
        if self._local:
            self._local.close()
        self._local = None

    def _order(self, local: LocalWorkers, request: Request | None) -> Any:
        self._order_number = next(_numbers)
        order = {"number": self._order_number, "group": self._set_number, "layout": self._layout}
        self._channel.say(
            order=order | {"request": request and (type(request).__name__, asdict(request))}
        )
        try:
            answer = local.ask(request)
            self._channel.wait(self._all_reported)
            self._watch()
        except WorkerError as error:
            if error.failure.recovered:
                raise
            self._channel.wait(self._all_reported, _HEARING_OUT_S)
            failures = [error.failure, *self._failures_elsewhere()]
            self.close()
            raise WorkerError(max(failures, key=lambda failure: failure.weight)) from None
        return answer

    def _reports(self) -> dict[int, Any]:
        reports = {
            node: self._channel.heard(node, "report") for node in range(1, self._layout.nodes)
        }
        return {node: r for node, r in reports.items() if r and r["number"] == self._order_number}

    def _all_reported(self) -> bool:
        return len(self._reports()) == self._layout.nodes - 1

    def _failures_elsewhere(self) -> list[Failed]:
        found = {
            node: Failed(**r["failure"]) for node, r in self._reports().items() if r["failure"]
        }
        return [
            replace(failure, message=f"{failure.message}, on {self._channel.name(node)}")
            for node, failure in found.items()
        ]

    def _watch(self) -> None:
        self._channel.check()
        for failure in self._failures_elsewhere():
            raise WorkerError(failure)


class _OutdatedError(Exception):
    """The first node has given up on the order under way."""


def follow(spec: WorkerSpec, channel: NodeChannel) -> None:
    """Run this node's share of each order, until the first node is done."""
    local: LocalWorkers | None = None
    order: Any = None

    def is_outdated() -> bool:
        return bool(channel.heard(0, "order") != order or channel.heard(0, "left"))

    def watch() -> None:
        channel.check()
        if is_outdated():
            raise _OutdatedError

    try:
        while True:
            channel.wait(is_outdated)
            channel.check()
            if channel.heard(0, "left"):
                return
            last, order = order, channel.heard(0, "order")
            if local and not (order and order["group"] == last["group"]):
                local.close()
                local = None
            if order and channel.launched.node < (layout := RankLayout(*order["layout"])).nodes:
                local = local or _local_workers(
                    spec, layout, channel, order["group"], lambda _: None, watch
                )
                try:
                    failure = _carry_out(order["request"], local)
                except _OutdatedError:
                    local.keep_logs()  # what stopped the first node may show only here
                else:
                    channel.say(report={"number": order["number"], "failure": failure})
    finally:
        if local:
            local.close()


def _carry_out(request: Any, local: LocalWorkers) -> dict[str, Any] | None:
    try:
        local.ask(request and _REQUESTS[request[0]](**request[1]))
    except WorkerError as error:
        return asdict(error.failure)
    return None


def _local_workers(
    spec: WorkerSpec,
    layout: RankLayout,
    channel: NodeChannel,
    number: int,
    heard: Callable[[str], None],
    watch: Callable[[], None],
) -> LocalWorkers:
    where = channel.launched
    is_script = spec.training and isinstance(spec.training.blueprint, Script)
    kind = ScriptWorkers if is_script else LocalWorkers
    if layout.nodes == 1:
        return kind(spec, layout, heard, watch)
    meeting = Meeting(where.host, where.port, f"elastic{where.attempt}-group{number}")
    return kind(spec, layout, heard, watch, where.node, meeting, channel.interface())
