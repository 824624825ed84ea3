"""Training scripts that know nothing of elastic. A forward pass sleeps, so its time is known."""

MODEL = """
import argparse, os, time, torch
from torch import distributed as dist, nn
from torch.utils.data import DataLoader, Dataset

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 1))

    def forward(self, x):
        time.sleep(0.04 + 0.0025 * len(x))
        return {"loss": self.layers(x).float().square().mean()}

class Samples(Dataset):
    def __init__(self, read_s=0.0, count=100_000):
        self.read_s, self.count = read_s, count

    def __len__(self):
        return self.count

    def __getitem__(self, at):
        if self.read_s:
            time.sleep(self.read_s)
        return {"x": torch.randn(16)}

parser = argparse.ArgumentParser()
for name, value in dict(batch=8, passes=1, workers=0, count=100_000, read=0.0, wrap="ddp").items():
    parser.add_argument(f"--{name}", type=type(value), default=value)
args = parser.parse_args()
samples = Samples(args.read, args.count)
loader = DataLoader(samples, args.batch, num_workers=args.workers)
"""

PLAIN = (
    MODEL
    + """
from contextlib import nullcontext
model = Net()
if args.wrap != "alone":
    dist.init_process_group("gloo")
if args.wrap == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
elif args.wrap == "fsdp":
    from torch.distributed.fsdp import fully_shard
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters())
for at, batch in enumerate(loader, 1):
    with model.no_sync() if at % args.passes else nullcontext():
        model(**batch)["loss"].backward()
    if args.wrap == "logging":
        dist.all_reduce(torch.ones(1))
    if not at % args.passes:
        optimizer.step()
        optimizer.zero_grad()
torch.save(model.state_dict(), "final.pt")
"""
)

ACCELERATE = (
    MODEL
    + """
from accelerate import Accelerator
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=args.passes, mixed_precision="bf16")
model = Net()
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()
accelerator.save_state("saved")
"""
)

TRAINER = (
    MODEL
    + """
from transformers import Trainer, TrainingArguments
settings = TrainingArguments(
    "out", use_cpu=True, per_device_train_batch_size=args.batch, report_to=[],
    save_steps=args.count,
    gradient_accumulation_steps=args.passes, ddp_find_unused_parameters=False,
)
Trainer(Net(), settings, train_dataset=Samples(args.read)).train()
"""
)

LIGHTNING = (
    MODEL
    + """
import lightning

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

lightning.Trainer(
    accelerator="cpu", devices=int(os.environ["WORLD_SIZE"]), strategy="ddp", max_epochs=1,
    accumulate_grad_batches=args.passes, logger=False,
).fit(Module(), loader)
"""
)
