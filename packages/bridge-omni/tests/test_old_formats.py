"""`format-1` holds toy models, their data and two steps of a LoRA run on each, as first written. Never regenerate them.

The model `composed` is itself an export.
"""

import shutil
from pathlib import Path

import pytest

from bridge.errors import ModelError
from bridge.training.export import export, generate
from bridge.training.overrides import override
from bridge.training.recipes import load_config
from bridge.training.task import create_task
from harness.runs import column

UNINTERRUPTED = {
    "nemotron": [5.69, 5.60171, 5.65458, 5.68859],
    "composed": [5.40652, 5.38858, 5.46241, 5.40637],
    "llava": [5.65126, 5.71584, 5.6976, 5.65112],
}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "copy"))


@pytest.mark.parametrize(("model", "losses"), UNINTERRUPTED.items())
def test_a_run_exports_and_resumes(run, model, losses):
    config = load_config(f"{model}-run/config.yaml", ["train.steps=4"])
    export(config.output, "export")
    assert create_task(config).reference_loss(Path("export"), 3) == pytest.approx(losses[2], abs=1e-4)
    assert column(run(config)) == pytest.approx(losses, abs=1e-4)


@pytest.mark.parametrize("name", ["omni.json", "bridge_media.json"])
def test_a_newer_format_is_refused(name):
    Path("composed", name).write_text('{"format": 2}')
    with pytest.raises(ModelError, match=f"{name} has format 2.*Upgrade Bridge"):
        generate("composed", ["?"])


def test_a_qwen_run_goes_on_with_its_frozen_projector_and_its_own_frames(run, tmp_path, monkeypatch):
    """`format-2` is from when the projector was frozen with the tower, and a row's excerpts and sizes did nothing."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-2"), tmp_path / "qwen"))
    losses = [6.17384, 5.9738, 5.66423, 5.3137]
    export("qwen-run", "export")
    config = load_config("qwen-run/config.yaml")
    assert create_task(config).reference_loss(Path("export"), 3) == pytest.approx(losses[2], abs=1e-4)
    for steps in (3, 4):  # the second time, from a checkpoint of today's
        resumed = run(load_config("qwen-run/config.yaml", [f"train.steps={steps}"]))
    assert column(resumed) == pytest.approx(losses, abs=1e-4)
    assert "projector" in create_task(override(config, {"output": "new"})).spec.trainable_parameters
