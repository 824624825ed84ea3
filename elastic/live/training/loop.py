"""Making a plain PyTorch training loop elastic."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from elastic.common.errors import InputError
from elastic.live.training import randomness
from elastic.live.training.session import LrRule, TrainingSession
from elastic.live.training.state import TrainingState, checksum_of
from elastic.live.training.streams import Stream, is_stream
from elastic.live.training.trees import modes_of, set_modes

_Steps: TypeAlias = Iterator[tuple[int, Iterable[Any]]]
"""Each step's count of samples over all ranks, and this rank's batch for each of its passes."""


class Training:
    """Lets `elastic run` pause, resume and resize a plain PyTorch loop.

    Make it on every rank, once the model is wrapped. It then loads the job's checkpoint, on any
    count of GPUs. Outside `elastic run` it only splits each batch into passes, and saves nothing.

        training = Training(model, optimizer, scheduler, batch=256)
        for epoch in training.epochs(90):
            for step in training.steps(dataset):
                for x, y in step:
                    training.backward(loss_of(model(x), y))
                optimizer.step()
                optimizer.zero_grad()

    Args:
        model: The model, wrapped in DDP or FSDP if there are several ranks.
        optimizer: The model's optimizer.
        *others: Whatever else to save: anything with a `state_dict`, a dict, or a random generator.
            A learning-rate scheduler or gradient scaler that is left out is found.
        batch: The samples of a step over all GPUs together, for which the learning rate was chosen.
        lr_rule: How the learning rate follows the batch, if the job has a range of batches:
            `"linear"`, `"sqrt"` or `"constant"`.
        max_local_batch: The most samples of one pass on one GPU. By default, as many as the job's
            profile allows, or as each GPU has when the job runs on the count that it asked for.
        save_every_s: The time between two checkpoints, besides those that the controller asks for.
        name: Tells this training's checkpoints from those of the script's other trainings, where
            their seeds, settings and order do not.

    Raises:
        InputError: An argument is wrong, the process group is not up, or the state cannot be saved.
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
        self._session = session = TrainingSession(batch, lr_rule, max_local_batch, save_every_s)
        self._ranks = ranks = session.ranks
        if ranks.count > 1 and not dist.is_initialized():
            problem = f"This job has {ranks.count} ranks, so call init_process_group first."
            session.refuse_several_ranks(problem)
        self._model = model
        self._state = state = TrainingState(model, optimizer, others, ranks)
        wrapper = getattr(model, "_orig_mod", model)  # inside torch.compile's own
        self._ddp = wrapper if isinstance(wrapper, DistributedDataParallel) else None
        self._loader: DataLoader[Any] | None = None
        self._stream: Stream | None = None
        self._pass_batch: Any = None
        self._has_called_steps = self._has_optimizer_stepped = False
        self._epoch_start: dict[str, Any] = {}
        """The state at the start of the current epoch. Empty between epochs."""
        self._loaded_signature: bytes | None = None
        """The state's signature when it was last loaded, or None if not all of it could be."""

        session.claim_checkpoints(ranks.broadcast(_identity_of(optimizer)), name)
        self._stream_order = session.rank_state.get("stream_order")
        self._is_resuming = session.checkpoint is not None
        if self._is_resuming:
            self._load(state.group_counts())
        elif session.mailbox and not state.is_fsdp1:
            state.signature()  # so that what cannot be saved is refused now
        session.begin(
            state.parameters,
            [optimizer],
            state.save,
            self._rank_state,
            save_fails_on_all_ranks=True,
        )
        if hasattr(optimizer, "_optimizer_step_post_hooks"):
            optimizer.register_step_post_hook(self._on_optimizer_step)

    @property
    def batch(self) -> int:
        """The global batch in use, which the scheduler chooses if the job has a range of them."""
        return self._session.batch

    @property
    def step(self) -> int:
        """The count of steps that are done, including those before any pause."""
        return self._session.position.steps

    def epochs(self, count: int) -> Iterator[int]:
        """Iterate over the epochs that are left, and save a final checkpoint after the last.

        Args:
            count: The epochs of the whole training, including those that are done.

        Yields:
            Each epoch's number, from 0. A resumed job starts with the one that it was in.
        """
        session, position = self._session, self._session.position
        session.epochs = count
        if session.mailbox:
            self._state.add_unlisted_components()
        if self._is_resuming and self._resumes_within(count):
            self._resume_epoch()
        while position.epoch < count:
            self._has_called_steps = False
            self._epoch_start["epoch_random"] = randomness.capture(session.device)
            self._epoch_start["epoch_groups"] = self._state.group_counts()
            yield position.epoch
            session.end_epoch()
            self._epoch_start = {}
            # Only now, so that a resumed job never has an epoch with no steps.
            if position.epoch < count and self._stream is None:
                self._maybe_save()
        session.finish()

    def steps(self, dataset: Any, **options: Any) -> Iterator[Iterator[Any]]:
        """Iterate over the steps that are left in this epoch. Call it once an epoch.

        If the scheduler wants the GPUs back, the script saves and exits between two steps.

        Args:
            dataset: The whole dataset, on every rank. It can be indexed, or else is a stream.
            **options: `shuffle` (True unless it is a stream), `seed`, and those of a `DataLoader`.

        Yields:
            For each step, an iterator over this rank's batches, one for each pass. Use them all.

        Raises:
            InputError: It is called outside `epochs` or twice in one, a batch is left unused, or
                the ranks do not train one model on one dataset.
        """
        session = self._session
        if session.epochs is None:
            raise InputError("Call training.steps inside: for epoch in training.epochs(COUNT).")
        if self._has_called_steps:
            raise InputError("Call training.steps once an epoch. Validate with a plain DataLoader.")
        self._has_called_steps = True
        is_streamed = is_stream(dataset) and not isinstance(dataset, DataLoader)
        steps = self._stream_steps if is_streamed else self._dataset_steps
        for step_size, batches in steps(dataset, options):
            if self._is_resuming:
                self._resume_step()
            self._has_optimizer_stepped = False
            passes = self._passes(batches, step_size)
            yield passes
            for _ in passes:
                raise InputError("Use every batch of a step, or its samples would be skipped.")
            session.end_step(step_size)
            if session.steps_since_start == 1:
                self._check_ranks_agree()

    def backward(self, loss: Tensor, count: float | Tensor | None = None) -> None:
        """Run a pass's backward, weighed so that the step's gradient is that of its whole batch.

        Args:
            loss: The mean loss of this pass.
            count: What the loss is a mean over in this pass, such as its tokens. PyTorch's own
                losses and masked means need none. Any other is taken for a mean over samples.

        Raises:
            InputError: The loss cannot be weighed rightly over several passes without a `count`.
        """
        torch.autograd.backward(loss * self._session.weigh(loss, count, self._pass_batch))

    def _dataset_steps(self, dataset: Any, options: dict[str, Any]) -> _Steps:
        session, self._stream = self._session, None
        if self._loader is None or self._loader.dataset is not dataset:
            self._loader = session.loader(dataset, **options)
        batches = iter(self._loader)
        while session.sampler.steps_left > 0:
            yield session.sampler.step_size, islice(batches, session.passes)
            if session.sampler.steps_left:
                self._maybe_save()

    def _stream_steps(self, dataset: Any, options: dict[str, Any]) -> _Steps:
        session = self._session
        self._stream = stream = self._open_stream(dataset, options)
        collation = {k: v for k, v in options.items() if k in ("collate_fn", "pin_memory")}
        collation["generator"] = torch.Generator()  # or a loader would draw from the script's
        while samples := stream.peek(session.batch):
            if options.get("drop_last") and len(samples) < session.batch:
                break
            is_first_step = not session.steps_since_start
            if is_first_step and len(set(self._ranks.all_gather(tuple(stream.digests())))) > 1:
                session.refuse_several_ranks(
                    "The ranks' streams differ. Give every rank the whole stream, in the same "
                    "order: Training shares it out."
                )
            self._maybe_save()
            passes = session.layout.split(range(len(samples)))
            yield len(samples), DataLoader(samples, batch_sampler=passes, **collation)  # type: ignore[arg-type]
            stream.skip(len(samples))
        session.epoch_size = session.position.offset

    def _open_stream(self, dataset: Any, options: dict[str, Any]) -> Stream:
        session = self._session
        if options.get("shuffle"):
            raise InputError("A stream is read in its own order. Have the dataset shuffle itself.")
        if not self._stream_order:  # both decide the samples' order, so the job keeps its first
            seeds = options.get("seed", 0), randomness.script_seed()
            self._stream_order = self._ranks.broadcast((seeds, options.get("num_workers", 0)))
        seeds, workers = self._stream_order
        seed, options = randomness.seed_from(seeds), options | {"num_workers": workers}
        stream = Stream(dataset, session.position.epoch, seed, session.script_batch, options)
        if position := session.rank_state.pop("stream", None):
            stream.resume(position, session.position.offset)
        return stream

    def _passes(self, batches: Iterable[Any], step_size: int) -> Iterator[Any]:
        """Yield a step's batches. DDP reduces gradients only in the last of their passes."""
        for index, batch in enumerate(batches):
            self._pass_batch = batch
            self._session.weights.begin_pass(index, step_size)
            is_last = index + 1 >= self._session.passes
            with nullcontext() if is_last or self._ddp is None else self._ddp.no_sync():
                yield batch

    def _on_optimizer_step(self, *_: object) -> None:
        self._has_optimizer_stepped = True

    def _check_ranks_agree(self) -> None:
        """Refuse a script whose ranks each train a model of their own."""
        if self._ranks.count == 1 or self._state.is_fsdp1:
            return
        trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        checksum = sum(checksum_of(one) for one in trained if not isinstance(one, DTensor))
        if len(set(self._ranks.all_gather(checksum))) > 1 and self._ddp is None:
            self._session.refuse_several_ranks(
                "After a step the ranks' weights differ, so each trains a model of its own. Wrap "
                "the model in DistributedDataParallel or FSDP, and give that to Training."
            )

    # Saving and resuming.

    def _maybe_save(self) -> None:
        # A script that adds up several steps' gradients has some that no checkpoint would hold.
        if self._has_optimizer_stepped or all(one.grad is None for one in self._state.parameters()):
            self._session.maybe_save()

    def _rank_state(self) -> dict[str, Any]:
        state = {"stream_order": self._stream_order, "modes": modes_of(self._model)}
        if self._epoch_start:
            state |= self._epoch_start | {"stream": self._stream and self._stream.position()}
        return state

    def _load(self, group_counts: dict[str, int] | None) -> None:
        session = self._session
        assert session.checkpoint
        is_whole = self._state.load(session.checkpoint, group_counts)
        if "modes" in session.rank_state:
            set_modes(self._model, session.rank_state["modes"])
        self._loaded_signature = self._state.signature() if is_whole else None

    def _reload_if_changed(self, group_counts: dict[str, int] | None) -> None:
        """Undo the effects of code that runs again on a resume, such as a scheduler's step."""
        loaded = self._loaded_signature
        if any(self._ranks.all_gather(loaded is None or loaded != self._state.signature())):
            self._load(group_counts)

    def _resumes_within(self, epochs: int) -> bool:
        """Whether the checkpoint is from this call of `epochs`, and not from a later one."""
        checkpoint, epoch = self._session.checkpoint, self._session.position.epoch
        return epoch <= epochs if checkpoint and checkpoint.is_finished else epoch < epochs

    def _resume_epoch(self) -> None:
        session = self._session
        self._reload_if_changed(session.rank_state.get("epoch_groups"))
        if "epoch_random" in session.rank_state:
            session.restore_random("epoch_random")  # for what the script draws before its steps
        elif not session.position.offset:
            session.restore_random()
            self._is_resuming = False

    def _resume_step(self) -> None:
        self._reload_if_changed(None)
        self._session.restore_random()
        self._is_resuming = False


def _identity_of(optimizer: Optimizer) -> object:
    """What tells a script's folds, seeds and settings apart, and is alike on any count of GPUs."""
    settings = sorted((k, v) for k, v in optimizer.defaults.items() if isinstance(v, int | float))
    return randomness.script_seed(), type(optimizer).__name__, settings
