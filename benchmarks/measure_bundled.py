"""Measure and fit the bundled profiles of `elastic generate --mix torchvision`."""

import argparse
import re
import tempfile

from bundle_profiles import BUNDLED

from elastic.fit import fit
from elastic.profiler import Settings, profile
from elastic.profiles import ProfileStore
from elastic.report.measurements import ProgressDisplay

WORKLOADS = (
    ("resnet50", "cifar100"),
    ("vgg11_bn", "cifar100"),
    ("alexnet", "cifar100"),
    ("alexnet", "food101"),
)
NETWORKS = {"cpu": ["ethernet-25g"], "h100": ["nvlink-h100", "cluster-h100"]}


def prefix_for(hardware):
    """`NVIDIA H100 80GB HBM3` gives `h100`, and `NVIDIA GeForce RTX 4090` gives `4090`."""
    if hardware.device == "cpu":
        return "cpu"
    words = re.findall(r"[a-z0-9]+", hardware.device_name.lower())
    return next((word for word in words if not word.isalpha()), words[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefix", help="names the hardware, as in h100; by default, its own name")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--network", nargs="+", help="for the counts that are not measured")
    parser.add_argument("--out", default=BUNDLED, help="the folder for the profiles")
    options = parser.parse_args()
    grid = {"gpus": [1, 2], "batch_sizes": [8, 32, 64], "budget_s": 50}
    for model, dataset in WORKLOADS:
        own = grid if options.device == "cpu" else {"budget_s": 120}
        settings = Settings(model=model, dataset=dataset, device=options.device, **own)
        with tempfile.TemporaryDirectory() as folder:
            measurements = profile(settings, folder, ProgressDisplay()).measurements
        prefix = options.prefix or prefix_for(measurements.setup.hardware)
        fitted = fit(
            measurements,
            name=f"{prefix}-{model}-{dataset}",
            source="elastic profile",
            networks=options.network or NETWORKS.get(prefix, ()),
        )
        print(f"Saved {ProfileStore(options.out).save(fitted)}", *fitted.doubts, sep="\n")


if __name__ == "__main__":
    main()
