"""Measure and fit the bundled profiles of `elastic generate --mix torchvision`."""

import argparse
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefix", default="cpu", help="names the hardware, as in h100")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--network", nargs="+", default=["ethernet-25g"])
    options = parser.parse_args()
    grid = {"gpus": [1, 2], "batch_sizes": [8, 32, 64], "budget_s": 50}
    for model, dataset in WORKLOADS:
        settings = Settings(
            model=model,
            dataset=dataset,
            name=f"{options.prefix}-{model}-{dataset}",
            device=options.device,
            **(grid if options.device == "cpu" else {"budget_s": 90}),
        )
        with tempfile.TemporaryDirectory() as folder:
            measurements = profile(settings, folder, ProgressDisplay()).measurements
        fitted = fit(measurements, source="elastic profile", networks=options.network)
        ProfileStore(BUNDLED).save(fitted)
        print(f"{fitted.name}: {fitted.validation}")


if __name__ == "__main__":
    main()
