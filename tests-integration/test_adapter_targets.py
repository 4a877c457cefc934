"""Adapters on routed experts, and modules that are trained in full beside adapters, to and from PEFT."""

import json
import warnings

import pytest
import torch
from safetensors.torch import save_file

from bridge.errors import ConfigError, ModelError
from bridge.models.language.spec import DecoderSpec
from bridge.models.language.tiny import write_model
from bridge.training.check import check
from bridge.training.export import export
from bridge.training.overrides import override
from harness.marks import slow
from harness.probes import logits_in_bridge, logits_in_transformers
from harness.runs import assert_same_run, load_plainly, plain_loop, stored_tensors

peft = pytest.importorskip("peft")

SEQUENCES = [list(range(90)), [5, 257, 7]]
BOTH_STACKS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
NO_BALANCING = {"router_aux_loss_coef": 0.0}


def in_peft(source, adapter, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return peft.PeftModel.from_pretrained(load_plainly(source), adapter, **options).eval()


def assert_exports_give(expected, config, folder, atol=1e-4):
    export(config.output, folder / "merged")
    export(config.output, folder / "adapter", adapter=True)
    for loaded in (load_plainly(folder / "merged"), in_peft(config.model.source, folder / "adapter")):
        torch.testing.assert_close(logits_in_transformers(loaded, SEQUENCES), expected, atol=atol, rtol=0)


@pytest.fixture
def source_of(toy_model, tmp_path):
    def folder(model):
        if model == "gpt_oss":
            shape = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "num_hidden_layers": 2}
            return write_model(tmp_path / "source", model, **shape, **NO_BALANCING)
        return toy_model(model, **NO_BALANCING if model in ("mixtral", "qwen3_moe") else {})

    return folder


@pytest.mark.parametrize(
    ("model", "backend", "options"),
    [
        ("mixtral", None, BOTH_STACKS | {"rank_pattern": {"experts.gate_up_proj": 2}}),
        ("gpt_oss", None, BOTH_STACKS),
        ("llama", None, {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "input_layernorm"]}),
        slow("qwen3_moe", None, {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
        slow("qwen3_moe", "transformers", {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}),
        slow("nemotron_h", None, {"target_modules": ["in_proj"], "target_parameters": ["experts.up_proj"]}),
        slow("llama", "transformers", {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
def test_a_peft_adapter_goes_on_as_in_peft(configure, run, source_of, tmp_path, model, backend, options):
    torch.manual_seed(0)
    source = source_of(model)
    adapted = peft.get_peft_model(load_plainly(source), peft.LoraConfig(r=4, init_lora_weights=False, **options)).eval()
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, adapted.parameters()):
            parameter.mul_(0.9)
    adapted.save_pretrained(tmp_path / "start")
    config = configure({"model.source": source, "model.backend": backend, "lora.adapter": tmp_path / "start"})
    assert_same_run(run(config), plain_loop(adapted, config))
    assert_exports_give(logits_in_transformers(adapted, SEQUENCES), config, tmp_path, atol=1e-3)


@pytest.mark.parametrize(
    ("model", "layout", "settings"),
    [
        ("qwen3_moe", {"expert": 2}, {"targets": "all-linear,experts", "expert_rank": 2}),
        ("nemotron_h", {}, {}),
        ("qwen3", {"tensor": 2}, {"train_whole": "embed_tokens,lm_head,norm"}),
        slow("nemotron_h", {"tensor": 2}, {"targets": "experts"}),
        slow("mixtral", {"pipeline": 2}, {"targets": "gate_proj,up_proj"}),
        slow("llama", {"pipeline": 2}, {"train_whole": "lm_head,mlp"}),
    ],
)
def test_a_new_adapter_is_one_model_in_bridge_merged_and_in_peft(configure, run, tmp_path, model, layout, settings):
    changes = {"lora": {"rank": 4, **settings}, "optimizer.lr": 1e-2}
    config = configure(changes, model)
    steps = run(override(config, {"parallel": layout}), 2 if layout else 1)
    if layout:
        assert_same_run(steps, run(configure(changes, model)))
    in_bridge = logits_in_bridge(override(config, {"train.steps": 4}), SEQUENCES)
    assert (in_bridge - logits_in_transformers(load_plainly(config.model.source), SEQUENCES)).abs().max() > 0.05
    assert_exports_give(in_bridge, config, tmp_path)


def test_an_adapter_with_a_pair_for_each_expert_is_read(configure, run, source_of, tmp_path):
    source = source_of("qwen3_moe")
    generator = torch.Generator().manual_seed(0)
    adapter = {}
    merged = stored_tensors(source)
    for name in [name for name in merged if ".experts." in name]:
        outputs, inputs = merged[name].shape
        down = torch.randn(2, inputs, generator=generator) / 4
        up = torch.randn(outputs, 2, generator=generator) / 4
        layer = f"base_model.model.{name.removesuffix('.weight')}"
        adapter |= {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}
        merged[name] = merged[name] + 1.5 * up @ down
    (tmp_path / "start").mkdir()
    save_file(adapter, tmp_path / "start/adapter_model.safetensors")
    settings = json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 3})
    (tmp_path / "start/adapter_config.json").write_text(settings, "utf-8-sig")  # as Notepad saves it

    changes = {"model.source": source, "lora.adapter": tmp_path / "start", "train.steps": 1, "optimizer.lr": 0}
    config = configure(changes)
    run(config)
    export(config.output, tmp_path / "merged")
    torch.testing.assert_close(stored_tensors(tmp_path / "merged"), merged)


def test_a_run_that_adapted_mambas_output_by_default_resumes(configure, run, monkeypatch):
    config = configure({"lora.rank": 2}, "nemotron_h")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(DecoderSpec, "is_default_target", lambda *_: True)
        unbroken = run(configure({"lora.rank": 2}, "nemotron_h"))
        run(override(config, {"train.steps": 1}))
    assert_same_run(run(config), unbroken)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("mixtral", {"targets": "experts", "dora": True}, "neither lora.dora"),
        ("mixtral", {"targets": "experts.gate_proj"}, "share one adapter"),
        ("mixtral", {"expert_rank": 2}, "names none"),
        ("mixtral", {"train_whole": "gate"}, "model.backend=transformers"),
        ("llama", {"targets": "experts"}, "experts is no layer"),
        ("llama", {"train_whole": "embed_token"}, "Did you mean embed_tokens"),
    ],
)
def test_mistakes_are_named(configure, model, settings, message):
    with pytest.raises(ConfigError, match=message):
        check(configure({"lora": {"rank": 4, **settings}}, model))


def test_half_of_a_fused_layer_cannot_be_trained_whole(configure, run):
    with pytest.raises(ConfigError, match=r"q_proj\.weight and .*k_proj\.weight as one parameter"):
        run(configure({"lora": {"rank": 4, "train_whole": "q_proj"}}))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"target_parameters": ["gate.weight"]}, r"gate\.weight"), ({"rank_pattern": {"q_proj": 2}}, "experts only")],
)
def test_what_bridge_lacks_of_peft_is_refused(configure, toy_model, tmp_path, options, message):
    settings = peft.LoraConfig(r=4, target_modules=["q_proj"], **options)
    peft.get_peft_model(load_plainly(toy_model("mixtral")), settings).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=message):
        check(configure({"lora.adapter": tmp_path}, "mixtral"))
