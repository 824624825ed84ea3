"""Recording from inside a user's training loop."""

import itertools
import multiprocessing
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from loaders import Loaders

from elastic.common import files
from elastic.fit import fit
from elastic.profiler import Recorder, machine
from elastic.profiler.measurement_file import MeasurementFile
from elastic.profiler.recording import points, timer
from elastic.profiles import Measurements, Point, ProfileStore

SAVED = "profiles/m.measurements.json"
# Fitting w to x ~ N(0, I) by |w - x|² / 2 has gradient w and covariance I: a scale of D / |w|².
PROBLEM = """
import torch
from elastic.profiler import Recorder

class Mean(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ParameterList(torch.full([100], 0.1) for _ in range(2))

    def forward(self, x):
        return (torch.cat(list(self.parts)) - x).square().sum(1).mean() / 2

def train(model, steps, passes=1, each_step=lambda step: None, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    recorder = Recorder("m", optimizer, 16, **options)
    for step in range(steps):
        each_step(step)
        for done in range(1, passes + 1):
            (1024 * model(torch.randn(16, 200)) / passes).backward()
            if done == passes:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.001)
                optimizer.step()
                optimizer.zero_grad()
            recorder.step()
    return recorder
"""
TWO_RANKS = """
def main(rank):
    torch.manual_seed(rank)
    torch.distributed.init_process_group("gloo", "file://" + STORE, rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(Mean())
    train(model, 400, noise=True, noise_every=1, total_steps=4000)

if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""
problem = {}
exec(PROBLEM, problem)
Mean, train = problem["Mean"], problem["train"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def clock(monkeypatch):
    """The profiler's clock, which moves only when a test moves it."""
    clock = SimpleNamespace(now_s=0.0)
    monkeypatch.setattr(machine, "time", SimpleNamespace(perf_counter=lambda: clock.now_s))
    return clock


def taking(spans_s, clock):
    """A model whose forward passes take these times, one after another."""
    model = Mean()

    def spend(*_):
        clock.now_s += next(spans_s)

    model.register_forward_pre_hook(spend)
    return model


def noise_rows():
    return np.loadtxt("profiles/m.noise.csv", delimiter=",", skiprows=1, ndmin=2)


def test_accumulation_gives_the_known_noise_scale_in_each_phase(elastic):
    model = Mean()

    def halve_at_half_time(step):
        for part in model.parts if step == 500 else ():
            part.data /= 2

    train(model, 1000, 4, halve_at_half_time, noise=True, noise_every=1).close()
    progress, batch, scale = noise_rows().T
    assert (progress.tolist(), set(batch)) == ([n / 10 for n in range(1, 11)], {64})
    assert scale.tolist() == pytest.approx([100] * 5 + [400] * 5, rel=0.2)
    assert (scale[:5].mean(), scale[5:].mean()) == pytest.approx((100, 400), rel=0.06)
    assert "Gradient noise scale" in elastic("fit").out


@pytest.mark.slow
def test_two_ranks_give_the_known_noise_scale_and_one_point_with_no_close(write, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    script = write("train.py", f"STORE = {str(Path('store').resolve())!r}" + PROBLEM + TWO_RANKS)
    subprocess.run([sys.executable, script], check=True, timeout=200)
    assert noise_rows().tolist() == [[0.1, 32, pytest.approx(100, rel=0.1)]]
    (point,) = Measurements.load(SAVED).points
    assert (point.gpus, point.nodes, point.local_batch, point.device) == (2, 1, 16, "cpu")


def test_a_resumed_run_adds_its_own_phases():
    options = {"noise": True, "noise_every": 1, "total_steps": 500}
    train(Mean(), 100, 2, **options).close()
    train(Mean(), 100, 2, first_step=100, **options).close()
    assert noise_rows()[:, 0].tolist() == [0.1, 0.2, 0.3, 0.4]


def test_steps_are_timed_apart_from_the_passes_that_only_accumulate(clock):
    # After a slow warm-up, two passes of 1 s lead to one of 3 s.
    spans_s = itertools.chain([0, 9, 9], [9] * 9, itertools.cycle([1, 1, 3]))
    train(taking(spans_s, clock), 40, 3, timed_steps=20, gpus=4, tokens_per_sample=3).close()
    saved = Measurements.load(SAVED)
    (point,) = saved.points
    assert (point.step_times, point.sync_time, point.step_time) == ((3,) * 20, 2, 3)
    assert point.tokens_per_s == pytest.approx(4 * 16 * 3 * 3 / 5)
    assert fit(saved).throughput(4, 1, 4 * 16 * 3) == pytest.approx(4 * 16 * 3 / 5)


@pytest.mark.parametrize("passes", [1, 4, 8])
@pytest.mark.parametrize("steps", [60, 1000])
@pytest.mark.parametrize("pause_s", [0, 7])
def test_bursts_from_loaders_count_and_a_stray_pause_does_not(
    monkeypatch, clock, passes, steps, pause_s
):
    loaders = Loaders(8, batch_s=1.0)
    loaders.train(30.0)  # a first step long enough for them to fill their queues
    spans_s = (
        loaders.train(0.04 + (pause_s if at == 45 * passes else 0)) for at in itertools.count()
    )
    monkeypatch.setattr(
        multiprocessing, "active_children", lambda: [SimpleNamespace(daemon=True)] * 8
    )
    train(taking(spans_s, clock), steps, passes).close()
    (point,) = Measurements.load(SAVED).points
    assert point.samples_per_s == pytest.approx(16 / 0.125, rel=0.05)


@pytest.mark.parametrize(("period", "pause_s"), [(70, 0), (120, 0), (25, 0.7)])
def test_a_rare_stall_revises_the_point_as_the_run_goes_on(clock, period, pause_s):
    spans_s = (
        0.02 + (period / 100 if at % period == 9 else 0) + (pause_s if at == 60 else 0)
        for at in range(9999)
    )
    train(taking(spans_s, clock), 400).close()
    (point,) = Measurements.load(SAVED).points
    assert (point.step_time, len(point.step_times)) == (pytest.approx(0.03, rel=0.07), 100)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.alone
def test_a_loop_that_real_loaders_hold_back():
    class SlowStorage(torch.utils.data.Dataset):
        def __len__(self):
            return 4 * 60

        def __getitems__(self, indices):
            time.sleep(0.4)
            return [torch.ones(200)] * len(indices)

    model = Mean()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with Recorder("m", optimizer, 4) as recorder:
        for batch in torch.utils.data.DataLoader(SlowStorage(), 4, num_workers=4):
            time.sleep(0.02)
            model(batch).backward()
            optimizer.step()
            recorder.step()
    (point,) = Measurements.load(SAVED).points
    assert point.step_time == pytest.approx(0.1, rel=0.25)


FSDP1 = """
import sys, torch
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from elastic.profiler import Recorder

def main(rank, ranks):
    store = f"file://{STORE}{ranks}"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
    for name, options in {
        "views": {"use_orig_params": True},
        "flat": {},
        "whole": {"sharding_strategy": ShardingStrategy.NO_SHARD},
    }.items():
        model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3))
        model[1].bias.requires_grad = name != "views"
        policy, cpu = ModuleWrapPolicy([torch.nn.Linear]), torch.device("cpu")
        model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu, **options)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        with Recorder(name, optimizer, 2, noise=name != "whole") as recorder:
            for _ in range(12):
                model(torch.ones(2, 5)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                recorder.step()

for ranks in (2, 1):
    torch.multiprocessing.start_processes(main, [ranks], nprocs=ranks, start_method="fork")
"""


@pytest.mark.slow
def test_fsdp1_is_known_and_its_runs_form_one_curve(write, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    script = write("train.py", f"STORE = {str(Path('store').resolve())!r}" + FSDP1)
    told = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert "cannot estimate the noise scale under FSDP" in told.stderr
    for name, trainable in {"views": 63, "flat": 66}.items():
        saved = Measurements.load(f"profiles/{name}.measurements.json")
        assert (saved.parameters, saved.trainable_parameters) == (66, trainable)
        assert saved.sharding.traffic_bytes == 4 * 66 + 2 * trainable
        assert [point.gpus for point in saved.points] == [2, 1]
    saved = Measurements.load("profiles/whole.measurements.json")
    assert (saved.parameters, saved.sharding) == (66, None)


def test_a_gpu_is_never_waited_for_while_training(monkeypatch):
    class Event:
        made = 0

        def __init__(self, enable_timing):
            Event.made += 1
            self.number = Event.made

        def record(self, stream):
            pass

        def query(self):
            return is_passed

        def synchronize(self):
            assert is_passed

        def elapsed_time(self, end):
            return 250.0 * (end.number - self.number)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    steps, is_passed = (
        timer.LoopTimer(torch.ones(1, requires_grad=True), torch.device("cuda", 0), 1, 5),
        False,
    )
    assert not any(steps.step(True) for _ in range(100))
    is_passed = True
    assert (steps.step(True)().stepping_s, steps.is_done) == ([0.25] * 5, True)
    assert Event.made == 1 + 10 + 10 * 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"profiles": "file/below"}, "could not save"),
        ({"timed_steps": "many"}, "whole number"),
        ({"nodes": 9}, "more nodes than gpus"),
        ({"noise": True, "noise_every": 1}, "several batches a step"),
    ],
)
def test_no_fault_reaches_the_training_loop(caplog, write, options, message):
    write("file", "")
    model = Mean()
    train(model, 150, **options).close()
    assert message in caplog.text
    assert not any(weight._backward_hooks for weight in model.parameters())


def test_recording_leaves_training_as_it_was():
    def weights_after(recorded):
        torch.manual_seed(0)
        model = Mean()
        optimizer = torch.optim.Adam(model.parameters())
        with Recorder("m", optimizer, 16, noise=True, noise_every=2) as recorder:
            for batch in range(60):
                model(torch.randn(16, 200)).backward()
                if batch % 2:
                    optimizer.step()
                    optimizer.zero_grad()
                if recorded:
                    recorder.step()
        return model.parts[0]

    assert torch.equal(weights_after(True), weights_after(False))


def test_a_loop_that_hides_its_passes_records_nothing_wrong(caplog):
    model = Mean()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with Recorder("m", optimizer, 16) as recorder:
        for _ in range(20):
            for _ in range(2):
                model(torch.randn(16, 200)).backward()
            optimizer.step()
            recorder.step()
    assert "after every batch" in caplog.text
    assert not Path(SAVED).exists()


def recorded(batch, on="a card"):
    return Point(gpus=1, local_batch=batch, step_time=1, recorded_on=on)


def add(batch, on="a card", parameters=5):
    model = Measurements(name="m", parameters=parameters, points=())
    return points.add_point(ProfileStore(), model, recorded(batch, on))


def test_jobs_that_write_at_once_lose_no_point():
    with multiprocessing.get_context("fork").Pool(6) as pool:
        pool.map(add, range(1, 61), chunksize=1)
    assert sorted(p.local_batch for p in Measurements.load(SAVED).points) == list(range(1, 61))
    assert [path.name for path in Path("profiles").glob("[!.]*")] == ["m.measurements.json"]


def hold_the_lock(is_held, seconds):
    with files.lock_for(Path(SAVED), "write-lock"):
        is_held.set()
        time.sleep(seconds)


def test_a_lock_is_held_for_as_long_as_its_job_lives_and_no_longer():
    context = multiprocessing.get_context("fork")
    holder = context.Process(target=hold_the_lock, args=[is_held := context.Event(), 600])
    holder.start()
    try:
        assert is_held.wait(60)
        with pytest.raises(TimeoutError):
            files.lock_for(Path(SAVED), "write-lock", timeout_s=0.2).acquire()
    finally:
        holder.kill()
        holder.join()
    assert add(1) == Path(SAVED)


def test_another_model_or_device_or_a_damaged_file_is_never_mixed_in(write):
    write(SAVED, "{")
    paths = [add(1), add(2, on="another"), add(3, parameters=6), add(4)]
    assert [path.name.partition(".")[0] for path in paths] == ["m-2", "m-3", "m-4", "m-2"]
    assert Path(SAVED).read_text() == "{"


def test_a_profiling_run_keeps_what_is_recorded_meanwhile():
    setup = Measurements.load(Path(__file__).parents[1] / "stored/v1.measurements.json").setup
    file = MeasurementFile(Path(SAVED), "m", setup, overwrite=False)
    file.add_point(Point(gpus=1, local_batch=1, step_time=1))
    add(2, on=setup.hardware.device_name)
    for batch in (3, 4):
        file.add_point(Point(gpus=1, local_batch=batch, step_time=1))
    assert sorted(p.local_batch for p in Measurements.load(SAVED).points) == [1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_lightning_callback():
    import lightning

    from elastic.profiler.lightning import RecorderCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.mean = Mean()

        def training_step(self, batch):
            return self.mean(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    callback = RecorderCallback("m", noise=True, noise_every=1)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, accumulate_grad_batches=4, callbacks=callback, **quiet
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(8 * 4 * 300, 200), batch_size=8))
    (point,) = Measurements.load(SAVED).points
    assert (point.local_batch, len(point.step_times)) == (8, 100)
    assert set(noise_rows()[:, 1]) == {32}
    assert noise_rows()[:, 2].mean() == pytest.approx(100, rel=0.15)


def test_the_trainer_callback():
    from transformers import Trainer, TrainingArguments

    from elastic.profiler.huggingface import TrainerRecorder

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 20}
    settings = TrainingArguments("out", use_cpu=True, report_to=[], save_strategy="no", **options)
    samples = [{"x": torch.ones(3)}] * 400
    Trainer(Model(3, 1), settings, train_dataset=samples, callbacks=[TrainerRecorder("m")]).train()
    saved = Measurements.load(SAVED)
    (point,) = saved.points
    assert (saved.parameters, point.gpus, point.local_batch) == (4, 1, 4)
    assert len(point.step_times) == len(point.no_sync_step_times) > 10
    assert 0 < point.data_time < point.step_time


@pytest.mark.parametrize(("has_loader", "data_s"), [(True, 0.03), (False, None)])
def test_the_wait_for_a_loader_is_measured_and_any_other_is_unknown(clock, has_loader, data_s):
    def read(samples):
        clock.now_s += 0.03
        return torch.ones(len(samples), 3)

    loader = torch.utils.data.DataLoader(range(400), 8, collate_fn=read)
    methods = type(iter(loader)).__next__, type(loader).__iter__, torch.autograd.backward
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with Recorder("m", optimizer, 8) as recorder:
        for batch in loader if has_loader else map(read, [range(8)] * 50):
            model(batch).sum().backward()
            optimizer.step()
            clock.now_s += 0.01
            recorder.step()
    (point,) = Measurements.load(SAVED).points
    expected = 0.04, data_s, data_s and 0.01
    assert (point.step_time, point.data_time, point.compute_time) == pytest.approx(expected)
    assert (type(iter(loader)).__next__, type(loader).__iter__, torch.autograd.backward) == methods


class SlowSGD(torch.optim.SGD):
    """Its step takes 0.3 s, half of that after its parent's has ended."""

    def step(self):
        self.clock.now_s += 0.15
        super().step()
        self.clock.now_s += 0.15


def record(clock, batches, local_batch=8, *, steps_a_batch=1, stepping=lambda at: True, **options):
    """Record a loop in which a pass takes 0.1 s, and return its file."""
    model = torch.nn.Linear(1, 1)
    torch.optim.SGD(model.parameters())  # so that the parent's step has hooks of its own
    optimizer = SlowSGD(model.parameters())
    optimizer.clock, is_loader = clock, isinstance(batches, torch.utils.data.DataLoader)
    with Recorder("m", optimizer, local_batch, **options) as recorder:
        for at, batch in enumerate(batches):
            for _ in range(steps_a_batch):
                clock.now_s += 0.1
                model(torch.ones(1)).backward()
                if stepping(at):
                    optimizer.step()
            recorder.step(None if is_loader else batch)
    return Measurements.load(SAVED)


def loader_of(sizes, **options):
    starts = np.cumsum([0, *sizes]).tolist()
    draws = [list(range(*ends)) for ends in itertools.pairwise(starts)]
    return torch.utils.data.DataLoader(torch.ones(starts[-1], 1), batch_sampler=draws, **options)


@pytest.mark.parametrize("has_loader", [True, False])
def test_uneven_batches_are_counted(clock, has_loader):
    loader = loader_of([4, 60] * 31)
    saved = record(clock, loader if has_loader else list(loader), local_batch=4, timed_steps=30)
    (point,) = saved.points
    assert (point.local_batch, point.samples_per_s) == pytest.approx((32, 32 / 0.4), rel=0.04)
    assert saved.epoch_samples == (64 * 31 if has_loader else None)


def test_padding_is_not_counted_as_tokens(clock):
    def padded(rows):
        mask = torch.arange(10) < torch.tensor([[10], [2]])
        return {"input_ids": mask * 7, "attention_mask": mask}

    saved = record(clock, loader_of([2] * 40, collate_fn=padded), local_batch=2)
    (point,) = saved.points
    assert (saved.tokens_per_sample, point.padding_share) == pytest.approx((6, 0.4))
    assert point.tokens_per_s == pytest.approx(12 / 0.4)


def test_several_steps_on_a_batch_count_it_once(clock):
    (point,) = record(clock, loader_of([8] * 40), steps_a_batch=3).points
    assert (point.step_time, point.samples_per_s) == pytest.approx((1.2, 8 / 1.2))


def test_a_skipped_step_is_not_taken_for_accumulation(clock):
    (point,) = record(clock, loader_of([8] * 200), stepping=lambda at: at % 4 != 3).points
    assert (point.passes, point.step_time) == (1, pytest.approx(0.1 + 0.3 * 3 / 4, rel=0.01))


@pytest.mark.parametrize("passes", [1, 4])
def test_accumulation_pays_for_the_optimizer_once(clock, passes):
    saved = record(clock, loader_of([8] * 80), stepping=lambda at: at % passes == passes - 1)
    (point,) = saved.points
    assert (point.step_time, point.optimizer_time) == pytest.approx((0.4, 0.3))
    assert fit(saved).throughput(1, 1, 8 * 32) == pytest.approx(8 * 32 / (32 * 0.1 + 0.3))


def test_gpus_that_share_a_batch_count_it_once(clock):
    (point,) = record(clock, loader_of([8] * 40), gpus=8, tp=4).points
    assert (point.tp, point.samples_per_s) == (4, pytest.approx(2 * 8 / 0.4))


@pytest.mark.parametrize(("stage", "name", "traffic"), [(1, "zero1", 8), (3, "fsdp", 400 + 8 + 4)])
def test_deepspeeds_zero_is_recognised_with_its_frozen_weights(stage, name, traffic):
    class DeepSpeedEngine(torch.nn.Module):
        dp_world_size, device = 1, "cpu"

        def zero_optimization_stage(self):
            return stage

    engine = DeepSpeedEngine()
    engine.module = torch.nn.Linear(1, 1)
    engine.module.frozen = torch.nn.Parameter(torch.empty(0), requires_grad=False)
    engine.module.frozen.ds_numel = 100
    flat = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    engine.optimizer = SimpleNamespace(optimizer=flat)
    with Recorder("m", engine.optimizer, 8) as recorder:
        for _ in range(12):
            engine.module(torch.ones(1)).backward()
            flat.step()
            recorder.step()
    engine.optimizer = None
    saved = Measurements.load(SAVED)
    assert (saved.parameters, saved.trainable_parameters, saved.gradient_bytes) == (102, 2, 8)
    assert (saved.sharding.stage, saved.sharding.traffic_bytes) == (name, traffic)
