"""Jobs on a real GPU. One is enough."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

SCRIPT = """
import os, time, torch
from torch import distributed as dist, nn
from elastic.live import Training

torch.manual_seed(0)
inputs = torch.randn(2000, 16)
samples = torch.utils.data.TensorDataset(inputs, inputs[:, :4].argmax(dim=1))
model = net = nn.Sequential(nn.Linear(16, 32), nn.Dropout(0.3), nn.Linear(32, 4)).cuda()
if "RANK" in os.environ:
    dist.init_process_group("nccl")
    model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
training = Training(model, optimizer, batch=10)
for epoch in training.epochs(2):
    for step in training.steps(samples):
        for x, y in step:
            if not os.path.exists("go"):
                time.sleep(0.2)
            training.backward(nn.functional.cross_entropy(model(x.cuda()), y.cuda()))
        optimizer.step()
        optimizer.zero_grad()
weights = nn.utils.parameters_to_vector(net.parameters()).detach().cpu()
torch.save(weights, os.environ.get("ELASTIC_JOB", "alone") + ".pt")
"""


def test_a_paused_job_resumes_on_its_gpu_and_ends_with_the_same_weights(site, write):
    import torch

    write("train.py", SCRIPT)
    site.options = []
    site.write(
        {"name": "t", "command": ["train.py"], "elastic": True, "max_gpus": 1},
        {"name": "plain", "command": ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES > seen"]},
        gpus=1,
    )
    site.start("--gpus", 1, "--policy", "fifo")
    site.wait_until_training("t", 1)
    site.interrupt()
    write("go", "")
    assert site.run("--gpus", 1, "--policy", "fifo")["completed"] == 2
    assert [run.end for run in site.record("t").started_attempts] == ["paused", "finished"]
    assert Path("seen").read_text().startswith("GPU-")

    subprocess.run([sys.executable, "train.py"], check=True)
    assert torch.equal(torch.load("t.pt"), torch.load("alone.pt"))
