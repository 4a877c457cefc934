import inspect
import json
import shutil
import sys

import peft
import pytest
import torch
import transformers
from torch import nn

from bridge import builders
from bridge.builders import (
    build_chat_template,
    build_metrics_function,
    build_model,
    build_optimizer,
    build_peft_model,
    build_processor,
    build_tokenizer,
    is_image_text_llm,
)
from bridge.builders.configs import ModelParams, PeftParams, TrainingParams
from bridge.builders.models import _device_map
from bridge.builders.registry import REGISTRY, RegistryType, register, register_dataset
from bridge.builders.templates import TEMPLATES
from bridge.models.language.tiny import byte_tokenizer
from harness.builders import chat

CHAT_ML = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
QWEN = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n" + CHAT_ML
SHAPES = {
    "chat_ml": "<s>" + CHAT_ML,
    "qwen2-vl-instruct": QWEN,
    "qwen3-vl-instruct": QWEN,
    "internvl3": CHAT_ML,
    "llama3-instruct": "<s><|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\nA<|eot_id|>",
    "gemma2-it": "<s><start_of_turn>user\nQ<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n",
    "phi3-instruct": "<|user|>\nQ<|end|>\n<|assistant|>\nA<|end|>\n",
    "zephyr": "<|user|>\nQ</s>\n<|assistant|>\nA</s>\n",
    "llava": " USER: Q ASSISTANT: A </s>",
    "molmo": "User: Q Assistant: A",
    "default": "USER: Q\nASSISTANT: A\n",
    "default_gen": "USER: Q\nASSISTANT: A\n",
    "gpt2": "Q</s>A</s>",
}
BYTES = byte_tokenizer(("<s>", "</s>"), bos_token="<s>")


def render(name, messages, **options):
    return BYTES.apply_chat_template(messages, chat_template=build_chat_template(name), tokenize=False, **options)


def test_all_sixteen_functions_are_there():
    assert len([name for name in builders.__all__ if inspect.isfunction(getattr(builders, name))]) == 16
    assert list(inspect.signature(builders.build_dataset_mixture).parameters)[::3] == ["config", "seed"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_templates_have_their_shapes(name):
    messages = chat("Q", "A")["messages"]
    text = render(name.upper(), messages)
    assert text == SHAPES[name] or (name == "llava" and text.endswith(f"questions.{SHAPES[name]}"))
    assert text.startswith(render(name, messages[:1], add_generation_prompt=True))
    assert render(name, [m | {"content": [{"type": "text", "content": m["content"]}]} for m in messages]) == text
    assert "\n" not in build_chat_template(name)


def test_templates_place_images_and_system_text():
    shown = [{"role": "user", "content": [{"type": "image"}, {"type": "image_path"}, {"type": "text", "text": "Q"}]}]
    assert "<|image_1|>\n<|image_2|>\nQ" in render("phi3-instruct", shown)
    assert "USER: <image> <image> Q " in render("llava", shown)
    assert "<|image|><|image|>Q" in render("llama3-instruct", shown)
    assert "<IMG_CONTEXT>\n<IMG_CONTEXT>\nQ" in render("internvl3", shown)
    assert render("qwen2-vl-instruct", shown).count("<|vision_start|><|image_pad|><|vision_end|>") == 2
    instructed = [{"role": "system", "content": "S"}, *chat("Q", "A")["messages"]]
    assert render("gemma2-it", instructed).startswith("<s><start_of_turn>user\nS\n\nQ<")
    assert render("llava", instructed).startswith("S USER: Q")
    assert "helpful" not in render("qwen2-vl-instruct", instructed)
    template = build_chat_template("default_gen")
    marked = BYTES.apply_chat_template(instructed, chat_template=template, return_assistant_tokens_mask=True)
    assert sum(marked["assistant_masks"]) == 1


@pytest.mark.parametrize("name", ["chat_ml", "gemma2-it", "zephyr", "molmo"])
def test_templates_that_need_alternating_roles(name):
    with pytest.raises(Exception, match="alternate"):
        render(name, chat("Q")["messages"] * 2)


def test_an_unknown_template_lists_the_known(toy_model):
    with pytest.raises(FileNotFoundError, match=r"qwen2-vl-instruct\?.*zephyr"):
        build_chat_template("qwen2-instruct")
    with pytest.raises(FileNotFoundError):
        build_tokenizer(ModelParams(toy_model(), chat_template="../default"))


def test_tokenizer_settings(toy_model, tmp_path):
    params = ModelParams("none/none", tokenizer_name=str(toy_model()), model_max_length=77, chat_template="zephyr")
    params.model_name, params.tokenizer_kwargs = str(tmp_path), {"padding_side": "left"}
    tokenizer = build_tokenizer(params)
    assert (tokenizer.model_max_length, tokenizer.padding_side) == (77, "left")
    assert tokenizer.chat_template == TEMPLATES["zephyr"]
    assert "im_start" in build_tokenizer(ModelParams(toy_model(), chat_template="auto")).chat_template

    byte_tokenizer(("<|endoftext|>",), pad_token=None, chat_template=None).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="tokenizer_pad_token"), pytest.warns(UserWarning, match="default"):
        build_tokenizer(ModelParams(tmp_path))
    assert build_tokenizer(ModelParams(tmp_path, tokenizer_pad_token="<|endoftext|>")).pad_token_id == 256
    shutil.copy(toy_model("gpt2") / "config.json", tmp_path)
    tokenizer = build_tokenizer(ModelParams(tmp_path))
    assert (tokenizer.pad_token, tokenizer.chat_template) == ("<|endoftext|>", TEMPLATES["gpt2"])
    with pytest.raises(ValueError, match="remote code"):
        build_tokenizer(ModelParams(tmp_path, tokenizer_kwargs={"trust_remote_code": True}))
    with pytest.raises(ValueError, match="empty"):
        build_processor("", tokenizer)


def test_models_are_loaded_or_drawn_and_frozen(toy_model):
    plain = transformers.AutoModelForCausalLM.from_pretrained(toy_model())
    model = build_model(ModelParams(toy_model(), freeze_layers=["layers.0", "model.norm"], attn_implementation="eager"))
    assert (type(model), model.config.use_cache, model.config._attn_implementation) == (type(plain), False, "eager")
    assert torch.equal(model.lm_head.weight, plain.lm_head.weight)
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    assert frozen == {name for name in plain.state_dict() if name.startswith(("model.layers.0.", "model.norm"))}
    assert not is_image_text_llm(ModelParams(toy_model()))

    changes = {"n_layer": 1, "disable_dropout": True}
    params = ModelParams(toy_model("gpt2"), load_pretrained_weights=False, model_kwargs=changes, torch_dtype_str="bf16")
    drawn = build_model(params)
    assert (len(drawn.transformer.h), drawn.transformer.drop.p, drawn.dtype) == (1, 0, torch.bfloat16)


@pytest.mark.parametrize(
    ("settings", "q_lora", "error", "message"),
    [
        ({"freeze_layers": ["vision_tower"]}, False, ValueError, "neither the model nor its .model"),
        ({"model_kwargs": {"hiden_size": 1}}, False, ValueError, "Did you mean hidden_size"),
        ({"attn_implementation": "some/kernel"}, False, ValueError, "downloads code"),
        ({"enable_liger_kernel": True}, False, ImportError, "liger-kernel"),
        ({}, True, ImportError, "bitsandbytes"),
    ],
)
def test_model_errors(toy_model, settings, monkeypatch, q_lora, error, message):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(error, match=message):
        build_model(ModelParams(toy_model(), **settings), PeftParams(q_lora=q_lora))


def test_custom_model_errors(tmp_path):
    register("Linear", RegistryType.MODEL)(nn.Linear)
    params = ModelParams("linear", model_kwargs={"in_features": 3, "out_features": 2}, load_pretrained_weights=False)
    assert build_model(params).weight.shape == (2, 3)
    with pytest.raises(NotImplementedError):
        build_model(params, PeftParams(q_lora=True))
    with pytest.raises(NotImplementedError):
        build_model(ModelParams("linear", adapter_model="a", load_pretrained_weights=False))
    with pytest.raises(ValueError, match="load_pretrained_weights"):
        build_model(ModelParams("linear"))
    with pytest.raises(ValueError, match="Cannot load"):
        build_model(ModelParams(tmp_path))
    described = {"model_type": "linear", "init_kwargs": params.model_kwargs}
    for changes, message in [({"model_type": "Other"}, "Register"), ({"format": 2}, "format 2"), ({}, "Cannot load")]:
        (tmp_path / "config.json").write_text(json.dumps(described | changes))
        with pytest.raises(ValueError, match=message):
            build_model(ModelParams(tmp_path))


def test_peft_models(toy_model, tmp_path):
    params = PeftParams(
        lora_r=2, lora_target_modules=["all-linear"], lora_exclude_modules=[r"layers\.[12]\..*", "o_proj"]
    )
    model = build_peft_model(build_model(ModelParams(toy_model())), False, params)
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert len(trained) == 2 * 6
    assert all("layers.0." in name and "lora_" in name for name in trained)
    model.save_pretrained(tmp_path)
    assert isinstance(build_model(ModelParams(toy_model(), adapter_model=str(tmp_path))), peft.PeftModel)
    with pytest.raises(ValueError, match="not found"):
        build_peft_model(build_model(ModelParams(toy_model())), False, PeftParams(lora_target_modules=["nothing"]))


@pytest.mark.parametrize(
    ("name", "kind"), [("Adam", "Adam"), ("adamw_torch_fused", "AdamW"), ("SGD", "SGD"), ("adafactor", "Adafactor")]
)
def test_optimizers_spare_biases_and_every_norm(name, kind):
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2), nn.RMSNorm(2), nn.LayerNorm((1, 2)))
    optimizer = build_optimizer(model, TrainingParams(optimizer=name, weight_decay=0.1, learning_rate=0.5))
    assert type(optimizer).__name__ == kind
    groups = [(len(group["params"]), group["weight_decay"], group["lr"]) for group in optimizer.param_groups]
    assert groups == [(1, 0.1, 0.5), (4, 0, 0.5)]
    before = model[1].weight.clone()
    model(torch.rand(1, 2))[0, 0].backward()
    optimizer.step()
    assert not torch.equal(model[1].weight, before)


def test_optimizer_errors(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(ValueError, match="adamw_torch"):
        build_optimizer(nn.Linear(1, 1), TrainingParams(optimizer="lion"))
    for name in ("adamw_8bit", "paged_adamw_8bit", "paged_adamw", "paged_adamw_32bit"):
        with pytest.raises(ImportError, match="bitsandbytes"):
            build_optimizer(nn.Linear(1, 1), TrainingParams(optimizer=name))


@pytest.mark.parametrize("name", ["adamw_8bit", "paged_adamw_8bit", "paged_adamw", "paged_adamw_32bit"])
def test_a_bitsandbytes_optimizer_takes_adams_first_step(name):
    pytest.importorskip("bitsandbytes")
    layer = nn.Linear(2, 2)
    before = layer.weight.detach().clone()
    optimizer = build_optimizer(layer, TrainingParams(optimizer=name, learning_rate=0.1))
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(layer.weight.detach(), before - 0.1)


def test_the_registry():
    assert register("Accuracy", RegistryType.METRICS_FUNCTION)(len) is len
    assert build_metrics_function(TrainingParams(metrics_function="ACCURACY")) is len
    assert build_metrics_function(TrainingParams()) is None
    assert REGISTRY.get("accuracy", RegistryType.MODEL) is None
    assert REGISTRY.get_all(RegistryType.METRICS_FUNCTION) == {"accuracy": len}
    with pytest.raises(KeyError, match="registered: accuracy"):
        build_metrics_function(TrainingParams(metrics_function="recall"))
    with pytest.raises(ValueError, match="already"):
        register("accuracy", RegistryType.METRICS_FUNCTION)(max)
    with pytest.raises(ValueError, match="not callable"):
        register("three", RegistryType.REWARD_FUNCTION)(3)
    register_dataset("set")(list)
    register_dataset("set", subset="part")(tuple)
    assert (REGISTRY.get_dataset("set", "part"), REGISTRY.get_dataset("set", "other")) == (tuple, list)


def test_listed_files_are_imported_on_first_use(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("OUMI_EXTRA_DEPS_FILE", str(listing := tmp_path / "extra.txt"))
    with pytest.raises(FileNotFoundError):
        REGISTRY.contains("mine", RegistryType.DATASET)
    listing.write_text(f"# mine\n{tmp_path / 'mine.py'}\n")
    with pytest.raises(ImportError, match="line 2"):
        REGISTRY.contains("mine", RegistryType.DATASET)
    (tmp_path / "mine.py").write_text("from bridge.builders.registry import *\nregister_dataset('mine')(list)")
    assert REGISTRY["mine", RegistryType.DATASET] is list

    REGISTRY.clear()
    listing.write_text(str(named_like_a_library := tmp_path / "json.py"))
    named_like_a_library.write_text("import json, mine\n@mine.register_dataset('json')\nclass Rows: read = json.loads")
    kind = REGISTRY["json", RegistryType.DATASET]
    assert (kind.read, inspect.getfile(kind)) == (json.loads, str(named_like_a_library))


def test_only_an_automatic_device_map_follows_the_rank(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert [_device_map(ModelParams(device_map=given)) for given in ("auto", "cpu", None)] == ["cuda:3", "cpu", None]
