"""The interface through which any PyTorch workload is profiled."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from elastic.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What to train. A factory makes one in each worker, once the process group exists."""

    model: "Module | Callable[[], Module]"
    """Given as a function, it is built under FSDP without ever holding all of its weights."""
    batches: Callable[[int], Iterable[Any]]
    """Of this many samples each. Their tensors are moved to the device, and they may run out."""
    loss: "Callable[[Module, Any], Tensor]"
    """Calls the model, which is wrapped for DDP or FSDP, on one batch."""
    optimizer: "Callable[[Module], Optimizer] | None" = None
    """By default, SGD with momentum."""
    tokens_per_sample: float | None = None
    epoch_samples: int | None = None
    blocks: tuple[type, ...] | None = None
    """The classes that FSDP shards one at a time. By default, the members of lists of layers."""
    find_unused_parameters: bool = False
    """As DistributedDataParallel takes it."""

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
    """The user's recipe or script raised an error, or cannot be profiled as it is."""

    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.traceback = traceback
        """From the user's own outermost frame on."""
