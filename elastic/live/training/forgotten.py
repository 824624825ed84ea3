"""Finding what a script trains with, but did not give to `Training`."""

import gc
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from elastic.common.errors import InputError
from elastic.live.training.state import parameters_of
from elastic.live.training.trees import leaves_of


def forgotten_parts(model: torch.nn.Module, parts: list[Any]) -> dict[str, Any]:
    """By name, the optimizers, schedulers and gradient scaler that no part is or holds."""
    gc.collect()  # or an earlier fold's would be found
    # By type alone, since lazy modules load when `isinstance` asks them for theirs.
    kinds = Optimizer, LRScheduler, GradScaler
    things = [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]
    optimizers = [part for part in parts if isinstance(part, Optimizer)]
    other_weights = set(model.parameters()).difference(*map(parameters_of, optimizers))
    found: list[Any] = [
        thing
        for thing in things
        if "param_groups" in vars(thing) and other_weights.intersection(parameters_of(thing))
    ]
    optimizers += found
    for thing in things:
        if isinstance(thing, GradScaler) and thing.is_enabled():
            found.append(thing)
        if isinstance(thing, LRScheduler) and vars(thing).get("optimizer") in optimizers:
            found.append(thing)

    held = {id(one) for holder in (*parts, *found) for one in _held_by(holder)} | set(
        map(id, parts)
    )
    by_name: dict[str, Any] = {}
    for thing in found:
        if id(thing) not in held and by_name.setdefault(type(thing).__name__, thing) is not thing:
            raise InputError(
                f"The script has several of {type(thing).__name__} that Training was not given, so "
                "they would start again after a pause. Give them to it, after the optimizer."
            )
    return dict(sorted(by_name.items()))


def _held_by(holder: Any) -> list[Any]:
    """As SequentialLR holds its schedulers, and saves them. It does not save its optimizer."""
    attributes = getattr(holder, "__dict__", {})
    return [leaf for path, leaf in leaves_of(attributes) if path[0] != "optimizer"]
