"""An elastic `Trainer` for Hugging Face's Transformers. It needs the `hf` extra."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer_pt_utils import LengthGroupedSampler

from elastic.common.errors import InputError
from elastic.live.mailbox import current_mailbox
from elastic.live.training import losses
from elastic.live.training.sampler import Position
from elastic.live.training.session import TrainingSession
from elastic.live.training.trees import modes_of, set_modes

__all__ = ["ElasticTrainer"]


class ElasticTrainer(Trainer):
    """A Transformers `Trainer` that `elastic run` can pause, resume and resize.

    It chooses each step's samples and its gradient accumulation itself, so that the global batch is
    the same on any count of GPUs. The dataset must be one that can be indexed.

    Args:
        *args: The arguments of `Trainer`.
        batch: The samples of a step over all GPUs together. By default, what the training arguments
            give on the GPUs that the job first asked for.
        save_every_s: The time between two checkpoints, besides those that the controller asks for.
        name: Tells this training's checkpoints from those of the script's other trainings, where
            their seeds, learning rates and order do not.
        **kwargs: The keyword arguments of `Trainer`.

    Raises:
        InputError: The job has a range of batches, or `auto_find_batch_size` is set.
    """

    def __init__(
        self,
        *args: Any,
        batch: int | None = None,
        save_every_s: float = 600.0,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        mailbox = current_mailbox()
        spec = mailbox.launch_spec() if mailbox else None
        if spec and spec.has_batch_range:
            raise InputError(
                "Trainer's schedule counts steps, so its batch must stay fixed. "
                "Drop min_batch and max_batch."
            )
        if self.args.auto_find_batch_size:
            raise InputError("Leave out auto_find_batch_size, which would change the job's batch.")
        gpus = (spec.first_gpus or spec.asked_gpus) if spec else self.args.world_size
        local_batch = self.args.per_device_train_batch_size
        batch = batch or local_batch * self.args.gradient_accumulation_steps * gpus
        self._session, self._name = TrainingSession(batch, None, local_batch, save_every_s), name
        self._pass_index = 0
        self._step_loss = torch.zeros(())
        """The weighed sum of the losses of this step's passes so far."""
        self._loss_count: Any = None
        self._tokens: Any = None
        """The labelled tokens of the current pass, as `Trainer` counts them."""
        self._accelerator_backward = self.accelerator.backward
        self.accelerator.backward = self._weighed_backward
        self.accelerator.gradient_accumulation_steps = 1  # or it would divide each loss
        self.add_callback(_SessionCallback(self._session, self._save_to))

    def set_loss_count(self, count: float | torch.Tensor) -> None:
        """Say, from `compute_loss`, what the loss of this pass is a mean over.

        Args:
            count: As for `Training.backward`: the pass's tokens, for example.
        """
        self._loss_count = count

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train as `Trainer.train` does, with its arguments and its result.

        If the job has a checkpoint, that takes the place of `resume_from_checkpoint`.
        """
        session = self._session
        session.set_position(Position())
        session.claim_checkpoints((self.args.seed, self.args.learning_rate), self._name)
        overrides: dict[str, Any] = {
            "gradient_accumulation_steps": session.passes,
            "per_device_train_batch_size": session.layout.local_batch,
            "ignore_data_skip": True,
            "average_tokens_across_devices": False,  # each pass's loss is a mean over its own
        }
        if session.checkpoint:
            resume_from_checkpoint = str(next(session.checkpoint.folder.glob("checkpoint-*")))
            overrides["restore_callback_states_from_checkpoint"] = True
        # Only for now, since a script may give the same arguments to its next fold.
        with _overridden(self.args, **overrides):
            output = super().train(resume_from_checkpoint, *args, **kwargs)
        session.restore_random()
        return output

    def get_train_dataloader(self) -> DataLoader[Any]:
        """A loader of this rank's passes that can resume mid-epoch. Refuses a custom sampler."""
        usual, args = super().get_train_dataloader(), self.args
        sampler = self._get_train_sampler()
        if isinstance(sampler, LengthGroupedSampler):
            logging.getLogger("elastic").warning("Samples are shuffled, not grouped by length.")
        elif sampler is not None and not isinstance(sampler, RandomSampler | SequentialSampler):
            raise InputError(
                f"ElasticTrainer chooses the samples, so leave out {type(sampler).__name__}."
            )
        return self._session.loader(
            usual.dataset,
            self._before_step,
            shuffle=not isinstance(sampler, SequentialSampler),
            seed=args.seed if args.data_seed is None else args.data_seed,
            drop_last=args.dataloader_drop_last,
            collate_fn=usual.collate_fn,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
        )

    def get_batch_samples(self, epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        """The next step's batches, as `Trainer` gives them. A finished training has none."""
        checkpoint = self._session.checkpoint
        if checkpoint and checkpoint.is_finished:  # it may have stopped early, which is not saved
            return [], None
        return super().get_batch_samples(epoch_iterator, *args, **kwargs)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """Run one pass, and return what it adds to the step's loss, which `Trainer` logs."""
        session = self._session
        session.weights.begin_pass(self._pass_index, session.sampler.step_size)
        if self._pass_index == 0:
            self._step_loss = torch.zeros((), device=self.args.device)
        self._pass_index = (self._pass_index + 1) % session.passes
        self._loss_count = None
        self._tokens = super().get_batch_samples(iter([inputs]), 1, self.args.device)[1]
        loss_before = self._step_loss
        with _overridden(self, current_gradient_accumulation_steps=1):
            super().training_step(model, inputs, self._tokens)
        return self._step_loss - loss_before

    def _weighed_backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        count = self._loss_count
        if count is None and losses.is_opaque(loss):
            count = self._tokens
        weight = self._session.weigh(loss, count)
        self._accelerator_backward(loss * weight, **kwargs)
        weighed = loss.detach().reshape(()) * weight if weight else 0.0
        self._step_loss = self._step_loss * self._session.weights.correction + weighed

    def _before_step(self) -> None:
        if modes := self._session.rank_state.pop("modes", None):
            set_modes(self.model, modes)
        self._session.restore_random()
        self._session.maybe_save()

    def _load_rng_state(self, checkpoint: Any) -> None:
        if "random" not in self._session.rank_state:  # ours is restored later, on any GPUs
            super()._load_rng_state(checkpoint)

    def _save_to(self, folder: Path) -> None:
        overrides = {"output_dir": str(folder), "save_only_model": False, "push_to_hub": False}
        with _overridden(self.args, **overrides):
            self._save_checkpoint(self.model_wrapped, trial=None)


class _SessionCallback(TrainerCallback):
    """Tells the session when `Trainer` begins, and when it ends a step, an epoch or training."""

    def __init__(self, session: TrainingSession, save: Callable[[Path], None]) -> None:
        self._session, self._save = session, save

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        session, position, model = self._session, self._session.position, kwargs["model"]
        session.epochs = state.max_steps / session.sampler.epoch_steps
        if not session.checkpoint:  # the script may resume from one of its own
            position.epoch, steps = divmod(state.global_step, session.sampler.epoch_steps)
            position.steps, position.offset = state.global_step, steps * session.batch
        elif session.checkpoint.is_finished:
            control.should_training_stop = True
        session.begin(model.parameters, [], self._save, lambda: {"modes": modes_of(model)})

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        sampler = self._session.sampler
        self._session.end_step(sampler.step_size)
        # Trainer's own count starts again where a job resumes.
        steps_done = sampler.epoch_steps - sampler.steps_left
        state.epoch = self._session.position.epoch + steps_done / sampler.epoch_steps

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._session.end_epoch()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._session.finish()


@contextmanager
def _overridden(target: object, **attributes: Any) -> Iterator[None]:
    """Give an object these attributes for the length of a block."""
    before = {name: getattr(target, name, None) for name in attributes}
    vars(target).update(attributes)
    try:
        yield
    finally:
        vars(target).update(before)
