"""The helper's own arithmetic, in one process."""

from contextlib import suppress
from itertools import chain

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from elastic.errors import InputError
from elastic.live import Training
from elastic.live.mailbox import MARK, Mailbox, Orders
from elastic.live.training.shares import Position, Shares, Split

small = st.integers(1, 5)


@given(st.integers(1, 90), st.lists(st.tuples(st.integers(1, 30), small, small), min_size=1))
def test_no_sample_is_skipped_or_repeated_however_the_job_changes(size, changes):
    position, seen = Position(), []
    for batch, passes, ranks in chain.from_iterable([changes] * size):
        if position.offset == size:
            break
        splits = [Split(batch, passes, rank, ranks) for rank in range(ranks)]
        shares = [Shares(position, split, size, size, 7) for split in splits]
        for own in shares:
            for turn, rows in zip(range(passes), own, strict=False):
                counted = own.split.samples_in(turn, own.step_size)
                assert counted == len(rows) or (counted, len(rows)) == (0, 1)
                seen += rows[:counted]
        position.offset += shares[0].step_size
    assert sorted(seen) == list(range(size))


def step_of(tmp_path, monkeypatch, lr_rule):
    """The scheduler has given a batch of 16 to a script that asks for 4. Every gradient is 1."""
    facts = {"batch": 16, "max_local_batch": 5, "has_batch_range": True}
    Mailbox(tmp_path).write(
        "orders", Orders([], "", {}, "", str(tmp_path / "saved"), 1, **facts)._asdict()
    )
    monkeypatch.setenv(MARK, str(tmp_path))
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
    (mailbox := Mailbox(tmp_path)).write(
        "orders", Orders([], "", {}, "", str(tmp_path), 1)._asdict()
    )
    monkeypatch.setenv(MARK, str(tmp_path))
    mailbox.ask_to_save()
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
