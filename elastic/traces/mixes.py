"""The four classes of job in a generated workload, and the profiles that stand for them."""

import math
from typing import Literal, NamedTuple, TypeAlias

from elastic.profiles.profile import Profile
from elastic.profiles.store import ProfileStore

Mix: TypeAlias = Literal["t4", "torchvision"]

# After Saxena et al. (2020), in the order of their expected ratios.
_TORCHVISION = ("cpu-resnet50-cifar100", "cpu-vgg11_bn-cifar100", "cpu-alexnet-cifar100")
_TORCHVISION_FIXED = "cpu-alexnet-food101"


class JobClass(NamedTuple):
    name: str
    profile: Profile
    is_elastic: bool


def communication_ratio(profile: Profile) -> float:
    """Exposed communication over compute, at a middling batch on the most GPUs measured."""
    reach = profile.coverage
    gpus = max(2, reach.max_gpus)
    local_batch = round(math.sqrt(math.prod(profile.local_range)))
    step_s, sync_s = profile.step_and_sync_time(gpus, reach.max_nodes, local_batch)
    return float(sync_s / (step_s - sync_s))


def job_classes(mix: Mix, store: ProfileStore) -> list[JobClass]:
    """`torchvision` names its models; `t4` takes the lowest, middle and highest ratios."""
    if mix == "torchvision":
        low, middle, high = map(store.load, _TORCHVISION)
        fixed = store.load(_TORCHVISION_FIXED)
    else:
        names = (name for name in store.bundled_names() if name.startswith("t4-"))
        ranked = sorted(map(store.load, names), key=communication_ratio)
        low, middle, high, fixed = ranked[0], ranked[len(ranked) // 2], ranked[-1], ranked[-2]
    return [
        JobClass("compute-bound", low, True),
        JobClass("balanced", middle, True),
        JobClass("communication-bound", high, True),
        JobClass("non-elastic", fixed, False),
    ]


def describe(kind: JobClass) -> str:
    profile = kind.profile
    where = " (measured on CPU)" if profile.device == "cpu" else ""
    ratio = communication_ratio(profile)
    return f"{kind.name}: {profile.name}{where}, communication / compute = {ratio:.2f}"
