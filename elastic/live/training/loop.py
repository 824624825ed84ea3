"""Making a plain training loop elastic."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from elastic.common.errors import InputError
from elastic.live.training import randomness, state_by_name
from elastic.live.training.forgotten import forgotten_parts
from elastic.live.training.participant import LrRule, Participant
from elastic.live.training.state import TrainingState, checksum_of
from elastic.live.training.streams import Stream, is_stream
from elastic.live.training.trees import modes_of, set_modes


class Training:
    """Make it on every rank, once the model is wrapped. It then loads the job's checkpoint.

    `others` are saved too: anything with a `state_dict`, a dict, or a random generator. `batch` is
    of all the GPUs together, and is the one that the learning rate is for. A `name` tells this
    training's checkpoints from those of the script's others, where their order does not.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizer,
        *others: Any,
        batch: int,
        lr_rule: LrRule | None = None,
        max_local_batch: int | None = None,
        save_every_s: float = 600.0,
        name: str | None = None,
    ) -> None:
        self._own = own = Participant(batch, lr_rule, max_local_batch, save_every_s)
        own.require_process_group()
        parts = {"optimizer": optimizer} | {f"other-{at}": one for at, one in enumerate(others)}
        self._model, self._state = model, TrainingState(model, parts, own.ranks)
        self._is_by_name = state_by_name.is_needed_for(model)
        self._loader: tuple[Any, Any] | None = None
        self._stream: Stream | None = None
        self._batch: Any = None
        self._has_stepped = self._is_in_epoch = self._is_updated = False
        self._at_epoch_start: dict[str, Any] = {}
        self._loaded_signature: bytes | None = None
        """Of the state as it was last loaded, or None if not all of it could be."""

        own.claim_checkpoints(own.ranks.gather(_fingerprint(optimizer))[0], name)
        self._stream_order = own.saved.get("stream_order")
        self._is_resuming = own.checkpoint is not None
        if self._is_resuming:
            self._load(self._state.group_counts())
        elif own.mailbox and not self._is_by_name:
            self._state.signature()  # so that what cannot be saved is refused now
        own.to_keep = self._to_keep
        own.begin(self._state.parameters, [optimizer])
        if hasattr(optimizer, "_optimizer_step_post_hooks"):
            optimizer.register_step_post_hook(self._on_update)

    @property
    def batch(self) -> int:
        return self._own.batch

    @property
    def step(self) -> int:
        """The steps that are done, in all of the job's runs."""
        return self._own.position.steps

    def epochs(self, count: int) -> Iterator[int]:
        """Those that are left."""
        own, position = self._own, self._own.position
        own.epochs = count
        if own.mailbox:
            self._state.parts |= forgotten_parts(self._model, list(self._state.parts.values()))
        if self._is_resuming and self._resumes_within(count):
            self._resume_epoch()
        while position.epoch < count:
            self._has_stepped, self._is_in_epoch = False, True
            self._at_epoch_start = {
                "epoch_random": randomness.capture(own.device),
                "epoch_groups": self._state.group_counts(),
            }
            yield position.epoch
            own.turn_epoch()
            self._is_in_epoch = False
            # Only now, so that a resumed job never has an epoch with no steps.
            if position.epoch < count and self._stream is None:
                self._confer()
        own.finish(self._save, survives_errors=True)

    def steps(self, dataset: Any, **options: Any) -> Iterator[Iterator[Any]]:
        """What is left of this epoch. Each step gives this rank's batches, one for each pass.

        `dataset` can be indexed, or else is a stream. `options` are `shuffle`, `seed`, and those of
        a `DataLoader`. If the scheduler wants the GPUs back, the script saves and exits between
        two steps.
        """
        own = self._own
        if own.epochs is None:
            raise InputError("Call training.steps inside: for epoch in training.epochs(COUNT).")
        if self._has_stepped:
            raise InputError("Call training.steps once an epoch. Validate with a plain DataLoader.")
        self._has_stepped = True
        is_a_stream = is_stream(dataset) and not isinstance(dataset, DataLoader)
        steps = self._of_a_stream if is_a_stream else self._of_a_dataset
        for size, batches in steps(dataset, options):
            if self._is_resuming:
                self._resume_step()
            self._is_updated = False
            yield (passes := self._passes(batches, size))
            if any(True for _ in passes):
                raise InputError("Use every batch of a step, or its samples would be skipped.")
            own.advance(size)
            if own.steps_here == 1:
                self._check_ranks_train_together()

    def backward(self, loss: Tensor, count: float | Tensor | None = None) -> None:
        """Of the mean loss of a pass. The step's gradient is then the mean over its whole batch.

        `count` is what the loss is a mean over in this pass, such as its tokens. PyTorch's own
        losses and masked means need none, and any other loss is taken for a mean over samples.
        """
        torch.autograd.backward(loss * self._own.weigh(loss, count, self._batch))

    # The steps of an epoch, each as its count of samples and this rank's batches.

    def _of_a_dataset(
        self, dataset: Any, options: dict[str, Any]
    ) -> Iterator[tuple[int, Iterable[Any]]]:
        own, self._stream = self._own, None
        if self._loader is None or self._loader[0] is not dataset:
            self._loader = dataset, own.loader(dataset, **options)
        batches = iter(self._loader[1])
        while own.shares.steps_left > 0:
            yield own.shares.step_size, islice(batches, own.passes)
            if own.shares.steps_left:
                self._confer()

    def _of_a_stream(
        self, dataset: Any, options: dict[str, Any]
    ) -> Iterator[tuple[int, Iterable[Any]]]:
        own = self._own
        if options.get("shuffle"):
            raise InputError("A stream is read in its own order. Have the dataset shuffle itself.")
        # Both decide the order of the samples, so they stay as the job's first run had them.
        self._stream_order = seed, workers = (
            self._stream_order
            or own.ranks.gather(
                ((options.get("seed", 0), randomness.scripts_seed()), options.get("num_workers", 0))
            )[0]
        )
        self._stream = stream = Stream(
            dataset,
            own.position.epoch,
            randomness.seed_from(seed),
            own.scripts_batch,
            options | {"num_workers": workers},
        )
        if position := own.saved.pop("stream", None):
            stream.resume(position, own.position.offset)
        collating = {
            name: options[name] for name in ("collate_fn", "pin_memory") if name in options
        }
        collated: Any = partial(DataLoader, generator=torch.Generator(), **collating)
        while samples := stream.peek(own.batch):
            if options.get("drop_last") and len(samples) < own.batch:
                break
            if not own.steps_here and len({*map(tuple, own.ranks.gather(stream.digests()))}) > 1:
                own.refuse_several_ranks(
                    "The ranks' streams differ. Give every rank the whole stream, in the same "
                    "order: Training shares it out."
                )
            self._confer()
            passes = own.split.passes_of(range(len(samples)))
            yield len(samples), collated(samples, batch_sampler=passes)
            stream.skip(len(samples))
        own.epoch_samples = own.position.offset

    def _passes(self, batches: Iterable[Any], step_size: int) -> Iterator[Any]:
        wrapper = getattr(self._model, "_orig_mod", self._model)  # inside torch.compile's
        for turn, self._batch in enumerate(batches):
            self._own.weights.begin_pass(turn, step_size)
            is_quiet = isinstance(wrapper, DistributedDataParallel) and turn + 1 < self._own.passes
            with wrapper.no_sync() if is_quiet else nullcontext():  # type: ignore[operator]
                yield self._batch

    def _on_update(self, *_: object) -> None:
        self._is_updated = True

    def _check_ranks_train_together(self) -> None:
        if self._own.ranks.count == 1 or self._is_by_name:
            return
        trained = [one for one in self._model.parameters() if one.requires_grad]
        total = sum(checksum_of(one) for one in trained if not isinstance(one, DTensor))
        wrapper = getattr(self._model, "_orig_mod", self._model)
        is_wrapped = isinstance(wrapper, DistributedDataParallel)
        if len(set(self._own.ranks.gather(total))) > 1 and not is_wrapped:
            self._own.refuse_several_ranks(
                "After a step the ranks' weights differ, so each trains a model of its own. Wrap "
                "the model in DistributedDataParallel or FSDP, and give that to Training."
            )

    # Saving and resuming.

    def _confer(self) -> None:
        # A script that adds up several steps' gradients has some that no checkpoint would hold.
        has_gradients = not self._is_updated and any(
            one.grad is not None for one in self._state.parameters()
        )
        if not has_gradients:
            self._own.confer(self._save, survives_errors=True)

    def _to_keep(self) -> dict[str, Any]:
        kept = {"stream_order": self._stream_order, "modes": modes_of(self._model)}
        if self._is_in_epoch:
            kept |= self._at_epoch_start | {"stream": self._stream and self._stream.position()}
        return kept

    def _save(self, folder: Path) -> None:
        if self._is_by_name:
            state_by_name.save(self._state, folder)
        else:
            self._state.save(folder)

    def _load(self, group_counts: dict[str, int] | None) -> None:
        own = self._own
        assert own.checkpoint
        if self._is_by_name or own.checkpoint.format_version == 1:
            state_by_name.load(self._state, own.checkpoint.folder)
            is_whole = False
        else:
            is_whole = self._state.load(
                own.checkpoint.folder, own.rank_to_load, group_counts, is_resized=own.is_resized
            )
        if "modes" in own.saved:
            set_modes(self._model, own.saved["modes"])
        self._loaded_signature = self._state.signature() if is_whole else None

    def _load_if_changed(self, group_counts: dict[str, int] | None) -> None:
        """Code that runs again on a resume, such as a scheduler's step, must not count twice."""
        is_changed = (
            self._loaded_signature is None or self._loaded_signature != self._state.signature()
        )
        if any(self._own.ranks.gather(is_changed)):
            self._load(group_counts)

    def _resumes_within(self, epochs: int) -> bool:
        """If not, the checkpoint is from a later call of `epochs`."""
        assert self._own.checkpoint
        if self._own.checkpoint.is_finished:
            return self._own.position.epoch <= epochs
        return self._own.position.epoch < epochs

    def _resume_epoch(self) -> None:
        own = self._own
        self._load_if_changed(own.saved.get("epoch_groups"))
        if "epoch_random" in own.saved:
            own.restore_random("epoch_random")  # for what the script draws before its steps
        elif not own.position.offset:
            own.restore_random()
            self._is_resuming = False

    def _resume_step(self) -> None:
        self._load_if_changed(None)
        self._own.restore_random()
        self._is_resuming = False


def _fingerprint(optimizer: Optimizer) -> object:
    """What tells folds, seeds and settings apart, and is the same on any count of GPUs."""
    settings = sorted((k, v) for k, v in optimizer.defaults.items() if isinstance(v, int | float))
    return randomness.scripts_seed(), type(optimizer).__name__, settings
