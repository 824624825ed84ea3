"""An elastic `Trainer` for Lightning. It needs the `lightning` extra."""

import inspect
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import torch
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader, DistributedSampler

from elastic.common.errors import InputError
from elastic.live.training.session import LrRule, TrainingSession
from elastic.live.training.trees import modes_of, set_modes

__all__ = ["ElasticLightningTrainer"]

_CHECKPOINT_FILE = "lightning.ckpt"
_EPOCH_SIZE_KEY = "elastic_epoch_samples"

_Totals: TypeAlias = dict[str, tuple[float, float]]
"""For each logged mean: the sum of each value times its samples, and the sum of the samples."""


class ElasticLightningTrainer(Trainer):
    """A Lightning `Trainer` that `elastic run` can pause, resume and resize.

    It sets its own devices, nodes and gradient accumulation. Fit it on `trainer.loader(dataset)`.

    `limit_train_batches` and `val_check_interval` count whole batches, of all the GPUs together.
    While it fits, each rank validates on all samples, since shares would be padded to be even and
    so give a result that depends on the ranks. `use_distributed_sampler=True` shares them out.

    Args:
        batch: The samples of a step over all GPUs together, for which the learning rate was chosen.
        lr_rule: How the learning rate follows the batch, if the job has a range of batches:
            `"linear"`, `"sqrt"` or `"constant"`.
        max_local_batch: The most samples of one pass on one GPU, as for `Training`.
        save_every_s: The time between two checkpoints, besides those that the controller asks for.
        name: Tells this training's checkpoints from those of the script's other trainings, where
            their seeds, modules' classes and order do not.
        **options: The arguments of Lightning's `Trainer`.

    Raises:
        InputError: An option would have to change when the job is resized, as `devices` would.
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
        self._session = TrainingSession(batch, lr_rule, max_local_batch, save_every_s)
        layout: dict[str, Any] = {
            "devices": int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
            "num_nodes": int(os.environ.get("GROUP_WORLD_SIZE", 1)),
            "accumulate_grad_batches": self._session.passes,
        }
        callbacks = _as_list(options.pop("callbacks", None))
        refused = layout.keys() & options.keys()
        if options.get("overfit_batches"):
            refused.add("overfit_batches")
        if any(isinstance(callback, GradientAccumulationScheduler) for callback in callbacks):
            refused.add(GradientAccumulationScheduler.__name__)
        if refused:
            raise InputError(f"Leave out {min(refused)}, which changes as the job is resized.")
        if layout["num_nodes"] > 1:
            options["plugins"] = [*_as_list(options.get("plugins")), _UnevenNodesEnvironment()]
        self._step_limit = options.get("limit_train_batches")
        if self._step_limit:  # the loader applies it, since Lightning would count passes
            del options["limit_train_batches"]
        self._splits_validation = options.get("use_distributed_sampler", False)
        self._name, self._session_callback = name, _SessionCallback(self._session, self)
        super().__init__(**layout, **options, callbacks=[*callbacks, self._session_callback])

    def loader(self, dataset: Any, **options: Any) -> DataLoader[Any]:
        """Make the training loader for `fit`, which can resume in the middle of an epoch.

        Args:
            dataset: The whole dataset, on every rank. It must be one that can be indexed.
            **options: `shuffle` (True by default), `seed`, and those of a `DataLoader`.

        Returns:
            A loader of this rank's batches, one for each pass.
        """
        before_step, ranks = self._session_callback.before_step, self._session.ranks
        loader = self._session.loader(dataset, before_step, self._limit_steps, **options)
        # Lightning leaves alone the sampling of a loader that it takes to be distributed already.
        vars(loader)["sampler"] = DistributedSampler(dataset, ranks.count, ranks.rank)
        return loader

    def set_loss_count(self, count: float | torch.Tensor) -> None:
        """Say, from `training_step`, what the loss of this pass is a mean over.

        Args:
            count: As for `Training.backward`: the pass's tokens, for example.
        """
        self._session_callback.loss_count = count

    def fit(self, model: LightningModule, *args: Any, **kwargs: Any) -> None:
        """Fit as Lightning does, with its arguments. The job's checkpoint replaces `ckpt_path`."""
        session = self._session
        if not model.automatic_optimization:
            session.require_one_pass("The module optimizes manually")
        identity = type(model).__name__, os.environ.get("PL_GLOBAL_SEED")
        session.claim_checkpoints(identity, self._name)
        connector = self._accelerator_connector
        usual_settings = self.limit_train_batches, connector.use_distributed_sampler
        connector.use_distributed_sampler = self._splits_validation
        if session.checkpoint:
            kwargs["ckpt_path"] = session.checkpoint.folder / _CHECKPOINT_FILE
            kwargs |= _trusting_options(Trainer.fit)
            if session.checkpoint.is_finished:
                self.limit_train_batches = 0  # it may have stopped early, which is not saved
        super().fit(model, *args, **kwargs)
        self.limit_train_batches, connector.use_distributed_sampler = usual_settings
        session.restore_random()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any] | None:
        """Lightning's own, corrected for nodes that have different counts of GPUs."""
        usual = super().distributed_sampler_kwargs
        if usual and self.num_nodes * self.num_devices != self.world_size:
            return usual | {"num_replicas": self.world_size}
        return usual

    def _limit_steps(self, steps: int) -> int:
        if isinstance(self._step_limit, float):
            return max(1, int(steps * self._step_limit))
        return self._step_limit or steps


class _UnevenNodesEnvironment(TorchElasticEnvironment):
    """Lightning's environment for torchrun, for nodes with different counts of GPUs."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Accept any layout, since torchrun has given each process its rank."""


class _SessionCallback(Callback):
    """Follows Lightning's passes, weighs their losses, and saves between two steps.

    It also keeps the means that a module logs over an epoch the same on any layout. A scheduler or
    early stopping may go by such a mean, so it bears on what a job learns.
    """

    def __init__(self, session: TrainingSession, trainer: Trainer) -> None:
        self._session, self._trainer = session, trainer
        self._pass_index = 0
        self._batch: Any = None
        self._is_first_step = True
        self._totals_before_filler: _Totals | None = None
        self.loss_count: float | torch.Tensor | None = None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        session = self._session
        if not hasattr(session, "sampler"):
            raise InputError(
                "Train on trainer.loader(dataset), which resumes in the middle of an epoch."
            )
        epochs_by_steps = trainer.max_steps * session.batch / session.sampler.epoch_size
        limits = [epochs for epochs in (trainer.max_epochs or -1, epochs_by_steps) if epochs > 0]
        session.epochs = min(limits, default=None)
        # Lightning counts these intervals in passes, which differ from one layout to another.
        interval = trainer.val_check_interval
        if isinstance(interval, float):
            interval = max(1, int(session.sampler.epoch_steps * interval))
        if isinstance(interval, int):
            trainer.val_check_batch = interval * session.passes
        for config in trainer.lr_scheduler_configs:
            if config.interval == "step" and config.frequency > 1:
                config.frequency *= session.passes
        if not session.checkpoint:  # the script may resume from one of its own
            session.position.epoch = trainer.current_epoch
        session.begin(module.parameters, trainer.optimizers, self._save, self._rank_state)
        self._is_first_step = True

    def before_step(self) -> None:
        """Finish resuming, or else save if that is due. The loader calls this."""
        if self._is_first_step and self._session.checkpoint:
            self._resume_mid_epoch(self._session.checkpoint.folder / _CHECKPOINT_FILE)
        self._is_first_step = False
        self._session.maybe_save()

    def on_train_batch_start(self, _: Trainer, __: LightningModule, batch: Any, index: int) -> None:
        self._batch, self.loss_count = batch, None
        self._session.weights.begin_pass(self._pass_index, self._session.sampler.step_size)
        self._totals_before_filler = None if self._session.weights.samples else self._own_totals()

    def on_before_backward(self, _: Trainer, __: LightningModule, loss: torch.Tensor) -> None:
        # Lightning has already divided the loss by the passes.
        weight = self._session.passes * self._session.weigh(loss, self.loss_count, self._batch)
        if weight != 1:
            loss.register_hook(lambda gradient: weight * gradient)  # type: ignore[no-untyped-call]

    def on_train_batch_end(self, *_: Any) -> None:
        session = self._session
        if self._totals_before_filler is not None:
            self._set_totals(self._totals_before_filler)
        totals_before_pause = session.rank_state.pop("logged", None)
        if totals_before_pause and session.ranks.is_first:
            self._set_totals(_add_totals(self._own_totals(), totals_before_pause))
        self._pass_index = (self._pass_index + 1) % session.passes
        if self._pass_index == 0:
            session.end_step(session.sampler.step_size)
            if not session.sampler.steps_left and session.ranks.count > 1:
                self._set_totals(self._all_ranks_totals())

    def on_train_epoch_end(self, *_: Any) -> None:
        self._pass_index = 0
        self._session.end_epoch()

    def on_train_end(self, *_: Any) -> None:
        self._session.finish()

    def on_exception(self, _: Trainer, __: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException) and self._session.mailbox:
            self._session.mailbox.mark_cut_short()  # Lightning is about to exit as if all were well

    def on_save_checkpoint(self, _: Trainer, __: LightningModule, saved: dict[str, Any]) -> None:
        if hasattr(self._session, "sampler"):  # on a resume, the loader may be made after loading
            saved[_EPOCH_SIZE_KEY] = self._session.sampler.epoch_size

    def on_load_checkpoint(self, _: Trainer, __: LightningModule, saved: dict[str, Any]) -> None:
        """Recount Lightning's progress, which is in passes, for this attempt's passes a step."""
        session, position = self._session, self._session.position
        if session.checkpoint and self._trainer.state.fn == "fit":
            epoch_size = saved[_EPOCH_SIZE_KEY]
            steps_left = math.ceil((epoch_size - position.offset) / session.batch)
            steps_done = math.ceil(epoch_size / session.batch) - steps_left
            progress = saved["loops"]["fit_loop"]["epoch_loop.batch_progress"]
            progress["current"] = dict.fromkeys(progress["current"], steps_done * session.passes)
            progress["total"] = dict.fromkeys(progress["total"], position.steps * session.passes)

    def _save(self, folder: Path) -> None:
        self._trainer.save_checkpoint(folder / _CHECKPOINT_FILE)

    def _rank_state(self) -> dict[str, Any]:
        module = self._trainer.lightning_module
        return {"modes": modes_of(module), "logged": self._all_ranks_totals()}

    def _resume_mid_epoch(self, path: Path) -> None:
        """Do what Lightning leaves undone when it resumes in the middle of an epoch."""
        trainer, module = self._trainer, self._trainer.lightning_module
        if type(module).on_train_epoch_start is not LightningModule.on_train_epoch_start:
            # It may set attributes for the epoch. What it does to saved state is then undone.
            module.on_train_epoch_start()
            connector: Any = trainer._checkpoint_connector
            connector.resume_start(path, **_trusting_options(connector.resume_start))
            connector.restore_model()
            connector.restore_optimizers_and_schedulers()
            connector.resume_end()
        if "modes" in self._session.rank_state:
            set_modes(module, self._session.rank_state["modes"])
        trainer.fit_loop._restarting = False  # or this epoch would not step a plateau scheduler
        self._session.restore_random()

    def _logged_means(self) -> dict[str, Any]:
        """Lightning's accumulators of the means that have been logged over this epoch."""
        means = {}
        for name, metric in self._trainer.fit_loop.epoch_loop._results.items():
            is_mean = metric.is_tensor and metric.meta.on_epoch and metric.meta.is_mean_reduction
            if is_mean and not metric.has_reset:
                means[name] = metric
        return means

    def _own_totals(self) -> _Totals:
        means = self._logged_means().items()
        return {name: (float(one.value), float(one.cumulated_batch_size)) for name, one in means}

    def _all_ranks_totals(self) -> _Totals:
        return _add_totals(*self._session.ranks.all_gather(self._own_totals()))

    def _set_totals(self, totals: _Totals) -> None:
        for name, metric in self._logged_means().items():
            value, samples = totals.get(name, (0.0, 0.0))
            metric.value = metric.value.new_tensor(value)
            metric.cumulated_batch_size = metric.cumulated_batch_size.new_tensor(samples)


def _add_totals(*parts: _Totals) -> _Totals:
    totals: _Totals = {}
    for part in parts:
        for name, (value, samples) in part.items():
            value_so_far, samples_so_far = totals.get(name, (0.0, 0.0))
            totals[name] = value_so_far + value, samples_so_far + samples
    return totals


def _trusting_options(load: Callable[..., Any]) -> dict[str, bool]:
    """The option that lets a newer Lightning load our own checkpoint, which may hold a `Path`."""
    return {"weights_only": False} if "weights_only" in inspect.signature(load).parameters else {}


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return list(value)
    return [value] if value else []
