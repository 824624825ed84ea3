"""Whose fault a worker's error is."""

from pathlib import Path

import pytest
import torch

from elastic.profiler import Settings
from elastic.profiler.launch import worker_logs
from elastic.profiler.launch.messages import TrainingSpec
from elastic.profiler.setup import resolve
from elastic.profiler.worker.failures import failure_of


@pytest.fixture
def own(tiny):
    resolved = resolve(Settings(model="tiny.py:build", device="cpu"))
    return TrainingSpec(resolved.setup.workload, resolved.blueprint, Path())


@pytest.mark.parametrize(
    ("message", "kind", "is_users"),
    [
        ("FIND was unable to find an engine to execute this computation", "out_of_memory", False),
        ("GET was unable to find an engine to execute this computation", "out_of_memory", False),
        ("Unable to find a valid cuDNN algorithm to run convolution", "out_of_memory", False),
        ("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "out_of_memory", False),
        ("NCCL error\nLast error:\nCuda failure 2 'out of memory'", "out_of_memory", False),
        ("NCCL error in: NCCLUtils.cpp:94, unhandled system error", "crash", False),
        ("unable to allocate shared memory(shm) for file </torch_1>: No space", "crash", False),
        ("cuDNN error: CUDNN_STATUS_BAD_PARAM", "crash", True),
    ],
)
def test_errors(own, message, kind, is_users):
    failure = failure_of(RuntimeError(message), own)
    assert (failure.kind, bool(failure.traceback)) == (kind, is_users)


def test_an_error_raised_from_running_out_of_memory_is_that_too(own):
    error = RuntimeError("backend='inductor' raised")
    error.__cause__ = torch.OutOfMemoryError()
    assert failure_of(error, own).kind == "out_of_memory"


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            "h:1:1 [0] NCCL WARN early\nncclSystemError\nLast error:\nsocket closed\n",
            "socket closed",
        ),
        ("h:1:1 [0] init.cc:9 NCCL WARN no route\nLast error:\n\nException raised", "no route"),
        ("Segmentation fault", None),
    ],
)
def test_nccls_cause(write, log, cause):
    assert worker_logs.nccl_cause([write("quiet.log", ""), write("rank.log", log)]) == cause
