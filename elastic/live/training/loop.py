"""Making a plain training loop elastic."""

import io
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

from elastic.errors import InputError
from elastic.live.training.participant import LrRule, Participant


class Training:
    """Make it on every rank, once the model is wrapped. It then loads the job's checkpoint.

    `others` are saved too, by their `state_dict`: a scheduler, say. `batch` is of all the GPUs
    together, and is the one that the learning rate is for.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *others: Any,
        batch: int,
        lr_rule: LrRule | None = None,
        max_local_batch: int | None = None,
        save_every_s: float = 600.0,
    ) -> None:
        self._model, self._optimizer, self._others = model, optimizer, others
        self._own = Participant(batch, lr_rule, max_local_batch, save_every_s)
        self._loader: tuple[Any, Any] | None = None
        self._turn, self._has_stepped = 0, False
        if self._own.resume_from:
            self._load(self._own.resume_from)
        self._own.begin([optimizer])

    @property
    def batch(self) -> int:
        return self._own.batch

    @property
    def step(self) -> int:
        """The steps that are done, in all of the job's runs."""
        return self._own.position.steps

    def epochs(self, count: int) -> Iterator[int]:
        """Those that are left."""
        self._own.epochs, position = count, self._own.position
        while position.epoch < count:
            self._has_stepped = False
            yield position.epoch
            self._own.turn_epoch()
            # Only now, so that a resumed job never has an epoch with no steps.
            if position.epoch < count:
                self._own.confer(self._save, survives_errors=True)
        self._own.report("done")

    def steps(self, dataset: Any, **options: Any) -> Iterator[Iterator[Any]]:
        """What is left of this epoch. Each step gives this rank's batches, one for each pass.

        `options` are `shuffle`, `seed`, and those of a `DataLoader`. If the scheduler wants the
        GPUs back, the script saves and exits between two steps.
        """
        own = self._own
        if own.epochs is None:
            raise InputError("Call training.steps inside: for epoch in training.epochs(COUNT).")
        if self._has_stepped:
            raise InputError("Call training.steps once an epoch. Validate with a plain DataLoader.")
        self._has_stepped = True
        if self._loader is None or self._loader[0] is not dataset:
            self._loader = dataset, own.loader(dataset, **options)
        batches = iter(self._loader[1])
        while own.shares.passes_left > 0:
            yield (passes := self._passes(batches))
            if any(True for _ in passes):
                raise InputError("Use every batch of a step, or its samples would be skipped.")
            own.advance()
            if own.shares.passes_left:
                own.confer(self._save, survives_errors=True)

    def backward(self, loss: torch.Tensor) -> None:
        """Of the mean loss of a pass. The step's gradient is then the mean over its whole batch."""
        torch.autograd.backward(loss * (self._own.shares.weight(self._turn) / self._own.passes))

    def _passes(self, batches: Iterator[Any]) -> Iterator[Any]:
        wrapper = getattr(self._model, "_orig_mod", self._model)  # inside torch.compile's
        for turn, batch in enumerate(islice(batches, self._own.passes)):
            self._turn = turn
            is_quiet = (
                isinstance(wrapper, DistributedDataParallel) and self._turn + 1 < self._own.passes
            )
            with wrapper.no_sync() if is_quiet else nullcontext():  # type: ignore[operator]
                yield batch

    def _save(self, folder: Path) -> None:
        model, optimizer = get_state_dict(self._model, self._optimizer)
        torch.save([one.state_dict() for one in self._others], others := io.BytesIO())
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of a lone process
            state = {"model": model, "optimizer": optimizer, "others": others.getvalue()}
            dcp.save(state, checkpoint_id=folder)  # type: ignore[attr-defined]

    def _load(self, folder: Path) -> None:
        model, optimizer = get_state_dict(self._model, self._optimizer)
        state: dict[str, Any] = {"model": model, "others": b""}
        loader: Any = dcp
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            loader.load(state, checkpoint_id=folder)
            # A weight that has had no gradient has no state yet.
            lenient = loader.DefaultLoadPlanner(allow_partial_load=True)
            loader.load({"optimizer": optimizer}, checkpoint_id=folder, planner=lenient)
        set_state_dict(
            self._model, self._optimizer, model_state_dict=model, optim_state_dict=optimizer
        )
        saved = torch.load(io.BytesIO(state["others"]), map_location="cpu", weights_only=False)
        for one, own in zip(self._others, saved, strict=True):
            one.load_state_dict(own)
