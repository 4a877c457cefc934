import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from bridge.errors import ConfigError, ModelError
from bridge.training.export import export, generate
from harness.runs import assert_same_run, load_plainly, plain_loop

NORM = "model.layers.2.input_layernorm.weight"


@pytest.fixture
def edited(toy_model, tmp_path):
    def folder(name="llama", weights=None, **settings):
        shutil.copytree(toy_model(name), copy := tmp_path / "model")
        (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | settings))
        tensors = load_file(toy_model(name) / "model.safetensors") | (weights or {})
        save_file({key: value for key, value in tensors.items() if value is not None}, copy / "model.safetensors")
        return copy

    return folder


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": {NORM: None}}, f"lacks weights.*{NORM}"),
        ({"weights": {"model.extra": torch.ones(1)}}, "does not explain: model.extra"),
        ({"weights": {NORM: torch.ones(1)}}, rf"{NORM} has shape \(1,\)"),
        ({"weights": {"lm_head.weight": torch.ones(320, 64)}}, "lm_head.weight differs"),
        ({"name": "gpt2", "weights": {"transformer.ln_f.bias": None}}, "lacks weights.*ln_f.bias"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rope_type='dynamic'"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'.*model.backend=transformers"),
        ({"attention_dropout": 0.1}, "attention_dropout=0.1"),
        ({"quantization_config": {"quant_method": "gptq"}}, "is quantised"),
        ({"model_type": "unheard_of"}, "unheard_of"),
    ],
    ids=range(10),
)
def test_a_model_that_is_not_what_it_seems_is_refused_by_name(configure, run, edited, changes, message):
    with pytest.raises(ModelError, match=message):
        run(configure({"model.source": edited(**changes), "model.dropout": True}))


@pytest.mark.slow
def test_a_weight_missing_on_one_stage_stops_every_rank(configure, run, edited):
    with pytest.raises(ModelError, match=NORM):
        run(configure({"model.source": edited(weights={NORM: None}), "parallel.pipeline": 2}), ranks=2)


@pytest.mark.parametrize(
    ("file", "message"),
    [("config.json", "no config.json"), ("model.safetensors", "no pickled weights"), ("tokenizer.json", "tokenizer")],
)
def test_a_missing_file_is_named(configure, run, edited, file, message):
    ((folder := edited()) / file).unlink()
    with pytest.raises(ModelError, match=message):
        run(configure({"model.source": folder}))


def test_an_unmapped_variant_trains_in_transformers(configure, run, edited):
    config = configure({"model": {"source": edited(hidden_act="gelu"), "backend": "transformers"}})
    assert_same_run(run(config), plain_loop(load_plainly(config.model.source), config))


@pytest.mark.parametrize("model", ["qwen2", "nemotron_h", "gpt2"])
def test_the_first_layers_alone(configure, run, tmp_path, model):
    config = configure({"model.layers": 2}, model)
    run(config)
    export(config.output, tmp_path / "export")
    assert load_plainly(tmp_path / "export").config.num_hidden_layers == 2


@pytest.mark.parametrize("pattern", ["M", "ME", "M-", "-"])
def test_a_hybrid_without_attention_generates(toy_model, pattern):
    folder = toy_model("nemotron_h", hybrid_override_pattern=pattern, vocab_size=258)
    tokenizer, model = AutoTokenizer.from_pretrained(folder), load_plainly(folder).eval().cpu()
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True).input_ids
    reply = []
    while len(reply) < 4 and tokenizer.eos_token_id not in reply:
        reply.append(int(model(torch.tensor([prompt + reply]), use_cache=False).logits[0, -1].argmax()))
    assert generate(folder, ["Hi"], max_new_tokens=4) == [tokenizer.decode(reply, skip_special_tokens=True)]


@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_an_exported_base_model_stops_where_it_was_taught_to(configure, run, toy_model, tmp_path, model):
    run(config := configure({"model.source": toy_model(model, eos_token_id=300), "train.steps": 1}))
    export(config.output, tmp_path / "export")
    assert load_plainly(tmp_path / "export").generation_config.eos_token_id == [300, 257]


def test_a_models_own_code_runs_only_when_allowed(configure, run, edited, tmp_path):
    folder = edited(
        model_type="custom", auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    )
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    for action in (lambda: run(configure({"model.source": folder})), lambda: generate(folder, ["a"])):
        with pytest.raises(ModelError, match="trust_remote_code=true"):
            action()
    assert not (tmp_path / "ran").exists()


def test_rows_beyond_learned_positions_are_refused(configure, run, toy_model):
    with pytest.raises(ConfigError, match=r"data\.max_length=64"):
        run(configure({"model.source": toy_model("gpt2", n_positions=64)}))


def test_transformer_engine_gives_its_install_command(configure, run):
    with pytest.raises(ConfigError, match=r"pip install 'bridge-training\[te\]'"):
        run(configure({"model.backend": "te"}))
