"""What can be profiled. Each kind is checked in the parent, and built in the workers."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from elastic.common.errors import InputError
from elastic.profiler.recipe import BatchSource, Recipe
from elastic.profiler.settings import Settings
from elastic.profiles.measurements import ProfiledWorkload

if TYPE_CHECKING:
    import torch

PREFETCH_BATCHES = 2
"""The batches that each of our own data loaders works ahead."""


class WorkloadFactory(ABC):
    """Makes the `Recipe` of one `--model`. The parent constructs it, and pickles it for workers."""

    name: str
    """The default name to save the measurements under."""
    fields: dict[str, Any]
    """The fields of `ProfiledWorkload` that say what is trained."""
    packages: tuple[str, ...] = ()
    """The packages, besides torch, whose versions could change the timings."""
    is_user_code = False
    """Whether an error in training is for the user to mend, and so ends the run."""

    @abstractmethod
    def recipe(self, workload: ProfiledWorkload, device: "torch.device") -> Recipe:
        """Build the recipe, in a worker that will train it on `device`."""

    def split_layers(self, model: "torch.nn.Module", mesh: Any) -> None:
        """Split the model's layers over a device mesh. Only a kind that takes `--tp` is asked."""
        raise NotImplementedError

    def trial_batches(
        self, workload: ProfiledWorkload, device: "torch.device"
    ) -> BatchSource | None:
        """Batches that are quicker to get than the recipe's own, to try what fits in memory."""
        return None


def refuse_options(settings: Settings, *names: str) -> None:
    """Raise if the user has given any of these settings, which this kind of model cannot use."""
    for name in names:
        if getattr(settings, name):
            option = "--" + name.replace("_", "-")
            raise InputError(f"{option} means nothing to --model {settings.model}. Drop it.")
