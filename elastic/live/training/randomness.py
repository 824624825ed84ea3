"""Saving, restoring and seeding the global random generators of Python, NumPy and PyTorch."""

import hashlib
import random
from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np
import torch

RandomState: TypeAlias = dict[str, Any]
"""The state of each generator: `python`, `numpy`, `torch`, and `cuda` for this rank's GPU."""

CPU = torch.device("cpu")


def capture(device: torch.device = CPU) -> RandomState:
    """The present state of the CPU's generators, and of this device's if it is a GPU."""
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
    }
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def restore(state: RandomState, device: torch.device = CPU) -> None:
    """Put the generators back in a state that was captured."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


def seeded(seed: int) -> RandomState:
    """The state that the CPU's generators would have with this seed. They are left unchanged."""
    return {
        "python": random.Random(seed).getstate(),
        "numpy": np.random.RandomState(seed % 2**32).get_state(),
        "torch": torch.Generator().manual_seed(seed).get_state(),
    }


def seed_from(*parts: object) -> int:
    """A seed that depends only on the `repr` of these values, and so is alike in any process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def digests(state: RandomState) -> dict[str, int]:
    """A number for each generator, by which ranks can tell whether they are in step."""
    _, keys, *position = state["numpy"]
    tensors = {name: one.tolist() for name, one in state.items() if isinstance(one, torch.Tensor)}
    others = {"python": state["python"], "numpy": (keys.tolist(), position)}
    return {name: seed_from(one) for name, one in (tensors | others).items()}


def fork(
    state: RandomState, rank: int, generators: Collection[str], device: torch.device
) -> RandomState:
    """A copy of the state in which each of the named generators is seeded anew, for this rank."""
    forked = dict(state)
    for name, digest in digests(state).items():
        seed = seed_from(digest, rank)
        if name == "cuda" and name in generators:
            forked[name] = torch.Generator(device).manual_seed(seed).get_state()
        elif name in generators:
            forked[name] = seeded(seed)[name]
    return forked


def script_seed() -> int | None:
    """The seed that the script last gave PyTorch, or None if it gave none."""
    seed = torch.initial_seed()
    return seed if seed < 2**32 else None  # one that PyTorch draws itself is far longer
