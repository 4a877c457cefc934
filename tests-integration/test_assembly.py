"""What `check` and `train` say of a model, whichever kind it is."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from bridge.errors import ConfigError, NonFiniteError
from bridge.training.callbacks import Callback
from bridge.training.check import check
from bridge.training.recipes import load_config
from bridge.training.task import create_task
from harness.inspection import inspected

RECIPES = ["sft-tiny", "dpo-tiny", "vlm-tiny", "wan-tiny", "flux-tiny", "bagel-tiny", "omni"]


def tiny(recipe, folder, changes):
    name = recipe if recipe.endswith("-tiny") else f"{recipe}-tiny"
    return load_config(name, {"output": folder / "run", "train.steps": 1, "logging.tensorboard": False} | changes)


class Trainable(Callback):
    def on_train_start(self, state):
        self.count = sum(p.numel() for p in state.model[0].parameters() if p.requires_grad)


@pytest.mark.parametrize("recipe", RECIPES)
def test_check_refuses_a_mistyped_lora_target(tmp_path, recipe):
    with pytest.raises(ConfigError, match="qproj is no layer"):
        check(tiny(recipe, tmp_path, {"lora.rank": 2, "lora.targets": "qproj", "model.init": "source"}))


@pytest.mark.parametrize("recipe", ["vlm-tiny", "wan-tiny", "omni"])
def test_check_and_the_banner_count_the_parameters_that_get_gradients(run, tmp_path, capsys, recipe):
    config, trainable = tiny(recipe, tmp_path, {"lora.rank": 2}), Trainable()
    report = json.loads(check(config).to_json())
    run(config, callbacks=[trainable])
    assert report["packed"] is True
    assert report["trainable_parameters"] == sum(report["trainable_by_part"].values()) == trainable.count
    (banner,) = re.findall("Trainable parameters: .*", capsys.readouterr().out)
    assert all(f"{part} {count:,}" in banner for part, count in report["trainable_by_part"].items())


@pytest.mark.parametrize("recipe", ["sft-tiny", "vlm-tiny", "omni"])
def test_overlap_is_never_dropped_silently(tmp_path, recipe):
    changes = {"model.backend": "transformers"} if recipe == "sft-tiny" else {}
    notices = create_task(tiny(recipe, tmp_path, changes | {"parallel.overlap": True})).check_settings()
    assert any(notice.startswith("parallel.overlap=true is turned off") for notice in notices)


def test_a_nan_in_a_stored_weight_reaches_the_tracer(configure, run, toy_model, tmp_path):
    source = shutil.copytree(toy_model("phi"), tmp_path / "phi")
    weights = load_file(source / "model.safetensors")
    weights["model.layers.1.mlp.fc1.weight"][0, 0] = torch.nan
    save_file(weights, source / "model.safetensors")
    with pytest.raises(NonFiniteError, match=r"layers\.1\.mlp\.fc1, in the forward.*not finite: .*weight"):
        run(configure(inspected() | {"model.source": source}))
