"""`format-1` holds a toy Wan, its shards and two steps of a LoRA run, as first written. Never regenerate them."""

import shutil
from pathlib import Path

import pytest

from bridge.data.media import probe_video
from bridge.errors import ModelError
from bridge.training.export import export, generate
from bridge.training.recipes import load_config
from bridge.training.sampling import Request
from bridge.training.task import create_task
from harness.runs import column

UNINTERRUPTED = [5.45899, 4.39176, 3.67563, 4.01806]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "copy"))


def test_a_run_exports_samples_and_resumes(run):
    config = load_config("run/config.yaml", ["train.steps=4"])
    export("run", "export", ema=False)
    assert create_task(config).reference_loss(Path("export"), 3) == pytest.approx(UNINTERRUPTED[2], abs=1e-4)
    generate("run", [Request("a square", out=Path("sample.mp4"), seed=0)])
    video = probe_video(Path("sample.mp4"))
    assert (video.width, video.height, video.frames) == (12, 8, 3)
    assert column(run(config)) == pytest.approx(UNINTERRUPTED, abs=1e-4)


@pytest.mark.parametrize("folder", ["model", "run/assets"])
def test_newer_sampling_defaults_are_refused(folder):
    Path(folder, "bridge.json").write_text('{"format": 2}')
    with pytest.raises(ModelError, match=r"bridge\.json has format 2.*Upgrade Bridge"):
        export("run", "export")
