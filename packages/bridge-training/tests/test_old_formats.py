"""`format-1` holds a toy model, its shards and two steps of a run, as first written. Never regenerate them."""

import shutil
from pathlib import Path

import pytest

from bridge.training.export import export
from bridge.training.recipes import load_config
from harness.runs import column, load_plainly

UNINTERRUPTED = [5.59737, 5.48446, 5.47307, 5.26552, 5.23334]


def test_a_format_1_run_exports_and_resumes_on_its_shards(run, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "copy"))
    export("run", "export")
    assert load_plainly("export").config.hidden_size == 8
    assert column(run(load_config("run/config.yaml", ["train.steps=5"]))) == pytest.approx(UNINTERRUPTED, abs=1e-4)
