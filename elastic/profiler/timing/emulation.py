"""Running the first rank of a large job by itself, over PyTorch's fake process group.

Every collective is caught on its way through PyTorch's dispatcher, whoever calls it: Python, DDP's
C++ or compiled code. It ends at once, with results as if all ranks were like this one. While a step
is traced, each is noted with when it could start and when its result was needed.
"""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future

from elastic.profiler.grid import RankLayout
from elastic.profiler.machine import Mark, RankDevice
from elastic.profiler.timing.collectives import KIND_BY_OPERATOR, CollectiveCall, read_call
from elastic.profiler.timing.steps import StepRecord
from elastic.profiles.collectives import Collective, CollectiveKind

_KEY = torch._C.DispatchKey.BackendSelect  # the last before a device's own kernel, and unused here
_MOST_COUNTERS = 1024
_RECEIVED_SCALE, _LEAST_PLAUSIBLE = 0.02, 1e-4


@dataclass(eq=False)
class Launch:
    """A collective of the step that is being traced."""

    kind: CollectiveKind
    size_bytes: int
    ranks: tuple[int, ...]
    start: Mark
    filled: Mark | None
    """When its made-up results had been written, if that held up compute."""
    needed: Mark | None = None


class FakeWorld:
    """Makes this process rank 0 of a layout's ranks, from its next `init_process_group` on."""

    def __init__(self, layout: RankLayout) -> None:
        self._layout = layout
        self._trace: CollectiveTrace | None = None
        per_node = math.ceil(layout.gpus / layout.nodes)
        sizes = {"WORLD_SIZE": layout.gpus, "ROLE_WORLD_SIZE": layout.gpus}
        sizes |= {"LOCAL_WORLD_SIZE": per_node, "GROUP_WORLD_SIZE": layout.nodes}
        os.environ.update({name: str(size) for name, size in sizes.items()})
        _make_every_group_fake(layout.gpus)

        # Each library's kernels last only as long as it does.
        library: Any = torch.library.Library
        self._collectives, self._waits = (
            library("c10d", "IMPL"),
            library("_c10d_functional", "IMPL"),
        )
        for name in KIND_BY_OPERATOR:
            if hasattr(torch.ops.c10d, name):
                operator = getattr(torch.ops.c10d, name).default
                self._collectives.impl(name, partial(self._run, operator), _KEY.name)
        self._collectives.impl("monitored_barrier_", lambda *_: None, _KEY.name)
        self._waits.impl("wait_tensor", self._wait_tensor, _KEY.name, with_keyset=True)

    @contextmanager
    def traced(self, device: RankDevice) -> Iterator["CollectiveTrace"]:
        """Note the collectives that run meanwhile, with the current stream as that of compute."""
        self._trace = CollectiveTrace(device, self._layout)
        try:
            with self._trace.watching_waits():
                yield self._trace
        finally:
            self._trace = None

    def _run(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        call = read_call(operator, args, kwargs)
        if self._trace and len(call.ranks) > 1:
            self._trace.run(call, partial(_fill, operator._opname, call))
        else:
            _fill(operator._opname, call)
        future: Any = torch.futures.Future()
        future.set_result(call.outputs)
        work = _create_work_from_future(future).boxed()
        return (args[0], work) if len(operator._schema.returns) == 2 else work

    def _wait_tensor(self, keys: Any, tensor: Tensor) -> Any:
        if self._trace:
            self._trace.wait_for([tensor])
        return torch.ops._c10d_functional.wait_tensor.default.redispatch(keys.remove(_KEY), tensor)


def _make_every_group_fake(ranks: int) -> None:
    """Whatever backend and rendezvous a script asks for, give it the fake one, with no peers."""
    import_module("torch.testing._internal.distributed.fake_pg")  # which registers the backend
    c10d: Any = dist.distributed_c10d
    make_group = c10d._new_process_group_helper

    def make_fake_group(*args: Any, **options: Any) -> Any:
        size, rank, members, backend, *rest = args
        for name in options.keys() & {"backend_options", "device_id"}:
            options[name] = None
        group, store = make_group(size, rank, members, dist.Backend("fake"), *rest, **options)
        if group in c10d._world.pg_map:  # `get_backend` must say what a script expects
            c10d._world.pg_map[group] = backend, store
        return group, store

    c10d._new_process_group_helper = make_fake_group
    c10d.rendezvous = lambda *_, **__: iter([(dist.HashStore(), 0, ranks)])  # type: ignore[attr-defined]


@torch.no_grad()
def _fill(operator: str, call: CollectiveCall) -> None:
    """Write a collective's results. Zeros or stale memory would change speed and control flow."""
    if call.kind == "all_reduce" or (call.kind == "reduce" and not call.arguments["root_rank"]):
        # A count or a loss must add up. Gradients and activations are plausible as they are.
        reduction = call.arguments.get("reduce_op")
        if reduction is not None and reduction.op() == dist.ReduceOp.SUM.value:
            for tensor in call.outputs:
                if (
                    tensor.ndim < 2
                    and tensor.numel() <= _MOST_COUNTERS
                    and tensor.dtype != torch.bool
                ):
                    tensor.mul_(len(call.ranks))
    elif operator.startswith("recv") or (call.kind == "broadcast" and call.arguments["root_rank"]):
        for tensor in call.outputs:
            _fill_received(tensor, is_broadcast=call.kind == "broadcast")
    elif call.kind in ("all_gather", "reduce_scatter", "all_to_all") and call.inputs:
        # Either each input has as many outputs in a row, or each output as many inputs.
        for index, output in enumerate(call.outputs):
            _tile(output, call.inputs[index * len(call.inputs) // len(call.outputs)])


def _fill_received(tensor: Tensor, *, is_broadcast: bool) -> None:
    """Make up what another rank sent. This rank's own values stay, where they are plausible."""
    if tensor.is_floating_point():
        is_plausible = (tensor.abs() > _LEAST_PLAUSIBLE) & (tensor.abs() < 1 / _LEAST_PLAUSIBLE)
        tensor.copy_(tensor.where(is_plausible, _RECEIVED_SCALE * torch.randn_like(tensor)))
    elif not is_broadcast:
        raise RuntimeError(
            "an emulated rank cannot be sent integers or objects, as the stage of a pipeline is. "
            "Measure it on real GPUs, without --emulate-gpus"
        )


def _tile(output: Tensor, source: Tensor) -> None:
    """Fill a tensor with as many copies of another as it holds, or with the start of one."""
    values = source.reshape(-1)[: output.numel()]
    if not values.numel():
        return
    flat = output.view(-1) if output.is_contiguous() else output.new_empty(output.numel())
    copies, rest = divmod(flat.numel(), values.numel())
    # FSDP gathers in place: its own shard is already at the start.
    done = 1 if flat.data_ptr() == values.data_ptr() else 0
    flat[done * len(values) : copies * len(values)].view(-1, len(values)).copy_(values)
    if rest:
        flat[-rest:].copy_(values[:rest])
    if not output.is_contiguous():
        output.copy_(flat.view(output.shape))


class CollectiveTrace:
    """The collectives of one step, each with the marks that say how far compute could hide it.

    One is needed when the stream of compute waits for it: at once if it blocks, at a `wait` if it
    is asynchronous, or when that stream waits for another on which it ran, as under FSDP on a GPU.
    """

    def __init__(self, device: RankDevice, layout: RankLayout) -> None:
        self._device, self._layout, self._compute = device, layout, device.stream()
        self._launches: list[Launch] = []
        self._unwaited: dict[int, Launch] = {}
        """The asynchronous collectives, by the address of their result."""
        self._by_stream: defaultdict[Any, set[Launch]] = defaultdict(set)
        """For each other stream, the collectives that its later work must follow."""

    def run(self, call: CollectiveCall, fill: Callable[[], None]) -> None:
        """Note a collective, whose results `fill` writes."""
        stream, start = self._device.stream(), self._device.mark()
        fill()
        filled = self._device.mark() if stream == self._compute else None
        launch = Launch(call.kind, call.size_bytes, call.ranks, start, filled)
        self._launches.append(launch)
        if call.arguments.get("async_op", True) and call.outputs:
            self._unwaited[_address(call.outputs[0])] = launch
        else:
            self._hold_up(stream, {launch})

    def wait_for(self, results: Sequence[Tensor]) -> None:
        """Note that the current stream waits for the collective that gives these results."""
        if results and (launch := self._unwaited.pop(_address(results[0]), None)):
            self._hold_up(self._device.stream(), {launch})

    @contextmanager
    def watching_waits(self) -> Iterator[None]:
        """Meanwhile, see each wait for a collective, and each of one CUDA stream for another."""

        def on_wait(work: Any, _: object, *__: object) -> None:
            self.wait_for(work.get_future().value())

        def on_record_event(stream: Any, event: Any, *_: object) -> None:
            event.elastic_follows = set(self._by_stream[stream])

        def on_wait_event(stream: Any, _: object, event: Any) -> None:
            self._hold_up(stream, getattr(event, "elastic_follows", set()))

        with (
            _calling_after(dist.Work, "wait", on_wait),
            _calling_after(torch.cuda.Stream, "record_event", on_record_event),
            _calling_after(torch.cuda.Stream, "wait_event", on_wait_event),
        ):
            yield

    def fill_s(self) -> float:
        """The time that compute lost to writing results, which a real collective's time covers."""
        return sum(map(self._fill_s, self._launches))

    def last_pass(
        self, step: StepRecord, is_within_replica: Callable[[tuple[int, ...]], bool]
    ) -> list[Collective]:
        """The collectives that the step would have had, if it had only its last pass."""

        def time_s(mark: Mark) -> float:
            return self._device.seconds_between(step.start, mark)

        filled_s = [(time_s(one.filled), self._fill_s(one)) for one in self._launches if one.filled]
        pass_ends_s = [time_s(end.mark) for end in step.pass_ends]
        begin_s = pass_ends_s[-2] if step.passes == len(pass_ends_s) > 1 else 0.0

        def clock_s(at_s: float) -> float:
            lost_s = sum(fill_s for end_s, fill_s in filled_s if begin_s < end_s <= at_s)
            return round(max(0.0, at_s - begin_s - lost_s), 7)

        def shape(launch: Launch) -> object:
            return launch.kind, launch.size_bytes, launch.ranks

        starts_s = {launch: time_s(launch.start) for launch in self._launches}
        in_last_pass = {shape(one) for one, start_s in starts_s.items() if start_s >= begin_s}
        # DDP waits in C++, where it cannot be seen, as soon as it has started its last bucket.
        last_unseen_s = max((s for one, s in starts_s.items() if not one.needed), default=0.0)
        collectives = []
        for launch, start_s in starts_s.items():
            # ZeRO gathers its weights once, after the optimizer, which is before the first pass.
            if start_s < begin_s and shape(launch) in in_last_pass:
                continue
            needed_s = time_s(launch.needed) if launch.needed else max(start_s, last_unseen_s)
            collective = Collective(
                kind=launch.kind,
                size_bytes=launch.size_bytes,
                gpus=len(launch.ranks),
                nodes=len(set(map(self._layout.node_of, launch.ranks))),
                start_s=clock_s(start_s),
                needed_s=clock_s(needed_s),
                is_within_replica=is_within_replica(launch.ranks),
            )
            collectives.append(collective)
        return collectives

    def _fill_s(self, launch: Launch) -> float:
        return self._device.seconds_between(launch.start, launch.filled) if launch.filled else 0.0

    def _hold_up(self, stream: Any, launches: set[Launch]) -> None:
        """Note that a stream's later work must follow these collectives."""
        launches = {launch for launch in launches if launch.needed is None}
        if stream != self._compute:
            self._by_stream[stream] |= launches
        elif launches:
            mark = self._device.mark(self._compute)
            for launch in launches:
                launch.needed = mark


def _address(tensor: Tensor) -> int:
    return id(tensor) if tensor.is_sparse else tensor.untyped_storage().data_ptr()


@contextmanager
def _calling_after(owner: type, name: str, hook: Callable[..., None]) -> Iterator[None]:
    """Meanwhile, give `hook` the object, the result and the arguments of each call of a method."""
    real = getattr(owner, name)

    @wraps(real)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = real(self, *args, **kwargs)
        hook(self, result, *args, *kwargs.values())
        return result

    setattr(owner, name, method)
    try:
        yield
    finally:
        setattr(owner, name, real)
