"""An elastic `Trainer` for Lightning. It needs the `lightning` extra."""

import os
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader

from elastic.errors import InputError
from elastic.live.training.participant import LrRule, Participant

__all__ = ["ElasticLightningTrainer"]

_FILE, _SIZE = "lightning.ckpt", "elastic_epoch_samples"


class ElasticLightningTrainer(Trainer):
    """It takes the options of `Training` too, and sets its own devices and accumulation."""

    def __init__(
        self,
        *,
        batch: int,
        lr_rule: LrRule | None = None,
        max_local_batch: int | None = None,
        save_every_s: float = 600.0,
        **options: Any,
    ) -> None:
        self._own = own = Participant(batch, lr_rule, max_local_batch, save_every_s)
        devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        given = options.pop("callbacks", None) or []
        ours = {
            "devices": devices,
            "num_nodes": own.ranks // devices,
            "accumulate_grad_batches": own.passes,
        }
        for name in ours.keys() & options.keys():
            raise InputError(f"Leave out {name}, which changes as the job is resized.")
        callbacks = [*(given if isinstance(given, list) else [given]), _Conferring(own)]
        super().__init__(**ours, **options, callbacks=callbacks)  # type: ignore[arg-type]

    def loader(self, dataset: Any, **options: Any) -> DataLoader[Any]:
        """For training. `options` are `shuffle`, `seed`, and those of a `DataLoader`."""
        loader = self._own.loader(dataset, **options)
        # Lightning leaves alone the shares of a loader that it takes to be distributed already.
        vars(loader)["sampler"] = torch.utils.data.DistributedSampler(
            dataset, self._own.ranks, self._own.rank
        )
        return loader

    def fit(self, *given: Any, **named: Any) -> None:
        if self._own.resume_from:
            named["ckpt_path"] = self._own.resume_from / _FILE
        super().fit(*given, **named)


class _Conferring(Callback):
    def __init__(self, own: Participant) -> None:
        self._own, self._turn = own, 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        own = self._own
        if not hasattr(own, "shares"):
            raise InputError(
                "Train on trainer.loader(dataset), which resumes in the middle of an epoch."
            )
        by_steps = trainer.max_steps * own.batch / own.shares.size
        own.epochs = min(
            (one for one in (trainer.max_epochs or -1, by_steps) if one > 0), default=None
        )
        own.begin(trainer.optimizers)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor
    ) -> None:
        if (weight := self._own.shares.weight(self._turn)) != 1:
            loss.register_hook(lambda gradient: weight * gradient)  # type: ignore[no-untyped-call]

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        own = self._own
        self._turn = (self._turn + 1) % own.passes
        if self._turn:
            return
        own.advance()
        if own.shares.passes_left:
            own.confer(
                lambda folder: trainer.save_checkpoint(folder / _FILE), survives_errors=False
            )
        else:  # the end of an epoch has work of its own, so a save waits for the next step
            own.turn_epoch()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._own.report("done")

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[_SIZE] = self._own.shares.size  # since the loader may be made only after loading

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Lightning counts an epoch in passes, of which there may now be more or fewer."""
        own = self._own
        if own.resume_from:
            progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
            progress["current"] = dict.fromkeys(
                progress["current"], own.passes_done(checkpoint[_SIZE])
            )
            progress["total"] = dict.fromkeys(progress["total"], progress["total"]["ready"])
