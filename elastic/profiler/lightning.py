"""The recorder as a Lightning callback. It needs the `lightning` extra."""

import logging
import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.data import extract_batch_size

from elastic.profiler.recording import Recorder

__all__ = ["RecorderCallback"]


class RecorderCallback(Callback):
    """A Lightning callback that records the run's step time, as a `Recorder` does.

    Args:
        name: The point is added to `profiles/NAME.measurements.json`.
        local_batch: The samples of one batch on one GPU. By default, the training loader's.
        **options: Any keyword argument of `Recorder`. The trainer supplies `nodes`, `first_step`
            and `total_steps` unless they are given.
    """

    def __init__(self, name: str, local_batch: int | None = None, **options: Any) -> None:
        self._name, self._local_batch, self._options = name, local_batch, options
        self._recorder: Recorder | None = None
        self._must_begin = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Note the trainer's nodes and steps, for the recorder that the first batch will make."""
        steps = trainer.estimated_stepping_batches if self._options.get("noise") else math.inf
        self._defaults: dict[str, Any] = {
            "nodes": trainer.num_nodes,
            "first_step": trainer.global_step,
            "total_steps": int(steps) if 0 < steps < math.inf else None,
        }
        self._must_begin = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Record the batch. The first one makes the recorder, since it shows the batch size."""
        if self._must_begin:
            self._must_begin = False
            try:
                loader_batch = getattr(trainer.train_dataloader, "batch_size", None)
                size = self._local_batch or loader_batch or extract_batch_size(batch)
                options = self._defaults | self._options
                self._recorder = Recorder(self._name, trainer.optimizers[0], size, **options)
            except Exception as error:
                logging.getLogger("elastic").warning("elastic cannot record this run: %s", error)
        if self._recorder:
            self._recorder.step()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Stop recording, and save what is not yet saved."""
        if self._recorder:
            self._recorder.close()
        self._recorder = None
