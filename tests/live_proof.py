"""Predicting a run from profiles and measured restart costs, and then running it."""

import json
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import tomli_w

from elastic import live
from elastic.fit import fit
from elastic.live.store import StateStore
from elastic.profiles import Measurements, Point, ProfileStore, read_measurements
from elastic.profiles.batching import split_batch

# It has no torch, since two cores could not hold sixteen ranks that had.
SLEEPER = """
import json, os, sys, time
from pathlib import Path
from elastic.live.mailbox import Status, current_mailbox

mailbox = current_mailbox()
spec, steps = mailbox.launch_spec(), int(sys.argv[2])
if int(os.environ["RANK"]):
    sys.exit()
step_s, batch = json.loads(sys.argv[1])[spec.gpus - 1], spec.batch or 1
saved = Path(spec.checkpoints)
done = first = int(saved.read_text()) if saved.exists() else 0
began_s, state = time.time(), "training"
while state == "training":
    done += 1
    time.sleep(max(0, began_s + (done - first) * step_s - time.time()))
    if done == steps or os.path.exists("go"):
        state = "done"
    elif mailbox.is_save_requested():
        state = "paused"
        saved.with_suffix(".draft").write_text(str(done))
        saved.with_suffix(".draft").replace(saved)
    timed_s = (time.time() - began_s) / (done - first) if done - first > 2 else None
    work = batch, -(-batch // spec.gpus), 1, done * batch, done / steps
    mailbox.put(Status(state, time.time(), began_s, *work, timed_s))
"""

DDP = """
import sys, torch
from torch import distributed as dist, nn
from elastic.live import Training

dist.init_process_group("gloo")
layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3)]
layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
images = torch.utils.data.TensorDataset(torch.randn(640, 3, 32, 32), torch.randint(10, (640,)))
training = Training(model, optimizer, batch=64)
for epoch in training.epochs(int(sys.argv[1])):
    for step in training.steps(images):
        for x, y in step:
            training.backward(nn.functional.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
"""
DDP_EPOCH, DDP_BATCH = 640, 64
T4_BATCHES = {"t4-cifar10": 1024, "t4-imagenet": 400, "t4-bert": 96, "t4-deepspeech2": 160}


def write_jobs(path, jobs):
    Path(path).write_text(tomli_w.dumps({"elastic": True, "jobs": jobs}))
    return path


def restart_cost_s(folder, jobs, settings, policy):
    """What a placement takes beyond its steps, from the decision until its processes are gone.

    These jobs are not among those that are predicted.
    """
    file = write_jobs(folder / "calibration.toml", jobs)
    found = live.run(file, replace(settings, policy=policy))
    assert not found.failed, found.failures
    with StateStore(Path(found.state)) as store:
        records = store.records()
    costs_s = []
    for record in records:
        free_s = 0.0
        for run in record.started_attempts:
            steps_s = run.status.written_s - run.status.first_step_s
            costs_s.append(run.ended_s - max(run.decided_s, free_s) - steps_s)
            free_s = run.ended_s
    return fmean(costs_s)


def compared(folder, jobs, settings, policies=("fifo", "greedy")):
    """For each policy, the predicted metrics and then the real ones."""
    found = {}
    for policy in policies:
        file, own = write_jobs(folder / f"{policy}.toml", jobs), replace(settings, policy=policy)
        predicted = live.dry_run(file, own).metrics
        real = live.run(file, own)
        assert not real.failed, real.failures
        found[policy] = predicted, real.metrics
    return found


def ddp_jobs(folder, settings, count, mean_s, seed=0):
    """Real training on two CPU workers. Its profile is from the calibration's own measurements."""
    (folder / "train.py").write_text(DDP)
    # Read from a cold disk, torch would add many seconds to the first restarts alone.
    warm_up = "import torch._dynamo, torch.distributed.checkpoint, torch.distributed.run"
    subprocess.run([sys.executable, "-c", warm_up], check=True)
    sizes = enumerate((1, 1, 2, 1, 1, 2))
    trials = [
        {"name": f"c{at}", "command": ["train.py", "10"], "gpus": n, "batch": DDP_BATCH}
        for at, n in sizes
    ]
    delay_s = restart_cost_s(folder, trials, settings, "fifo")
    tables = map(read_measurements, (folder / "calibration.run" / "measurements").iterdir())
    profile = fit(
        Measurements(name="net", points=[point for table in tables for point in table.points])
    )
    ProfileStore(settings.profiles).save(profile)
    draw, epoch_s = random.Random(seed), DDP_EPOCH / float(profile.throughput(1, 1, DDP_BATCH))
    lengths = [max(1, round(mean_s * draw.uniform(0.3, 1.7) / epoch_s)) for _ in range(count)]
    return [
        {"name": f"j{at}", "command": ["train.py", str(epochs)], "samples": epochs * DDP_EPOCH}
        | {"gpus": draw.choice([1, 2]), "submit_time": at * mean_s / 4, "restart_delay": delay_s}
        | {"profile": "net", "batch": DDP_BATCH}
        for at, epochs in enumerate(lengths)
    ]


def sleeper_maker(folder, settings, times_of=None):
    """Gives a function that makes jobs which sleep out T4 step times, as on nodes of four.

    `times_of` gives a model's, by name.
    """
    (folder / "sleeper.py").write_text(SLEEPER)
    store, steps_s, counts = ProfileStore(settings.profiles), {}, range(1, settings.gpus + 1)
    for name, batch in T4_BATCHES.items():
        t4 = store.load(name)
        times = times_of(name) if times_of else t4.step_and_sync_time
        steps_s[name] = [
            batch / float(t4.throughput_from(times, n, -(-n // 4), batch)) for n in counts
        ]
        points = [
            Point(
                gpus=n,
                nodes=nodes,
                local_batch=local,
                step_time=float(step_s),
                sync_time=float(sync_s),
            )
            for n in counts
            for local in [max(t4.local_range[0], split_batch(batch, n, t4.local_range[1])[0])]
            for step_s, sync_s in [times(n, -(-n // 4), local)]
            for nodes in range(1, min(n, -(-settings.gpus // settings.gpus_per_node)) + 1)
        ]
        store.save(fit(Measurements(name=f"slept-{name}", points=points)))

    def job(name, model, gpus, time_s):
        steps = max(4, round(time_s / steps_s[model][gpus - 1]))
        command = [sys.executable, "sleeper.py", json.dumps(steps_s[model]), str(steps)]
        facts = {"profile": f"slept-{model}", "batch": T4_BATCHES[model], "gpus": gpus}
        return {"name": name, "command": command, "samples": steps * T4_BATCHES[model]} | facts

    return job


def sleeping_jobs(folder, settings, count, mean_s, times_of=None, seed=0):
    """A stream of them, with the restart delay that other such jobs measured."""
    job = sleeper_maker(folder, settings, times_of)
    draw, sizes = random.Random(seed), [n for n in (1, 2, 4, 4, 8) if n <= settings.gpus]
    gap_s = 0.8 * mean_s * fmean(sizes) / settings.gpus  # so that a queue builds up

    def stream(prefix, count, scale):
        jobs, time_s = [], 0.0
        for at in range(count):
            model, gpus = draw.choice(list(T4_BATCHES)), draw.choice(sizes)
            length_s = scale * mean_s * draw.lognormvariate(-0.4, 0.9)
            jobs.append(job(f"{prefix}{at}", model, gpus, length_s) | {"submit_time": time_s})
            time_s += draw.expovariate(1 / gap_s)
        return jobs

    trials = [one | {"restart_delay": 3} for one in stream("c", max(2, count // 5), 0.6)]
    delay_s = restart_cost_s(folder, trials, settings, "greedy")
    return [one | {"restart_delay": delay_s} for one in stream("j", count, 1)]
