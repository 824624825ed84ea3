"""The helper's own arithmetic, in one process."""

from contextlib import suppress
from itertools import chain

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from elastic.common.errors import InputError
from elastic.live import Training
from elastic.live.mailbox import MAILBOX_VARIABLE, LaunchSpec, Mailbox
from elastic.live.training.sampler import ElasticSampler, Position, StepLayout

small = st.integers(1, 5)


@given(st.integers(1, 90), st.lists(st.tuples(st.integers(1, 30), small, small), min_size=1))
def test_no_sample_is_skipped_or_repeated_however_the_job_changes(size, changes):
    position, seen = Position(), []
    for batch, passes, ranks in chain.from_iterable([changes] * size):
        if position.offset == size:
            break
        layouts = [StepLayout(batch, passes, rank, ranks) for rank in range(ranks)]
        samplers = [ElasticSampler(position, layout, size, size, 7) for layout in layouts]
        for own in samplers:
            for index, rows in zip(range(passes), own, strict=False):
                counted = own.layout.samples_in(index, own.step_size)
                assert counted == len(rows) or (counted, len(rows)) == (0, 1)
                seen += rows[:counted]
        position.offset += samplers[0].step_size
    assert sorted(seen) == list(range(size))


def step_of(tmp_path, monkeypatch, lr_rule):
    """The scheduler has given a batch of 16 to a script that asks for 4. Every gradient is 1."""
    facts = {"batch": 16, "max_local_batch": 5, "has_batch_range": True}
    Mailbox(tmp_path).put(LaunchSpec([], "", {}, "", str(tmp_path / "saved"), 1, **facts))
    monkeypatch.setenv(MAILBOX_VARIABLE, str(tmp_path))
    model = torch.nn.Linear(1, 1, bias=False)
    before, optimizer = model.weight.item(), torch.optim.SGD(model.parameters(), lr=0.5)
    training = Training(model, optimizer, batch=4, lr_rule=lr_rule)
    for _ in training.epochs(1):
        for step in training.steps(torch.ones(16, 1)):
            for inputs in step:
                assert len(inputs) == 4
                training.backward(model(inputs).mean())
            optimizer.step()
    assert optimizer.param_groups[0]["lr"] == 0.5
    return before - model.weight.item()


@pytest.mark.parametrize(("lr_rule", "moved"), [("constant", 0.5), ("sqrt", 1), ("linear", 2)])
def test_the_learning_rate_follows_the_rule(tmp_path, monkeypatch, lr_rule, moved):
    assert step_of(tmp_path, monkeypatch, lr_rule) == pytest.approx(moved, abs=1e-5)


def test_a_job_never_pauses_into_an_empty_epoch(tmp_path, monkeypatch):
    mailbox = Mailbox(tmp_path)
    mailbox.put(LaunchSpec([], "", {}, "", str(tmp_path), 1))
    monkeypatch.setenv(MAILBOX_VARIABLE, str(tmp_path))
    mailbox.request_save()
    model, steps = torch.nn.Linear(1, 1), []
    for _ in range(3):
        with suppress(SystemExit):
            training = Training(model, torch.optim.SGD(model.parameters()), batch=4)
            for epoch in training.epochs(3):
                steps.append((epoch, sum(len([*one]) for one in training.steps(torch.ones(4, 1)))))
    assert steps == [(0, 1), (1, 1), (2, 1)]


def test_a_second_dataset_is_refused():
    model = torch.nn.Linear(1, 1)
    training = Training(model, torch.optim.SGD(model.parameters()), batch=4)
    next(training.epochs(1))
    next(training.steps(torch.ones(8, 1)))
    with pytest.raises(InputError, match="Validate with"):
        next(training.steps(torch.ones(3, 1)))


def test_a_range_of_batches_needs_a_rule(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="lr_rule"):
        step_of(tmp_path, monkeypatch, None)


def gradient(loss_of, local_batch, count_of=lambda labels: None):
    """Of one step on four samples, with 1, 0, 3 and 2 real tokens."""
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(2, 3).double(), torch.randn(4, 3, 2).double()
    labels = torch.tensor([[0, -100, -100], [-100] * 3, [1, 2, 2], [2, 0, -100]])
    optimizer = torch.optim.SGD(model.parameters())
    training = Training(model, optimizer, batch=4, max_local_batch=local_batch)
    for _ in training.epochs(1):
        for step in training.steps(torch.utils.data.TensorDataset(inputs, labels), shuffle=False):
            for x, y in step:
                training.backward(loss_of(model, model(x).flatten(0, 1), y.flatten()), count_of(y))
    (whole,) = torch.autograd.grad(
        loss_of(model, model(inputs).flatten(0, 1), labels.flatten()), model.weight
    )
    return model.weight.grad, whole


LOSSES = {
    "tokens": lambda _, logits, y: cross_entropy(logits, y),
    "smoothed": lambda _, logits, y: cross_entropy(logits, y, label_smoothing=0.1),
    "class weights": lambda _, logits, y: cross_entropy(
        logits, y, torch.tensor([1, 2, 5]).double()
    ),
    "sum": lambda _, logits, y: cross_entropy(logits, y, reduction="sum"),
    "sum over count": lambda _, logits, y: (
        cross_entropy(logits, y, reduction="sum") / (y >= 0).sum()
    ),
    "selection": lambda _, logits, y: logits[y >= 0].square().mean(),
    "with a penalty": lambda model, logits, y: (
        2 * cross_entropy(logits, y) + 0.1 * model.weight.square().sum()
    ),
}


@pytest.mark.parametrize("local_batch", [1, 2])
@pytest.mark.parametrize("loss", LOSSES)
def test_passes_add_up_to_the_gradient_of_the_whole_batch(loss, local_batch):
    assert torch.allclose(*gradient(LOSSES[loss], local_batch))


def test_a_loss_of_the_users_own_gives_its_count():
    def loss_of(_, logits, y):
        return logits[:, 0] @ ((y >= 0) / (y >= 0).sum().clamp(min=1).double())

    assert not torch.allclose(*gradient(loss_of, 2))
    assert torch.allclose(*gradient(loss_of, 2, lambda y: (y >= 0).sum()))


def test_a_sum_of_means_over_different_things_is_not_split():
    with pytest.raises(InputError, match="cannot be split into passes"):
        gradient(lambda _, logits, y: cross_entropy(logits, y) + logits.tanh().square().mean(), 2)


@pytest.mark.slow
def test_trainer_keeps_a_sequential_order_and_refuses_other_samplers():
    from transformers import TrainingArguments

    from elastic.live.huggingface import ElasticTrainer

    arguments = TrainingArguments("out", use_cpu=True, report_to=[])
    samples = [{"input": at} for at in range(8)]
    trainer = ElasticTrainer(torch.nn.Linear(1, 1), arguments, train_dataset=samples)
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(samples)
    assert next(iter(trainer.get_train_dataloader()))["input"].tolist() == list(range(8))
    trainer._get_train_sampler = lambda *_: torch.utils.data.WeightedRandomSampler([1] * 8, 8)
    with pytest.raises(InputError, match="leave out WeightedRandomSampler"):
        trainer.get_train_dataloader()
