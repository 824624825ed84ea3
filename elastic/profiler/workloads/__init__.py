"""What can be profiled. Each kind is checked in the parent, and built in the workers."""

from typing import TYPE_CHECKING, Any, Protocol

from elastic.errors import InputError
from elastic.profiler.recipe import Recipe
from elastic.profiler.settings import Settings
from elastic.profiles.measurements import ProfiledWorkload

if TYPE_CHECKING:
    import torch

    from elastic.profiler.workloads.script import Script

PREFETCH_BATCHES = 2
"""By each of our data loaders."""


class Blueprint(Protocol):
    """It is pickled for the workers."""

    def name(self) -> str:
        """What to save the measurements under, by default."""

    def fields(self) -> dict[str, Any]:
        """Those of `Workload` that say what is trained."""

    def packages(self) -> tuple[str, ...]:
        """Whose versions, beside torch's, could change the timings."""

    def recipe(self, workload: ProfiledWorkload, device: "torch.device") -> Recipe: ...


def blueprint_for(settings: Settings) -> "Blueprint | Script":
    if settings.script:
        from elastic.profiler.workloads.script import Script

        return Script.named(settings)
    kind, _, rest = settings.model.partition(":")
    if kind == "hf":
        from elastic.profiler.workloads.language import LanguageModel

        return LanguageModel.named(rest, settings)
    if kind != "timm" and (rest or kind.endswith(".py")):
        from elastic.profiler.workloads.own import OwnCode

        return OwnCode.named(settings)
    from elastic.profiler.workloads.images import Classifier

    return Classifier.named(settings)


def refuse_options(settings: Settings, *names: str) -> None:
    for name in names:
        if getattr(settings, name):
            option = "--" + name.replace("_", "-")
            raise InputError(f"{option} means nothing to --model {settings.model}. Drop it.")
