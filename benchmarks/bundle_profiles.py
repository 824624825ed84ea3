"""Refit the bundled profiles from the public T4 and A100 tables, keeping coefficients only."""

import argparse
from pathlib import Path

from public_data import a100_table, pollux_table

from elastic.fit import fit
from elastic.profiles import ProfileStore

BUNDLED = Path(__file__).parent.parent / "elastic" / "profiles" / "bundled"
T4_CREDIT = (
    "Coefficients fitted to step times on 1-64 T4s, 4 a node, measured by Qiao et al. for Pollux "
    "(OSDI 2021): github.com/petuum/adaptdl, commit c793c70"
)
A100_CREDIT = (
    "Coefficients fitted to throughput on 1-64 A100s, 8 a node, measured by the authors of "
    "ElasticFlow: github.com/pkusys/ElasticFlow, commit 04a0109, Apache-2.0"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    tables = {
        f"t4-{model}": (pollux_table(data / "pollux" / "upstream", model), T4_CREDIT)
        for model in ("bert", "cifar10", "deepspeech2", "imagenet", "ncf", "yolov3")
    } | {
        f"a100-{model}": (a100_table(data / f"scaling/elasticflow-a100/{model}.csv"), A100_CREDIT)
        for model in ("bert", "deepspeech2", "gpt2", "inception3", "resnet50", "vgg16")
    }
    for name, (measurements, credit) in tables.items():
        profile = fit(measurements, name=name, source=credit, coefficients_only=True)
        ProfileStore(BUNDLED).save(profile)
        print(f"{name}: {profile.validation}")


if __name__ == "__main__":
    main()
