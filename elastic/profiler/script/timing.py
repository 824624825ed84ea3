"""Timing a script's steps. It keeps control, so this generator yields until its next step."""

import os
import time
from collections.abc import Callable, Generator
from dataclasses import asdict
from functools import wraps
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch

from elastic.profiler import machine, nvml, steady
from elastic.profiler.launch.messages import ScriptAnswer, ScriptOrder, TimePoint
from elastic.profiler.script.batches import ScriptBatches
from elastic.profiler.script.peers import Peers
from elastic.profiler.script.traits import Traits, collectives_so_far
from elastic.profiler.worker import checkpoint
from elastic.profiler.worker.collective import Timings, as_ends
from elastic.profiler.worker.devices import CpuDevice, CudaDevice
from elastic.profiler.worker.points import RankState, TimedSteps, point_of
from elastic.profiler.worker.training_timer import LOADER_CYCLES, SYNCED_SHARE, WARM_UP_S
from elastic.profiler.workloads.script import Script
from elastic.profiles.measurements import Restart

T = TypeVar("T")
Stepping: TypeAlias = Generator[None, None, T]

_FEWEST_STEPS = 6
_MOST_PASSES_A_STEP = 5000


class ScriptError(Exception):
    """The script cannot be profiled as it is. The message follows its name."""


class _Edge(NamedTuple):
    """A step's end, with the counts so far."""

    mark: Any
    waits: int
    batches: int
    passes: int
    synced_passes: int


class ScriptTimer:
    def __init__(
        self, order: ScriptOrder, script: Script, peers: Peers, heartbeat: Callable[[str], None]
    ) -> None:
        assert order.spec.training
        self._order, self._script, self._training = order, script, order.spec.training
        self._peers, self._heartbeat, self._ranks = peers, heartbeat, order.layout.gpus
        self._cuda = order.spec.hardware.device == "cuda"
        # Its limit on memory must come before the model. A GPU is known only after a step.
        workload, neighbours = self._training.workload, len(order.layout.ranks_on(order.node))
        self._device: CpuDevice | CudaDevice = CpuDevice(
            None if self._cuda else workload, neighbours
        )
        self.batches, self._traits = ScriptBatches(time.perf_counter), Traits()
        self.steps = self._passes = self._synced_passes = 0
        self._rounds: list[list[_Edge]] = []
        self._timed: tuple[Timings, list[RankState]] | None = None
        self._alone_s: list[float] = []
        self._count_passes()

    @property
    def is_timed(self) -> bool:
        return self._timed is not None

    @property
    def can_answer(self) -> bool:
        """Whether there are enough steps for a point, if the script were stopped now."""
        return self.steps >= _FEWEST_STEPS

    def measure(self) -> Stepping[None]:
        """Begin it after the first step."""
        self._after_first_step()
        collectives = collectives_so_far()
        yield from self._round("warming up", 1)  # DDP regroups its buckets in this one
        self._check_training_is_joint(has_communicated=collectives_so_far() > collectives)
        if not isinstance(request := self._order.request, TimePoint):
            return
        cycle_s = yield from self._warm_up()
        can_skip_sync = self._ranks > 1 and bool(self._traits.wrappers)
        share = SYNCED_SHARE if can_skip_sync else 1.0
        self._device.reset_peak_memory()
        with nvml.watch(self._device.uuid) as telemetry:
            timings = yield from self._repeat(
                "timing",
                max(self._device.least_timing_s, LOADER_CYCLES * cycle_s),
                max(share * request.allowance_s, (LOADER_CYCLES + 1) * cycle_s),
                has_stalls=cycle_s > 0,
            )
        own = self._traits.checksum(), self._device.peak_memory_bytes(), asdict(telemetry)
        ranks = [
            RankState(c, peak, nvml.Telemetry(**t)) for c, peak, t in self._peers.combined(own)
        ]
        self._timed = timings, ranks
        if can_skip_sync:
            for wrapper in self._traits.wrappers:
                wrapper.require_backward_grad_sync = False  # as `no_sync` does
            least_s, most_s = self._device.least_timing_s / 2, (1 - share) * request.allowance_s
            alone = yield from self._repeat("timing without communication", least_s, most_s)
            self._alone_s = alone.busy_s

    def answer(self, ending: str, advice: str) -> ScriptAnswer | None:
        """On the first rank, at any time. `ending` is what the script did, if it cut this short."""
        request, said = self._order.request, []
        if not self.steps:
            raise ScriptError(
                f"{ending} without one step of a torch.optim optimizer, so there is nothing to time"
            )
        if not isinstance(request, TimePoint):
            return None
        timings, ranks = self._timed or self._so_far(ending)
        if not self._timed:
            said.append(
                f"the script {ending} after {self.steps:,} steps, which cut the timing short. "
                + advice
            )
        counts = np.vstack([np.diff([edge[2:] for edge in one], axis=0) for one in self._rounds])
        batches, passes, synced = (round(float(np.median(one))) for one in counts.T)
        # Several loaders may feed one pass, and one batch may have several passes, as in a GAN.
        passes = max(1, min(passes, batches or passes))
        steps = TimedSteps(
            timings.times_s,
            timings.waits_s if batches else None,
            self._alone_s,
            passes,
            min(passes, max(1, synced)),
        )
        facts = self._traits.facts(self._ranks, self.batches.workers, self.batches.sequence_lengths)
        point = point_of(
            self._order.layout,
            self._local_batch(request, has_loader=batches > 0),
            steps,
            ranks,
            device=self._order.spec.hardware.device,
            flags=machine.precision_flags(self._device.torch),
            tokens_per_sample=facts.tokens_per_sample,
            warnings=said,
        )
        restart = self._restart(passes * point.step_time) if request.with_restart else None
        return ScriptAnswer(point, facts, restart)

    def _after_first_step(self) -> None:
        self._first_step_at_s = time.time()
        self._traits.look()
        self.batches.begin_training()
        if self._cuda:
            index = self._traits.whole.device.index
            index = int(os.environ["LOCAL_RANK"]) if index is None else index
            self._device = CudaDevice(None, index)
            self.batches.mark = self._device.mark
            if not self._device.peak_memory_bytes():
                raise ScriptError("trains on the CPU. To time it there, give --device cpu")

    def _check_training_is_joint(self, *, has_communicated: bool) -> None:
        if self._ranks == 1 or self._traits.whole.is_sharded:
            return
        cause = "it ignores the process group"
        if has_communicated:
            if len(set(self._peers.combined(self._traits.checksum()))) == 1:
                return
            cause = "their weights differ after a step"
        raise ScriptError(
            f"trains {self._ranks} separate copies of its model: {cause}. Call "
            "torch.distributed.init_process_group, and train through DistributedDataParallel or "
            "FSDP. Or measure it with --gpus 1"
        )

    def _warm_up(self) -> Stepping[float]:
        """Gives the time between the loaders' bursts, if they stall."""
        self.batches.drain()
        drained = yield from self._round("emptying the loaders' queues", 1)
        spent_s, step_s = 0.0, drained.busy_s[0]
        while spent_s < WARM_UP_S:
            count = max(1, min(round(WARM_UP_S / 2 / step_s), 100))
            spent_s += sum((yield from self._round("warming up", count)).times_s)
        workers = self._peers.combined(self.batches.workers, max)
        return drained.waits_s[0] * (workers > 0 and drained.waits_s[0] > step_s)

    def _repeat(
        self, activity: str, least_s: float, most_s: float, *, has_stalls: bool = False
    ) -> Stepping[Timings]:
        found = Timings([], [], [])
        while count := steady.next_round(found.times_s, least_s, most_s, has_stalls=has_stalls):
            more = yield from self._round(f"{activity}, {len(found.times_s)} done", count)
            for series, new in zip(found, more, strict=True):
                series += new
        return found

    def _round(self, activity: str, count: int) -> Stepping[Timings]:
        """Every rank gets the same figures."""
        self._heartbeat(activity)
        edges = [self._edge()]
        self._rounds += [edges] * (not self._timed)
        for _ in range(count):
            yield
            edges.append(self._edge())
        own = as_ends(self._steps_between(edges)).tolist()
        return Timings.of_ends(*self._peers.combined(own, lambda each: np.max(each, 0).tolist()))

    def _edge(self) -> _Edge:
        waits, batches = len(self.batches.waits), self.batches.count
        return _Edge(self._device.mark(), waits, batches, self._passes, self._synced_passes)

    def _steps_between(self, edges: list[_Edge]) -> list[tuple[float, float]]:
        """Each one's time, and its wait for data."""
        between_s, waits = self._device.between_s, self.batches.waits
        return [
            (between_s(a.mark, b.mark), sum(between_s(*wait) for wait in waits[a.waits : b.waits]))
            for a, b in pairwise(edges)
        ]

    def _so_far(self, ending: str) -> tuple[Timings, list[RankState]]:
        """This rank's own steps, less a third for warming up. The others cannot be asked."""
        if not self.can_answer:
            raise ScriptError(
                f"{ending} after only {self.steps} of its optimizer's steps, which is too few to "
                "time. Give it arguments that make it train for longer first"
            )
        steps = [step for edges in self._rounds for step in self._steps_between(edges)]
        own = RankState(None, self._device.peak_memory_bytes(), nvml.Telemetry())
        return Timings.of_ends(*as_ends(steps[max(2, len(steps) // 3) :]).tolist()), [own]

    def _local_batch(self, request: TimePoint, *, has_loader: bool) -> int:
        seen = self.batches.size if has_loader else self._traits.input_size
        if not self._script.takes_batch:
            if not seen:
                raise ScriptError("does not show its batch. Put {batch} among its arguments")
            return seen
        if has_loader and request.local_batch not in self.batches.dimensions:
            raise ScriptError(
                f"was to give each GPU a batch of {request.local_batch}, and its loader gave "
                f"{seen}. Use {{batch}} for each GPU's batch, and {{global_batch}} for one that "
                "the script divides"
            )
        return request.local_batch

    def _restart(self, step_s: float) -> Restart | str:
        """Under FSDP the ranks would save their shards side by side, so one stands for all."""
        if not (folder := self._order.checkpoint_folder):
            return f"{self._training.checkpoint_dir} cannot be written"
        try:
            tensors = self._traits.checkpoint()
            save_s, load_s, size_bytes = checkpoint.round_trip(tensors, folder, self._heartbeat)
        except (OSError, RuntimeError) as error:
            return str(error)
        ready_at_s = self._traits.first_forward_at_s or self._first_step_at_s
        return Restart(
            **self._order.layout._asdict(),
            checkpoint_s=save_s,
            start_s=max(0.0, ready_at_s - self._order.launched_at_s),
            load_s=load_s,
            first_step_s=max(0.0, self._first_step_at_s - ready_at_s - step_s),
            checkpoint_bytes=size_bytes * (self._ranks if self._traits.whole.is_sharded else 1),
        )

    def _count_passes(self) -> None:
        real, depth = torch.autograd.backward, 0

        @wraps(real)
        def backward(*given: Any, **named: Any) -> None:
            nonlocal depth
            if not depth:  # checkpointed activations make passes within a pass
                self._passes += 1
                self._synced_passes += any(
                    one.require_forward_param_sync for one in self._traits.wrappers
                )
            if self._passes > _MOST_PASSES_A_STEP and not self.steps:
                raise ScriptError(
                    f"made {_MOST_PASSES_A_STEP:,} backward passes without one step of a "
                    "torch.optim optimizer, so there is nothing to time"
                )
            depth += 1
            try:
                real(*given, **named)
            finally:
                depth -= 1

        torch.autograd.backward = backward
