"""`format-1` holds a toy model, an Oumi file and two steps of its run, as first written. Never regenerate them."""

import shutil
from pathlib import Path

import pytest

from bridge.training.export import export
from bridge.training.recipes import load_config
from bridge.training.train import train
from harness.runs import column, load_plainly, read_metrics

UNINTERRUPTED = [5.58883, 5.62555, 5.57841, 5.57025, 5.56808]


@pytest.mark.parametrize(
    ("file", "longer"), [("oumi.yaml", "training.max_steps=5"), ("run/config.yaml", "train.steps=5")]
)
def test_a_format_1_run_exports_and_resumes(file, longer, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "copy"))
    export("run", "export")
    assert load_plainly("export").config.hidden_size == 8
    train(load_config(file, [longer]))
    assert "Resuming from step 2" in capsys.readouterr().out
    assert column(read_metrics("run")) == pytest.approx(UNINTERRUPTED, abs=1e-4)
