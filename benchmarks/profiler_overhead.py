"""The profiler's step times beside a bare DDP training loop's, in the same run.

A machine's speed drifts, so the two take turns: the bare loop runs each batch just after the
profiler has, while the profiler's workers idle.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing
import torchvision

from elastic.profiler import Observer, Settings, profile

WARM_UP_STEPS = 2


def bare_loop(rank, workers, model_name, cuda, rendezvous, requests, answers):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = (
        "lo0" if sys.platform == "darwin" else "lo"
    )
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if cuda else torch.device("cpu")
    if cuda:
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    backend = "nccl" if cuda else "gloo"
    where = {"rank": rank, "world_size": workers, "device_id": device if cuda else None}
    dist.init_process_group(backend, init_method=f"file://{rendezvous}", **where)
    model = torchvision.models.get_model(model_name, num_classes=101).to(device)
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def train(images, labels, steps):
        began_s = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        if cuda:
            torch.cuda.synchronize()
        return (time.perf_counter() - began_s) / steps

    while True:
        batch, side, steps = requests[rank].get()
        images = torch.randn(batch, 3, side, side, device=device)
        labels = torch.randint(101, [batch], device=device)
        train(images, labels, WARM_UP_STEPS)
        step_s = train(images, labels, steps)
        if rank == 0:
            answers.put(step_s)


class TakeTurns(Observer):
    def __init__(self, side, requests, answers):
        self.side, self.requests, self.answers, self.ratios = side, requests, answers, []
        self.bare = None

    def measured(self, point):
        for queue in self.requests:
            queue.put((point.local_batch, self.side, len(point.step_times)))
        while self.answers.empty():
            self.bare.join(0.5)  # which raises the bare loop's error, if it has had one
        self.ratios.append(point.step_time / self.answers.get())


def compare(model, cuda, workers, pairs):
    side, first_batch = (224, 128) if cuda else (32, 4)
    context = torch.multiprocessing.get_context("spawn")
    turns = TakeTurns(side, [context.Queue() for _ in range(workers)], context.Queue())
    with tempfile.TemporaryDirectory() as folder:
        arguments = workers, model, cuda, f"{folder}/store", turns.requests, turns.answers
        turns.bare = torch.multiprocessing.spawn(
            bare_loop, arguments, workers, join=False, daemon=True
        )
        settings = Settings(
            model=model,
            dataset="food101",
            image_size=side,
            restart_cost=False,
            gpus=[workers],
            batch_sizes=range(first_batch, first_batch + pairs),
            budget_s=(20 if cuda else 1.5) * pairs + 30,
        )
        try:
            setup = profile(settings, folder, turns).measurements.setup
        finally:
            for process in turns.bare.processes:
                process.kill()
    if len(turns.ratios) < pairs:
        sys.exit(f"Only {len(turns.ratios)} of {pairs} points could be measured on {workers}.")
    low, middle, high = statistics.quantiles(turns.ratios, n=4, method="inclusive")
    print(
        f"{model}, {workers} x {setup.hardware.device} ({setup.hardware.device_name}), torch "
        f"{setup.versions['torch']}: profiler / bare loop = {middle:.3f} "
        f"(median of {pairs} pairs; quartiles {low:.3f} to {high:.3f})"
    )
    return middle


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--pairs", type=int, default=40)
    parser.add_argument("--at-most", type=float, metavar="RATIO", help="fail above this")
    options = parser.parse_args()
    # Left alone, glibc returns freed tensors to the kernel in some processes and not in others,
    # and the page faults that follow are worth several percent of a CPU step.
    os.environ["MALLOC_TRIM_THRESHOLD_"] = os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**30)
    cuda = torch.cuda.is_available()
    counts = sorted({1, torch.cuda.device_count() if cuda else 2})
    worst = max(compare(options.model, cuda, workers, options.pairs) for workers in counts)
    if options.at_most and worst > options.at_most:
        sys.exit(f"The ratio of {worst:.3f} is over {options.at_most:g}.")


if __name__ == "__main__":
    main()
