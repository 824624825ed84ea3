"""One rank's part in an elastic job, whichever framework runs the loop."""

import atexit
import logging
import os
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from elastic.errors import InputError, require_known, require_positive
from elastic.live.mailbox import Mailbox, Status
from elastic.live.training.checkpoints import Checkpoints
from elastic.live.training.shares import Position, Shares

LrRule: TypeAlias = Literal["constant", "sqrt", "linear"]
_EXPONENTS = {"constant": 0.0, "sqrt": 0.5, "linear": 1.0}
_CONFER_S, _REPORT_S, _SETTLE_S = 0.2, 1.0, 0.2
_WARM_UP_STEPS, _LEAST_TIMED, _MOST_TIMED = 2, 3, 200


class Participant:
    """Outside `elastic run` it only splits the batch, and never saves."""

    shares: Shares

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
        self.rank, self.ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        mailbox = Mailbox.of_this_process()
        orders = mailbox.orders() if mailbox else None
        if orders and orders.has_batch_range and lr_rule is None:
            raise InputError(
                "This job has a range of batches, so the script must say what becomes of its "
                'learning rate. Give lr_rule="linear", "sqrt" or "constant".'
            )
        self.batch = (orders and orders.batch) or batch
        self._lr_factor = (self.batch / batch) ** _EXPONENTS[lr_rule or "constant"]
        # With nothing else to go by, what the job asked for is known to fit.
        most = (orders and orders.max_local_batch) or -(
            -self.batch // (orders.asked_gpus if orders else 1)
        )
        self.passes = -(-self.batch // (self.ranks * min(most, max_local_batch or most)))
        self.local_batch = -(-self.batch // (self.ranks * self.passes))
        self.has_batch_range = bool(orders and orders.has_batch_range)
        self._mailbox = mailbox
        self._checkpoints = Checkpoints(Path(orders.checkpoints)) if orders else None
        latest = self._checkpoints.latest() if self._checkpoints else None
        self.resume_from = latest[0] if latest else None
        self.position = latest[1] if latest else Position()
        self.epochs: float | None = None
        self._group: Any = None
        self._save_every_s, self._saved_samples, self._save_error = (
            save_every_s,
            self.position.samples,
            "",
        )
        self._steps_s: deque[float] = deque(maxlen=_MOST_TIMED)
        self._steps_here, self._confer_at = 0, 1
        self._saved_s = self._edge_s = time.monotonic()
        self._reported_s = self._first_ended_s = self._first_s = 0.0

    def loader(
        self, dataset: Any, shuffle: bool = True, seed: int = 0, **options: Any
    ) -> DataLoader[Any]:
        if not (hasattr(dataset, "__len__") and len(dataset)) or isinstance(
            dataset, DataLoader | torch.utils.data.IterableDataset
        ):
            raise InputError(
                "An elastic job needs a dataset that has a length and can be indexed, "
                "and not a loader."
            )
        split = self.batch, self.passes, self.rank, self.ranks
        self.shares = Shares(self.position, len(dataset), *split, seed if shuffle else None)
        return DataLoader(dataset, batch_sampler=self.shares, **options)

    def begin(self, optimizers: list[torch.optim.Optimizer]) -> None:
        """On every rank, once the process group is up and any checkpoint is loaded."""
        if self.ranks > 1 and not dist.is_initialized():
            raise InputError(f"This job has {self.ranks} ranks, so call init_process_group first.")
        if self.ranks > 1 and self._mailbox:
            self._group = dist.new_group(backend="gloo")  # so that conferring never waits for a GPU
            # Gloo's threads need the GIL to drop their last tensors, and abort if Python is gone.
            atexit.register(time.sleep, _SETTLE_S)
        for optimizer in optimizers if self._lr_factor != 1 else ():
            _scale_steps(optimizer, self._lr_factor)
        self._edge_s = time.monotonic()

    def advance(self) -> None:
        """The optimizer has stepped."""
        position, size, now_s = self.position, self.shares.step_size, time.monotonic()
        position.offset, position.samples = position.offset + size, position.samples + size
        position.steps, self._steps_here = position.steps + 1, self._steps_here + 1
        if self._steps_here == 1:
            self._first_ended_s, self._first_s = time.time(), now_s - self._edge_s
        elif self._steps_here > _WARM_UP_STEPS and size == self.batch:
            self._steps_s.append(now_s - self._edge_s)
        self._edge_s = now_s

    def passes_done(self, size: int) -> int:
        """In this epoch of so many samples, as if it had all been run as it is now."""
        return (-(-size // self.batch) + (size - self.position.offset) // -self.batch) * self.passes

    def turn_epoch(self) -> None:
        self.position.epoch, self.position.offset = self.position.epoch + 1, 0

    def confer(self, save: Callable[[Path], None], *, survives_errors: bool) -> None:
        """Save if that is due, and leave if the scheduler asked. The first rank decides for all.

        `survives_errors` is for a `save` that fails on every rank if it fails on one.
        """
        if not (self._mailbox and self._checkpoints) or self._steps_here < self._confer_at:
            return
        is_wanted = not self.rank and self._mailbox.is_asked_to_save()
        # A request that stands after a failure has not yet heard of it.
        self._save_error *= is_wanted
        is_asked, is_due, wait_steps = self._as_the_first_says(
            is_wanted and not self._save_error,
            time.monotonic() > self._saved_s + self._save_every_s,
            round(_CONFER_S / self._step_s) if self._step_s else 1,
        )
        self._confer_at = self._steps_here + max(1, wait_steps)
        if is_asked or is_due:
            self.report("saving")
            self._save(save, self._checkpoints, survives_errors or self.ranks == 1)
            if is_asked and not self._save_error:
                self.report("paused")
                self._as_the_first_says(0)
                raise SystemExit(0)
        if (
            is_asked
            or is_due
            or len(self._steps_s) <= _LEAST_TIMED
            or time.monotonic() > self._reported_s + _REPORT_S
        ):
            self.report("training")

    def report(self, state: Literal["training", "saving", "paused", "done"]) -> None:
        if self.rank or not (self._mailbox and self._steps_here):
            return
        position, self._reported_s = self.position, time.monotonic()
        epochs_done = position.epoch + position.offset / self.shares.size
        status = Status(
            state=state,
            written_s=time.time(),
            first_step_s=self._first_ended_s - min(self._first_s, self._step_s or self._first_s),
            batch=self.batch,
            local_batch=self.local_batch,
            passes=self.passes,
            samples=position.samples,
            share_done=min(1.0, epochs_done / self.epochs) if self.epochs else None,
            step_s=self._step_s,
            save_error=self._save_error,
            saved_samples=self._saved_samples,
        )
        self._mailbox.tell(status)

    @property
    def _step_s(self) -> float | None:
        return fmean(self._steps_s) if len(self._steps_s) >= _LEAST_TIMED else None

    def _save(
        self, save: Callable[[Path], None], checkpoints: Checkpoints, survives_errors: bool
    ) -> None:
        from torch.distributed.checkpoint.api import CheckpointException

        if not self.rank:
            checkpoints.discard_draft()
        self._as_the_first_says(0)
        error = ""
        try:
            save(checkpoints.draft)
        except (Exception, CheckpointException) as fault:
            if not survives_errors:
                raise
            error = _cause_of(fault)
        self._as_the_first_says(0)
        if not (self.rank or error):
            try:
                checkpoints.commit(self.position)
            except OSError as fault:
                error = _cause_of(fault)
        (has_failed,) = self._as_the_first_says(bool(error))
        self._save_error = (error or "another rank failed") if has_failed else ""
        if not has_failed:
            self._saved_samples = self.position.samples
        elif not self.rank:
            checkpoints.discard_draft()
            logging.getLogger("elastic").warning(
                "The checkpoint failed, and the last one stands: %s", error
            )
        self._saved_s = self._edge_s = time.monotonic()

    def _as_the_first_says(self, *values: int) -> list[int]:
        """No rank goes on until all are here."""
        said = torch.tensor(values, dtype=torch.int64, device="cpu") * (not self.rank)
        if self._group is not None:
            dist.all_reduce(said, group=self._group)
        return said.tolist()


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
