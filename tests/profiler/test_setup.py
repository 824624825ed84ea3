"""What is checked before a worker starts."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

from elastic import InputError
from elastic.profiler import Settings
from elastic.profiler.measurement_file import MeasurementFile, run_lock
from elastic.profiler.preflight import resolve
from elastic.profiler.workloads import images as classifiers
from elastic.profiles import Measurements, Point


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (("--model", "resnet5"), "Did you mean resnet50"),
        (("--model", "fcn_resnet50"), "not a torchvision classifier"),
        (("--dataset", "food"), "Did you mean food101"),
        (("--data-root", "."), "no readable copy of food101"),
        (("--dataset", "."), "not an ImageFolder"),
        (("--gpus", "1,x"), "--gpus 1,x"),
        (("--gpus", "0"), "--gpus"),
        (("--gpus", "100000"), "at most"),
        (("--batch-sizes", "-2"), "--batch-sizes"),
        (("--budget", "0"), "--budget"),
        (("--precision", "fp16"), "needs a GPU"),
        (("--model", "alexnet", "--image-size", "32"), "63 or more"),
        (("--name", "../up"), "cannot name a profile"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(elastic, options, phrase):
    command = ("profile", "--model", "resnet18", "--dataset", "food101", "--device", "cpu")
    assert elastic(*command, *options).refused(phrase)
    assert not list(Path().iterdir())


def test_asking_for_cuda_without_a_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="no CUDA GPU"):
        resolve(Settings(model="resnet18", dataset="food101", device="cuda"))


def test_food101_loads_from_the_default_location(food101):
    food101.rename("data")
    source = classifiers.locate("food101", None, download=False)
    image, label = classifiers.open_images(source, 224)[5]
    assert (source.classes, image.shape, label) == (2, (3, 224, 224), 1)


def test_any_image_folder_loads(food101):
    images = food101 / "food-101" / "images"
    for dataset, root in [(str(images), None), ("images", images.parent), ("imagefolder", images)]:
        source = classifiers.locate(dataset, root, download=False)
        assert (source.name, len(classifiers.open_images(source, 32))) == ("images", 6)


def test_a_damaged_image_is_named(food101):
    images = food101 / "food-101" / "images"
    damaged = images / "pho" / "0.jpg"
    damaged.write_bytes(damaged.read_bytes()[:-30])
    with pytest.raises(OSError, match=r"pho/0\.jpg is not a readable image"):
        classifiers.open_images(classifiers.locate(str(images), None, download=False), 32)[0]


def test_cifar100_loads_and_is_resized_for_alexnet(monkeypatch, write):
    class Unchecked(torchvision.datasets.CIFAR100):
        def _check_integrity(self):
            return True

        def _load_meta(self):
            self.classes = list(range(100))

    monkeypatch.setattr(torchvision.datasets, "CIFAR100", Unchecked)
    batch = {"data": np.zeros((4, 3072), np.uint8), "fine_labels": [7, 8, 9, 10]}
    write("root/cifar-100-python/train", "").write_bytes(pickle.dumps(batch))
    resolved = resolve(
        Settings(model="alexnet", dataset="cifar100", data_root="root", device="cpu")
    )
    workload = resolved.setup.workload
    assert (workload.image_size, workload.synthetic_data) == (64, False)
    image, label = classifiers.open_images(resolved.factory.source, workload.image_size)[1]
    assert (image.shape, label) == ((3, 64, 64), 8)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["alexnet", "googlenet", "inception_v3", "vit_b_32", "maxvit_t"])
def test_unusual_classifiers_give_every_parameter_a_gradient(name):
    side = classifiers.input_size(name, 32, None)
    model = classifiers.build_model(name, 100, side)
    classifiers.loss_of(model(torch.randn(2, 3, side, side)), torch.tensor([0, 99])).backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_overwrite_keeps_the_old_file_until_there_is_a_new_point():
    setup = resolve(Settings(model="resnet18", dataset="food101", device="cpu")).setup
    path = Path("m.measurements.json")
    MeasurementFile(path, "m", setup, overwrite=False).add_point(
        Point(gpus=1, local_batch=2, step_time=1)
    )
    file = MeasurementFile(path, "m", setup, overwrite=True)
    file.update(parameters=5)
    assert Measurements.load(path).points[0].local_batch == 2
    file.add_point(Point(gpus=1, local_batch=4, step_time=1))
    assert [point.local_batch for point in Measurements.load(path).points] == [4]


def test_two_runs_cannot_write_one_file():
    path = Path("m.measurements.json")
    with run_lock(path), pytest.raises(InputError, match="Another"), run_lock(path):
        pass
    with run_lock(path):
        assert not path.exists()
