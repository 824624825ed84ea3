"""One rank that answers the parent's requests: it trains a recipe, and times collectives."""

import gc
import os
import statistics
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from elastic.profiler.launch import messages
from elastic.profiler.launch.failures import failure_of
from elastic.profiler.launch.messages import TimePoint, TrainingSpec, TryBatch, WorkerLaunch
from elastic.profiler.machine import RankDevice
from elastic.profiler.timing.counting import BatchSize
from elastic.profiler.timing.emulation import FakeWorld
from elastic.profiler.timing.layout import Layout
from elastic.profiler.timing.protocol import PointTimer
from elastic.profiler.timing.rounds import RoundTimer, Steps, drive
from elastic.profiler.timing.weights import time_checkpoint
from elastic.profiler.worker.strategies import ALL_GATHER, REDUCE_SCATTER
from elastic.profiler.worker.trainer import BatchStream, Trainer
from elastic.profiler.workloads import WorkloadFactory
from elastic.profiles.measurements import AllReduce, Restart

_COLLECTIVE_S = 0.6
# One drain ends once it has waited so long in all, or has thrown away so many batches.
_DRAIN_S, _MOST_DRAINED = 0.2, 250


def serve(parent: Connection, launch: WorkerLaunch, scratch: Path) -> None:
    """Answer the parent's requests, until one fails in a way that this process cannot outlive."""

    def heartbeat(activity: str) -> None:
        parent.send(messages.Heartbeat(activity))

    training = launch.spec if isinstance(launch.spec, TrainingSpec) else None
    in_user_code = training is not None and training.factory.is_user_code
    try:
        group = ProcessGroup(launch, scratch, heartbeat)
        worker = RecipeWorker(training, group) if training else None
        parent.send(messages.Done(None))
        while True:
            request = parent.recv()
            try:
                answer = worker.answer(request) if worker else group.time_collective(request)
                parent.send(messages.Done(answer))
                continue
            except Exception as error:
                failure = failure_of(error, in_user_code=in_user_code)
                if not (failure.kind == "out_of_memory" and worker and worker.can_recover(request)):
                    raise
            worker.recover()  # out here, where the error no longer holds the step's tensors
            parent.send(replace(failure, recovered=True))
    except BaseException as error:  # a user's file may call sys.exit
        traceback.print_exc()
        parent.send(failure_of(error, in_user_code=in_user_code))


class ProcessGroup:
    """This rank's device, and its place in PyTorch's default process group. It is a `RankGroup`."""

    def __init__(
        self, launch: WorkerLaunch, scratch: Path, heartbeat: Callable[[str], None]
    ) -> None:
        self.layout, self.rank, self.heartbeat = launch.layout, int(os.environ["RANK"]), heartbeat
        device = torch.device("cpu")
        if launch.spec.hardware.device == "cuda":
            device = torch.device("cuda", launch.ranks.index(self.rank))
            torch.cuda.set_device(device)
        self.device = RankDevice(device)
        if isinstance(launch.spec, TrainingSpec):
            self.device = RankDevice(device, launch.spec.workload.memory_limit_bytes)
            self.device.limit_memory(len(launch.ranks))
        self.fake_world = FakeWorld(self.layout) if self.layout.basis == "emulated" else None
        if self.fake_world:
            store: Any = None
        elif launch.rendezvous:
            store = messages.connect_to_store(launch.rendezvous)
        else:
            store = dist.FileStore(str(scratch / "store"), self.layout.gpus)  # type: ignore[attr-defined]
        dist.init_process_group(
            launch.spec.hardware.backend,
            store=store,
            rank=self.rank,
            world_size=self.layout.gpus,
            timeout=messages.NO_TIMEOUT,
            device_id=self.device.torch if self.device.is_cuda else None,
        )

    def barrier(self) -> None:
        if not self.fake_world:
            dist.barrier()

    def max(self, values: Any) -> Any:
        if self.fake_world:
            return values
        largest = torch.tensor(values, dtype=torch.float64, device=self.device.torch)
        dist.all_reduce(largest, op=dist.ReduceOp.MAX)
        return largest.tolist()

    def gather(self, value: Any) -> list[Any]:
        if self.fake_world:
            return [value]
        values = [value] * self.layout.gpus
        dist.all_gather_object(values, value)
        return values

    def time_collective(self, request: messages.TimeCollective) -> AllReduce:
        """Check that an all-reduce of the requested size sums rightly, and time the collective."""
        size_bytes, ranks = request.size_bytes, self.layout.gpus
        shard = torch.zeros(
            -(-size_bytes // 4 // ranks), dtype=torch.float32, device=self.device.torch
        )
        message = shard.new_ones(len(shard) * ranks)
        dist.all_reduce(message)
        if not message.min() == message.max() == ranks:
            raise RuntimeError(f"an all-reduce of ones over {ranks} ranks gave a wrong sum")
        collective = {
            "all_reduce": partial(dist.all_reduce, message.zero_()),
            "all_gather": partial(ALL_GATHER, message, shard),
            "reduce_scatter": partial(REDUCE_SCATTER, shard, message),
        }[request.kind]
        collective()
        timer = RoundTimer(self.device, self, self.heartbeat)
        rounds = timer.time_until_steady("timing", _COLLECTIVE_S / 3, _COLLECTIVE_S)
        times_s = drive(rounds, collective).times_s
        time_s = statistics.median(times_s)
        return AllReduce.timed(ranks, self.layout.nodes, size_bytes, time_s, times_s, request.kind)


class RecipeTimer(PointTimer):
    """The timing protocol for a recipe, whose steps this process takes itself."""

    def __init__(
        self, group: ProcessGroup, trainer: Trainer, batches: BatchStream, size: BatchSize, tp: int
    ) -> None:
        super().__init__(group.device, group, group.heartbeat, group.layout, group.fake_world)
        self.layout, self.is_compiled = Layout(tp=tp), trainer.is_compiled
        self.gradient_bytes = trainer.own_gradient_bytes
        self._trainer, self._batches, self._size = trainer, batches, size
        self._is_updating = True

    def run(self, request: TimePoint | TryBatch) -> float:
        """Train for as long as the protocol asks. Returns the seconds of the first step."""
        first = drive(self.time_round("warming up", 1), self._take_step)
        drive(self.measure(request), self._take_step)
        return first.times_s[0]

    def _take_step(self) -> None:
        batch = self._batches.take()
        self.step.data_waits.append((self.step.start, self.device.mark()))
        self._trainer.run_pass(batch)
        self.step.batches, self.step.synced_passes = [self._size], 1
        self.step.end_pass(pass_end := self.device.mark())
        if self._is_updating:
            self._trainer.update()
            self.step.updates.append((pass_end, self.device.mark()))

    def _drain_loaders(self) -> Steps[float]:
        yield from ()  # this needs no step
        self._heartbeat("emptying the loaders' queues")
        # The first drain ends as a burst arrives, so the second waits out a whole cycle.
        return max(self._drain(), self._drain())

    def _drain(self) -> float:
        """Returns the longest wait. The ranks keep together, so their stalls stay as far apart."""
        waits_s: list[float] = []
        while sum(waits_s) < _DRAIN_S and len(waits_s) < _MOST_DRAINED:
            began_s = time.perf_counter()
            self._batches.load()
            waits_s.append(self._group.max(time.perf_counter() - began_s))
        return max(waits_s)

    def _stop_syncing(self) -> None:
        self._trainer.strategy.set_syncing(False)

    def _stop_updating(self) -> None:
        self._is_updating = False

    def _checksum(self) -> int | None:
        return self._trainer.checksum()


class RecipeWorker:
    """One rank's model, which is built once and then serves every request."""

    def __init__(self, spec: TrainingSpec, group: ProcessGroup) -> None:
        assert isinstance(spec.factory, WorkloadFactory)
        self._spec, self._factory, self._workload = spec, spec.factory, spec.workload
        self._group, self._device = group, group.device
        torch.set_num_threads(self._workload.threads)
        torch.manual_seed(
            group.rank // self._workload.tp
        )  # a replica's ranks draw the same batches
        if self._device.is_cuda:
            torch.backends.cudnn.benchmark = True
            if self._workload.precision != "default":
                # cuDNN uses TF32 unless told not to, which would make fp32 a false label.
                torch.backends.cudnn.allow_tf32 = self._workload.precision != "fp32"
                torch.backends.cuda.matmul.allow_tf32 = self._workload.precision != "fp32"
        self._flags_asked = self._device.precision_flags()
        group.heartbeat("building the model")
        self._recipe = self._factory.recipe(self._workload, self._device.torch)
        split = self._factory.split_layers
        self._trainer = Trainer(self._recipe, self._workload, self._device.torch, split)
        self._cold_start_s: float | None = None
        """What this process's first step took beyond a steady one."""

    def answer(self, request: messages.Request) -> Any:
        """Carry out one request, and return what its class says that it is answered by."""
        _release_memory()
        match request:
            case TimePoint():
                return self._time_point(request)
            case TryBatch():
                return self._try_batch(request)
            case messages.TimeRestart(start_s):
                return self._time_restart(start_s)
        return self._group.time_collective(request)

    def can_recover(self, request: messages.Request) -> bool:
        """Whether this process may go on after the request has run out of memory.

        With several ranks, the others are stuck in a collective. And only trials go on, since no
        timed point may inherit what the failure left behind.
        """
        is_alone = self._group.layout.gpus == 1 and self._workload.strategy == "ddp"
        return is_alone and isinstance(request, TryBatch)

    def recover(self) -> None:
        """Make ready for the next trial, after one has run out of memory."""
        _release_memory()
        self._trainer.recover()

    def _try_batch(self, request: TryBatch) -> None:
        # cuDNN keeps the untuned plans that follow, so this process must never time a point.
        torch.backends.cudnn.benchmark = False
        self._trainer.begin_point(compiled=False)
        source = self._factory.trial_batches(self._workload, self._device.torch)
        batches = self._trainer.stream(source or self._recipe.batches, request.local_batch)
        self._timer(batches, request.local_batch).run(request)

    def _timer(self, batches: BatchStream, local_batch: int) -> RecipeTimer:
        tokens = local_batch * (self._recipe.tokens_per_sample or 0)
        size = BatchSize(local_batch, tokens, tokens)
        timer = RecipeTimer(self._group, self._trainer, batches, size, self._workload.tp)
        timer.needs_survey = self._cold_start_s is None  # the FLOPs are the same at every batch
        return timer

    def _time_point(self, request: TimePoint) -> messages.PointResult:
        self._trainer.begin_point(compiled=self._workload.compile)
        batches = self._trainer.stream(self._recipe.batches, request.local_batch)
        timer = self._timer(batches, request.local_batch)
        first_s = timer.run(request)

        warnings = []
        if timer.readings.weights_agree is False:
            if self._factory.is_user_code:
                raise ValueError(
                    "the ranks' weights differ, so their gradients were not averaged. "
                    "The loss must call the model itself, and not model.module"
                )
            warnings.append("the ranks' weights differ, so this was not valid training.")
        if batches.dimensions and request.local_batch not in batches.dimensions:
            warnings.append(
                "no tensor of the batch has the local batch as a dimension. "
                "Check that the recipe's batches uses the size that it is given."
            )
        asked, flags = self._workload.precision, self._device.precision_flags()
        if self._device.is_cuda and asked in ("fp32", "tf32") and flags != self._flags_asked:
            warnings.append(f"the recipe overruled --precision {asked}: {flags.in_words('cuda')}.")
        point = timer.point(request.local_batch, warnings)
        if self._cold_start_s is None:
            self._cold_start_s = max(0.0, first_s - point.step_time)
        flops = timer.flops_per_sample(request.local_batch, self._recipe.tokens_per_sample)
        facts = self._trainer.model_facts()._replace(flops_per_sample=flops)
        return messages.PointResult(point, facts)

    def _time_restart(self, start_s: float) -> Restart:
        own = 0.0, 0.0, 0
        # Under DDP one replica holds the whole checkpoint. Under FSDP each rank has a shard.
        if self._workload.strategy == "fsdp" or self._group.rank < self._workload.tp:
            tensors = self._trainer.checkpoint()
            own = time_checkpoint(tensors, self._spec.checkpoint_dir, self._group.heartbeat)
        saves_s, loads_s, sizes_bytes = zip(*self._group.gather(own), strict=True)
        assert self._cold_start_s is not None
        return Restart(
            gpus=self._group.layout.gpus,
            nodes=self._group.layout.nodes,
            checkpoint_s=max(saves_s),
            start_s=start_s,
            load_s=max(loads_s),
            first_step_s=self._cold_start_s,
            checkpoint_bytes=sum(sizes_bytes),
        )


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()  # this does nothing where CUDA is not in use
