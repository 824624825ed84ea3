"""Small trainings drawn from a seed, and real ranks that run them in stretches."""

import multiprocessing
import os
import random
import sys
import traceback
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from elastic.common.torchrun import LOOPBACK, serve_store
from elastic.live import Training
from elastic.live.mailbox import MAILBOX_VARIABLE, LaunchSpec, Mailbox
from elastic.live.training import session

CONTEXT = multiprocessing.get_context("forkserver")
SAMPLES, LENGTH, WORDS, EPOCHS = 22, 6, 9, 3
CRASHED = 9

OPTIMIZERS = {
    "momentum": lambda weights: torch.optim.SGD(weights, 0.2, momentum=0.9, weight_decay=0.01),
    "adamw": lambda weights: torch.optim.AdamW(weights, 0.05, eps=1e-4),
    "rmsprop": lambda weights: torch.optim.RMSprop(weights, 0.02, eps=1e-4),
}
SCHEDULES = {
    "cosine": lambda one: torch.optim.lr_scheduler.CosineAnnealingLR(one, 20),
    "steps": lambda one: torch.optim.lr_scheduler.StepLR(one, 2, 0.7),
    "warm-up": lambda one: torch.optim.lr_scheduler.LambdaLR(one, lambda at: min(1, (at + 1) / 5)),
}
LOSSES = ("tokens", "class weights", "masked sum", "selection", "samples", "own count")


@dataclass(frozen=True)
class Recipe:
    loss: str = "tokens"
    optimizer: str = "adamw"
    schedule: str = "cosine"
    steps_each_epoch: bool = False
    """Whether the schedule does, and not each step."""
    batch: int = 6
    is_random: bool = False
    """With dropout, batch statistics, and noise from each generator."""
    unfreezes: bool = False
    is_sharded: bool = False
    workers: int = 0

    @classmethod
    def drawn(cls, draw, **fixed):
        choices = {
            "loss": draw.choice(LOSSES),
            "optimizer": draw.choice(list(OPTIMIZERS)),
            "schedule": draw.choice(list(SCHEDULES)),
            "steps_each_epoch": draw.random() < 0.5,
            "batch": draw.choice([5, 6, 7]),
            "unfreezes": draw.random() < 0.4,
            "is_sharded": draw.random() < 0.3,
        }
        return cls(**choices | fixed)


@dataclass(frozen=True)
class Stretch:
    """One run of a job. It is paused, or else crashes, once it has made so many passes."""

    ranks: int = 1
    local_batch: int = 100
    passes: int | None = None
    crashes: bool = False
    ranks_a_node: int = 100


class Sentences(torch.utils.data.Dataset):
    def __init__(self, recipe):
        generator = torch.Generator().manual_seed(1)
        self.words = torch.randint(WORDS, (SAMPLES, LENGTH), generator=generator)
        lengths = torch.randint(1, LENGTH + 1, (SAMPLES, 1), generator=generator)
        self.labels = self.words.roll(1, 1).masked_fill(torch.arange(LENGTH) >= lengths, -100)
        self.is_random = recipe.is_random

    def __len__(self):
        return SAMPLES

    def __getitem__(self, at):
        shift = random.randrange(2) + np.random.randint(2) if self.is_random else 0
        return {"words": self.words[at].roll(shift), "labels": self.labels[at]}


class Tagger(nn.Module):
    def __init__(self, recipe, on_pass):
        super().__init__()
        self.recipe, self.on_pass = recipe, on_pass
        noise = [nn.Dropout(0.3), nn.BatchNorm1d(LENGTH)] if recipe.is_random else []
        self.layers = nn.Sequential(nn.Embedding(WORDS, 4), *noise, nn.Tanh(), nn.Linear(4, WORDS))
        self.double()

    def forward(self, words, labels):
        self.on_pass()
        logits, flat, is_real = self.layers(words).flatten(0, 1), labels.flatten(), labels != -100
        each = functional.cross_entropy(logits, flat, reduction="none")
        match self.recipe.loss:
            case "tokens":
                loss = functional.cross_entropy(logits, flat)
            case "class weights":
                weights = torch.arange(1.0, WORDS + 1, dtype=torch.float64)
                loss = functional.cross_entropy(logits, flat, weights)
            case "masked sum":
                loss = each.sum() / is_real.sum()
            case "selection":
                loss = each[is_real.flatten()].mean()
            case "samples":
                loss = each.mean()
            case "own count":
                loss = each @ (is_real.flatten() / is_real.sum().double())
        return {"loss": loss}


def count_of(recipe, batch):
    return (batch["labels"] != -100).sum() if recipe.loss == "own count" else None


def weights_of(*models):
    weights = [one.detach() for model in models for one in model.parameters()]
    return torch.cat([getattr(one, "full_tensor", one.clone)().flatten() for one in weights])


def plain(recipe, on_pass, save_every_s):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    net, average = Tagger(recipe, on_pass), Tagger(recipe, None)
    if recipe.is_sharded:
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        model, average = fully_shard(net, mesh=mesh), fully_shard(average, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(net, find_unused_parameters=recipe.unfreezes)
    optimizer = OPTIMIZERS[recipe.optimizer](net.parameters())
    schedule, data = SCHEDULES[recipe.schedule](optimizer), Sentences(recipe)
    training = Training(
        model, optimizer, schedule, average, batch=recipe.batch, save_every_s=save_every_s
    )
    for epoch in training.epochs(EPOCHS):
        net.layers[0].requires_grad_(epoch > 0 or not recipe.unfreezes)
        for step in training.steps(data, num_workers=recipe.workers):
            for batch in step:
                training.backward(model(**batch)["loss"], count_of(recipe, batch))
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                for own, weight in zip(average.parameters(), net.parameters(), strict=True):
                    own.lerp_(weight, 0.1)
            if not recipe.steps_each_epoch:
                schedule.step()
        if recipe.steps_each_epoch:
            schedule.step()
    return weights_of(net, average)


def by_hand(recipe):
    """What `plain` should learn, from PyTorch alone, with each step's whole batch at once."""
    torch.manual_seed(0)
    net, data = Tagger(recipe, lambda: None), Sentences(recipe)
    optimizer = OPTIMIZERS[recipe.optimizer](net.parameters())
    schedule = SCHEDULES[recipe.schedule](optimizer)
    for epoch in range(EPOCHS):
        net.layers[0].requires_grad_(epoch > 0 or not recipe.unfreezes)
        order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(epoch))
        for rows in order.split(recipe.batch):
            net(data.words[rows], data.labels[rows])["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            if not recipe.steps_each_epoch:
                schedule.step()
        if recipe.steps_each_epoch:
            schedule.step()
    return weights_of(net)


def lightning(recipe, on_pass, save_every_s, **options):
    from lightning import LightningModule

    from elastic.live.lightning import ElasticLightningTrainer

    class Module(LightningModule):
        def __init__(self, folder):
            super().__init__()
            self.save_hyperparameters()
            self.net = Tagger(recipe, on_pass)

        def training_step(self, batch):
            loss = self.net(**batch)["loss"]
            if (tokens := count_of(recipe, batch)) is not None:
                self.trainer.set_loss_count(tokens)
            self.log("loss", loss, on_epoch=True, batch_size=len(batch["words"]))
            return loss

        def configure_optimizers(self):
            optimizer = OPTIMIZERS[recipe.optimizer](self.parameters())
            interval = "epoch" if recipe.steps_each_epoch else "step"
            schedule = {"scheduler": SCHEDULES[recipe.schedule](optimizer), "interval": interval}
            return [optimizer], [schedule]

    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = ElasticLightningTrainer(
        batch=recipe.batch,
        save_every_s=save_every_s,
        accelerator="cpu",
        max_epochs=EPOCHS,
        **quiet,
        **options,
    )
    trainer.fit(module := Module(Path("data")), trainer.loader(Sentences(recipe)))
    return weights_of(module)


def trainer(recipe, on_pass, save_every_s, **options):
    from transformers import TrainingArguments

    from elastic.live.huggingface import ElasticTrainer

    class OwnTrainer(ElasticTrainer):
        def compute_loss(self, model, inputs, *given, **named):
            if (tokens := count_of(recipe, inputs)) is not None:
                self.set_loss_count(tokens)
            return super().compute_loss(model, inputs, *given, **named)

    arguments = TrainingArguments(
        "out",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        per_device_train_batch_size=recipe.batch,
        num_train_epochs=EPOCHS,
        learning_rate=0.05,
        adam_epsilon=1e-4,
        warmup_steps=3,
        save_strategy="no",
        save_only_model=True,
        ddp_find_unused_parameters=False,
        **options,
    )
    net, data = Tagger(recipe, on_pass), Sentences(recipe)
    OwnTrainer(net, arguments, train_dataset=data, save_every_s=save_every_s).train()
    return weights_of(net)


def run_job(folder, train, recipe, stretches):
    """Run the stretches in turn, as one job. Gives what `train` gave in the last one."""
    for number, stretch in enumerate(stretches):
        (mailbox := Mailbox(folder / "runs" / str(number))).folder.mkdir(parents=True)
        facts = {"gpus": stretch.ranks, "max_local_batch": stretch.local_batch}
        mailbox.put(LaunchSpec([], "", {}, "", str(folder / "checkpoints"), **facts))
        store = serve_store(LOOPBACK)
        ranks = [
            CONTEXT.Process(
                target=_be_rank, args=(rank, store.port, mailbox.folder, train, recipe, stretch)
            )
            for rank in range(stretch.ranks)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(60)
            rank.kill()
        log = (mailbox.folder / "log").read_text()
        is_stopped = stretch.passes is not None
        status = CRASHED if stretch.crashes else 0
        assert [rank.exitcode for rank in ranks] == [status] * len(ranks), log
        assert (mailbox.folder / "result").exists() != is_stopped, log
    return torch.load(mailbox.folder / "result", weights_only=False)


def _be_rank(rank, port, mailbox, train, recipe, stretch):
    os.chdir(mailbox.parents[1])
    log = os.open(mailbox / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    os.environ |= _as_torchrun_sets_it(rank, stretch, port) | {MAILBOX_VARIABLE: str(mailbox)}
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # for its loader's workers
    session._POLL_S = 0  # these steps are too short to be worth asking after each
    torch.manual_seed(0)
    random.seed(rank)
    np.random.seed(rank)
    passes = count(1)

    def on_pass():
        if next(passes) == stretch.passes:
            if stretch.crashes:
                os._exit(CRASHED)
            Mailbox(mailbox).request_save()

    status = 0
    try:
        result = train(recipe, on_pass, 1e-6 if stretch.crashes else 600)
        if not rank:
            torch.save(result, mailbox / "result")
    except SystemExit:
        pass
    except BaseException:
        traceback.print_exc()
        status = CRASHED if stretch.crashes and next(passes) >= stretch.passes else 1
    sys.stdout.flush()
    os._exit(status)


def _as_torchrun_sets_it(rank, stretch, port):
    ranks, most = stretch.ranks, stretch.ranks_a_node
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank % most),
        "GROUP_RANK": str(rank // most),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(min(most, ranks - rank // most * most)),
        "GROUP_WORLD_SIZE": str(-(-ranks // most)),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": "test",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
