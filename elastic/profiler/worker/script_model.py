"""What a script trains, at which precision, and how to make it skip parts of its steps."""

from collections.abc import Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import counters
from torch.optim import Optimizer

from elastic.profiler.launch.messages import ModelFacts
from elastic.profiler.timing.survey import SeenCollective
from elastic.profiler.timing.trained_model import TrainedModel
from elastic.profiles.collectives import all_reduces_in

_HALF_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16"}


class AutocastWatch:
    """Notes the type of each autocast that is made, until `stop`."""

    def __init__(self) -> None:
        self.dtypes: set[torch.dtype] = set()
        self._real_init = torch.autocast.__init__

        @wraps(self._real_init)
        def note_dtype(autocast: Any, *args: Any, **kwargs: Any) -> None:
            self._real_init(autocast, *args, **kwargs)
            if autocast._enabled:
                self.dtypes.add(autocast.fast_dtype)

        torch.autocast.__init__ = note_dtype  # type: ignore[method-assign,assignment]

    def stop(self) -> None:
        """Put the real constructor back."""
        torch.autocast.__init__ = self._real_init  # type: ignore[method-assign]


class ScriptModel(TrainedModel):
    """All that a script trains. Make it after its first step, with the types it has autocast to."""

    def __init__(self, autocast_dtypes: set[torch.dtype]) -> None:
        super().__init__()
        self.is_compiled = bool(
            self.instances("OptimizedModule") or counters["stats"]["unique_graphs"]
        )
        policies = [*self.instances("MixedPrecisionPolicy"), *self.instances("MixedPrecision")]
        self._dtypes = autocast_dtypes | {getattr(one, "param_dtype", None) for one in policies}
        self._gradients: list[tuple[Tensor, Tensor | None]] = []

    @property
    def precision(self) -> str | None:
        """The precision, if it is one of 16 bits."""
        weights_dtype = max(self.weights, key=Tensor.numel).dtype
        if weights_dtype == torch.bfloat16 and not self.engine:  # DeepSpeed keeps master weights
            return "pure-bf16"
        dtypes = {*self._dtypes, weights_dtype}
        return next((name for dtype, name in _HALF_PRECISIONS.items() if dtype in dtypes), None)

    def facts(
        self, ranks: int, parts: float, seen: Sequence[SeenCollective], passes: int
    ) -> ModelFacts:
        """The model's size and sharding, if the whole of it is `parts` times what this rank sees.

        `seen` are the collectives of so many `passes`, which show what FSDP really sends.
        """
        sharding = self.sharding(ranks, round(parts))
        of_all = [one for one in seen if len(one.ranks) == ranks > 1]
        sent_bytes = sum(one.size_bytes * all_reduces_in(one.kind) for one in of_all) / passes
        if sharding and sharding.stage == "fsdp" and any(o.kind == "all_gather" for o in of_all):
            sharding = sharding.model_copy(update={"traffic_bytes": sent_bytes})
        return ModelFacts(
            parameters=round(parts * self.parameters),
            trainable_parameters=round(parts * self.trainable_parameters),
            gradient_bytes=round(parts * self.gradient_bytes),
            sharding=sharding,
        )

    def stop_syncing(self) -> None:
        """Put DDP under `no_sync` for good, even if the script sets that switch for each pass."""

        def skip_sync(wrapper: Any, _: object) -> None:
            wrapper.require_backward_grad_sync = False

        for wrapper in self.ddp_wrappers:
            wrapper.register_forward_pre_hook(skip_sync)

    def stop_updating(self) -> None:
        """Hide the weights from the optimizers while they step, and hold on to the gradients."""
        groups = {one: [dict(group) for group in one.param_groups] for one in self.optimizers}

        def hide(optimizer: Optimizer, *_: object) -> None:
            for group in optimizer.param_groups:
                group["params"] = []

        def show(optimizer: Optimizer, *_: object) -> None:
            for group, whole in zip(optimizer.param_groups, groups[optimizer], strict=True):
                group["params"] = whole["params"]
            self._gradients = [(weight, weight.grad) for weight in self.trainable]

        for optimizer in self.optimizers:
            optimizer.register_step_pre_hook(hide)
            optimizer.register_step_post_hook(show)

    def restore_gradients(self) -> None:
        """After `stop_updating`, undo the script's `zero_grad`, so that the next pass must add."""
        for weight, gradient in self._gradients:
            if weight.grad is None:
                weight.grad = gradient
