"""An elastic `Trainer` for Lightning. It needs the `lightning` extra."""

import inspect
import os
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

from elastic.common.errors import InputError
from elastic.live.training.logged_means import LoggedMeans, Totals, summed
from elastic.live.training.participant import LrRule, Participant
from elastic.live.training.trees import modes_of, set_modes

__all__ = ["ElasticLightningTrainer"]

_FILE, _SIZE = "lightning.ckpt", "elastic_epoch_samples"


class ElasticLightningTrainer(Trainer):
    """It takes the options of `Training` too, and sets its own devices and accumulation.

    `limit_train_batches` and `val_check_interval` count whole batches, of all the GPUs together.
    While it fits, each rank validates on all samples, since shares would be padded to be even and
    so give a result that depends on the ranks. `use_distributed_sampler=True` shares them out.
    """

    def __init__(
        self,
        *,
        batch: int,
        lr_rule: LrRule | None = None,
        max_local_batch: int | None = None,
        save_every_s: float = 600.0,
        name: str | None = None,
        **options: Any,
    ) -> None:
        self._own = own = Participant(batch, lr_rule, max_local_batch, save_every_s)
        ours = {
            "devices": int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
            "num_nodes": int(os.environ.get("GROUP_WORLD_SIZE", 1)),
            "accumulate_grad_batches": own.passes,
        }
        callbacks = _listed(options.pop("callbacks", None))
        refused = ours.keys() & options.keys()
        if options.get("overfit_batches"):
            refused.add("overfit_batches")
        if any(isinstance(one, GradientAccumulationScheduler) for one in callbacks):
            refused.add(GradientAccumulationScheduler.__name__)
        if refused:
            raise InputError(f"Leave out {min(refused)}, which changes as the job is resized.")
        if ours["num_nodes"] > 1:
            options["plugins"] = [*_listed(options.get("plugins")), _NodesOfAnySize()]
        # The loader applies it, since Lightning would count passes.
        self._limit = options.get("limit_train_batches")
        if self._limit:
            del options["limit_train_batches"]
        self._shares_validation = options.get("use_distributed_sampler", False)
        self._name, self._steps = name, _LightningSteps(own, self)
        super().__init__(**ours, **options, callbacks=[*callbacks, self._steps])  # type: ignore[arg-type]

    def loader(self, dataset: Any, **options: Any) -> DataLoader[Any]:
        """For training. `options` are `shuffle`, `seed`, and those of a `DataLoader`."""
        own = self._own
        loader = own.loader(dataset, self._steps.before_step, self._epoch_steps, **options)
        # Lightning leaves alone the shares of a loader that it takes to be distributed already.
        vars(loader)["sampler"] = torch.utils.data.DistributedSampler(
            dataset, own.ranks.count, own.ranks.rank
        )
        return loader

    def set_loss_count(self, count: float | torch.Tensor) -> None:
        """From `training_step`: what its loss is a mean over, as the `count` of `Training`."""
        self._steps.loss_count = count

    def fit(self, model: LightningModule, *given: Any, **named: Any) -> None:
        own = self._own
        if not model.automatic_optimization:
            own.require_one_pass("The module optimizes manually")
        own.claim_checkpoints((type(model).__name__, os.environ.get("PL_GLOBAL_SEED")), self._name)
        limit, connector = self.limit_train_batches, self._accelerator_connector
        usually_shares = connector.use_distributed_sampler
        connector.use_distributed_sampler = self._shares_validation
        if own.checkpoint:
            named["ckpt_path"] = own.checkpoint.folder / _FILE
            if "weights_only" in inspect.signature(Trainer.fit).parameters:
                named["weights_only"] = False  # it is our own, and may hold a Path
            if own.checkpoint.is_finished:
                self.limit_train_batches = 0  # it may have stopped early, which is not saved
        super().fit(model, *given, **named)
        self.limit_train_batches, connector.use_distributed_sampler = limit, usually_shares
        own.restore_random()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any] | None:
        """Lightning's own multiplies this node's GPUs by the nodes."""
        usual = super().distributed_sampler_kwargs
        if usual and self.num_nodes * self.num_devices != self.world_size:
            return usual | {"num_replicas": self.world_size}
        return usual

    def _epoch_steps(self, steps: int) -> int:
        if isinstance(self._limit, float):
            return max(1, int(steps * self._limit))
        return self._limit or steps


class _NodesOfAnySize(TorchElasticEnvironment):
    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """torchrun has given each process its rank, so the nodes need not be alike."""


class _LightningSteps(Callback):
    """Follows Lightning's passes, weighs their losses, and saves between two steps."""

    def __init__(self, own: Participant, trainer: Trainer) -> None:
        self._own, self._trainer = own, trainer
        self._turn, self._batch = 0, None
        self._has_begun = False
        self._means = LoggedMeans(trainer, own.ranks)
        self._means_before_filler: Totals | None = None
        self.loss_count: float | torch.Tensor | None = None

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
        # Lightning counts these in passes, which differ from one layout to another.
        interval = trainer.val_check_interval
        if isinstance(interval, float):
            interval = max(1, int(own.shares.epoch_steps * interval))
        if isinstance(interval, int):
            trainer.val_check_batch = interval * own.passes
        for config in trainer.lr_scheduler_configs:
            if config.interval == "step" and config.frequency > 1:
                config.frequency *= own.passes
        if not own.checkpoint:  # the script may resume from one of its own
            own.position.epoch = trainer.current_epoch
        own.to_keep = lambda: {"modes": modes_of(pl_module), "logged": self._means.of_all_ranks()}
        own.begin(pl_module.parameters, trainer.optimizers)
        self._has_begun = False

    def before_step(self) -> None:
        if not self._has_begun and self._own.checkpoint:
            self._resume(self._own.checkpoint.folder / _FILE)
        self._has_begun = True
        self._own.confer(self._save, survives_errors=False)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._batch, self.loss_count = batch, None
        self._own.weights.begin_pass(self._turn, self._own.shares.step_size)
        self._means_before_filler = None if self._own.weights.samples else self._means.own()

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor
    ) -> None:
        own = self._own
        # Lightning has already divided the loss by the passes.
        weight = own.passes * own.weigh(loss, self.loss_count, self._batch)
        if weight != 1:
            loss.register_hook(lambda gradient: weight * gradient)  # type: ignore[no-untyped-call]

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        own = self._own
        if self._means_before_filler is not None:
            self._means.replace(self._means_before_filler)
        if (before_resume := own.saved.pop("logged", None)) and not own.ranks.rank:
            self._means.replace(summed(self._means.own(), before_resume))
        self._turn = (self._turn + 1) % own.passes
        if not self._turn:
            own.advance(own.shares.step_size)
            if not own.shares.steps_left and own.ranks.count > 1:
                self._means.replace(self._means.of_all_ranks())

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._turn = 0
        self._own.turn_epoch()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._own.finish(self._save, survives_errors=False)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if isinstance(exception, SIGTERMException) and self._own.mailbox:
            self._own.mailbox.note_cut_short()  # Lightning is about to exit as if all were well

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if hasattr(self._own, "shares"):
            checkpoint[_SIZE] = self._own.shares.size  # the loader may be made only after loading

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Lightning counts an epoch in passes, of which there may now be more or fewer."""
        own = self._own
        if own.checkpoint and trainer.state.fn == "fit":
            size = checkpoint[_SIZE]
            steps_done = -(-size // own.batch) + (size - own.position.offset) // -own.batch
            progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
            progress["current"] = dict.fromkeys(progress["current"], steps_done * own.passes)
            progress["total"] = dict.fromkeys(progress["total"], own.position.steps * own.passes)

    def _save(self, folder: Path) -> None:
        self._trainer.save_checkpoint(folder / _FILE)

    def _resume(self, path: Path) -> None:
        """Do what Lightning leaves undone when it resumes in the middle of an epoch."""
        trainer, module = self._trainer, self._trainer.lightning_module
        if type(module).on_train_epoch_start is not LightningModule.on_train_epoch_start:
            # It may set attributes for the epoch. What it does to saved state is then undone.
            module.on_train_epoch_start()
            connector: Any = trainer._checkpoint_connector
            is_new = "weights_only" in inspect.signature(connector.resume_start).parameters
            connector.resume_start(path, **({"weights_only": False} if is_new else {}))
            connector.restore_model()
            connector.restore_optimizers_and_schedulers()
            connector.resume_end()
        if "modes" in self._own.saved:
            set_modes(module, self._own.saved["modes"])
        trainer.fit_loop._restarting = False  # or this epoch would not step a plateau scheduler
        self._own.restore_random()


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list) else [given] if given else []
