"""Sharded weights, 4-bit weights and offloading for the diffusion models and BAGEL."""

import json
import shutil

import bitsandbytes
import diffusers
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from bridge.errors import ConfigError
from bridge.training.checkpoint.reader import Checkpoint
from bridge.training.export import export
from bridge.training.overrides import override
from bridge.training.task import create_task
from harness import bagel, diffusion
from harness.diffusion import assert_same_picture
from harness.marks import slow
from harness.pipelines import toy_config
from harness.runs import assert_same_run, column

LORA = {"lora.rank": 2}
NF4 = LORA | {"model.quantize": "nf4"}
SHOWN = {"train.preview": ["noise"], "sample": {"steps": 3, "width": 32, "height": 32, "frames": 1}}
VALIDATED = {"data.validation_share": 0.25}


def configured(name, output, changes):
    if name == "bagel":
        # Packs are cut in several parts, and not the same number on each rank.
        return bagel.tiny_config(output, {"train.steps": 2, "train.micro_batch_tokens": 128} | changes)
    if name in ("wan", "flux"):
        return diffusion.tiny_config(name, output, {"train.steps": 2} | changes)
    return toy_config(name, output, changes)


@pytest.mark.parametrize(
    ("name", "ranks", "changes"),
    [
        ("wan2.2", 2, SHOWN | {"model.recompute": True}),
        ("bagel", 2, {"train.batch_size": 3}),
        slow("wan", 2, SHOWN | VALIDATED | NF4),
        slow("wan", 3, SHOWN | VALIDATED | {"model.recompute": True, "model.keep_attention": True}),
        slow("flux", 2, NF4 | {"model.recompute": "keep_attention"}),
        slow("flux", 3, SHOWN),
        slow("bagel", 3, NF4 | {"model.recompute": True, "model.offload": True}),
        slow("bagel", 3, {"model.freeze": "vit,understanding", "model.recompute": "keep_attention"}),
        slow("wan2.2", 3, SHOWN | NF4 | {"model.expert": "high_noise"}),
        slow("wan2.2", 3, {"train.steps": 4, "train.batch_size": 1, "ema.decay": 0.5}),
        slow("wan2.2-i2v", 3, LORA),
        slow("wan2.2-5b", 2, {}),
        slow("wan2.1-i2v", 2, NF4),
        slow("qwen-image", 2, SHOWN),
        slow("qwen-image", 3, NF4 | {"model.recompute": True, "model.offload": True}),
        slow("kontext", 2, LORA | {"lora.dora": True}),
        slow("flux2", 2, {"model.recompute": True}),
        slow("flux2-klein", 3, NF4 | SHOWN),
    ],
)
def test_a_sharded_run_equals_one_process(run, tmp_path, name, ranks, changes):
    saving = {key: value for key, value in changes.items() if key.endswith(("recompute", "offload", "keep_attention"))}
    plain = {key: value for key, value in changes.items() if key not in saving}
    single = run(configured(name, tmp_path / "1", plain))
    sharded = run(configured(name, tmp_path / "n", changes | {"parallel.shard": True}), ranks=ranks)
    assert_same_run(sharded, single)
    assert sharded[-1].get("val_loss") == pytest.approx(single[-1].get("val_loss"), abs=1e-4)
    if "train.preview" in changes:
        assert_same_picture(*(Image.open(tmp_path / folder / "previews/step-2-1.png") for folder in "1n"))
    if "train.preview" in changes and "lora.rank" in changes:
        kept = (load_file(min((tmp_path / folder).glob("adapters/step-2/pytorch*"))) for folder in "1n")
        torch.testing.assert_close(*kept, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wan", "bagel"])
def test_sharding_beside_tensor_parallelism(run, tmp_path, name):
    sharded = run(configured(name, tmp_path / "4", {"parallel": {"shard": True, "tensor": 2}}), ranks=4)
    assert_same_run(sharded, run(configured(name, tmp_path / "1", {})))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wan", "wan2.1-i2v", "flux2", "bagel"])
def test_sharding_in_bf16(run, tmp_path, name):
    narrow = {"model.precision": "bf16"}
    sharded = run(configured(name, tmp_path / "2", narrow | {"parallel.shard": True}), ranks=2)
    single = run(configured(name, tmp_path / "1", narrow))
    assert column(sharded) == pytest.approx(column(single), rel=2e-2)
    assert column(sharded, "grad_norm") == pytest.approx(column(single, "grad_norm"), rel=5e-2)


def rounded_copy(source, folder, names):
    """The model with these weights as bitsandbytes restores them from 4 bits."""
    shutil.copytree(source, folder)
    for path in [*folder.glob("transformer*/*.safetensors"), *folder.glob("ema.safetensors")]:
        tensors = load_file(path)
        for name in tensors.keys() & names:
            codes, state = bitsandbytes.functional.quantize_4bit(tensors[name], quant_type="nf4")
            tensors[name] = bitsandbytes.functional.dequantize_4bit(codes, state).view(tensors[name].shape)
        save_file(tensors, path, {"format": "pt"})
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["bagel", "qwen-image", *map(slow, ["wan", "flux", "wan2.2", "wan2.2-5b", "wan2.1-i2v", "kontext", "flux2"])],
)
def test_a_4_bit_run_equals_one_on_rounded_weights_and_exports_what_it_trained(run, tmp_path, name):
    config = configured(name, tmp_path / "nf4", NF4 | {"checkpoint": {"every": 1, "keep": None}, "optimizer.lr": 1e-2})
    steps = run(config)
    held = Checkpoint(tmp_path / "nf4/checkpoints/step-1").quantised
    assert len(held) > 10
    source = rounded_copy(config.model.source, tmp_path / "model", {name.split("_noise.")[-1] for name in held})
    rounded = override(config, {"model.source": source, "model.quantize": None, "output": tmp_path / "rounded"})
    assert_same_run(steps, run(rounded))
    export(config.output, tmp_path / "export", step=1)
    assert create_task(config).reference_loss(tmp_path / "export", 2) == pytest.approx(steps[1]["loss"], abs=1e-4)


def test_a_transformer_that_was_published_in_4_bits(run, tmp_path):
    config = toy_config("flux2-klein", tmp_path / "rounded", LORA | {"train.steps": 1})
    published = shutil.copytree(config.model.source, tmp_path / "published")
    # diffusers quantises only on a GPU, so this writes what its layers would save.
    path = published / "transformer/diffusion_pytorch_model.safetensors"
    tensors = load_file(path)
    names = {name for name, tensor in tensors.items() if tensor.ndim == 2}
    for name in names:
        tensors[name], state = bitsandbytes.functional.quantize_4bit(tensors[name], quant_type="nf4")
        tensors |= {f"{name}.{key}": value.clone() for key, value in state.as_dict(packed=True).items()}
    save_file(tensors, path)
    settings = diffusers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4").to_dict()
    path = published / "transformer/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))
    rounded = rounded_copy(config.model.source, tmp_path / "model", names)
    steps = run(override(config, {"model.source": published, "output": tmp_path / "run"}))
    assert_same_run(steps, run(override(config, {"model.source": rounded})))
    export(tmp_path / "run", tmp_path / "export")
    assert (
        "quantization_config"
        not in diffusers.Flux2KleinPipeline.from_pretrained(tmp_path / "export").transformer.config
    )


def test_modules_trained_whole_are_exported_merged_only(run, tmp_path):
    config = toy_config("qwen-image", tmp_path / "run", LORA | {"lora.train_whole": "txt_norm", "train.steps": 1})
    run(config)
    with pytest.raises(ConfigError, match="Export without --adapter"):
        export(config.output, tmp_path / "adapter", adapter=True)
    export(config.output, tmp_path / "merged")
    file = "transformer/diffusion_pytorch_model.safetensors"
    before, after = (
        load_file(f"{model}/{file}")["txt_norm.weight"] for model in (config.model.source, tmp_path / "merged")
    )
    assert (after - before).abs().max() == pytest.approx(1e-3, rel=0.01)
