"""Models that run in transformers' own modules. `nox -s models` sweeps the other types."""

import functools

import peft
import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from bridge.errors import ModelError
from bridge.training.callbacks import Callback
from bridge.training.export import export
from bridge.training.overrides import override
from bridge.training.task import create_task
from harness.marks import slow
from harness.model_types import write_toy
from harness.probes import logits_in_transformers
from harness.runs import assert_same_run, chatml_batches, column, load_plainly, plain_loop, row_loss, stored_tensors

THIS_YEARS = ["qwen3_5", "qwen3_next", "gemma3", "gemma4", "gpt_oss", "deepseek_v3", "glm4_moe", "phi", "llama4"]
SEQUENCES = [list(range(90)), [5, 257, 7]]
LORA = {"lora.rank": 4, "optimizer.lr": 1e-2}


@pytest.fixture(scope="module")
def as_is(configure, tmp_path_factory):
    """A config for a toy of a model type."""

    @functools.cache
    def toy(model_type):
        return write_toy(tmp_path_factory.mktemp(model_type), model_type)

    def config(model_type, changes=None):
        own = {"model.source": toy(model_type), "model.backend": "transformers", "optimizer.lr": 1e-4}
        return configure(own | (changes or {}))

    return config


def assert_same_logits(model, other):
    torch.testing.assert_close(*(logits_in_transformers(each, SEQUENCES) for each in (model, other)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", THIS_YEARS)
def test_it_is_packed_and_three_steps_and_the_export_equal_a_plain_loop(as_is, run, tmp_path, model_type):
    config = as_is(model_type)
    abilities = create_task(config).spec.abilities
    assert abilities.batching == "packed"
    assert abilities.finish is not None
    plain = load_plainly(config.model.source)
    assert_same_run(run(config), plain_loop(plain, config))

    export(config.output, tmp_path / "export")
    exported = load_plainly(tmp_path / "export")
    assert type(exported) is type(plain)
    assert stored_tensors(tmp_path / "export").keys() == stored_tensors(config.model.source).keys()
    row = next(chatml_batches(config))[0]
    assert row_loss(exported, row).item() == pytest.approx(row_loss(plain, row).item(), abs=1e-4)


@pytest.mark.parametrize("model_type", ["gemma4", *(slow(each) for each in THIS_YEARS if each != "gemma4")])
def test_it_is_packed_at_the_size_of_a_release_too(configure, tmp_path, model_type):
    settings = transformers.AutoConfig.for_model(model_type)
    settings.architectures = [MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type, "")]
    settings.save_pretrained(tmp_path)
    spec = create_task(configure({"model.source": tmp_path})).spec
    assert spec.parameter_count > 1e9
    assert spec.is_packed


@pytest.mark.parametrize(("model_type", "how"), [("bloom", "padded"), ("deepseek_v32", "one row at a time")])
def test_what_fails_the_probe_is_exact_and_says_so(as_is, run, capsys, model_type, how):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version of transformers lacks {model_type}")
    config = as_is(model_type)
    assert_same_run(run(config), plain_loop(load_plainly(config.model.source), config))
    assert f"{how} rather than packed, since" in capsys.readouterr().out


def test_a_model_that_is_not_packed_is_not_announced_as_compiled(as_is, run, capsys):
    run(as_is("bloom", {"model.compile": "auto", "train.steps": 1}))
    assert "compiled" not in capsys.readouterr().out


@pytest.mark.parametrize("model_type", ["bert", "roberta", "electra"])
def test_a_model_that_sees_later_tokens_is_refused(configure, tmp_path, model_type):
    config = configure({"model.source": write_toy(tmp_path, model_type, is_decoder=False)})
    with pytest.raises(ModelError, match="not a causal model"):
        create_task(config).prepare()


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {}),
        slow("llama", {"lora.rank": 4, "lora.targets": "layers.1.mlp.up_proj", "model.recompute": True}),
        *(slow(model_type, {}) for model_type in THIS_YEARS),
    ],
)
def test_compiled_equals_eager_and_later_packs_compile_nothing(as_is, run, capsys, model_type, changes):
    class Graphs(Callback):
        def __init__(self):
            self.counts = []

        def on_step_end(self, state):
            self.counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    changes = changes | {"train.micro_batch_tokens": 192}
    graphs = Graphs()
    compiled = run(as_is(model_type, changes | {"model.compile": True}), callbacks=[graphs])
    assert "cannot compile" not in capsys.readouterr().out
    assert graphs.counts == graphs.counts[:1] * 3
    assert_same_run(compiled, run(as_is(model_type, changes)))


@pytest.mark.parametrize("model_type", ["gemma4", slow("qwen3_5"), slow("gpt_oss")])
def test_two_ranks_that_recompute_and_resume_equal_one(as_is, run, model_type):
    config = as_is(model_type, {"model.recompute": True})
    run(override(config, {"train.steps": 2}), ranks=2)
    assert_same_run(run(config, ranks=2), run(as_is(model_type)))


@pytest.mark.parametrize("model_type", ["gpt_oss", slow("qwen3_next"), slow("gemma4")])
def test_bf16_follows_fp32(as_is, run, model_type):
    narrow = run(as_is(model_type, {"model.precision": "bf16"}))
    assert column(narrow) == pytest.approx(column(run(as_is(model_type))), rel=2e-2)


@pytest.mark.parametrize("model_type", ["qwen3_5", "llama4"])
def test_the_adapter_of_a_multimodal_model_works_in_the_class_that_it_names(as_is, run, tmp_path, model_type):
    config = as_is(model_type, LORA)
    run(config)
    export(config.output, tmp_path / "merged")
    export(config.output, tmp_path / "adapter", adapter=True)
    base, merged = load_plainly(config.model.source), load_plainly(tmp_path / "merged")
    assert type(base).__name__.endswith("ForConditionalGeneration")
    assert (logits_in_transformers(base, SEQUENCES) - logits_in_transformers(merged, SEQUENCES)).abs().max() > 0.1
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), merged)


@pytest.mark.parametrize("auto_class", ["AutoModelForImageTextToText", "AutoModelForCausalLM"])
def test_an_adapter_made_on_either_class_is_continued(as_is, run, tmp_path, auto_class):
    source = as_is("qwen3_5").model.source
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(getattr(transformers, auto_class).from_pretrained(source), settings).eval()
    adapted.save_pretrained(tmp_path / "start")
    config = as_is("qwen3_5", {"lora.adapter": tmp_path / "start"})
    assert_same_run(run(config), plain_loop(adapted, config))
    export(config.output, tmp_path / "adapter", adapter=True)
    assert_same_logits(peft.PeftModel.from_pretrained(load_plainly(source), tmp_path / "adapter"), adapted)
