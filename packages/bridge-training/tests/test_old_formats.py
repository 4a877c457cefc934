"""`format-1` holds a toy model, its shards and two steps of a run, as first written.

`format-2` holds the same shards and run, as first written with checksums. Never regenerate either.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

from bridge.errors import CheckpointError, UserError
from bridge.training.export import export
from bridge.training.recipes import load_config
from harness.damage import flip_bit_at
from harness.runs import column, load_plainly

UNINTERRUPTED = [5.59737, 5.48446, 5.47307, 5.26552, 5.23334]


@pytest.mark.parametrize("version", ["format-1", "format-2"])
def test_a_stored_run_exports_and_resumes_on_its_shards(run, tmp_path, monkeypatch, version):
    shutil.copytree(Path(__file__).with_name("format-1") / "model", tmp_path / "model")
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(version), tmp_path, dirs_exist_ok=True))
    export("run", "export")
    assert load_plainly("export").config.hidden_size == 8
    assert column(run(load_config("run/config.yaml", ["train.steps=5"]))) == pytest.approx(UNINTERRUPTED, abs=1e-4)


def test_resuming_a_format_1_run_corrects_its_stop_tokens(run, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "copy"))
    stored = Path("run/assets/generation_config.json")
    right = json.loads(stored.read_text())["eos_token_id"]
    stored.write_text(json.dumps({"eos_token_id": [0]}))
    run(load_config("run/config.yaml", ["train.steps=3"]))
    assert json.loads(stored.read_text())["eos_token_id"] == right


def test_a_format_1_run_whose_labels_have_been_corrected_resumes_on_the_same_files(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "copy"))
    state = Path("run/checkpoints/step-2/state.json")
    described = json.loads(state.read_text())
    described["identity"]["data.train"] = "sha256:of other labels"
    state.write_text(json.dumps(described))
    saved_at = state.parent.stat().st_mtime

    os.utime("shards/train-000000.tar", (saved_at + 1, saved_at + 1))
    with pytest.raises(CheckpointError, match=r"data\.train has changed"):
        run(load_config("run/config.yaml", ["train.steps=3"]))
    os.utime("shards/train-000000.tar", (saved_at - 1, saved_at - 1))
    with pytest.raises(CheckpointError, match="loss_on was assistant"):
        run(load_config("run/config.yaml", ["train.steps=3", "data.loss_on=all"]))
    assert column(run(load_config("run/config.yaml", ["train.steps=3"]))) == pytest.approx(UNINTERRUPTED[:3], abs=1e-4)
    assert "labelled some of these rows otherwise" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name", ["run/checkpoints/step-2/.metadata", "run/assets/config.json", "shards/train-000000.tar"]
)
def test_stored_checksums_still_reveal_damage(run, tmp_path, monkeypatch, name):
    shutil.copytree(Path(__file__).with_name("format-1") / "model", tmp_path / "model")
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-2"), tmp_path, dirs_exist_ok=True))
    flip_bit_at(tmp_path / name, 100)
    config = load_config("run/config.yaml", ["train.steps=3"])
    with pytest.raises(UserError, match="does not match its checksum"):
        run(config) if name.startswith("shards") else export("run", "export")
