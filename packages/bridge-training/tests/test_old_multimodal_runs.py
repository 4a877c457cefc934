"""`format-1-multimodal` holds a toy Qwen3.5, and two `sft` runs that trained its class for text alone.

Never regenerate it.
"""

import shutil
from pathlib import Path

import peft
import pytest
import torch

from bridge.training.export import export
from bridge.training.recipes import load_config
from harness.probes import logits_in_transformers
from harness.runs import column, load_plainly

UNINTERRUPTED = {"full": [5.56389, 5.41142, 5.23952, 5.0608], "lora": [5.56389, 5.55982, 5.54237, 5.47903]}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1-multimodal"), tmp_path / "copy"))


@pytest.mark.parametrize("name", UNINTERRUPTED)
def test_it_exports_with_its_tower_and_resumes(run, name):
    export(name, "export")
    towers = (load_plainly(folder).model.visual.state_dict() for folder in ("export", "model"))
    torch.testing.assert_close(*towers, atol=0, rtol=0)
    resumed = run(load_config(f"{name}/config.yaml", ["train.steps=4"]))
    assert column(resumed) == pytest.approx(UNINTERRUPTED[name], abs=1e-4)


def test_its_adapter_works_in_the_class_that_the_source_names():
    export("lora", "merged")
    export("lora", "adapter", adapter=True)
    models = (
        load_plainly("merged"),
        peft.PeftModel.from_pretrained(load_plainly("model"), "adapter"),
        load_plainly("model"),
    )
    merged, adapted, base = (logits_in_transformers(model, [list(range(20))]) for model in models)
    torch.testing.assert_close(adapted, merged, atol=1e-5, rtol=0)
    assert (adapted - base).abs().max() > 1e-2
