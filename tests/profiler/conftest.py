import json
from pathlib import Path

import psutil
import pytest
from PIL import Image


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


@pytest.fixture(autouse=True)
def _no_process_is_left_behind():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before
