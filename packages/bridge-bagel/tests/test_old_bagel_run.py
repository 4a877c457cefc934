"""`format-1` holds a toy model, its data and two steps of a LoRA run, as first written. Never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from bridge.errors import CheckpointError
from bridge.training.export import export, generate
from bridge.training.recipes import load_config
from bridge.training.sampling import Request
from bridge.training.task import create_task
from harness.runs import column

UNINTERRUPTED = [9.41952, 3.30742, 9.23114, 8.55357, 8.91338]
DRAWING = Request("red", out=Path("red.png"), options={"steps": 2})


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "copy"))


def test_it_exports_and_samples():
    export("run", "export", precision="fp32", ema=False)
    task = create_task(load_config("run/config.yaml"))
    assert task.reference_loss(Path("export"), 3) == pytest.approx(UNINTERRUPTED[2], abs=1e-4)
    with Image.open(generate("run", [DRAWING])[0]) as image:
        assert image.size == (16, 16)


def test_it_resumes_with_the_samples_that_were_waiting(run):
    assert column(run(load_config("run/config.yaml", ["train.steps=5"]))) == pytest.approx(UNINTERRUPTED, abs=1e-4)


@pytest.mark.parametrize("name", ["tensors.json", "image_sizes.json"])
def test_a_newer_format_is_refused(name):
    path = Path("run/assets", name)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    with pytest.raises(CheckpointError, match=f"{name} has format 2"):
        generate("run", [DRAWING])
