"""What a script's loop really did, on a clock that moves only when the loop says so."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from elastic.profiler import machine
from elastic.profiler.grid import RankLayout
from elastic.profiler.launch.messages import TimePoint
from elastic.profiler.timing import trained_model
from elastic.profiler.timing.counting import size_of
from elastic.profiler.worker import script_batches
from elastic.profiler.worker.script_timer import ScriptError, ScriptTimer

ALONE = SimpleNamespace(barrier=lambda: None, max=lambda values: values, gather=lambda one: [one])
PADDED = torch.tensor([[5, 6, 7, 8, 9, 3], [5, 6, 0, 0, 0, 0], [5, 6, 7, 8, 9, 0]])
PACKED = torch.arange(1, 10)[None]


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        ((torch.ones(4, 3, 8, 8), torch.ones(4).long()), (4, 0, 0)),
        ({"labels": torch.ones(3), "input_ids": PADDED, "attention_mask": PADDED > 0}, (3, 18, 13)),
        ({"tokens": PADDED, "src_key_padding_mask": PADDED == 0}, (3, 18, 13)),
        ((PADDED, PADDED), (3, 18, 13)),
        (PADDED.flip(1), (3, 18, 13)),
        (torch.cat([PADDED.flip(1), PADDED], 1), (3, 36, 26)),
        (
            {
                "chosen_input_ids": PADDED,
                "rejected_input_ids": PADDED[:, :3],
                "rejected_attention_mask": PADDED[:, :3] > 0,
            },
            (3, 27, 21),
        ),
        ({"net_input": {"src_tokens": PADDED + 50}}, (3, 18, 13)),
        (torch.zeros(3, 6, dtype=torch.long), (3, 18, 18)),
        (
            {"input_ids": PACKED, "position_ids": torch.tensor([[0, 1, 2, 0, 0, 1, 2, 3, 4]])},
            (3, 9, 9),
        ),
        ({"input_ids": PACKED, "cu_seq_lens_q": torch.tensor([0, 4, 9])}, (2, 9, 9)),
        (torch.nested.nested_tensor([PACKED[0], PACKED[0, :2]], layout=torch.jagged), (2, 11, 11)),
    ],
)
def test_a_batch_shows_its_samples_its_positions_and_its_real_tokens(batch, expected):
    assert size_of(batch).read() == expected


def test_padding_is_found_where_time_is_the_first_dimension():
    assert size_of(PADDED.T, samples=3).read() == (3, 18, 13)


class FinishedError(Exception):
    pass


class Script:
    """A model whose pass takes 0.1 s, or 0.12 s if it must add to a gradient."""

    def __init__(self, clock):
        self.clock, self.model = clock, nn.Sequential(nn.Linear(1, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0)
        self.model[0].weight.register_hook(self._spend)

    def _spend(self, gradient):
        self.clock.now_s += 0.1 if self.model[0].weight.grad is None else 0.12

    def run_pass(self, batch):
        self.model(batch).sum().backward()

    def update(self, time_s=0.0):
        self.clock.now_s += time_s
        self.optimizer.step()
        self.model.zero_grad()


@pytest.fixture
def timed(monkeypatch):
    """Time a function of a `Script` in this process, as a worker would time a whole script."""
    clock = SimpleNamespace(now_s=0.0)
    monkeypatch.setattr(machine, "time", SimpleNamespace(perf_counter=lambda: clock.now_s))
    monkeypatch.setattr(torch.autograd, "backward", torch.autograd.backward)
    monkeypatch.setattr(script_batches, "_watching", [])

    def run(loop, asked=8):
        script = Script(clock)
        # Other tests' models are alive too.
        own = SimpleNamespace(get_objects=lambda: [script.model, script.optimizer])
        monkeypatch.setattr(trained_model, "gc", own)
        launch = SimpleNamespace(
            layout=RankLayout(1),
            request=TimePoint(asked or 1, allowance_s=10),
            script=SimpleNamespace(takes_batch=bool(asked)),
            spec=SimpleNamespace(
                hardware=SimpleNamespace(device="cpu"),
                workload=SimpleNamespace(memory_limit_bytes=None),
            ),
        )
        timer = ScriptTimer(launch, ALONE, lambda activity: None)

        def on_step(optimizer, *_):
            if timer.on_optimizer_step(optimizer):
                raise FinishedError

        try:
            with register_optimizer_step_post_hook(on_step), pytest.raises(FinishedError):
                loop(script)
            return timer.result("ended", "")
        finally:
            timer.loaders.detach()

    return run


def from_a_loader(sizes=(8,), samples=4000):
    starts = itertools.accumulate(itertools.cycle(sizes), initial=0)
    ends = itertools.takewhile(lambda pair: pair[1] <= samples, itertools.pairwise(starts))
    return DataLoader(torch.ones(samples, 1), batch_sampler=[list(range(*one)) for one in ends])


def made_in_the_loop(sizes=(8,)):
    return (torch.ones(size, 1) for size in itertools.cycle(sizes))


def one_ahead(sizes=(8,)):
    """As Accelerate and Lightning fetch, over epochs of five batches."""
    loader = from_a_loader(sizes, 5 * sum(sizes))
    while True:
        for batch, _ in itertools.pairwise(itertools.chain(loader, [None])):
            yield batch


each_source = pytest.mark.parametrize("source", [from_a_loader, made_in_the_loop, one_ahead])


@each_source
@pytest.mark.parametrize("repeats", [1, 3, 20])
def test_steps_on_one_batch_count_it_once(timed, source, repeats):
    def loop(script):
        for batch in source():
            for _ in range(repeats):
                script.run_pass(batch)
                script.update()

    point = timed(loop).point
    assert point.samples_per_s == pytest.approx(8 / (0.1 * repeats), rel=0.02)
    assert point.step_time == pytest.approx(0.1 * repeats, rel=0.02)


@pytest.mark.parametrize(
    "source",
    [
        lambda: itertools.repeat(torch.ones(8, 1)),
        lambda: itertools.repeat(next(iter(from_a_loader()))),
        lambda: itertools.cycle(from_a_loader(samples=80)),
        lambda: list(from_a_loader()),
    ],
    ids=["one tensor", "a loader's first batch", "cycled", "loaded beforehand"],
)
def test_batches_that_are_kept_in_memory_count_each_time(timed, source):
    def loop(script):
        for batch in source():
            script.run_pass(batch)
            script.update()

    assert timed(loop, asked=None).point.samples_per_s == pytest.approx(80, rel=0.02)


@each_source
@pytest.mark.parametrize("asked", [None, 4096])
def test_uneven_batches_give_the_samples_that_passed(timed, source, asked):
    def loop(script):
        for batch in source([4, 4, 4, 60, 52, 68]):
            script.run_pass(batch)
            script.update()

    point = timed(loop, asked).point
    assert point.samples_per_s == pytest.approx(320, rel=0.04)
    assert (point.mean_batch or point.local_batch) == pytest.approx(32, rel=0.04)


@each_source
def test_a_skipped_step_still_had_its_batch(timed, source):
    def loop(script):
        for at, batch in enumerate(source()):
            script.model.zero_grad()
            script.run_pass(batch)
            if at % 4 != 3:
                script.update()

    point = timed(loop).point
    assert (point.passes, point.step_time, point.samples_per_s) == pytest.approx((1, 0.1, 80))


def test_a_subclass_that_calls_its_parents_step_takes_one_step(timed):
    class Clipped(torch.optim.SGD):
        def step(self):
            super().step()

    def loop(script):
        script.optimizer = Clipped(script.model.parameters(), lr=0)
        for batch in itertools.repeat(torch.ones(8, 1)):
            script.run_pass(batch)
            script.update()

    assert timed(loop).point.samples_per_s == pytest.approx(80)


@each_source
@pytest.mark.parametrize("passes", [1, 2, 8])
def test_the_optimizer_is_told_from_a_pass_that_accumulates(timed, source, passes):
    def loop(script):
        for at, batch in enumerate(source(), 1):
            script.run_pass(batch)
            if at % passes == 0:
                script.update(0.3)

    point = timed(loop).point
    assert (point.step_time, point.step_time - point.optimizer_time) == pytest.approx((0.4, 0.12))
    assert point.samples_per_s == pytest.approx(8 * passes / (0.28 + 0.12 * passes))


@pytest.mark.parametrize("how", ["no_grad", "eval", "unmarked"])
def test_validation_takes_time_and_adds_no_samples(timed, how):
    def loop(script):
        validation = from_a_loader([50], samples=150)
        for at, batch in enumerate(from_a_loader()):
            script.run_pass(batch)
            script.update()
            if at % 5 == 4:
                script.model.train(how != "eval")
                with torch.set_grad_enabled(how != "no_grad"):
                    script.clock.now_s += 0.1 * sum(1 for _ in validation)
                script.model.train()

    result = timed(loop)
    assert result.point.samples_per_s == pytest.approx(5 * 8 / 0.8, rel=0.02)
    assert result.facts.epoch_samples == 4000


def test_packed_samples_keep_their_own_length(timed):
    def in_one_row(rows):
        return {"input_ids": torch.cat(rows)[None]}

    def loop(script):
        for _ in DataLoader(list(torch.arange(32).repeat(999, 1)), 8, collate_fn=in_one_row):
            script.run_pass(torch.ones(1))
            script.update()

    result = timed(loop)
    assert (result.facts.tokens_per_sample, result.facts.workload["seq_len"]) == (32, 32)
    assert (result.point.tokens_per_s, result.facts.epoch_samples) == (pytest.approx(2560), 999)


def test_frozen_weights_count_as_parameters_and_have_no_gradients(timed):
    def loop(script):
        script.model.append(nn.Linear(1, 50).requires_grad_(False))
        for batch in from_a_loader():
            script.run_pass(batch)
            script.update()

    facts = timed(loop).facts
    assert (facts.parameters, facts.trainable_parameters, facts.gradient_bytes) == (102, 2, 8)


def test_a_loader_that_ignores_the_batch_is_refused(timed):
    def loop(script):
        for batch in from_a_loader([16]):
            script.run_pass(batch)
            script.update()

    with pytest.raises(ScriptError, match="a batch of 8, and its loader gave 16"):
        timed(loop)


def sorted_by_length(lengths, cycle):
    """A loop whose steps take 10 ms a token, and whose samples are sorted within each cycle."""

    def loop(script):
        order = [n for at in range(0, 2000, cycle) for n in lengths(at, min(cycle, 2000 - at))]
        batches = [{"input_ids": torch.arange(1, 1 + n).repeat(8, 1)} for n in order]
        for batch in DataLoader(batches, batch_size=None):
            script.run_pass(torch.ones(8, 1))
            script.update(0.01 * batch["input_ids"].shape[1])

    return loop


@pytest.mark.parametrize("cycle", [20, 50])
@pytest.mark.parametrize("direction", [1, -1])
def test_batches_that_are_grouped_by_length_are_timed_over_a_whole_cycle(timed, cycle, direction):
    def lengths(seed, count):
        spread = np.linspace(20, 180, count) + np.random.default_rng(seed).uniform(-1, 1, count)
        return spread.round().astype(int).tolist()[::direction]

    found = timed(sorted_by_length(lengths, cycle))
    assert found.point.step_time == pytest.approx(0.1 + 0.01 * 100, rel=0.02)
    assert found.facts.tokens_per_sample == pytest.approx(100, rel=0.02)
    assert (found.point.steady, found.point.warnings) == (True, ())


def test_an_epoch_that_is_sorted_whole_is_not_called_steady(timed):
    point = timed(sorted_by_length(lambda _, count: range(3000, 3000 - count, -1), 2000)).point
    assert not point.steady
    assert "sorted by length" in " ".join(point.warnings)
