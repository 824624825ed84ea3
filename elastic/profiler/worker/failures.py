"""What an error in a worker means: too large a batch, the machine's fault, or the user's."""

import re
import traceback

import torch

from elastic.profiler.launch.messages import Failed, TrainingSpec
from elastic.profiler.users_code import users_traceback
from elastic.profiler.workloads.own import OwnCode
from elastic.profiler.workloads.script import Script

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can(no|')t allocate memory|alloc(ation)?_failed|bad_alloc"
    # All that cuDNN says when no algorithm's workspace fits, and then the same from oneDNN.
    r"|unable to find (an engine to execute|a valid cudnn algorithm)|create a primitive$",
    re.I,
)
_NO_SHARED_MEMORY = re.compile(r"shared memory ?\(shm\)|out of shared memory|file </torch_", re.I)
_OF_THE_NETWORK = re.compile(r"gloo|nccl|Dist(Backend|Network|Store)?Error", re.I)


def failure_of(error: BaseException, training: TrainingSpec | None) -> Failed:
    lines = "".join(traceback.format_exception_only(error)).strip().splitlines()
    # A data loader wraps its error in a traceback, whose last line is the cause.
    is_wrapped = "Original Traceback" in str(error) or isinstance(error, SyntaxError)
    summary = (lines[-1] if is_wrapped else lines[0])[:1000]
    if _NO_SHARED_MEMORY.search(summary):
        fix = "/dev/shm is too small for the data loaders. In Docker, raise --shm-size"
        return Failed("crash", f"{summary.rstrip('.')}. {fix}")
    if _is_out_of_memory(error):
        return Failed("out_of_memory", summary)
    is_users = training and isinstance(training.blueprint, OwnCode | Script)
    if is_users and not _OF_THE_NETWORK.search(summary):
        return Failed("crash", summary, traceback=users_traceback(error))
    return Failed("crash", summary)


def _is_out_of_memory(error: BaseException) -> bool:
    """The compiler, and some libraries, raise an error of their own from the first."""
    return any(
        isinstance(one, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(one))
        for one in (error, error.__cause__)
    )
