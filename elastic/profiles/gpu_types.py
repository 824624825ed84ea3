"""The types of GPU that are known by name, and model FLOPs utilisation (MFU) on them."""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import NamedTuple

from elastic.common.errors import InputError, suggest

# A slice of a card, or a cut-down card, has the whole one's name and not its speed.
_NOT_THE_WHOLE_CARD = {"mig", "laptop", "d"}


class GpuType(NamedTuple):
    """One entry of gpu_types.toml, which explains the fields."""

    name: str
    words: list[str]
    peak_tflops: float
    source: str

    def mfu(self, flops_per_s: float, gpus: int) -> float:
        """The model's FLOPs a second on so many GPUs, as a share of their 16-bit peak."""
        return flops_per_s / (gpus * self.peak_tflops * 1e12)


@cache
def gpu_types() -> dict[str, GpuType]:
    """All of the known types, by name."""
    entries = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return {name: GpuType(name, **fields) for name, fields in entries.items()}


def gpu_type_of(device_name: str | None) -> GpuType | None:
    """The type that has this name, or that the driver calls so. None if it is not known."""
    name = (device_name or "").lower()
    if name in gpu_types():
        return gpu_types()[name]
    words = set(re.findall("[a-z0-9]+", name))
    if words & _NOT_THE_WHOLE_CARD:
        return None
    matches = [one for one in gpu_types().values() if {w.lower() for w in one.words} <= words]
    return max(matches, key=lambda one: len(one.words), default=None)


def require_gpu_type(name: str) -> GpuType:
    """The type that the user names in `--gpu`. Raises `InputError` if it is not known."""
    if gpu_type := gpu_type_of(name):
        return gpu_type
    raise InputError(f"--gpu {name} is not a known type. {suggest(name, gpu_types())}")
