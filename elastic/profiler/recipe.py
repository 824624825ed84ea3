"""The interface through which any PyTorch workload is profiled."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from elastic.common.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer

BatchSource: TypeAlias = Callable[[int], Iterable[Any]]
"""A function from a local batch size to batches of that size."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A model, its data and its loss, for `profile` to train.

    Write a function that returns one, and name it in `Settings.model` as `file.py:factory`. It is
    called in each worker, once the process group exists.
    """

    model: "Module | Callable[[], Module]"
    """A module on the CPU, or a function that makes one. Given a function, FSDP builds the model
    without ever holding all of its weights."""
    batches: BatchSource
    """A function that takes the local batch size, and returns an iterable of batches of that size.
    It is called again when they run out. Their tensors are moved to the device for you."""
    loss: "Callable[[Module, Any], Tensor]"
    """A function from the model, wrapped for DDP or FSDP, and one batch to a scalar loss."""
    optimizer: "Callable[[Module], Optimizer] | None" = None
    """A function that takes the model, and returns its optimizer. By default, SGD with momentum."""
    tokens_per_sample: float | None = None
    """The tokens in one sample, for tokens a second and `advise --tokens`."""
    epoch_samples: int | None = None
    """The samples in one epoch, for `advise --epochs`."""
    blocks: tuple[type, ...] | None = None
    """The classes that FSDP shards one at a time. By default, the members of lists of layers."""
    find_unused_parameters: bool = False
    """Passed to DistributedDataParallel. Set it if a step leaves some weights with no gradient."""

    def __post_init__(self) -> None:
        for name in ("model", "batches", "loss", "optimizer"):
            value = getattr(self, name)
            if not (callable(value) or (name == "optimizer" and value is None)):
                raise TypeError(
                    f"Recipe's {name} must be a function, not a {type(value).__name__}."
                )
        for name in ("tokens_per_sample", "epoch_samples"):
            if (count := getattr(self, name)) is not None and not count >= 1:
                raise ValueError(f"Recipe's {name} must be at least 1, not {count}.")


class UserCodeError(InputError):
    """The user's recipe or script raised an error, or cannot be profiled as it is.

    Attributes:
        traceback: The error's traceback, from the user's own outermost frame on. It may be empty.
    """

    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.traceback = traceback
