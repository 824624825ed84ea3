"""One rank's part in an elastic training, whichever framework runs the loop."""

import logging
import math
import shutil
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeAlias

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from elastic.common.errors import InputError, require_known, require_positive
from elastic.live.mailbox import GpuLimits, TrainingPhase, current_mailbox
from elastic.live.training import checkpoints, losses, randomness
from elastic.live.training.progress import Progress
from elastic.live.training.ranks import Ranks
from elastic.live.training.sampler import ElasticSampler, Position, StepLayout, StepLoader
from elastic.live.training.streams import is_stream

LrRule: TypeAlias = Literal["constant", "sqrt", "linear"]

_LR_EXPONENTS = {"constant": 0.0, "sqrt": 0.5, "linear": 1.0}
_POLL_S = 0.2  # between two looks for a request to save, each of which synchronizes the ranks
_STEPS_CHECKED_FOR_PADDING = 10
_progress_by_mailbox: dict[str, Progress] = {}


class TrainingSession:
    """Splits each batch into passes, keeps the position, and saves and exits when it is asked to.

    Every rank's framework calls `claim_checkpoints` and `begin`. Then it calls `weigh` before each
    backward, `end_step` after each step and `maybe_save` between steps, and at last `finish`.
    Outside `elastic run`, nothing is saved. The arguments are those of `Training`.
    """

    sampler: ElasticSampler
    """Set by `loader`."""
    weights: losses.LossWeights
    """Set by `begin`."""

    def __init__(
        self, batch: int, lr_rule: LrRule | None, max_local_batch: int | None, save_every_s: float
    ) -> None:
        require_positive("batch", batch)
        require_positive("max_local_batch", max_local_batch)
        require_positive("save_every_s", save_every_s)
        require_known("lr_rule", lr_rule or "constant", _LR_EXPONENTS)
        self.ranks, self.mailbox = Ranks(), current_mailbox()
        spec = self.mailbox.launch_spec() if self.mailbox else None
        if spec and spec.has_batch_range and lr_rule is None:
            raise InputError(
                "This job has a range of batches, so the script must say what becomes of its "
                'learning rate. Give lr_rule="linear", "sqrt" or "constant".'
            )
        self.script_batch = batch
        self.batch = (spec and spec.batch) or batch
        """The global batch of this attempt. The scheduler may have chosen it."""
        self._lr_factor = (self.batch / batch) ** _LR_EXPONENTS[lr_rule or "constant"]
        # With nothing else to go by, what the job asked for is known to fit.
        self._asked_gpus = spec.asked_gpus if spec else 1
        fitting = (spec and spec.max_local_batch) or math.ceil(self.batch / self._asked_gpus)
        self._max_local_batch = min(fitting, max_local_batch or fitting)
        self.passes = math.ceil(self.batch / (self.ranks.count * self._max_local_batch))
        self.layout = StepLayout(self.batch, self.passes, self.ranks.rank, self.ranks.count)
        self.position = Position()
        self.steps_since_start = 0
        """The steps that this process has taken in this training."""
        self.epochs: float | None = None
        self.epoch_size: int | None = None
        """With `epochs`, the length of the training, once the framework knows it."""
        self.checkpoint: checkpoints.Checkpoint | None = None
        """The checkpoint from which this training resumes."""
        self.rank_state: dict[str, Any] = {}
        """What this rank saved for itself in that checkpoint. What has been restored is removed."""
        self.device = randomness.CPU
        self._progress = Progress(self.mailbox)
        if self.mailbox:
            self._progress = _progress_by_mailbox.setdefault(self.mailbox.id, self._progress)
        self._subfolder = self._fingerprint = ""
        self._per_rank_generators: set[str] = set()
        self._save_every_s, self._saved_s = save_every_s, time.monotonic()
        self._next_poll_step = 1

    # Starting.

    def claim_checkpoints(self, identity: object, name: str | None) -> None:
        """Find this training's checkpoint among the job's, and take its position from it.

        Without a `name`, it is known by `identity`: its seed and settings, alike on every rank.
        """
        if not self.mailbox:
            return
        root, progress = self._checkpoints_root(), self._progress
        self._fingerprint = f"{randomness.seed_from(identity, self.script_batch):x}"
        taken = progress.subfolders
        self._subfolder = checkpoints.choose_subfolder(root, name, self._fingerprint, taken)
        taken.append(self._subfolder)
        self.checkpoint, self.rank_state = checkpoints.find_latest(root / self._subfolder), {}
        if self.checkpoint:
            self.set_position(self.checkpoint.position)
            progress.samples = progress.saved_samples = progress.samples + self.position.samples
        if self.checkpoint and self.checkpoint.format_version > 1:
            path = self.checkpoint.folder / f"rank-{self.checkpoint.rank_for(self.ranks)}.pt"
            self.rank_state = torch.load(path, map_location="cpu", weights_only=False)

    def set_position(self, position: Position) -> None:
        """Copy a position into the session's own, which its sampler shares."""
        vars(self.position).update(vars(position))

    def begin(
        self,
        parameters: Callable[[], Iterable[Tensor]],
        optimizers: Iterable[Optimizer],
        save: Callable[[Path], None],
        get_rank_state: Callable[[], dict[str, Any]],
        *,
        save_fails_on_all_ranks: bool = False,
    ) -> None:
        """Connect the session to the framework, once the process group is up.

        Args:
            parameters: Returns all the tensors that may train.
            optimizers: Those whose learning rates follow the batch.
            save: Writes the framework's own state into a folder. Every rank calls it.
            get_rank_state: Returns what to keep for `rank_state`, besides the random generators.
            save_fails_on_all_ranks: Whether an error of `save` on one rank is raised on all. Only
                then can a job of several ranks go on after one.
        """
        self._save, self._get_rank_state = save, get_rank_state
        self._survives_save_errors = save_fails_on_all_ranks or self.ranks.count == 1
        self.device = next((parameter.device for parameter in parameters()), randomness.CPU)
        self.weights = losses.LossWeights(self.ranks, self.layout, parameters)
        if self.rank_state and self.checkpoint and self.checkpoint.ranks != self.ranks.count:
            own = randomness.digests(randomness.capture(self.device))
            first = self.ranks.broadcast(own)
            self._per_rank_generators = {name for name in own if own[name] != first.get(name)}
        if self._lr_factor != 1:
            for optimizer in optimizers:
                _scale_learning_rate(optimizer, self._lr_factor)
        self._progress.restart_clock()

    def restore_random(self, key: str = "random") -> None:
        """Put the generators as they were saved under this key, if that has not been done yet.

        After a resize, ranks that the script seeds alike stay in step, and the others differ.
        """
        if state := self.rank_state.pop(key, None):
            state = randomness.fork(state, self.ranks.rank, self._per_rank_generators, self.device)
            randomness.restore(state, self.device)

    def loader(
        self,
        dataset: Any,
        before_step: Callable[[], None] = lambda: None,
        limit_steps: Callable[[int], int] = lambda steps: steps,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        **options: Any,
    ) -> StepLoader:
        """Make a loader of this rank's passes, which begins each epoch at the session's position.

        `limit_steps` takes the dataset's steps at the script's batch, and returns an epoch's.
        `options` are those of a `DataLoader`.
        """
        if isinstance(dataset, DataLoader) or is_stream(dataset) or not len(dataset):
            raise InputError(
                "An elastic job needs a dataset that has samples, and not a loader. Only "
                "`Training` takes one that cannot be indexed."
            )
        steps = limit_steps(math.ceil(len(dataset) / self.script_batch))
        self.epoch_size = min(len(dataset), steps * self.script_batch)
        if drop_last and self.epoch_size >= self.batch:
            self.epoch_size -= self.epoch_size % self.batch
        workers_seed = randomness.seed_from(seed, randomness.script_seed())
        shuffle_seed = seed if shuffle else None
        self.sampler = ElasticSampler(
            self.position, self.layout, len(dataset), self.epoch_size, shuffle_seed, workers_seed
        )
        # With none of its own, a loader draws from the script's generator each time that it starts.
        options.setdefault("generator", torch.Generator().manual_seed(workers_seed))
        loader = StepLoader(dataset, batch_sampler=self.sampler, **options)
        loader.before_step = before_step
        return loader

    # Layouts that the script cannot take.

    def require_one_pass(self, reason: str) -> None:
        """Tell the controller how many GPUs need no accumulation, and raise if there are fewer."""
        gpus = math.ceil(self.batch / self._max_local_batch)
        problem = f"{reason}, so a step cannot be split into passes. It needs {gpus} GPUs for that"
        if self.mailbox:
            self.mailbox.put(GpuLimits(problem, min_gpus=gpus))
        if self.passes > 1:
            raise InputError(f"{problem}, or a larger max_local_batch.")

    def refuse_several_ranks(self, problem: str) -> NoReturn:
        """Raise `problem`. A job that the scheduler grew from one GPU is then sent back to one."""
        if self.mailbox and self._asked_gpus == 1:
            self.mailbox.put(GpuLimits("Its script is for one process", max_gpus=1))
        raise InputError(problem)

    # Training.

    def weigh(self, loss: Tensor, count: float | Tensor | None, batch: Any = None) -> float:
        """The factor for a pass's loss. `count` is what the loss is a mean over, if known."""
        may_be_split = self.mailbox or self.passes * self.ranks.count > 1
        if count is None and may_be_split and self.steps_since_start < _STEPS_CHECKED_FOR_PADDING:
            losses.refuse_hidden_padding(loss, batch)
        try:
            return self.weights.weigh(loss, count)
        except losses.NeedsOnePassError as error:
            self.require_one_pass(f"{error} (to weigh all of it alike, give its count)")
            raise

    def end_step(self, samples: int) -> None:
        """Move the position past a step that had so many samples over all ranks."""
        self.position.offset += samples
        self.position.samples += samples
        self.position.steps += 1
        self.steps_since_start += 1
        self._progress.count_step(samples, is_full_batch=samples == self.batch)

    def end_epoch(self) -> None:
        """Move the position to the start of the next epoch."""
        self.position.epoch, self.position.offset = self.position.epoch + 1, 0

    def maybe_save(self) -> None:
        """Between steps: save if that is due, and also exit if the controller has asked for it."""
        if not self.mailbox or self.steps_since_start < self._next_poll_step:
            return
        progress = self._progress
        is_requested = self.ranks.is_first and self.mailbox.is_save_requested()
        if not is_requested:  # a failure stands until the controller has withdrawn its request
            progress.save_error = ""
        must_exit = is_requested and not progress.save_error
        is_due = time.monotonic() > self._saved_s + self._save_every_s
        poll_steps = round(_POLL_S / progress.step_s) if progress.step_s else 1
        must_exit, is_due, poll_steps = self.ranks.broadcast((must_exit, is_due, poll_steps))
        self._next_poll_step = self.steps_since_start + max(1, poll_steps)
        if must_exit or is_due:
            self._save_checkpoint(is_finished=False)
        if must_exit and not progress.save_error:
            self._report("paused")
            self.ranks.all_gather(None)  # no rank exits before the report is written
            del _progress_by_mailbox[self.mailbox.id]
            raise SystemExit(0)
        if must_exit or is_due or progress.is_report_due:
            self._report("training")

    def finish(self) -> None:
        """Save the final state, so that a script that goes on to other work never trains again."""
        if self.mailbox and self.steps_since_start:
            self._save_checkpoint(is_finished=True)
        self._report("done")
        self.steps_since_start, self._next_poll_step = 0, 1

    def _report(self, phase: TrainingPhase) -> None:
        share_done = None
        if self.epochs and self.epoch_size:
            epochs_done = self.position.epoch + self.position.offset / self.epoch_size
            share_done = min(1.0, epochs_done / self.epochs)
        self._progress.report(phase, self.layout, share_done)

    # Saving.

    def _checkpoints_root(self) -> Path:
        assert self.mailbox
        return self.mailbox.locate(self.mailbox.launch_spec().checkpoints)

    def _save_checkpoint(self, *, is_finished: bool) -> None:
        """Save on every rank. If that fails, the last checkpoint stands and training goes on."""
        from torch.distributed.checkpoint.api import CheckpointException

        self._report("saving")
        draft = self._checkpoints_root() / self._subfolder / checkpoints.DRAFT
        random_state = randomness.capture(self.device)
        if self.ranks.is_first:
            shutil.rmtree(draft, ignore_errors=True)
        self.ranks.all_gather(None)  # no rank writes before the last draft is gone
        any_error = Exception, CheckpointException
        survivable = any_error if self._survives_save_errors else ()
        header = self.position, self.ranks, is_finished, self._fingerprint
        error = (
            self._on_all_ranks(partial(self._save_rank_state, draft, random_state), any_error)
            or self._on_all_ranks(partial(self._save, draft), survivable)
            or self._on_all_ranks(partial(checkpoints.commit, draft, *header), OSError)
        )
        randomness.restore(random_state, self.device)  # saving must not change what comes next
        self._progress.save_error = error
        if not error:
            self._progress.saved_samples = self._progress.samples
        elif self.ranks.is_first:
            shutil.rmtree(draft, ignore_errors=True)
            logger = logging.getLogger("elastic")
            logger.warning("The checkpoint failed, and the last one stands: %s", error)
        self._saved_s = time.monotonic()
        self._progress.restart_clock()

    def _save_rank_state(self, draft: Path, random_state: randomness.RandomState) -> None:
        draft.mkdir(parents=True, exist_ok=True)
        with (draft / f"rank-{self.ranks.rank}.pt").open("wb") as file:
            torch.save({"random": random_state, **self._get_rank_state()}, file)

    def _on_all_ranks(self, action: Callable[[], None], caught: Any) -> str:
        """Run an action, and describe the first `caught` error of any rank. Empty if none."""
        message = ""
        try:
            action()
        except caught as error:
            # A `CheckpointException` holds each rank's error, with its traceback.
            failures = list(getattr(error, "failures", {}).values())
            cause = failures[0][0] if failures else error
            message = " ".join(str(cause).split())[:200] or type(cause).__name__
        return next(filter(None, self.ranks.all_gather(message)), "")


def _scale_learning_rate(optimizer: Optimizer, factor: float) -> None:
    """Scale the rate only during a step, so that schedulers and checkpoints see the script's."""
    script_rates: list[Any] = []

    def scale(*_: object) -> None:
        script_rates[:] = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * factor

    def restore(*_: object) -> None:
        for group, rate in zip(optimizer.param_groups, script_rates, strict=True):
            group["lr"] = rate

    optimizer.register_step_pre_hook(scale)
    optimizer.register_step_post_hook(restore)
