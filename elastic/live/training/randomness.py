"""The global random generators of Python, NumPy and PyTorch."""

import hashlib
import random
from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np
import torch

RandomState: TypeAlias = dict[str, Any]
"""By generator: `python`, `numpy`, `torch`, and `cuda` for the GPU that this rank trains on."""

CPU = torch.device("cpu")


def capture(device: torch.device = CPU) -> RandomState:
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
    }
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def restore(state: RandomState, device: torch.device = CPU) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


def seeded(seed: int) -> RandomState:
    """The state that the CPU's generators would have after seeding, which leaves them alone."""
    return {
        "python": random.Random(seed).getstate(),
        "numpy": np.random.RandomState(seed % 2**32).get_state(),
        "torch": torch.Generator().manual_seed(seed).get_state(),
    }


def seed_from(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def digests(state: RandomState) -> dict[str, int]:
    """A number for each generator, by which ranks can tell whether they are in step."""
    _, keys, *position = state["numpy"]
    plain = {name: one.tolist() for name, one in state.items() if isinstance(one, torch.Tensor)}
    others = {"python": state["python"], "numpy": (keys.tolist(), position)}
    return {name: seed_from(one) for name, one in (plain | others).items()}


def branched(
    state: RandomState, rank: int, generators: Collection[str], device: torch.device
) -> RandomState:
    """The same state, but that these generators get a new stream, which is this rank's own."""
    branch = dict(state)
    for name, digest in digests(state).items():
        seed = seed_from(digest, rank)
        if name == "cuda" and name in generators:
            branch[name] = torch.Generator(device).manual_seed(seed).get_state()
        elif name in generators:
            branch[name] = seeded(seed)[name]
    return branch


def scripts_seed() -> int | None:
    """What the script last seeded PyTorch with. One that PyTorch draws itself is far longer."""
    return seed if (seed := torch.initial_seed()) < 2**32 else None
