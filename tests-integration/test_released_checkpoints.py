"""Toys whose `config.json` has the keys of the release, rather than those that transformers would write."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from bridge.errors import ConfigError
from bridge.training.export import export
from bridge.training.task import create_task
from harness.marks import slow
from harness.runs import assert_same_run, load_plainly, plain_loop, stored_tensors

CODE = {
    "configuration_nemotron_h.py": "raise SystemExit('run')\n",
    "modeling_nemotron_h.py": "from .kernels import *\n",
}
CODE["kernels.py"] = CODE["configuration_nemotron_h.py"]
DRAFT = {"mtp.layers.0.eh_proj.weight": torch.arange(6.0).view(2, 3), "mtp.layers.1.norm.weight": torch.ones(3)}


def stored_config(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture
def released(toy_model, tmp_path):
    """A Nemotron-H with latent experts, a multi-token-prediction layer and code of its own."""
    folder = shutil.copytree(toy_model("nemotron_h", moe_latent_size=24, mlp_bias=True), tmp_path / "model")
    config = {key: value for key, value in stored_config(folder).items() if not key.endswith(("_types", "block_type"))}
    config["torch_dtype"] = config.pop("dtype")
    config |= {
        "auto_map": {
            "AutoConfig": "configuration_nemotron_h.NemotronHConfig",
            "AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM",
        },
        "hybrid_override_pattern": "ME*-M",
        "num_hidden_layers": 5,
        "mtp_hybrid_override_pattern": "*E",
        "num_nextn_predict_layers": 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(stored_tensors(folder) | DRAFT, folder / "model.safetensors", {"format": "pt"})
    for name, code in CODE.items():
        (folder / name).write_text(code)
    return folder


def test_a_newer_nemotron_trains_on_megatron_and_exports_what_its_source_had(configure, run, released, tmp_path):
    config = configure({"model.source": released, "model.trust_remote_code": True})
    task = create_task(config)
    assert task.identity()["model.backend"] == "megatron"
    assert any("multi-token-prediction" in notice for notice in task.check_settings())
    model = load_plainly(released)
    assert_same_run(run(config), plain_loop(model, config))

    export(config.output, exported := tmp_path / "export")
    assert stored_config(exported) == stored_config(released)
    assert {file.name: file.read_text() for file in exported.glob("*.py")} == CODE
    torch.testing.assert_close({name: stored_tensors(exported)[name] for name in DRAFT}, DRAFT)
    torch.testing.assert_close(load_plainly(exported).state_dict(), model.state_dict(), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("layout", "changes"),
    [({"tensor": 2}, {"lora.rank": 2}), slow({"tensor": 2}, {}), slow({"expert": 2}, {})],
    ids=str,
)
def test_latent_experts_under_a_layout_equal_one_process(configure, run, released, layout, changes):
    changes = changes | {"model.source": released}
    assert_same_run(run(configure(changes | {"parallel": layout}), ranks=2), run(configure(changes)))


def test_what_a_run_changes_is_written_in_the_released_keys(configure, run, released, tmp_path):
    (released / "kernels.py").unlink()
    config = configure({"model.source": released, "model.layers": 3, "train.steps": 1})
    run(config)
    export(config.output, tmp_path / "export", precision="bf16")
    expected = stored_config(released) | {"hybrid_override_pattern": "ME*", "num_hidden_layers": 3}
    del expected["auto_map"]  # some of its code is missing
    assert stored_config(tmp_path / "export") == expected | {"torch_dtype": "bfloat16"}
    assert len(load_plainly(tmp_path / "export").model.layers) == 3


def test_an_older_llama_keeps_the_rope_keys_that_older_readers_need(configure, toy_model, tmp_path):
    folder = shutil.copytree(toy_model("llama"), tmp_path / "model")
    older = stored_config(folder) | {"rope_theta": 5e5, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    del older["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(older))
    task = create_task(configure({"model.source": folder, "model.add_tokens": [f"<{n}>" for n in range(99)]}))
    task.save_assets(tmp_path / "assets")
    assert stored_config(tmp_path / "assets") == older | {"vocab_size": task.source.config.vocab_size}
    assert AutoConfig.from_pretrained(tmp_path / "assets").vocab_size > older["vocab_size"]


def test_random_weights_have_no_draft_layers_to_pass_on(configure, released):
    with pytest.raises(ConfigError, match="num_nextn_predict_layers"):
        create_task(configure({"model.source": released, "model.init": "random"})).check_settings()
