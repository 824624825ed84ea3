"""Finding a user's code without running it, and telling it from ours in a traceback."""

import sys
import traceback
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

import elastic


def file_of(module: str) -> Path | None:
    """Found without running the packages above it."""
    top, *rest = module.split(".")
    spec = PathFinder.find_spec(top, [str(Path.cwd()), *sys.path]) or (
        find_spec(top) if top.isidentifier() else None
    )
    for part in rest:
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, list(folders)) if folders else None
    return Path(spec.origin) if spec and spec.origin else None


def users_traceback(error: BaseException) -> str:
    """As Python prints it."""
    told = traceback.TracebackException.from_exception(error)
    told.stack = users_frames(told.stack)
    return "".join(told.format())


def users_frames(stack: traceback.StackSummary) -> traceback.StackSummary:
    """From the first that is neither ours nor torch's."""
    import torch

    folders = (str(Path(elastic.__file__).parent), str(Path(torch.__file__).parent), "<frozen")
    ours = [frame.filename.startswith(folders) or _is_stdlib(frame) for frame in stack]
    del stack[: ours.index(False) if False in ours else None]
    return stack


def _is_stdlib(frame: traceback.FrameSummary) -> bool:
    folder = Path(traceback.__file__).parent
    return folder in Path(frame.filename).parents[:2]
