"""Two real nodes on this machine's loopback."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import scripts

from elastic import InputError
from elastic.profiler.grid import RankLayout, layouts_for
from elastic.profiler.launch.nodes import LaunchEnvironment, launch_environment
from elastic.profiles import Measurements
from elastic.sites.slurm.allocation import first_host, srun_prefix

PROFILE = ["-m", "elastic", "profile", "--model", "tiny.py:build", "--name", "t", "--device", "cpu"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def slurm_task(node):
    return {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "SLURM_NODEID": str(node),
        "SLURM_LOCALID": "0",
    }


@contextmanager
def started(arguments, env=None):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, *arguments], env=os.environ | (env or {}), **pipes
    ) as node:
        try:
            yield node
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [psutil.Process(node.pid), *psutil.Process(node.pid).children(True)]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


@contextmanager
def slurm_nodes(*arguments):
    """As srun would start them, with the first serving the store."""
    port = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with ExitStack() as stack:
        yield [
            stack.enter_context(started(own, slurm_task(n) | port))
            for n, own in enumerate(arguments)
        ]


@pytest.mark.slow
def test_two_torchrun_nodes_sweep_the_smaller_counts_into_one_file(elastic, tiny):
    launch = ["-m", "torch.distributed.run", "--nnodes", "2", "--nproc-per-node", "1"]
    launch += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    options = [*PROFILE, "--batch-sizes", "2,64", "--budget", "1"]
    with (
        started([*launch, "--node-rank", "0", *options]) as first,
        started([*launch, "--node-rank", "1", *options, "--profiles", "other"]) as second,
    ):
        (output, errors), (silence, _) = (node.communicate(timeout=200) for node in (first, second))
    assert (first.returncode, second.returncode, silence) == (0, 0, ""), errors
    assert "2 CPU workers on 2 nodes, batch 64" in errors
    assert "nodes" in output
    assert not os.listdir("other")  # noqa: PTH208

    saved = Measurements.load("profiles/t.measurements.json")
    assert [(p.gpus, p.nodes, p.local_batch) for p in saved.points] == [
        (1, 1, 2),
        (1, 1, 64),
        (2, 2, 2),
        (2, 2, 64),
    ]
    assert all(point.weights_agree for point in saved.points)
    assert {(timing.gpus, timing.nodes) for timing in saved.all_reduce} == {(2, 2)}
    assert [(restart.gpus, restart.nodes) for restart in saved.restarts] == [(1, 1), (2, 2)]
    assert all(
        r.start_s > 0.3 and r.checkpoint_bytes > 3 * saved.gradient_bytes for r in saved.restarts
    )
    (fitted,) = elastic("fit", "--json").json
    assert (fitted["across_nodes"], fitted["bandwidths"][0]["nodes"]) == (None, 2)


@pytest.mark.slow
def test_a_silent_node_ends_the_run_and_the_finished_points_are_kept(tiny):
    options = [*PROFILE, "--gpus", "2", "--batch-sizes", "2,3,4,5,6,7", "--node-timeout", "8"]
    with slurm_nodes(options, options) as (first, second):
        next(line for line in first.stderr if "batch 2:" in line)
        for process in [psutil.Process(second.pid), *psutil.Process(second.pid).children()]:
            process.send_signal(signal.SIGSTOP)
        workers = psutil.Process(first.pid).children()
        errors = first.stderr.read()
        assert first.wait() == 1
        assert not any(worker.is_running() for worker in workers)
    assert "error: Node 1" in errors
    assert "was lost: nothing was heard from it for 8 s" in errors
    saved = Measurements.load("profiles/t.measurements.json")
    assert (saved.points[0].local_batch, saved.failures) == (2, ())


@pytest.mark.slow
def test_an_error_on_the_second_node_alone_is_shown_once(tiny):
    tiny.write_text(
        "import os\nassert os.environ['RANK'] == '0', 'no data here'" + tiny.read_text()
    )
    options = [*PROFILE, "--gpus", "2"]
    with slurm_nodes(options, options) as nodes:
        errors = [node.communicate(timeout=200)[1] for node in nodes]
    assert [node.returncode for node in nodes] == [2, 2]
    assert [text.count("Traceback") for text in errors] == [1, 0]
    assert all("no data here, on node 1" in text for text in errors)


@pytest.mark.slow
def test_nodes_that_differ_are_refused(tiny):
    with slurm_nodes(PROFILE, [*PROFILE, "--precision", "bf16"]) as nodes:
        errors = [node.communicate(timeout=200)[1] for node in nodes]
    assert [node.returncode for node in nodes] == [2, 2]
    assert all("precision is fp32 on the first, and bf16 on node 1" in text for text in errors)


def test_other_tasks_of_a_node_leave_it_to_the_first(elastic, monkeypatch):
    for name, value in (slurm_task(0) | {"SLURM_LOCALID": "1"}).items():
        monkeypatch.setenv(name, value)
    assert vars(elastic(*PROFILE[2:])) == {"status": 0, "out": "", "err": ""}


def test_slurms_environment():
    step = slurm_task(1) | {"SLURM_STEP_NODELIST": "gpu[07-09,12],b1", "SLURM_STEP_NUM_TASKS": "8"}
    assert launch_environment(step) == LaunchEnvironment(1, 2, 0, 4, "gpu07", 20_112)
    assert (first_host("a1,b[2-3]"), first_host("r[1-2]n[03,5]")) == ("a1", "r1n03")
    assert srun_prefix(step) == []
    script = {
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_NODEID": "0",
        "SLURM_JOB_CPUS_PER_NODE": "96(x12),64",
    }
    for env in (script, script | slurm_task(0) | {"SLURM_PTY_PORT": "1"}):
        assert launch_environment(env) == LaunchEnvironment()
        assert {"--nodes=2", "--ntasks=2", "--cpus-per-task=64"} < set(srun_prefix(env))


@pytest.mark.parametrize(
    ("allocated", "gpus", "nodes", "expected"),
    [
        ((8, 1), None, None, [(1, 1), (2, 1), (4, 1), (8, 1)]),
        ((2, 5), None, None, [(1, 1), (2, 1), (2, 2), (4, 2), (5, 5), (6, 3), (8, 4), (10, 5)]),
        ((4, 2), [2, 6], None, [(2, 1), (6, 2)]),
        ((4, 2), [1, 4, 8], [1, 2], [(1, 1), (4, 1), (4, 2), (8, 2)]),
        ((4, 4), None, [3], [(3, 3), (12, 3)]),
    ],
)
def test_layouts(allocated, gpus, nodes, expected):
    assert [(one.gpus, one.nodes) for one in layouts_for(*allocated, gpus, nodes)] == expected


def test_ranks_are_spread_evenly():
    assert [list(RankLayout(5, 3).ranks_on(node)) for node in range(4)] == [[0, 1], [2, 3], [4], []]
    with pytest.raises(InputError, match="at most 8"):
        layouts_for(4, 2, [9], None)


@pytest.mark.slow
def test_a_script_on_two_nodes(write):
    write("train.py", scripts.PLAIN)
    options = ["-m", "elastic", "profile", "--name", "t", "--device", "cpu", "--gpus", "2"]
    options += ["--batch-sizes", "4,8", "--", "train.py", "--batch", "{batch}", "--count", "400"]
    with slurm_nodes(options, options) as nodes:
        errors = [node.communicate(timeout=300)[1] for node in nodes]
        assert [node.returncode for node in nodes] == [0, 0], errors
    saved = Measurements.load("profiles/t.measurements.json")
    assert [(p.gpus, p.nodes, p.local_batch) for p in saved.points] == [(2, 2, 4), (2, 2, 8)]
    assert (saved.failures, {one.nodes for one in saved.all_reduce}) == ((), {2})
    assert not list(Path().glob("*.pt"))
