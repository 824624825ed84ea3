"""The types of GPU that are known by name, and model FLOPs utilisation (MFU) on them."""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict, PositiveFloat, PositiveInt

from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.errors import InputError, suggest
from elastic.common.files import StrPath, open_text
from elastic.common.records import validated
from elastic.profiles.documents import Record

# A slice of a card, or a cut-down card, has the whole one's name and not its speed.
_NOT_THE_WHOLE_CARD = {"mig", "laptop", "d"}
_FIX = "Give each type a table with peak_tflops, memory_gib, memory_gb_per_s and watts."


class GpuType(Record):
    """One type of GPU, and the server that it usually comes in."""

    model_config = ConfigDict(extra="forbid")

    name: str
    words: tuple[str, ...] = ()
    """The words in the driver's name for the card."""
    peak_tflops: PositiveFloat
    """For dense 16-bit matrix products that accumulate in fp32."""
    memory_gib: PositiveFloat
    memory_gb_per_s: PositiveFloat
    watts: PositiveFloat
    link: Literal["pcie3", "pcie4", "nvlink-a100", "nvlink-h100"] = "pcie4"
    """The preset of the network model that joins the GPUs of a node."""
    link_factor: PositiveFloat = 1.0
    """The link's bandwidth, over that preset's."""
    gpus_per_node: PositiveInt = GPUS_PER_NODE
    network_gbps: PositiveFloat = 100.0
    """One node's bandwidth to the others, in Gbit/s."""
    has_bf16: bool = True
    has_public_runs: bool = False
    """Whether the estimator's constants were fitted to runs on it."""
    source: str = ""

    def in_server(self, gpus_per_node: int | None, network_gbps: float | None) -> "GpuType":
        """The same type in another node or on another network. What is 0 or None stays as usual."""
        given = {"gpus_per_node": gpus_per_node, "network_gbps": network_gbps}
        return self.model_copy(update={name: value for name, value in given.items() if value})

    def mfu(self, flops_per_s: float, gpus: int) -> float:
        """The model's FLOPs a second on so many GPUs, as a share of their 16-bit peak."""
        return flops_per_s / (gpus * self.peak_tflops * 1e12)


@cache
def gpu_types() -> dict[str, GpuType]:
    """The types that come with elastic, by name."""
    path = Path(__file__).with_suffix(".toml")
    return _parse(path.name, path.read_text(encoding="utf-8"))


def read_gpu_types(path: StrPath | None) -> dict[str, GpuType]:
    """The types that come with elastic, and those in a user's file, which replace any namesake."""
    if path is None:
        return gpu_types()
    with open_text(Path(path)) as stream:
        return gpu_types() | _parse(str(path), stream.read())


def _parse(source: str, text: str) -> dict[str, GpuType]:
    try:
        entries = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{source}: it is not TOML ({error}). {_FIX}") from None
    types = {}
    for name, fields in entries.items():
        content = fields | {"name": name.lower()} if isinstance(fields, dict) else fields
        types[name.lower()] = validated(GpuType, content, f"{source}, [{name}]", _FIX)
    return types


def gpu_type_of(device_name: str | None, known: dict[str, GpuType] | None = None) -> GpuType | None:
    """The type that has this name, or that the driver calls so. None if it is not known."""
    name, known = (device_name or "").strip().lower(), known or gpu_types()
    if name in known:
        return known[name]
    words = set(re.findall("rtx|[a-z0-9]+", name))
    if words & _NOT_THE_WHOLE_CARD:
        return None
    matches = [
        one for one in known.values() if one.words and set(map(str.lower, one.words)) <= words
    ]
    return max(matches, key=lambda one: len(one.words), default=None)


def require_gpu_type(
    name: str, known: dict[str, GpuType] | None = None, option: str = "--gpu"
) -> GpuType:
    """The type that the user names in an option. Raises `InputError` if it is not known."""
    if gpu_type := gpu_type_of(name, known):
        return gpu_type
    known = known or gpu_types()
    if kinds := [one for one in known if one.startswith(f"{name.lower()}-")]:
        raise InputError(f"{option} {name} comes in several kinds. Give {' or '.join(kinds)}.")
    raise InputError(f"{option} {name} is not a known type. {suggest(name, known)}")
