"""Timing a script's steps from hooks, with no change to it."""

import os
import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from elastic.profiler.launch import messages
from elastic.profiler.launch.messages import ModelFacts, PointResult, ScriptLaunch
from elastic.profiler.machine import Mark, RankDevice
from elastic.profiler.timing import weights
from elastic.profiler.timing.emulation import FakeWorld
from elastic.profiler.timing.layout import Layout, find_layout, split_by_dtensors
from elastic.profiler.timing.protocol import PointTimer
from elastic.profiler.timing.rounds import RankGroup, Steps
from elastic.profiler.timing.steps import USUAL_SHARE, BackwardMonitor, are_even
from elastic.profiler.worker.script_batches import ModelInputs, ScriptBatches, ScriptLoaders
from elastic.profiler.worker.script_model import AutocastWatch, ScriptModel
from elastic.profiles.measurements import Restart

_FEWEST_STEPS = 6
_MOST_PASSES_A_STEP = 5000
_MOST_STEPS_A_BATCH = 1000
# How long to wait for a script's next batch, before taking it to train on the same one for ever.
_PATIENCE_WITH_A_LOADER_S, _PATIENCE_S, _PATIENCE_STEPS = 30.0, 3.0, 64


class ScriptError(Exception):
    """The script cannot be profiled as it is. The message is a sentence less its subject, "it"."""


class ScriptTimer(PointTimer):
    """The timing protocol for a script. Make it before the script runs."""

    def __init__(
        self, launch: ScriptLaunch, group: RankGroup, heartbeat: Callable[[str], None]
    ) -> None:
        ranks = launch.layout
        fake_world = FakeWorld(ranks) if ranks.basis == "emulated" else None
        # Which GPU the script uses is known only after a step.
        super().__init__(RankDevice(torch.device("cpu")), group, heartbeat, ranks, fake_world)
        self._launch, self._protocol = launch, self.measure(launch.request)
        self._asked = launch.request.local_batch if launch.script.takes_batch else None
        self._inputs, self._autocast = ModelInputs(self._on_first_forward), AutocastWatch()
        self.loaders = ScriptLoaders(
            lambda: self.device.mark(), lambda wait: self.step.data_waits.append(wait), self._inputs
        )
        self._batches = ScriptBatches(self.loaders, self._inputs, ranks.gpus, self._asked)
        BackwardMonitor(self._before_backward, self._after_backward)

        self.steps = 0
        self._first_optimizer: object = None
        self._first_forward_at_s: float | None = None
        self._updating_since: Mark | None = None
        self._model_parts = 1.0
        # A step is usually one of the first optimizer's. But all that share a batch are one step.
        self._joins_repeats = False
        self._new_batches = self._repeats = self._repeated_passes = 0

    @property
    def has_enough_steps(self) -> bool:
        """Whether there would be a point, if the script were stopped now."""
        is_traced = self.readings.collectives is not None or not self._fake_world
        return self.steps >= _FEWEST_STEPS and is_traced

    def on_optimizer_step(self, optimizer: object) -> bool:
        """Call after each step of any optimizer. Returns whether the protocol is finished."""
        self._first_optimizer = self._first_optimizer or optimizer
        has_passes = self._updating_since is not None
        if has_passes:
            since, self._updating_since = self._updating_since, self.device.mark()
            self.step.updates.append((since, self._updating_since))
        # A subclass's step may call its parent's, which brings this call twice for one pass.
        if optimizer is not self._first_optimizer or (has_passes and not self.step.pass_ends):
            return False
        if self.steps and not self._ends_a_step():
            self._repeated_passes = len(self.step.pass_ends)
            return False
        self.step.batches = self._batches.take(len(self.step.pass_ends) - self._repeated_passes)
        self._repeated_passes = 0
        self.steps += 1
        if self.steps == 1:
            self._after_first_step()
        is_finished = next(self._protocol, "finished") == "finished"
        if has_passes:
            self._updating_since = self.device.mark()  # the protocol's own time is no update
        return is_finished

    def result(self, ending: str, advice: str) -> PointResult | None:
        """The first rank's answer to its request, which may be asked for at any time.

        `ending` is what the script did, and `advice` what the user should do, if that cut the
        timing short.
        """
        request, warnings = self._launch.request, []
        if not self.steps:
            raise ScriptError(
                f"{ending} without one step of a torch.optim optimizer, so there is nothing to time"
            )
        if isinstance(request, messages.TryBatch):
            return None
        self._protocol.close()
        if not self.readings.timed:
            if not self.has_enough_steps:
                raise ScriptError(
                    f"{ending} after only {self.steps} of its optimizer's steps, which is too few "
                    "to time. Give it arguments that make it train for longer first"
                )
            self.cut_short()
            warnings.append(
                f"the script {ending} after {self.steps:,} steps, which cut the timing short. "
                + advice
            )
        local_batch, scale = self._local_batch()
        self.readings.work = self.readings.work._replace(samples=scale * self.readings.work.samples)
        point = self.point(local_batch, warnings)
        restart = (
            self._restart(statistics.fmean(point.step_times)) if request.with_restart else None
        )
        return PointResult(point, self._facts(local_batch, scale), restart)

    def _ends_a_step(self) -> bool:
        """Whether the first optimizer's latest step ends one of ours."""
        if self._batches.has_new:
            self._batches.is_static = False
            self._new_batches += 1
            if self._joins_repeats:
                self._repeats = 0
            return True
        self._repeats += 1
        if self._joins_repeats and self._repeats > _MOST_STEPS_A_BATCH:
            self._joins_repeats, self._batches.is_static = False, True
        return not self._joins_repeats

    def _on_first_forward(self) -> None:
        self._first_forward_at_s = time.time()

    def _before_backward(self) -> None:
        self._inputs.is_in_forward = False
        if not self.steps:
            if len(self.step.pass_ends) >= _MOST_PASSES_A_STEP:
                raise ScriptError(
                    f"made {_MOST_PASSES_A_STEP:,} backward passes without one step of a "
                    "torch.optim optimizer, so there is nothing to time"
                )
            return
        self._model.restore_gradients()
        if any(one.require_forward_param_sync for one in self._model.ddp_wrappers):
            self.step.synced_passes += 1

    def _after_backward(self) -> None:
        self._updating_since = self.device.mark()
        self.step.end_pass(self._updating_since)

    def _is_in_forward(self) -> bool:
        return self._inputs.is_in_forward

    def _after_first_step(self) -> None:
        self._first_step_at_s = time.time()
        self._autocast.stop()
        self._inputs.stop_looking()
        self._model = model = ScriptModel(self._autocast.dtypes)
        self.layout = find_layout(model, self.ranks.gpus)
        self.can_skip_sync, self.is_compiled = bool(model.ddp_wrappers), model.is_compiled
        self.gradient_bytes = sum(weights.local_shard(one).nbytes for one in model.trainable)
        # FSDP1 and DeepSpeed keep their gradients to themselves.
        self.can_accumulate = not (model.fsdp1_handles or model.engine or model.stage == "zero1")
        workload, device = self._launch.spec.workload, torch.device("cpu")
        if self._launch.spec.hardware.device == "cuda":
            index = model.device.index
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) if index is None else index)
            torch.cuda.set_device(device)
        self.device = RankDevice(device, workload.memory_limit_bytes)
        if self.device.is_cuda and not self.device.peak_memory_bytes():
            raise ScriptError("trains on the CPU. To time it there, give --device cpu")
        self._collectives_at_first_step = 0 if self._fake_world else _collectives_so_far()

    def _drain_loaders(self) -> Steps[float]:
        self.loaders.drain_at_next_batch()
        drained = yield from self.time_round("emptying the loaders' queues", 1)
        yield from self._wait_for_new_batches()
        return drained.waits_s[0] if self._group.max(self.loaders.workers) else 0.0

    def _wait_for_new_batches(self) -> Steps[None]:
        """Find out whether the script takes several steps on each batch, or has only one batch."""
        spent_s, steps = 0.0, 0
        while True:
            is_patient = spent_s < _PATIENCE_S and steps < _PATIENCE_STEPS
            if self.loaders.is_in_use:
                is_patient = spent_s < _PATIENCE_WITH_A_LOADER_S and steps < _MOST_STEPS_A_BATCH
            can_tell = self.loaders.is_in_use or self._inputs.latest is not None
            # The first rank decides, since a pipeline's later stages see no batches.
            if not self._group.gather(can_tell and is_patient and self._new_batches < 2)[0]:
                break
            timings = yield from self.time_round("waiting for a new batch", 1)
            spent_s, steps = spent_s + timings.times_s[0], steps + 1
        self._joins_repeats = all(self._group.gather(bool(self._new_batches and self._repeats)))
        if self._joins_repeats:
            self._repeats, self.can_accumulate = 0, False
            self._history.clear()  # those were parts of steps
            yield from self.time_round("warming up", 1)

    def _after_survey(self) -> None:
        model, ranks = self._model, self.ranks.gpus
        found = find_layout(model, ranks, self.seen, self._batches.sequence_parts)
        layouts, sizes = zip(*self._group.gather((found, model.parameters)), strict=True)
        self.layout = Layout(*layouts[0])
        # A DTensor knows its whole size. A stage, or a slice that was cut by hand, does not.
        hidden = self.layout.pp * self.layout.tp // split_by_dtensors(model)
        self._model_parts = hidden * statistics.fmean(sizes) / model.parameters
        self.can_accumulate &= self.layout.pp == 1
        if self._fake_world:
            self._check_emulation()
        elif ranks > 1 and self._checksum() is not None:
            self._check_that_ranks_train_together()

    def _check_emulation(self) -> None:
        if self.layout.pp > 1:
            raise ScriptError(
                "is a pipeline, whose first rank shows neither the other stages nor the waits "
                "between them. Measure it on real GPUs, without --emulate-gpus"
            )
        is_silent = not (self.seen or self.is_compiled)
        if is_silent or not dist.is_initialized():
            raise ScriptError(_separate_copies(self.ranks.gpus, "it ignores the process group"))

    def _check_that_ranks_train_together(self) -> None:
        cause = "it ignores the process group"
        if _collectives_so_far() > self._collectives_at_first_step:
            if len(set(self._group.gather(self._checksum()))) == 1:
                return
            cause = "their weights differ after a step"
        raise ScriptError(_separate_copies(self.ranks.gpus, cause))

    def _stop_syncing(self) -> None:
        self._model.stop_syncing()

    def _stop_updating(self) -> None:
        self._model.stop_updating()

    def _checksum(self) -> int | None:
        model = self._model
        # ZeRO gathers the new weights only after its optimizer's step, from which this is called.
        if model.stage or model.engine or self.layout.tp * self.layout.pp > 1:
            return None
        return weights.checksum(map(weights.local_shard, model.trainable))

    def _local_batch(self) -> tuple[int, float]:
        """The point's local batch, and the factor by which the samples were miscounted.

        Where the batch that was asked for lies along another dimension, that is the true one.
        """
        assert self.readings.timed
        steps, asked = self.readings.timed.steps, self._asked
        sizes = Counter(int(batch.samples) for step in steps for batch in step.batches)
        if not sizes and (latest := self._inputs.latest):
            sizes[int(latest.samples)] = 1
        if not sizes:
            if not asked:
                raise ScriptError("does not show its batch. Put {batch} among its arguments")
            return asked, 1.0
        ((usual, count),) = sizes.most_common(1)
        is_varied = count < USUAL_SHARE * sizes.total()
        if not asked:
            return round(statistics.fmean(sizes.elements())) if is_varied else usual, 1.0
        if is_varied or usual in (asked, asked * self.layout.replica_gpus):
            return asked, 1.0
        replicas = self.ranks.gpus // self.layout.replica_gpus
        is_confused = replicas > 1 and (usual == asked * replicas or asked == usual * replicas)
        if self._batches.is_from_loader:
            is_confused = asked not in self.loaders.dimensions
        if is_confused:
            source = "its loader gave" if self._batches.is_from_loader else "its model was given"
            raise ScriptError(
                f"was to give each GPU a batch of {asked}, and {source} {usual}. Use {{batch}} for "
                "each GPU's batch, and {global_batch} for one that the script divides"
            )
        return asked, asked / usual

    def _facts(self, local_batch: int, scale: float) -> ModelFacts:
        """The model's size and its data's, and the fields of the workload that the script chose."""
        model, work = self._model, self.all_work()
        seen = self.seen if self.layout.replica_gpus == 1 else ()
        facts = model.facts(self.ranks.gpus, self._model_parts, seen, self.surveyed_passes)
        tokens = work.tokens_per_sample and work.tokens_per_sample / scale
        batches = [batch for step in self._history for batch in step.batches]
        lengths = {batch.positions / float(batch.samples) for batch in batches}
        is_one_length = len(lengths) == 1 and are_even(batches) and not work.padding_share
        workload: dict[str, Any] = {
            "strategy": model.stage or "ddp",
            "loader_workers": self.loaders.workers,
            "seq_len": round(lengths.pop() / scale) or None if is_one_length else None,
            "compile": model.is_compiled,
        }
        if model.precision:
            workload["precision"] = model.precision
        flops = self.flops_per_sample(local_batch, work.tokens_per_sample)
        return facts._replace(
            tokens_per_sample=tokens,
            flops_per_sample=flops and flops / scale,
            epoch_samples=self.loaders.epoch_samples if scale == 1 else None,
            workload=workload,
        )

    def _restart(self, step_s: float) -> Restart | str:
        """The cost of a restart, or why it could not be measured.

        Ranks that hold shards would save them side by side, so this one stands for all.
        """
        model, folder = self._model, self._launch.checkpoint_folder
        if not folder:
            return f"{self._launch.spec.checkpoint_dir} cannot be written"
        try:
            tensors = [*map(weights.local_shard, model.trainable), *model.optimizer_state()]
            save_s, load_s, size_bytes = weights.time_checkpoint(tensors, folder, self._heartbeat)
        except (OSError, RuntimeError) as error:
            return str(error)
        ready_at_s = self._first_forward_at_s or self._first_step_at_s
        shards = self.ranks.gpus if model.stage else self.layout.tp * self.layout.pp
        return Restart(
            gpus=self.ranks.gpus,
            nodes=self.ranks.nodes,
            checkpoint_s=save_s,
            start_s=max(0.0, ready_at_s - self._launch.launched_at_s),
            load_s=load_s,
            first_step_s=max(0.0, self._first_step_at_s - ready_at_s - step_s),
            checkpoint_bytes=size_bytes * shards,
        )


def _separate_copies(ranks: int, cause: str) -> str:
    return (
        f"trains {ranks} separate copies of its model: {cause}. Call "
        "torch.distributed.init_process_group, and train through DistributedDataParallel or "
        "FSDP. Or measure it with --gpus 1"
    )


def _collectives_so_far() -> int:
    """How many collectives this rank has run, in all of its process groups."""
    groups: Any = dist.distributed_c10d._world.pg_map if dist.is_initialized() else ()
    return sum(group._get_sequence_number_for_group() for group in groups)
