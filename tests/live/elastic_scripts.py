"""Elastic scripts that note each sample. They dawdle until the file `go` exists."""

COMMON = """
import os, sys, time, torch
from torch import distributed as dist, nn

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 1303

    def __getitem__(self, at):
        return {"x": torch.randn(6, generator=torch.Generator().manual_seed(at)), "at": at}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, x, at):
        if not os.path.exists("go"):
            time.sleep(0.03 * len(x))
        with open(os.environ.get("ELASTIC_JOB", "alone") + ".seen", "a") as seen:
            seen.write("".join(f"{one}\\n" for one in at.tolist()))
        return {"loss": (self.layers(x) - x[:, :2].sin()).square().mean()}

def keep(net):
    weights = [w.full_tensor() if hasattr(w, "full_tensor") else w for w in net.parameters()]
    if os.environ.get("RANK", "0") == "0":
        flat = torch.cat([w.detach().flatten() for w in weights])
        torch.save(flat, os.environ.get("ELASTIC_JOB", "alone") + ".pt")

torch.manual_seed(0)
net = Net()
"""

PLAIN = (
    COMMON
    + """
from elastic.live import Training
model = net
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    if "fsdp" in sys.argv:
        from torch.distributed.fsdp import fully_shard
        fully_shard(net, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
every_s, samples = float(os.environ.get("EVERY", 600)), Samples()
training = Training(model, optimizer, schedule, batch=13, save_every_s=every_s)
for epoch in training.epochs(2):
    for step in training.steps(samples):
        for batch in step:
            if os.environ.get("WORLD_SIZE") == os.environ.get("BAD_SIZE", ""):
                raise torch.OutOfMemoryError("CUDA out of memory")
            training.backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
keep(net)
"""
)

LIGHTNING = (
    COMMON
    + """
import lightning
from elastic.live.lightning import ElasticLightningTrainer

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.3)]

trainer = ElasticLightningTrainer(
    batch=13, accelerator="cpu", max_epochs=2, logger=False, enable_checkpointing=False
)
trainer.fit(Module(), trainer.loader(Samples()))
keep(net)
"""
)

TRAINER = (
    COMMON
    + """
from transformers import TrainingArguments
from elastic.live.huggingface import ElasticTrainer

settings = TrainingArguments(
    "trainer", use_cpu=True, per_device_train_batch_size=7, num_train_epochs=2, learning_rate=0.01,
    report_to=[], save_strategy="no", ddp_find_unused_parameters=False,
)
ElasticTrainer(net, settings, train_dataset=Samples(), batch=13).train()
keep(net)
"""
)
