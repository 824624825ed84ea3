"""Whose fault a worker's error is."""

import pytest
import torch

from elastic.profiler.launch.failures import failure_of, nccl_cause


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
def test_errors(message, kind, is_users):
    failure = failure_of(RuntimeError(message), in_user_code=True)
    assert (failure.kind, bool(failure.traceback)) == (kind, is_users)


def test_an_error_raised_from_running_out_of_memory_is_that_too():
    error = RuntimeError("backend='inductor' raised")
    error.__cause__ = torch.OutOfMemoryError()
    assert failure_of(error, in_user_code=True).kind == "out_of_memory"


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
    assert nccl_cause([write("quiet.log", ""), write("rank.log", log)]) == cause
