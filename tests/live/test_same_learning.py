"""Pausing, resizing or retrying a job does not change what it learns."""

import random
from dataclasses import replace
from functools import partial
from multiprocessing import forkserver

import pytest
import torch
import trainings
from trainings import LOSSES, Recipe, Stretch, by_hand, lightning, plain, run_job, trainer

from elastic.live import Training

pytestmark = pytest.mark.slow
WHOLE = Stretch()


@pytest.fixture(scope="module", autouse=True)
def _ranks_that_start_quickly():
    loaded = "training.loop", "lightning", "huggingface"
    forkserver._forkserver._stop()
    trainings.CONTEXT.set_forkserver_preload(
        ["torch._dynamo", *(f"elastic.live.{name}" for name in loaded)]
    )
    yield
    forkserver._forkserver._stop()
    trainings.CONTEXT.set_forkserver_preload([])


def stops(draw, layout):
    """Two, each within five steps. So they fall in the middle of an epoch, or at its end."""
    return [
        replace(layout(), passes=draw.randint(1, 4), crashes=draw.random() < 0.4) for _ in range(2)
    ]


def same(found, expected):
    return torch.allclose(found, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("seed", range(len(LOSSES)))
@pytest.mark.parametrize("train", [plain, lightning, trainer])
def test_stops_and_resizes_change_nothing(tmp_path, train, seed):
    draw = random.Random(f"{train.__name__} {seed}")
    recipe = Recipe.drawn(draw, loss=LOSSES[seed])

    def layout():
        return Stretch(draw.randint(1, 3), draw.choice([1, 2, 100]))

    unbroken = run_job(tmp_path / "unbroken", train, recipe, [WHOLE])
    assert same(run_job(tmp_path, train, recipe, [*stops(draw, layout), layout()]), unbroken)
    if train is plain:
        expected = by_hand(recipe)
        assert same(unbroken[: len(expected)], expected)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("train", [plain, lightning, trainer])
def test_at_one_layout_it_is_exact_with_dropout_and_augmentation(tmp_path, train, seed):
    draw = random.Random(f"exact {train.__name__} {seed}")
    recipe = Recipe.drawn(draw, is_random=True, workers=2 if seed == 2 else 0)
    layout = Stretch(1 + seed % 2, draw.choice([2, 100]))
    unbroken = run_job(tmp_path / "unbroken", train, recipe, [layout])
    found = run_job(tmp_path, train, recipe, [*stops(draw, lambda: layout), layout])
    assert torch.equal(found, unbroken)


@pytest.mark.parametrize("train", [plain, lightning, trainer])
def test_a_job_that_is_paused_after_every_step_is_exact(tmp_path, train):
    recipe = Recipe(batch=11, is_random=True, steps_each_epoch=True, schedule="steps")
    unbroken = run_job(tmp_path / "unbroken", train, recipe, [WHOLE])
    assert torch.equal(
        run_job(tmp_path, train, recipe, [*[Stretch(passes=1)] * 5, WHOLE]), unbroken
    )


@pytest.mark.parametrize("train", [plain, lightning, trainer])
def test_a_script_that_fails_after_training_does_not_train_again(tmp_path, train):
    first = run_job(tmp_path, train, Recipe(), [WHOLE])
    (tmp_path / "runs").rename(tmp_path / "earlier")
    assert torch.equal(run_job(tmp_path, partial(never_passing, train), Recipe(), [WHOLE]), first)


def never_passing(train, recipe, on_pass, save_every_s):
    return train(recipe, lambda: pytest.fail("it trained again"), save_every_s)


def test_lightning_limits_an_epoch_in_whole_batches(tmp_path):
    limited = partial(lightning, limit_train_batches=2)
    unbroken = run_job(tmp_path / "unbroken", limited, Recipe(), [WHOLE])
    stretches = [Stretch(2, 1, passes=1), Stretch(1, 2, passes=7), Stretch(3)]
    assert same(run_job(tmp_path, limited, Recipe(), stretches), unbroken)
    (saved,) = (tmp_path / "checkpoints").iterdir()
    assert saved.name == "step-000000000006-finished"


@pytest.mark.parametrize("train", [lightning, trainer])
def test_nodes_may_be_of_unequal_size(tmp_path, train):
    unbroken = run_job(tmp_path / "unbroken", train, Recipe(), [WHOLE])
    uneven = Stretch(3, ranks_a_node=2)
    assert same(run_job(tmp_path, train, Recipe(), [replace(uneven, passes=3), uneven]), unbroken)


def logged_means(recipe, on_pass, save_every_s):
    import lightning as pl

    from elastic.live.lightning import ElasticLightningTrainer

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            on_pass()
            self.log("train", batch.mean(), on_step=False, on_epoch=True)
            return self.weight * batch.mean()

        def validation_step(self, batch):
            self.log("val", batch.mean(), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    options = {"accelerator": "cpu", "max_epochs": 1, "logger": False}
    fitter = ElasticLightningTrainer(batch=2, enable_checkpointing=False, **options)
    samples = fitter.loader(torch.tensor([0.0, 1, 2, 3, 14]), shuffle=False)
    fitter.fit(Module(), samples, torch.utils.data.DataLoader(torch.tensor([9.0, 0, 0])))
    return {name: float(value) for name, value in fitter.callback_metrics.items()}


@pytest.mark.parametrize("stretches", [[Stretch(2)], [Stretch(2, passes=1), Stretch(3)]])
def test_what_early_stopping_sees_counts_each_sample_once(tmp_path, stretches):
    found = run_job(tmp_path, logged_means, Recipe(), stretches)
    assert found == pytest.approx({"train": 4, "val": 3})


def folds(train, recipe, on_pass, save_every_s):
    found = []
    for _ in range(3):
        found.append(train(recipe, on_pass, save_every_s))
        if train is plain:
            torch.distributed.destroy_process_group()
    return torch.cat(found)


@pytest.mark.parametrize("train", [plain, lightning, trainer])
def test_each_fold_keeps_its_own_checkpoint(tmp_path, train):
    """A fold has twelve steps, and draws its first weights from where the last left off."""
    recipe = Recipe(is_random=True)
    unbroken = run_job(tmp_path / "unbroken", partial(folds, train), recipe, [WHOLE])
    stretches = [Stretch(passes=17), Stretch(passes=9, crashes=True), WHOLE]
    assert torch.equal(run_job(tmp_path, partial(folds, train), recipe, stretches), unbroken)


class Numbers(torch.utils.data.IterableDataset):
    """It notes each sample that it reads."""

    def __init__(self):
        self.next = 0

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        while self.next < 50:
            self.next += 1
            if not worker or self.next % worker.num_workers == worker.id:
                with open("read", "a") as read:  # noqa: PTH123
                    print(self.next - 1, file=read)
                yield {"x": self.next - 1}
        self.next = 0


class ResumableNumbers(Numbers):
    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def from_the_hub(is_shuffled):
    import datasets

    stream = datasets.Dataset.from_dict({"x": range(50)}).to_iterable_dataset(num_shards=5)
    return stream.shuffle(seed=3, buffer_size=7) if is_shuffled else stream


def streaming(make, recipe, on_pass, save_every_s):
    """Its one weight ends as a sum that depends on each sample, and on the step that had it."""
    torch.distributed.init_process_group("gloo")
    net, stream = torch.nn.Linear(1, 1, bias=False).double(), make()
    torch.nn.init.zeros_(net.weight)
    model, optimizer = (
        torch.nn.parallel.DistributedDataParallel(net),
        torch.optim.SGD(net.parameters(), 1),
    )
    training = Training(model, optimizer, batch=recipe.batch, save_every_s=save_every_s)
    for _ in training.epochs(2):
        for step in training.steps(stream, num_workers=recipe.workers):
            for batch in step:
                on_pass()
                inputs = batch["x"].double().sqrt()[:, None] * (training.step + 1)
                training.backward(-model(inputs).mean())
            optimizer.step()
            optimizer.zero_grad()
    return net.weight.detach()


@pytest.mark.parametrize(
    ("make", "workers"),
    [
        (Numbers, 0),
        (ResumableNumbers, 0),
        (ResumableNumbers, 2),
        (partial(from_the_hub, False), 0),
        (partial(from_the_hub, True), 0),
        (partial(from_the_hub, True), 2),
    ],
)
def test_a_stream_resumes_on_other_gpus_with_nothing_skipped_or_repeated(tmp_path, make, workers):
    train, recipe = partial(streaming, make), Recipe(batch=8, workers=workers)
    stretches = [
        Stretch(2, passes=3),
        Stretch(3, passes=4),
        Stretch(1, 3, 9, crashes=True),
        Stretch(2),
    ]
    unbroken = run_job(tmp_path / "unbroken", train, recipe, [WHOLE])
    assert same(run_job(tmp_path, train, recipe, stretches), unbroken)
    if not workers and make in (Numbers, ResumableNumbers):
        steps = torch.arange(50.0).double().sqrt().split(8) * 2
        assert same(unbroken, sum(at * one.mean() for at, one in enumerate(steps, 1)))


@pytest.mark.parametrize(("make", "reads"), [(Numbers, 3), (ResumableNumbers, 2)])
def test_a_stream_that_can_save_its_place_is_not_read_again(tmp_path, make, reads):
    run_job(tmp_path, partial(streaming, make), Recipe(batch=8), [Stretch(passes=4), WHOLE])
    assert (tmp_path / "read").read_text().split().count("5") == reads


def as_under_nccl(recipe, on_pass, save_every_s):
    """There, objects sent over the default group go through the current GPU, which may be unset."""
    c10d = torch.distributed.distributed_c10d
    device_for = c10d._get_object_coll_device

    def checked(group=None):
        assert group not in (None, torch.distributed.group.WORLD)
        return device_for(group)

    c10d._get_object_coll_device = checked
    return plain(recipe, on_pass, save_every_s)


def test_saving_needs_no_current_device(tmp_path):
    recipe = Recipe(is_sharded=True)
    found = run_job(tmp_path, as_under_nccl, recipe, [Stretch(2, passes=3), Stretch(2)])
    assert same(found[: len(by_hand(recipe))], by_hand(recipe))
