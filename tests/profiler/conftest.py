import json
from pathlib import Path

import psutil
import pytest
from PIL import Image

TINY = """
import os, torch
from elastic.profiler import Recipe

def build(width=64, layers=2):
    return Recipe(
        model=lambda: torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers))),
        batches=lambda size: [{"x": torch.randn(size, width)}] * 3,
        loss=lambda model, batch: model(batch["x"]).square().mean(),
        optimizer=lambda model: torch.optim.Adam(model.parameters(), lr=1e-6),
        tokens_per_sample=10,
        epoch_samples=5000,
    )
"""


@pytest.fixture
def food101():
    """A Food101 tree of two classes with three images each."""
    root = Path("food") / "food-101"
    meta = {dish: [f"{dish}/{n}" for n in range(3)] for dish in ("pho", "ramen")}
    for shade, image in enumerate(image for images in meta.values() for image in images):
        path = root / "images" / f"{image}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (48, 40), (40 * shade, 90, 0)).save(path)
    (root / "meta").mkdir()
    (root / "meta" / "train.json").write_text(json.dumps(meta))
    return root.parent


@pytest.fixture
def tiny(write):
    """A user's own workload, which builds and trains at once."""
    return write("tiny.py", TINY)


@pytest.fixture(autouse=True)
def _no_process_is_left_behind():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before
