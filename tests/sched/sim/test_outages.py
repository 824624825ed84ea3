"""Nodes that go out of service in the middle of a replay."""

from dataclasses import replace

import pytest
from users_policies import OwnQueue

from elastic.clusters.spec import ClusterSpec, Outage
from elastic.profiles import ProfileStore
from elastic.sched.policies import BUILT_IN, policy_class
from elastic.sched.sim.config import ReplayConfig
from elastic.sched.sim.engine import Engine
from elastic.sched.sim.workload import prepare
from elastic.traces import trace_from_columns
from elastic.traces.assignment import assign_profiles


@pytest.mark.parametrize("kind", [*(policy_class(n) for n in BUILT_IN if n != "slurm"), OwnQueue])
def test_an_evicted_job_keeps_its_progress_and_restarts(kind, toy_profiles):
    # 90 s of the work is done by t=100. The outages overlap, so the node is back at t=400, and
    # the other 410 s follow a second restart of 10 s.
    fixed = {name: [8] for name in ("gpus", "min_gpus", "max_gpus")}
    trace = trace_from_columns(submit_time=[0], duration=[500], profile=["linear"], **fixed)
    outages = Outage(100, 300, (1,)), Outage(200, 400, (0, 1))
    spec = replace(ClusterSpec.uniform(8, 4), outages=outages)
    assignment = assign_profiles(trace, ProfileStore(toy_profiles), 0)
    arrivals, log = prepare(trace, assignment, spec, restart_delay_s=10), []
    engine = Engine(arrivals, kind(), spec, ReplayConfig(), on_decision=log.append)
    engine.run()
    assert [(one.time, len(one.placement)) for one in log] == [(0, 2), (100, 0), (400, 2)]
    assert log[1].reason == "node 1 is out of service"
    assert (engine.finish_s, engine.waited_s, engine.restarts) == ([pytest.approx(820)], [300], [1])
    assert engine.gpu_seconds == [pytest.approx(8 * 520)]
