"""The step time of an unchanged script, over that of a recipe for the same model, by turns."""

import argparse
import statistics
import tempfile
from pathlib import Path

from elastic.profiler import Settings, profile

MODEL = """
import os, sys, torch, torchvision
from elastic.profiler import Recipe

def batches(size):
    images = torch.utils.data.TensorDataset(torch.randn(4096, 3, 32, 32), torch.randint(10, [4096]))
    return torch.utils.data.DataLoader(images, size, drop_last=True)

def loss(model, batch):
    device = next(model.parameters()).device
    return torch.nn.functional.cross_entropy(model(batch[0].to(device)), batch[1].to(device))

def build():
    return Recipe(model=torchvision.models.shufflenet_v2_x0_5, batches=batches, loss=loss)

if __name__ == "__main__":
    rank = os.environ["LOCAL_RANK"]
    device = torch.device(f"cuda:{rank}" if torch.cuda.is_available() else "cpu")
    torch.backends.cudnn.benchmark = True
    torch.distributed.init_process_group()
    model = torch.nn.parallel.DistributedDataParallel(build().model().to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    data = batches(int(sys.argv[1]))
    while True:
        for batch in data:
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    print("| Workers | Device | Script over recipe | Least to most |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "train.py")).write_text(MODEL)
        kinds = {"script": [str(file), "{batch}"]}, {"model": f"{file}:build"}
        for gpus in options.gpus:
            same = {"gpus": [gpus], "batch_sizes": [32], "overwrite": True, "restart_cost": False}
            ratios = []
            for _ in range(options.turns):
                runs = (profile(Settings(**kind, **same), folder) for kind in kinds)
                script, recipe = (run.measurements.points[0] for run in runs)
                ratios.append(script.step_time / recipe.step_time)
            spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
            print(f"| {gpus} | {script.device} | {statistics.median(ratios):.3f} | {spread} |")


if __name__ == "__main__":
    main()
