"""Workloads that reach the policies' rare branches, and a digest of what each policy decides.

A decision is a time, a job, its placement and its batch. The reason's wording is no part of it.
After a change that is meant to alter decisions, run this file to write `pinned.json` again.
Its arguments are the policies to pin, which by default are all.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np

from elastic.bench import Action, Episode, Terms, workload_named
from elastic.clusters import ClusterSpec, Limit, Outage, Pool
from elastic.profiles import Profile
from elastic.sched import replay
from elastic.sched.policies import BUILT_IN, policy_class
from elastic.sched.throughput.kalman import KalmanState
from elastic.traces import trace_from_columns

PINNED = Path(__file__).with_name("pinned.json")
TOYS = ["linear", "chatty", "noisy", "chatty-noisy"]
SMALL = [1, 1, 2, 3, 4, 8]
BUNDLED = ["t4-bert", "t4-cifar10", "t4-ncf", "a100-resnet50", "a100-gpt2"]
# They look at every job in every round.
SCANNING = ("deadline", "gavel", "makespan", "optimus", "dp", "dp-fixed-batch")


def jobs(seed, count, gap_s, median_s, sizes, profiles, *, rigid=0.2, ranged=0.3, **columns):
    """Arrivals come in bursts, and some at the same moment."""
    random = np.random.default_rng(seed)
    gpus, kind = random.choice(sizes, count), random.random(count)
    gaps_s = random.exponential(gap_s, count) * random.choice([0, 0.2, 2.8], count)
    batch = gpus * random.choice([32, 100], count)

    def where(is_given, values):
        return np.where(is_given, values, None).tolist()

    return trace_from_columns(
        submit_time=gaps_s.cumsum().round().tolist(),
        duration=random.lognormal(np.log(median_s), 1.6, count).round().tolist(),
        gpus=gpus.tolist(),
        batch=batch.tolist(),
        min_gpus=where(kind < rigid, gpus),
        max_gpus=where(kind < rigid, gpus),
        min_batch=where(kind > 1 - ranged, batch // 2),
        max_batch=where(kind > 1 - ranged, batch * 4),
        profile=random.choice(profiles, count).tolist(),
        **columns,
    )


def site_jobs(seed, count, partitions):
    """As in a site's log, jobs have owners, and many can be neither resized nor paused."""
    random = np.random.default_rng(seed)
    return jobs(
        *(seed, count, 300, 500, SMALL, TOYS),
        user=random.choice(["ana", "bo", "cy", "di"], count).tolist(),
        account=random.choice(["lab", "course"], count).tolist(),
        partition=random.choice(partitions, count).tolist(),
        elastic=(random.random(count) < 0.6).tolist(),
        time_limit=random.choice([None, 7200, 86_400], count).tolist(),
    )


def site_cases():
    one = (Pool("all", 16, 4),)
    two = Pool("old", 10, 4, partitions=("old",)), Pool("new", 8, 4, partitions=("new",), speed=2)
    limits = Limit({"user": ("*",)}, max_jobs=2), Limit({"account": ("lab",)}, max_gpus=10)
    outages = Outage(9e3, 12e3, (0, 1)), Outage(25e3, 27e3, (0, 1, 2, 3))
    anywhere, named = site_jobs(6, 150, [""]), site_jobs(7, 150, ["old", "new", "", ""])
    return {
        "rigid jobs": (anywhere, {"cluster": ClusterSpec(one)}),
        "pools": (named, {"cluster": ClusterSpec(two)}),
        "limits": (anywhere, {"cluster": ClusterSpec(one, limits=limits)}),
        "outages": (anywhere, {"cluster": ClusterSpec(one, outages)}),
        "whole site": (named, {"cluster": ClusterSpec(two, outages, limits)}),
    }


def slower_than_believed(folder):
    """Tables of the toys' true speeds, in which each further GPU adds to a step."""
    rows = [
        f"{gpus},{nodes},{batch},{batch / 100 + (gpus - 1) / 8 + (nodes - 1) / 2}"
        for gpus in range(1, 15)
        for nodes in range(1, min(gpus, 4) + 1)
        for batch in (1, 400)
    ]
    for name in TOYS:
        Path(folder, f"{name}.csv").write_text(
            "\n".join(["gpus,nodes,local_batch,step_time", *rows])
        )
    return folder


def cases():
    busy = jobs(1, 150, 300, 500, SMALL, TOYS)
    return {
        "phases": (busy, {"gpus": 14, "gpus_per_node": 4}),
        "ticks": (busy, {"gpus": 14, "gpus_per_node": 4, "interval_s": 120}),
        "drops": (busy, {"gpus": 10, "gpus_per_node": 4, "admission": "drop"}),
        "free restarts": (busy, {"gpus": 24, "gpus_per_node": 2, "restart_delay_s": 0}),
        "days of waiting": (jobs(2, 200, 9000, 30_000, SMALL, TOYS, rigid=0.6), {"gpus": 12}),
        "headroom": (jobs(3, 300, 25, 600, [1, 2, 8, 16, 40], BUNDLED), {"gpus": 420}),
        "large": (jobs(4, 20_000, 22, 900, [1, 1, 2, 4, 8, 16, 32], BUNDLED), {"gpus": 1024}),
        "learning by job": (busy, {"gpus": 14, "gpus_per_node": 4, "learn": "job"}),
        "learning by model": (busy, {"gpus": 14, "gpus_per_node": 4, "learn": "model"}),
        **site_cases(),
    }


def _pin(rows, total_s):
    digest = hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16]
    return f"{len(rows)} rows, {total_s:.0f} s, {digest}"


def replayed(case, policy, profiles):
    trace, options = cases()[case]
    if case == "large" and policy in SCANNING:
        options |= {"interval_s": 1800}
    log = []
    with tempfile.TemporaryDirectory() as folder:
        if "learn" in options:
            options |= {"truth": slower_than_believed(folder)}
        outcome = replay(trace, policy, profiles=profiles, on_decision=log.append, **options)
    decisions = [(round(one.time, 2), one.job_id, one.placement, one.batch) for one in log]
    return _pin(sorted(decisions), outcome.metrics.avg_jct_s)


def resized(policy):
    """The cluster grows and shrinks under the policy, and its jobs have stages."""
    staged = workload_named("mixed", {"hours": 0.3}).jobs(0)
    episode = Episode(staged, Terms(max_workers=64), policy=policy_class(policy)())
    sizes, held = np.random.default_rng(5), []
    while not episode.is_over:
        episode.step(Action.towards(int(sizes.choice([8, 64, 64])), episode.observation, ""))
        held.append([job.workers for job in episode.observation.jobs])
    return _pin(held, np.nansum(episode.finish_s))


def _portable_times(profile, gpus, nodes, local_batch, fitted=Profile.step_and_sync_time):
    """Last digits settle ties, and those of a fit or a NumPy power differ between processors."""
    if profile.name not in TOYS:
        times_s = np.array(fitted(profile, gpus, nodes, local_batch))
        return tuple(times_s.round(7))
    gpus, nodes, local_batch = np.broadcast_arrays(gpus, nodes, local_batch)
    sync_s = np.zeros(gpus.shape)
    if "chatty" in profile.name:
        sync_s = np.select([gpus == 1, nodes == 1], [0, 0.25], 0.5 * nodes)
    return local_batch / 100 + sync_s, sync_s


def _portable_corrections(state, parts, exact=KalmanState.step_times_s):
    """The same holds for the times that a filter has corrected, which go through NumPy's `exp`."""
    return exact(state, parts).astype(np.float32).astype(float)


def _portable_correction(state, parts, exact=KalmanState.step_s):
    return float(np.float32(exact(state, parts)))


def pin_of(case, policy, profiles):
    with (
        patch.object(Profile, "step_and_sync_time", _portable_times),
        patch.object(KalmanState, "step_times_s", _portable_corrections),
        patch.object(KalmanState, "step_s", _portable_correction),
    ):
        return resized(policy) if case == "resized" else replayed(case, policy, profiles)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    from toys import save_toy_profiles

    pins = json.loads(PINNED.read_text())
    with tempfile.TemporaryDirectory() as folder:
        save_toy_profiles(folder)
        for case in [*cases(), "resized"]:
            for policy in sys.argv[1:] or BUILT_IN:
                pins.setdefault(case, {})[policy] = pin_of(case, policy, folder)
    PINNED.write_text(json.dumps(pins, indent=2) + "\n")
