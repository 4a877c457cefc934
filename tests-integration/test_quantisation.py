"""4-bit bases, against transformers with bitsandbytes and PEFT, and sources that were published quantised."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from bridge.assembly.files import ModelFiles
from bridge.errors import CheckpointError, ConfigError, ModelError
from bridge.models.language.tiny import write_model
from bridge.training.callbacks import Callback
from bridge.training.check import check
from bridge.training.export import export
from bridge.training.overrides import override
from bridge.training.verify import verify
from harness.marks import slow
from harness.probes import logits_in_transformers
from harness.runs import assert_same_run, chatml_batches, load_plainly, plain_loop, row_loss, stored_tensors

peft = pytest.importorskip("peft")
bitsandbytes = pytest.importorskip("bitsandbytes")

NF4 = {"model.quantize": "nf4"}
SEQUENCES = [list(range(90)), [5, 257, 7]]


def in_4_bits(folder, **options):
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32} | options
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        quantization_config=transformers.BitsAndBytesConfig(**settings),
        dtype=torch.float32,
        attn_implementation="eager",
    )


def without_dropout(model):
    """Not by `eval`, in which bitsandbytes switches to a bf16 kernel on some processors."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model.train()


class FirstGradients(Callback):
    def before_update(self, state):
        if state.step == 0:
            held = [(piece, parameter) for parameter, pieces in state.layout.items() for piece in pieces]
            self.gradients = {piece.name: piece.view(p.main_grad.view(-1)).clone() for piece, p in held}


@pytest.mark.parametrize(("model", "options"), [("llama-biases", {}), ("gpt2", {}), slow("qwen3", {"use_dora": True})])
def test_qlora_equals_peft_on_bitsandbytes(configure, run, toy_model, tmp_path, model, options):
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    adapted = without_dropout(peft.get_peft_model(in_4_bits(toy_model(model)), settings))
    adapted.save_pretrained(tmp_path / "start")
    config = configure(NF4 | {"lora.adapter": tmp_path / "start"}, model)
    first = FirstGradients()
    steps = run(config, callbacks=[first])

    rows = next(chatml_batches(config))
    counts = [int((row["labels"] >= 0).sum()) for row in rows]
    (sum(row_loss(adapted, row) * count for row, count in zip(rows, counts, strict=True)) / sum(counts)).backward()
    for name, gradient in first.gradients.items():
        path = name.removesuffix(".weight")
        expected = adapted.get_parameter(f"base_model.model.{path}.default.weight").grad
        torch.testing.assert_close(gradient, expected, atol=1e-5, rtol=1e-3)
    adapted.zero_grad()
    assert_same_run(steps, plain_loop(adapted, config))

    export(config.output, tmp_path / "adapter", adapter=True)
    export(config.output, tmp_path / "merged")
    reloaded = without_dropout(peft.PeftModel.from_pretrained(in_4_bits(toy_model(model)), tmp_path / "adapter"))
    trained = logits_in_transformers(adapted, SEQUENCES)
    for loaded in (reloaded, load_plainly(tmp_path / "merged")):
        torch.testing.assert_close(logits_in_transformers(loaded, SEQUENCES), trained, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", ["megatron", "transformers"])
def test_experts_are_held_in_4_bits_too(configure, run, toy_model, tmp_path, backend):
    source = toy_model("mixtral", router_aux_loss_coef=0.0)
    rounded = shutil.copytree(source, tmp_path / "rounded")
    tensors = stored_tensors(source)
    for name in [name for name in tensors if "_proj" in name or ".experts." in name]:
        codes, state = bitsandbytes.functional.quantize_4bit(tensors[name], quant_type="nf4")
        tensors[name] = bitsandbytes.functional.dequantize_4bit(codes, state)
    save_file(tensors, rounded / "model.safetensors", {"format": "pt"})

    changes = {"lora.rank": 2, "lora.targets": "q_proj,experts", "model.backend": backend, "optimizer.lr": 1e-2}
    quantised = configure(changes | NF4 | {"model.source": source})
    plain = configure(changes | {"model.source": rounded})
    assert_same_run(run(quantised), run(plain))
    export(quantised.output, tmp_path / "quantised")
    export(plain.output, tmp_path / "plain")
    torch.testing.assert_close(stored_tensors(tmp_path / "quantised"), stored_tensors(tmp_path / "plain"))


def test_tensor_parallelism_keeps_the_blocks_or_is_refused(configure, run, toy_model):
    changes = NF4 | {"lora.rank": 2, "model.source": toy_model("llama-biases", intermediate_size=128, head_dim=32)}
    assert_same_run(run(configure(changes | {"parallel.tensor": 2}), 2), run(configure(changes)))
    with pytest.raises(ConfigError, match=r"would cut those of .*o_proj"):
        run(configure(NF4 | {"lora.rank": 2, "parallel.tensor": 2}), 2)


def test_4_bits_need_lora_and_stay_on_through_a_run(configure, run):
    with pytest.raises(ConfigError, match=r"Add lora\.rank"):
        check(configure(NF4))
    config = configure(NF4 | {"lora.rank": 2, "train.steps": 1})
    run(config)
    with pytest.raises(CheckpointError, match=r"model\.quantize cannot be turned on or off"):
        run(override(config, {"model.quantize": None, "train.steps": 2}))


@pytest.mark.slow
def test_verify_holds_in_4_bits_and_sharded(configure, run):
    results = list(verify(configure(NF4 | {"lora.rank": 2}), 2, launcher=run))
    assert all(result.holds and result.loss_difference is not None for result in results)
    assert results[-1].detail == "2 ranks parallel.shard=true"


def publish(source, folder, tensors, settings):
    shutil.copytree(source, folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def test_a_bitsandbytes_source_trains_as_it_does_in_transformers(configure, run, toy_model, tmp_path):
    published = shutil.copytree(toy_model(), tmp_path / "published")
    in_4_bits(toy_model(), bnb_4bit_use_double_quant=True).save_pretrained(published)
    config = configure(NF4 | {"lora.rank": 2, "train.steps": 1, "model.source": published})
    model = transformers.AutoModelForCausalLM.from_pretrained(published, dtype=torch.float32).train()
    assert run(config)[0]["loss"] == pytest.approx(plain_loop(model, config)[0]["loss"], abs=1e-4)
    export(config.output, tmp_path / "merged")
    assert not hasattr(load_plainly(tmp_path / "merged").config, "quantization_config")


def test_8_bit_rows_are_read(toy_model, tmp_path):
    published = shutil.copytree(toy_model(), tmp_path / "published")
    in_4_bits(toy_model(), load_in_4bit=False, load_in_8bit=True).save_pretrained(published)
    weights = ModelFiles(str(published)).weights
    original = stored_tensors(toy_model())
    assert weights.shapes.keys() == original.keys()
    for name, tensor in original.items():
        torch.testing.assert_close(weights.tensor(name), tensor, atol=tensor.abs().max().item() / 200, rtol=0)


def test_mxfp4_experts_are_read_as_transformers_reads_them(configure, run, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    shape = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "num_hidden_layers": 2}
    source = write_model(tmp_path / "source", "gpt_oss", router_aux_loss_coef=0.0, **shape)
    plain = stored_tensors(source)
    packed = dict(plain)
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in plain if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8, generator=generator)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(plain, source / "model.safetensors", {"format": "pt"})
    published = publish(source, tmp_path / "published", packed, {"quant_method": "mxfp4"})

    config = configure({"model.source": published, "train.steps": 2})
    assert_same_run(run(config), plain_loop(load_plainly(source), config))
    export(config.output, tmp_path / "export")
    load_plainly(tmp_path / "export")


def test_fp8_blocks_are_read_to_their_ragged_edges(toy_model, tmp_path):
    name = "model.layers.0.mlp.down_proj.weight"
    tensors = stored_tensors(toy_model())
    codes = (tensors[name] * 100).to(torch.float8_e4m3fn)
    scales = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    settings = {"quant_method": "fp8", "weight_block_size": [48, 64]}
    published = publish(toy_model(), tmp_path / "a", tensors | {name: codes, f"{name}_scale_inv": scales}, settings)
    weights = ModelFiles(str(published)).weights
    expected = codes.float()
    expected[:48, 64:] *= 2
    expected[48:, :64] *= 3
    expected[48:, 64:] *= 4
    assert weights.shapes.keys() == tensors.keys()
    assert torch.equal(weights.tensor(name), expected)

    without_scales = publish(toy_model(), tmp_path / "b", tensors | {name: codes}, settings)
    with pytest.raises(ModelError, match=r"down_proj\.weight is not quantised as its config says"):
        ModelFiles(str(without_scales)).weights.tensor(name)


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors", "fp8"])
def test_other_kinds_are_refused_from_the_config_alone(configure, toy_model, tmp_path, method):
    published = publish(toy_model(), tmp_path / "published", {}, {"quant_method": method})
    (published / "model.safetensors").unlink()
    with pytest.raises(ModelError, match=f"is quantised by {method}"):
        check(configure({"model.source": published}))
