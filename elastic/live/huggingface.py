"""An elastic `Trainer` for Hugging Face's Transformers. It needs the `hf` extra."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer_pt_utils import LengthGroupedSampler

from elastic.common.errors import InputError
from elastic.live.mailbox import Mailbox
from elastic.live.training.loss_terms import terms_of
from elastic.live.training.participant import Participant
from elastic.live.training.shares import Position
from elastic.live.training.trees import modes_of, set_modes

__all__ = ["ElasticTrainer"]


class ElasticTrainer(Trainer):
    """By default, its batch is what its arguments give on the GPUs that the job first asked for."""

    def __init__(
        self,
        *given: Any,
        batch: int | None = None,
        save_every_s: float = 600.0,
        name: str | None = None,
        **named: Any,
    ) -> None:
        super().__init__(*given, **named)
        args, mailbox = self.args, Mailbox.of_this_process()
        orders = mailbox and mailbox.orders()
        if orders and orders.has_batch_range:
            raise InputError(
                "Trainer's schedule counts steps, so its batch must stay fixed. "
                "Drop min_batch and max_batch."
            )
        if args.auto_find_batch_size:
            raise InputError("Leave out auto_find_batch_size, which would change the job's batch.")
        gpus = orders.first_gpus or orders.asked_gpus if orders else args.world_size
        most = args.per_device_train_batch_size
        batch = batch or most * args.gradient_accumulation_steps * gpus
        self._own, self._name = Participant(batch, None, most, save_every_s), name
        self._turn, self._weighed_loss = 0, torch.zeros(())
        self._loss_count: Any = None
        self._tokens: Any = None
        self._real_backward = self.accelerator.backward
        self.accelerator.backward = self._backward
        self.accelerator.gradient_accumulation_steps = 1  # or it would divide each loss
        self.add_callback(_TrainerSteps(self._own, self._save_to))

    def set_loss_count(self, count: float | torch.Tensor) -> None:
        """From `compute_loss`: what its loss is a mean over, as the `count` of `Training`."""
        self._loss_count = count

    def get_train_dataloader(self) -> DataLoader[Any]:
        usual, args = super().get_train_dataloader(), self.args
        sampler = self._get_train_sampler()
        if isinstance(sampler, LengthGroupedSampler):
            logging.getLogger("elastic").warning("Samples are shuffled, not grouped by length.")
        elif sampler is not None and not isinstance(sampler, RandomSampler | SequentialSampler):
            raise InputError(
                f"ElasticTrainer chooses the samples, so leave out {type(sampler).__name__}."
            )
        return self._own.loader(
            usual.dataset,
            self._before_step,
            shuffle=not isinstance(sampler, SequentialSampler),
            seed=args.seed if args.data_seed is None else args.data_seed,
            drop_last=args.dataloader_drop_last,
            collate_fn=usual.collate_fn,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
        )

    def train(self, resume_from_checkpoint: Any = None, *given: Any, **named: Any) -> Any:
        own, args = self._own, self.args
        vars(own.position).update(vars(Position()))
        own.claim_checkpoints((args.seed, args.learning_rate), self._name)
        # Only for now, since a script may give the same arguments to its next fold.
        ours: dict[str, Any] = {
            "gradient_accumulation_steps": own.passes,
            "per_device_train_batch_size": -(-own.batch // (own.ranks.count * own.passes)),
            "ignore_data_skip": True,
            "average_tokens_across_devices": False,  # each pass's loss is a mean over its own
        }
        if own.checkpoint:
            resume_from_checkpoint = str(next(own.checkpoint.folder.glob("checkpoint-*")))
            ours["restore_callback_states_from_checkpoint"] = True
        with _changed(args, **ours):
            output = super().train(resume_from_checkpoint, *given, **named)
        own.restore_random()
        return output

    def get_batch_samples(self, epoch_iterator: Any, *given: Any, **named: Any) -> Any:
        checkpoint = self._own.checkpoint
        if checkpoint and checkpoint.is_finished:  # it may have stopped early, which is not saved
            return [], None
        return super().get_batch_samples(epoch_iterator, *given, **named)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        own = self._own
        own.weights.begin_pass(self._turn, own.shares.step_size)
        if not self._turn:
            self._weighed_loss = torch.zeros((), device=self.args.device)
        self._turn, self._loss_count = (self._turn + 1) % own.passes, None
        self._tokens = super().get_batch_samples(iter([inputs]), 1, self.args.device)[1]
        before = self._weighed_loss
        with _changed(self, current_gradient_accumulation_steps=1):
            super().training_step(model, inputs, self._tokens)
        return self._weighed_loss - before  # which Trainer adds up, for its log

    def _backward(self, loss: torch.Tensor, **named: Any) -> None:
        own, count = self._own, self._loss_count
        if count is None and any(term.is_opaque for term in terms_of(loss, 1)):
            count = self._tokens
        weight = own.weigh(loss, count)
        self._real_backward(loss * weight, **named)
        own_part = loss.detach().reshape(()) * weight if weight else 0.0
        self._weighed_loss = self._weighed_loss * own.weights.correction + own_part

    def _before_step(self) -> None:
        own = self._own
        if modes := own.saved.pop("modes", None):
            set_modes(self.model, modes)
        own.restore_random()
        own.confer(self._save_to, survives_errors=False)

    def _load_rng_state(self, checkpoint: Any) -> None:
        if "random" not in self._own.saved:  # ours are restored later, and survive a resize
            super()._load_rng_state(checkpoint)

    def _save_to(self, folder: Path) -> None:
        ours = {"output_dir": os.fspath(folder), "save_only_model": False, "push_to_hub": False}
        with _changed(self.args, **ours):
            self._save_checkpoint(self.model_wrapped, trial=None)


class _TrainerSteps(TrainerCallback):
    def __init__(self, own: Participant, save: Any) -> None:
        self._own, self._save = own, save

    def on_train_begin(
        self, args: Any, state: TrainerState, control: Any, model: Any = None, **more: Any
    ) -> None:
        own, position = self._own, self._own.position
        epoch_steps = own.shares.epoch_steps
        own.epochs = state.max_steps / epoch_steps
        if not own.checkpoint:  # the script may resume from one of its own
            position.epoch, steps = divmod(state.global_step, epoch_steps)
            position.steps, position.offset = state.global_step, steps * own.batch
        elif own.checkpoint.is_finished:
            control.should_training_stop = True
        own.to_keep = lambda: {"modes": modes_of(model)}
        own.begin(model.parameters, [])

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **more: Any) -> None:
        own = self._own
        own.advance(own.shares.step_size)
        # Trainer's own count starts again where a job resumes.
        epoch_steps = own.shares.epoch_steps
        state.epoch = own.position.epoch + (epoch_steps - own.shares.steps_left) / epoch_steps

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._own.turn_epoch()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._own.finish(self._save, survives_errors=False)


@contextmanager
def _changed(thing: object, **attributes: Any) -> Iterator[None]:
    before = {name: getattr(thing, name, None) for name in attributes}
    vars(thing).update(attributes)
    try:
        yield
    finally:
        vars(thing).update(before)
