"""An elastic `Trainer` for Hugging Face's Transformers. It needs the `hf` extra."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainerState

from elastic.errors import InputError
from elastic.live.mailbox import Mailbox
from elastic.live.training.participant import Participant

__all__ = ["ElasticTrainer"]


class ElasticTrainer(Trainer):
    """By default, its batch is what its arguments give on the GPUs that the job asked for."""

    def __init__(
        self, *given: Any, batch: int | None = None, save_every_s: float = 600.0, **named: Any
    ) -> None:
        super().__init__(*given, **named)
        args, mailbox = self.args, Mailbox.of_this_process()
        if mailbox and mailbox.orders().has_batch_range:
            raise InputError(
                "Trainer's schedule counts steps, so its batch must stay fixed. "
                "Drop min_batch and max_batch."
            )
        gpus = mailbox.orders().asked_gpus if mailbox else args.world_size
        most = args.per_device_train_batch_size
        batch = batch or most * args.gradient_accumulation_steps * gpus
        self._own = own = Participant(batch, None, most, save_every_s)
        args.gradient_accumulation_steps, args.ignore_data_skip = own.passes, True
        args.per_device_train_batch_size, self._turn = own.local_batch, 0
        self.add_callback(_Watching(self._own, self._save_to))

    def get_train_dataloader(self) -> DataLoader[Any]:
        usual, args = super().get_train_dataloader(), self.args
        return self._own.loader(
            usual.dataset,
            seed=args.seed if args.data_seed is None else args.data_seed,
            collate_fn=usual.collate_fn,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
        )

    def train(self, resume_from_checkpoint: Any = None, *given: Any, **named: Any) -> Any:
        if folder := self._own.resume_from:
            resume_from_checkpoint = str(next(folder.glob("checkpoint-*")))
        return super().train(resume_from_checkpoint, *given, **named)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        found: Any = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if return_outputs or not (model.training and torch.is_grad_enabled()):
            return found
        weight = self._own.shares.weight(self._turn)
        self._turn = (self._turn + 1) % self._own.passes
        # A loss that is divided by the whole step's tokens weighs each pass rightly already.
        is_by_token = num_items_in_batch is not None and (
            self.model_accepts_loss_kwargs or self.compute_loss_func
        )
        return found * (bool(weight) if is_by_token else weight)

    def _save_to(self, folder: Path) -> None:
        own_dir, self.args.output_dir = self.args.output_dir, os.fspath(folder)
        try:
            self._save_checkpoint(self.model_wrapped, trial=None)
        finally:
            self.args.output_dir = own_dir


class _Watching(TrainerCallback):
    def __init__(self, own: Participant, save: Callable[[Path], None]) -> None:
        self._own, self._save = own, save

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **more: Any) -> None:
        self._own.epochs = state.max_steps * self._own.passes / len(self._own.shares)
        self._own.begin([])

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **more: Any) -> None:
        own = self._own
        own.advance()
        # Whatever else is due at this step would be skipped on resuming, so a save waits.
        is_busy = control.should_evaluate or control.should_save or control.should_training_stop
        if not own.shares.passes_left:
            own.turn_epoch()
        elif not is_busy:
            own.confer(self._save, survives_errors=False)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._own.report("done")
