"""One rank's part in an elastic job, whichever framework runs the loop."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader

from elastic.common.errors import InputError, require_known, require_positive
from elastic.live.mailbox import Mailbox, Needs
from elastic.live.training import checkpoints, randomness
from elastic.live.training.checkpoints import Checkpoint
from elastic.live.training.loss_terms import terms_of
from elastic.live.training.loss_weights import LossWeights, NeedsOnePassError
from elastic.live.training.progress import RunProgress
from elastic.live.training.ranks import Ranks
from elastic.live.training.shares import Position, Shares, Split
from elastic.live.training.streams import is_stream
from elastic.live.training.trees import leaves_of

LrRule: TypeAlias = Literal["constant", "sqrt", "linear"]
Save: TypeAlias = Callable[[Path], None]
"""Writes a framework's own state into a folder. Every rank calls it."""

_EXPONENTS = {"constant": 0.0, "sqrt": 0.5, "linear": 1.0}
_CONFER_S = 0.2
_IGNORED_LABEL = -100
_STEPS_INSPECTED = 10
_progress_by_run: dict[str, RunProgress] = {}


class Participant:
    """Outside `elastic run` it only splits the batch, and never saves."""

    shares: Shares
    weights: LossWeights

    def __init__(
        self,
        batch: int,
        lr_rule: LrRule | None = None,
        max_local_batch: int | None = None,
        save_every_s: float = 600.0,
    ) -> None:
        for name, value in (
            ("batch", batch),
            ("max_local_batch", max_local_batch),
            ("save_every_s", save_every_s),
        ):
            require_positive(name, value)
        require_known("lr_rule", lr_rule or "constant", _EXPONENTS)
        self.ranks, self.mailbox = Ranks(), Mailbox.of_this_process()
        orders = self.mailbox.orders() if self.mailbox else None
        if orders and orders.has_batch_range and lr_rule is None:
            raise InputError(
                "This job has a range of batches, so the script must say what becomes of its "
                'learning rate. Give lr_rule="linear", "sqrt" or "constant".'
            )
        self.scripts_batch, self.batch = batch, (orders and orders.batch) or batch
        self._lr_factor = (self.batch / batch) ** _EXPONENTS[lr_rule or "constant"]
        # With nothing else to go by, what the job asked for is known to fit.
        asked_gpus = orders.asked_gpus if orders else 1
        most = (orders and orders.max_local_batch) or -(-self.batch // asked_gpus)
        self._most_local_batch = min(most, max_local_batch or most)
        self.passes = -(-self.batch // (self.ranks.count * self._most_local_batch))
        self.split = Split(self.batch, self.passes, self.ranks.rank, self.ranks.count)
        self.position = Position()
        self.epochs: float | None = None
        self.epoch_samples: int | None = None
        self.checkpoint: Checkpoint | None = None
        """That it resumes from."""
        self.saved: dict[str, Any] = {}
        """What this rank kept for itself in that checkpoint."""
        self.to_keep: Callable[[], dict[str, Any]] = dict
        """Gives what to keep so, besides the random generators."""
        self.device = randomness.CPU
        self._progress = RunProgress(None)
        if self.mailbox:
            self._progress = _progress_by_run.setdefault(
                self.mailbox.mark, RunProgress(self.mailbox)
            )
        self._subfolder = self._fingerprint = ""
        self._own_generators: set[str] = set()
        self._save_every_s, self._saved_s = save_every_s, time.monotonic()
        self.steps_here, self._confer_at = 0, 1

    # Starting.

    def claim_checkpoints(self, fingerprint: object, name: str | None = None) -> None:
        """Find this training's checkpoint among the job's. Every rank must give the same."""
        if not self.mailbox:
            return
        root, progress = self.mailbox.checkpoints(), self._progress
        self._fingerprint = f"{randomness.seed_from(fingerprint, self.scripts_batch):x}"
        self._subfolder = checkpoints.subfolder_for(root, name, self._fingerprint, progress.taken)
        progress.taken.append(self._subfolder)
        self.checkpoint, self.saved = checkpoints.latest_in(root / self._subfolder), {}
        if self.checkpoint:
            vars(self.position).update(vars(self.checkpoint.position))
            progress.samples = progress.saved_samples = progress.samples + self.position.samples
        if self.checkpoint and self.checkpoint.format_version > 1:
            path = self.checkpoint.folder / f"rank-{self.rank_to_load}.pt"
            self.saved = torch.load(path, map_location="cpu", weights_only=False)

    @property
    def is_resized(self) -> bool:
        return bool(self.checkpoint and self.checkpoint.ranks != self.ranks.count)

    @property
    def rank_to_load(self) -> int:
        """Whose own state this rank takes from the checkpoint."""
        return 0 if self.is_resized else self.ranks.rank

    def require_process_group(self) -> None:
        if self.ranks.count > 1 and not dist.is_initialized():
            problem = f"This job has {self.ranks.count} ranks, so call init_process_group first."
            self.refuse_several_ranks(problem)

    def begin(
        self,
        parameters: Callable[[], Iterable[Tensor]],
        optimizers: Iterable[torch.optim.Optimizer],
    ) -> None:
        """On every rank, once the process group is up. `parameters` gives all that may train."""
        self.device = next((one.device for one in parameters()), randomness.CPU)
        self.weights = LossWeights(self.ranks, self.split, parameters)
        if self.saved and self.is_resized:
            own = randomness.digests(randomness.capture(self.device))
            first = self.ranks.gather(own)[0]
            self._own_generators = {name for name in own if own[name] != first.get(name)}
        if self._lr_factor != 1:
            for optimizer in optimizers:
                _scale_steps(optimizer, self._lr_factor)
        self._progress.restart_clock()

    def restore_random(self, key: str = "random") -> None:
        """Put the generators as they were saved under this key, if that has not been done yet.

        After a resize, ranks that the script seeds alike stay in step, and the others differ.
        """
        if state := self.saved.pop(key, None):
            state = randomness.branched(state, self.ranks.rank, self._own_generators, self.device)
            randomness.restore(state, self.device)

    def loader(
        self,
        dataset: Any,
        before_step: Callable[[], None] = lambda: None,
        epoch_steps: Callable[[int], int] = lambda steps: steps,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        **options: Any,
    ) -> "StepLoader":
        """`epoch_steps` gives an epoch's steps at the script's batch, from those in the dataset."""
        if isinstance(dataset, DataLoader) or is_stream(dataset) or not len(dataset):
            raise InputError(
                "An elastic job needs a dataset that has samples, and not a loader. Only "
                "`Training` takes one that cannot be indexed."
            )
        steps = epoch_steps(-(-len(dataset) // self.scripts_batch))
        size = min(len(dataset), steps * self.scripts_batch)
        if drop_last and size >= self.batch:
            size -= size % self.batch
        workers_seed = randomness.seed_from(seed, randomness.scripts_seed())
        order_seed = seed if shuffle else None
        self.shares = Shares(
            self.position, self.split, len(dataset), size, order_seed, workers_seed
        )
        self.epoch_samples = size
        # With none of its own, a loader draws from the script's generator each time that it starts.
        options.setdefault("generator", torch.Generator().manual_seed(workers_seed))
        loader = StepLoader(dataset, batch_sampler=self.shares, **options)
        loader.before_step = before_step
        return loader

    # Layouts that the script cannot take.

    def require_one_pass(self, reason: str) -> None:
        """Tell the controller, and stop if this run has too few GPUs for that."""
        gpus = -(-self.batch // self._most_local_batch)
        problem = f"{reason}, so a step cannot be split into passes. It needs {gpus} GPUs for that"
        if self.mailbox:
            self.mailbox.tell_needs(Needs(problem, min_gpus=gpus))
        if self.passes > 1:
            raise InputError(f"{problem}, or a larger max_local_batch.")

    def refuse_several_ranks(self, problem: str) -> NoReturn:
        """A job that asked for one GPU was only grown by the scheduler, and goes back to one."""
        if self.mailbox and self.mailbox.orders().asked_gpus == 1:
            self.mailbox.tell_needs(Needs("Its script is for one process", max_gpus=1))
        raise InputError(problem)

    # Training.

    def weigh(self, loss: Tensor, count: float | Tensor | None, batch: Any = None) -> float:
        """What to multiply a pass's loss by. `count` is what that is a mean over, if known."""
        may_be_split = self.mailbox or self.passes * self.ranks.count > 1
        if count is None and may_be_split and self.steps_here < _STEPS_INSPECTED:
            _refuse_hidden_padding(loss, batch)
        try:
            return self.weights.weigh(loss, count)
        except NeedsOnePassError as error:
            self.require_one_pass(f"{error} (to weigh all of it alike, give its count)")
            raise

    def advance(self, samples: int) -> None:
        """The optimizer has stepped, on so many samples over all ranks."""
        self.position.offset += samples
        self.position.samples += samples
        self.position.steps += 1
        self.steps_here += 1
        self._progress.count_step(samples, is_whole=samples == self.batch)

    def turn_epoch(self) -> None:
        self.position.epoch, self.position.offset = self.position.epoch + 1, 0

    def confer(self, save: Save, *, survives_errors: bool) -> None:
        """Save if that is due, and leave if the scheduler asked. The first rank decides for all.

        `survives_errors` is for a `save` that fails on every rank if it fails on one.
        """
        if not self.mailbox or self.steps_here < self._confer_at:
            return
        progress = self._progress
        is_wanted = not self.ranks.rank and self.mailbox.is_asked_to_save()
        if not is_wanted:  # a request that stands after a failure has not yet heard of it
            progress.save_error = ""
        own = (
            is_wanted and not progress.save_error,
            time.monotonic() > self._saved_s + self._save_every_s,
            round(_CONFER_S / progress.step_s) if progress.step_s else 1,
        )
        is_asked, is_due, wait_steps = self.ranks.gather(own)[0]
        self._confer_at = self.steps_here + max(1, wait_steps)
        if is_asked or is_due:
            self._save(save, survives_errors, is_finished=False)
            if is_asked and not progress.save_error:
                self._report("paused")
                self.ranks.gather(None)
                del _progress_by_run[self.mailbox.mark]
                raise SystemExit(0)
        if is_asked or is_due or progress.is_report_due:
            self._report("training")

    def finish(self, save: Save, *, survives_errors: bool) -> None:
        """Save the final state, so that a script that goes on to other work never trains again."""
        if self.mailbox and self.steps_here:
            self._save(save, survives_errors, is_finished=True)
        self._report("done")
        self.steps_here, self._confer_at = 0, 1

    def _report(self, state: Literal["training", "saving", "paused", "done"]) -> None:
        share_done = None
        if self.epochs and self.epoch_samples:
            epochs_done = self.position.epoch + self.position.offset / self.epoch_samples
            share_done = min(1.0, epochs_done / self.epochs)
        self._progress.report(state, self.split, share_done)

    def _save(self, save: Save, survives_errors: bool, *, is_finished: bool) -> None:
        from torch.distributed.checkpoint.api import CheckpointException

        assert self.mailbox
        self._report("saving")
        folder, is_first = self.mailbox.checkpoints() / self._subfolder, not self.ranks.rank
        draft, random_state = checkpoints.draft_in(folder), randomness.capture(self.device)

        def on_each_rank(act: Callable[[], object], caught: Any = OSError) -> str:
            error = ""
            try:
                act()
            except caught as fault:
                error = _cause_of(fault)
            return next(filter(None, self.ranks.gather(error)), "")

        def make_room() -> None:
            if is_first:
                checkpoints.discard_draft(folder)

        def save_own() -> None:
            draft.mkdir(parents=True, exist_ok=True)
            with (draft / f"rank-{self.ranks.rank}.pt").open("wb") as file:
                torch.save({"random": random_state, **self.to_keep()}, file)

        def commit() -> None:
            facts = {"ranks": self.ranks.count, "fingerprint": self._fingerprint}
            if is_first:
                checkpoints.commit(folder, self.position, is_finished=is_finished, **facts)

        any_error = (Exception, CheckpointException)
        survivable = any_error if survives_errors or self.ranks.count == 1 else ()
        error = (
            on_each_rank(make_room)
            or on_each_rank(save_own, any_error)
            or on_each_rank(lambda: save(draft), survivable)
            or on_each_rank(commit)
        )
        randomness.restore(random_state, self.device)  # saving must not change what comes next
        self._progress.save_error = error
        if not error:
            self._progress.saved_samples = self._progress.samples
        elif is_first:
            checkpoints.discard_draft(folder)
            logger = logging.getLogger("elastic")
            logger.warning("The checkpoint failed, and the last one stands: %s", error)
        self._saved_s = time.monotonic()
        self._progress.restart_clock()


class StepLoader(DataLoader[Any]):
    """It calls `before_step` before it loads each step, when all of the last one is over."""

    batch_sampler: Shares
    before_step: Callable[[], None]

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        shares = self.batch_sampler
        batches = super().__iter__()
        for _ in range(shares.steps_left):
            self.before_step()
            for _ in range(shares.split.passes):
                yield next(batches)


def _refuse_hidden_padding(loss: Tensor, batch: Any) -> None:
    if any(term.is_opaque for term in terms_of(loss, 1)) and any(
        isinstance(one, Tensor) and one.dtype == torch.int64 and (one == _IGNORED_LABEL).any()
        for _, one in leaves_of(batch)
    ):
        raise InputError(
            "The batch has padded labels, and the loss comes from compiled or custom code, which "
            "hides how many tokens it is a mean over. Give that as the loss's count."
        )


def _cause_of(fault: BaseException) -> str:
    first = next(iter(getattr(fault, "failures", {}).values()), (fault,))[0]
    return " ".join(str(first).split())[:200] or type(first).__name__


def _scale_steps(optimizer: torch.optim.Optimizer, factor: float) -> None:
    """For the step alone, so that schedulers and checkpoints keep the script's own rate."""
    own: list[Any] = []

    def scale(*_: object) -> None:
        own[:] = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * factor

    def restore(*_: object) -> None:
        for group, rate in zip(optimizer.param_groups, own, strict=True):
            group["lr"] = rate

    optimizer.register_step_pre_hook(scale)
    optimizer.register_step_post_hook(restore)
