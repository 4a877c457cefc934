"""Single files and ComfyUI's adapters, against diffusers' converters of the same formats."""

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils
from safetensors.torch import load_file, save_file

from bridge.diffusion import comfy
from bridge.diffusion.models.flux import Flux
from bridge.diffusion.models.original_names import by_original_name, reordered
from bridge.diffusion.single_file import SingleFile
from bridge.errors import UserError
from bridge.nn.pieces import A, B
from bridge.nn.weights import StoredWeights
from bridge.training.export import export, recognise_model
from bridge.training.task import create_task
from harness.diffusion import tiny_config
from harness.pipelines import toy_config
from harness.runs import assert_same_run

CONVERTERS = {
    "wan2.1-i2v": single_file_utils.convert_wan_transformer_to_diffusers,
    "flux2": single_file_utils.convert_flux2_transformer_checkpoint_to_diffusers,
    "kontext": single_file_utils.convert_flux_transformer_checkpoint_to_diffusers,
}


def family_of(name, tmp_path):
    """diffusers' converter for FLUX.1 knows only the release's width, so that one has its rows and two columns."""
    if name != "kontext":
        return create_task(toy_config(name, tmp_path)).source.family
    family = Flux({"num_layers": 1, "num_single_layers": 1, "guidance_embeds": True})
    family.shapes = {name: (shape[0], 2)[: len(shape)] for name, shape in family.shapes.items()}
    return family


def under_original_names(tensors, family):
    groups = by_original_name(tensors, family.original_names).items()
    fused = {original: reordered(original, torch.cat([tensors[name] for name in names])) for original, names in groups}
    return {name.replace("y_norm.weight", "y_norm.scale"): tensor for name, tensor in fused.items()}


@pytest.mark.parametrize("name", CONVERTERS)
def test_a_single_file_is_read_as_diffusers_converts_it(tmp_path, name):
    family = family_of(name, tmp_path)
    tensors = {name: torch.randn(shape) for name, shape in family.shapes.items()}
    original = under_original_names(tensors, family)
    assert not any("attn1" in name or "transformer_blocks" in name or "embedder" in name for name in original)
    save_file(original, tmp_path / "model.safetensors")
    read = SingleFile(tmp_path / "model.safetensors", family)
    torch.testing.assert_close({name: read.tensor(name) for name in read.shapes}, tensors, atol=0, rtol=0)
    torch.testing.assert_close(CONVERTERS[name](original), tensors, atol=0, rtol=0)


def products(adapter, prefix=""):
    layers = [name.removesuffix(A) for name in adapter if name.endswith(A)]
    return {f"{layer.removeprefix(prefix)}weight": adapter[layer + B] @ adapter[layer + A] for layer in layers}


@pytest.mark.parametrize("name", CONVERTERS)
def test_comfyuis_adapter_changes_the_original_weights_alike_and_loads_back(tmp_path, name):
    family = family_of(name, tmp_path)
    adapter = {}
    for weight, shape in family.shapes.items():
        if len(shape) == 2 and "to_k" not in weight:  # so that some fused matrices are adapted in part
            layer = weight.removesuffix("weight")
            adapter |= {layer + A: torch.randn(2, shape[1]), layer + B: torch.randn(shape[0], 2)}
    converted = comfy.from_diffusers(adapter, family)
    zeros = {name: torch.zeros(shape) for name, shape in family.shapes.items()}
    changes = CONVERTERS[name](under_original_names(zeros, family) | products(converted, "diffusion_model."))
    torch.testing.assert_close(changes, zeros | products(adapter))
    save_file(converted, path := tmp_path / "lora.safetensors")
    torch.testing.assert_close(comfy.to_diffusers(StoredWeights("", [path]), family), adapter, atol=0, rtol=0)


def test_kohyas_fused_adapter_is_read_as_diffusers_reads_it(tmp_path):
    family = family_of("kontext", tmp_path)
    stored = {}
    for layer, rows in (("double_blocks_0_img_attn_qkv", 3 * 3072), ("single_blocks_0_linear1", 7 * 3072)):
        parts = {"lora_down.weight": torch.randn(12, 2), "lora_up.weight": torch.randn(rows, 12)}
        stored |= {f"lora_unet_{layer}.{key}": value for key, value in (parts | {"alpha": torch.tensor(3.0)}).items()}
    save_file(stored, path := tmp_path / "lora.safetensors")
    expected = products(diffusers.FluxPipeline.lora_state_dict(stored), "transformer.")
    torch.testing.assert_close(products(comfy.to_diffusers(StoredWeights("", [path]), family)), expected)


def test_wans_comfyui_files_load_in_diffusers_and_continue_the_run(run, tmp_path):
    config = toy_config("wan2.2", tmp_path / "run", {"lora.rank": 2, "optimizer.lr": 2e-2, "checkpoint.every": 1})
    steps = run(config)
    export(config.output, tmp_path / "adapter", adapter=True, step=1)
    for expert in ("high_noise", "low_noise"):
        tensors = load_file(tmp_path / f"adapter/comfyui_lora_{expert}.safetensors")
        assert "diffusion_model.blocks.0.self_attn.q.lora_A.weight" in tensors
        own = tmp_path / f"adapter/pytorch_lora_weights_{expert}.safetensors"
        torch.testing.assert_close(diffusers.WanPipeline.lora_state_dict(dict(tensors)), load_file(own))
        if expert == "low_noise":
            save_file(tensors, own)
    continued = run(toy_config("wan2.2", tmp_path / "again", {"lora.adapter": tmp_path / "adapter", "optimizer.lr": 0}))
    assert continued[1]["loss"] == pytest.approx(steps[1]["loss"], abs=1e-5)


@pytest.fixture
def wan_file(tmp_path):
    """A config, and its transformer's tensors under the original names."""
    config = tiny_config("wan", tmp_path / "folder", {"lora.rank": 2, "train.steps": 1})
    tensors = load_file(f"{config.model.source}/transformer/diffusion_pytorch_model.safetensors")
    return config, under_original_names(tensors, create_task(config).source.family)


def test_a_single_file_trains_and_exports_in_place_of_the_pipelines_transformer(run, tmp_path, wan_file):
    config, original = wan_file
    file = tmp_path / "tuned.safetensors"
    changes = {"lora.rank": 2, "train.steps": 1, "model.source": file, "model.pipeline": config.model.source}
    save_file({f"model.diffusion_model.{name}": t for name, t in original.items()} | {"vae.w": torch.ones(1)}, file)
    assert recognise_model(str(file)).task == "diffusion"
    assert_same_run(run(tiny_config("wan", tmp_path / "file", changes)), run(config))

    save_file(original | {"head.head.bias": original["head.head.bias"] + 1}, file)
    run(tiny_config("wan", tmp_path / "tuned", changes))
    export(tmp_path / "tuned", tmp_path / "export")
    exported = diffusers.WanPipeline.from_pretrained(tmp_path / "export").transformer
    torch.testing.assert_close(exported.proj_out.bias, original["head.head.bias"] + 1)


@pytest.mark.parametrize(
    ("extra", "has_pipeline", "message"),
    [
        ({}, False, "as in model.pipeline=Wan-AI"),
        ({"scaled_fp8": torch.zeros(1)}, True, "is quantised"),
        ({"head.head.bias": torch.zeros(3)}, True, "head.head.bias in .* does not fit model.pipeline"),
        ({"vace_blocks.0.norm.weight": torch.zeros(3)}, True, "does not explain: vace_blocks"),
    ],
)
def test_single_files_that_are_refused(tmp_path, wan_file, extra, has_pipeline, message):
    config, original = wan_file
    save_file(original | extra, file := tmp_path / "model.safetensors")
    changes = {"model.source": file, "model.pipeline": config.model.source if has_pipeline else None}
    with pytest.raises(UserError, match=message):
        create_task(tiny_config("wan", tmp_path, changes)).prepare()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"lora_te1_text_model.alpha": torch.ones(())}, "It also has lora_te1_text_model.alpha"),
        ({"diffusion_model.blocks.0.self_attn.q.alpha": torch.ones(2)}, "alpha in .* is not a number"),
        ({f"diffusion_model.blocks.0.self_attn.q.{A}": torch.ones(2, 5)}, "does not fit the model's matrix"),
        ({f"diffusion_model.blocks.0.self_attn.q.{A}": torch.ones(())}, "does not fit the model's matrix"),
    ],
)
def test_adapters_that_are_refused(tmp_path, extra, message):
    layer = "diffusion_model.blocks.0.self_attn.q"
    save_file(
        {f"{layer}.{A}": torch.ones(2, 64), f"{layer}.{B}": torch.ones(64, 2)} | extra, tmp_path / "a.safetensors"
    )
    with pytest.raises(UserError, match=message):
        create_task(tiny_config("wan", tmp_path, {"lora.adapter": tmp_path / "a.safetensors"})).prepare()
