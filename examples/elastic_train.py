"""A training loop that `elastic run` can resize. Its argument is the count of epochs."""

import sys

import torch
from torch import distributed, nn

from elastic.live import Training

has_gpu = torch.cuda.is_available()
distributed.init_process_group("nccl" if has_gpu else "gloo")
device = torch.device(distributed.get_node_local_rank() if has_gpu else "cpu")
if has_gpu:
    torch.cuda.set_device(device)
torch.manual_seed(0)
inputs = torch.randn(4096, 256)
dataset = torch.utils.data.TensorDataset(inputs, inputs[:, :10].argmax(dim=1))
net = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 10)).to(device)
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

training = Training(model, optimizer, batch=256)
for epoch in training.epochs(int(sys.argv[1])):
    for step in training.steps(dataset):
        for x, y in step:
            loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
            training.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
if distributed.get_rank() == 0:
    torch.save(net.state_dict(), f"weights-{sys.argv[1]}.pt")
distributed.destroy_process_group()
