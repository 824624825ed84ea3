"""Walking nested dicts, lists and tuples, as batches and state dicts are, and a model's layers."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

TreePath: TypeAlias = tuple[Any, ...]
"""The keys and indices that lead to a leaf."""


def leaves_of(tree: Any, path: TreePath = ()) -> Iterator[tuple[TreePath, Any]]:
    """Yield each leaf with its path. Unlike PyTorch's pytree, this enters any kind of mapping."""
    if isinstance(tree, Mapping | list | tuple):
        branches = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        for key, branch in branches:
            yield from leaves_of(branch, (*path, key))
    else:
        yield path, tree


def map_leaves(
    tree: Any, kind: type, change: Callable[[TreePath, Any], Any], path: TreePath = ()
) -> Any:
    """A copy of the tree, with each leaf of type `kind` replaced by `change(path, leaf)`."""
    if isinstance(tree, kind):
        return change(path, tree)
    if isinstance(tree, dict):
        changed = copy.copy(tree)
        for key, branch in tree.items():
            changed[key] = map_leaves(branch, kind, change, (*path, key))
        return changed
    if type(tree) in (list, tuple) or hasattr(tree, "_make"):  # which a named tuple has
        branches = [map_leaves(one, kind, change, (*path, at)) for at, one in enumerate(tree)]
        return getattr(tree, "_make", type(tree))(branches)
    return tree


def modes_of(model: Any) -> dict[str, list[bool]]:
    """Which weights train, and which layers are in training mode. No state dict holds these."""
    return {
        "requires_grad": [parameter.requires_grad for parameter in model.parameters()],
        "training": [layer.training for layer in _layers_of(model)],
    }


def set_modes(model: Any, modes: Mapping[str, list[bool]]) -> None:
    """Restore which weights train and which layers are in training mode, from `modes_of`."""
    for parameter, trains in zip(model.parameters(), modes["requires_grad"], strict=False):
        parameter.requires_grad_(trains)
    for layer, is_training in zip(_layers_of(model), modes["training"], strict=False):
        layer.training = is_training


def _layers_of(model: Any) -> list[Any]:
    """The model's modules, less the wrappers that a script may add only on several GPUs."""
    wrappers = ("DistributedDataParallel", "FullyShardedDataParallel", "OptimizedModule")
    return [layer for layer in model.modules() if type(layer).__name__ not in wrappers]
