import shutil

import pytest
import torch

from bridge.errors import CheckpointError, ConfigError
from bridge.training.callbacks import Callback
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.checkpoint.reader import Checkpoint
from bridge.training.export import export
from bridge.training.overrides import override
from bridge.training.train import train
from harness.probes import logits_in_bridge, logits_in_transformers
from harness.runs import assert_same_run, load_plainly, plain_loop, stored_tensors

peft = pytest.importorskip("peft")

SEQUENCES = [list(range(90)), [5, 257, 7]]


def lora(**settings):
    return {"lora": {"rank": 4, **settings}, "optimizer.lr": 1e-2}


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("llama-biases", {}),
        ("llama-biases", {"dora": True}),
        ("qwen3", {"targets": "q_proj,v_proj,up_proj", "alpha": 3}),
        ("qwen3_moe", {"targets": "k_proj,o_proj"}),
        ("nemotron_h", {"targets": "in_proj,q_proj", "dora": False}),
    ],
)
def test_trained_on_tensor_2_it_is_one_model_in_bridge_merged_and_in_peft(configure, run, tmp_path, model, settings):
    config = configure(lora(**settings), model)
    sharded = run(override(config, {"parallel.tensor": 2}), 2)
    assert_same_run(sharded, run(configure(lora(**settings), model)))

    export(config.output, tmp_path / "merged")
    export(config.output, tmp_path / "adapter", adapter=True)
    in_bridge = logits_in_bridge(override(config, {"train.steps": 4}), SEQUENCES)
    base = load_plainly(config.model.source)
    assert (in_bridge - logits_in_transformers(base, SEQUENCES)).abs().max() > 0.1
    for loaded in (load_plainly(tmp_path / "merged"), peft.PeftModel.from_pretrained(base, tmp_path / "adapter")):
        torch.testing.assert_close(logits_in_transformers(loaded, SEQUENCES), in_bridge, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", ["llama-biases", "gpt2"])
@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"use_rslora": True}], ids=str)
def test_continuing_a_peft_adapter_matches_peft(configure, run, toy_model, tmp_path, model, options):
    torch.manual_seed(0)
    settings = peft.LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=model == "gpt2", **options
    )
    adapted = peft.get_peft_model(load_plainly(toy_model(model)), settings).eval()
    adapted.save_pretrained(tmp_path / "start")
    config = configure({"lora.adapter": tmp_path / "start"}, model)
    assert_same_run(run(config), plain_loop(adapted, config))

    export(config.output, tmp_path / "merged")
    export(config.output, tmp_path / "adapter", adapter=True)
    reloaded = peft.PeftModel.from_pretrained(load_plainly(toy_model(model)), tmp_path / "adapter")
    merged = logits_in_transformers(load_plainly(tmp_path / "merged"), SEQUENCES)
    torch.testing.assert_close(merged, logits_in_transformers(reloaded, SEQUENCES), atol=1e-4, rtol=0)
    assert stored_tensors(tmp_path / "adapter").keys() == stored_tensors(tmp_path / "start").keys()


@pytest.mark.parametrize(
    ("model", "ranks", "changes"),
    [
        ("llama", 2, {"parallel.pipeline": 2, "model.recompute": True}),
        ("llama", 4, {"parallel.context": 2, "parallel.overlap": True}),
        ("nemotron_h", 3, {"parallel.pipeline": 3}),  # two of the stages have nothing to train
        ("mixtral", 2, {"parallel.expert": 2}),
    ],
)
def test_other_layouts(configure, run, model, ranks, changes):
    settings = lora(targets="q_proj")
    config = configure(settings | changes, model)
    run(override(config, {"train.steps": 2}), ranks)
    assert_same_run(run(config, ranks), run(configure(settings, model)))


def test_frozen_weights_have_no_gradient_buffer_and_are_not_saved(configure):
    class Sizes(Callback):
        def on_train_end(self, state):
            self.frozen = [p for p in state.model[0].parameters() if not p.requires_grad]
            self.optimised = sum(held.exp_avg.numel() for held in state.optimizer.state_pieces())

    config, sizes = configure(lora(targets="v_proj")), Sizes()
    train(config, [sizes])
    assert sizes.frozen
    assert not any(hasattr(parameter, "main_grad") for parameter in sizes.frozen)
    assert sizes.optimised == 3 * 4 * (64 + 32)
    assert all(".v_proj.lora_" in name for name in Checkpoint(RunFolder(config.output).checkpoint(3)).weights)


def test_a_mistyped_target_is_named(configure, run):
    with pytest.raises(ConfigError, match=r"qproj is no layer.*Did you mean q_proj"):
        run(configure(lora(targets="qproj,v_proj")), 2)


def test_merging_into_a_changed_base_is_refused(configure, run, toy_model, tmp_path):
    shutil.copytree(toy_model(), tmp_path / "base")
    config = configure(lora() | {"model.source": tmp_path / "base"})
    run(config)
    shutil.copytree(toy_model(seed=1), tmp_path / "base", dirs_exist_ok=True)
    with pytest.raises(CheckpointError, match=r"model\.source has changed"):
        export(config.output, tmp_path / "merged")
    assert not (tmp_path / "merged").exists()
