"""The models that run in diffusers' own modules, against their pipelines."""

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from bridge.data.media import read_frames
from bridge.diffusion.tiny import write_clips
from bridge.errors import UserError
from bridge.training.export import export, generate
from bridge.training.preparing import write_shards
from bridge.training.recipes import load_config
from bridge.training.sampling import Request
from bridge.training.task import create_task
from bridge.training.verify import verify
from harness.diffusion import assert_same_picture, at_first_gradient
from harness.docs import blocks
from harness.inspection import features, inspected, read_statistics
from harness.marks import slow
from harness.pipelines import REFERENCES, TOYS, aura_flow_pipeline, toy_config, toy_files, toy_rows
from harness.runs import assert_same_run, column

PROMPT = "more noise"
EVERY_MODEL = pytest.mark.parametrize(
    "name", [name if name in ("wan2.2-i2v", "qwen-image", "flux2") else slow(name) for name in TOYS]
)


def load_pipeline(folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def with_image_input(pipeline):
    """The 5B is released as a WanPipeline, and takes a picture in the other one."""
    return diffusers.WanImageToVideoPipeline(**pipeline.components, expand_timesteps=True)


def call_options(pipeline, config, pictures, width, height, frames):
    options = {"width": width, "height": height, "max_sequence_length": config.model.text_length or 512}
    if "Wan" in type(pipeline).__name__:
        return options | {"num_frames": frames} | ({"image": pictures[0]} if pictures else {})
    if isinstance(pipeline, diffusers.FluxKontextPipeline):
        return options | {"image": pictures[0], "max_area": width * height, "_auto_resize": False}
    return options | ({"image": pictures} if pictures else {})


def clean_latents(pipeline, frames):
    """As the pipeline holds latents while it denoises: a video's as they are, an image's as tokens."""
    pixels = torch.from_numpy(frames).permute(3, 0, 1, 2)[None] / 127.5 - 1
    if hasattr(pipeline, "_encode_vae_image"):
        return pipeline._encode_vae_image(pixels[:, :, 0], None)[:, :, None]
    mean, std = (torch.tensor(pipeline.vae.config[f"latents_{key}"]).view(-1, 1, 1, 1) for key in ("mean", "std"))
    return (pipeline.vae.encode(pixels).latent_dist.mode() - mean) / std


def as_tokens(pipeline, latents):
    if "Wan" in type(pipeline).__name__:
        return latents
    image = latents[:, :, 0].contiguous()
    return pipeline._pack_latents(image, *([] if "Flux2" in type(pipeline).__name__ else image.shape))


class CalledError(Exception):
    pass


def first_call(pipeline, **options):
    """The arguments that the pipeline gives its transformer."""

    def stop(module, positional, keywords):
        raise CalledError(keywords)

    with pipeline.transformer.register_forward_pre_hook(stop, with_kwargs=True), pytest.raises(CalledError) as called:
        pipeline(**options)
    return called.value.args[0]


def errors_in_diffusers(name, pipeline, config, row, example):
    """From the row's files. Only the noise, its level, and whether the 5B is given a frame come from Bridge."""
    data = toy_files(name) / "data"
    is_video = name.startswith("wan")
    length = 4 * example.target.shape[1] - 3
    frames = (
        read_frames(data / row["file"], range(length)) if is_video else np.array(Image.open(data / row["file"]))[None]
    )
    pictures = [Image.open(data / file) for file in row.get("source", [])]
    has_first_frame = example.clip.conditions.first_frame is not None
    if "i2v" in name or has_first_frame:
        pictures = [Image.fromarray(frames[0])]
    if has_first_frame:
        pipeline = with_image_input(pipeline)

    level = example.timestep / 1000
    noise = (example.clip.latents + (1 - level) * example.target)[None]
    with torch.no_grad():
        clean = clean_latents(pipeline, frames)
    noisy = (1 - level) * clean + level * noise
    options = call_options(pipeline, config, pictures, frames.shape[2], frames.shape[1], len(frames))
    given = noisy[:, :, 0] if name.startswith("flux2") else as_tokens(pipeline, noisy)
    arguments = first_call(pipeline, prompt=row["caption"], latents=given, **options)
    arguments["timestep"] = (arguments["timestep"] > 0) * (example.timestep if is_video else level)

    is_low_noise = example.timestep < 1000 * (pipeline.config.get("boundary_ratio") or 0)
    output = (pipeline.transformer_2 if is_low_noise else pipeline.transformer)(**arguments)[0]
    target = as_tokens(pipeline, noise - clean)
    errors = (output[:, : target.shape[1]] - target).square()
    return errors[:, :, 1:] if has_first_frame else errors


@EVERY_MODEL
def test_loss_and_gradients_equal_a_plain_loop(name, tmp_path):
    config = toy_config(name, tmp_path, {"model.recompute": name in ("wan2.2", "flux2", "qwen-image")})

    def look(state):
        gradients = {
            p.name: p.view(w.main_grad.view(-1)).cpu().clone() for w, pieces in state.layout.items() for p in pieces
        }
        packs = state.batch.micro_batches
        losses = [state.task.forward_step(state, iter([pack]), state.model[0].module)[0].item() for pack in packs]
        return state.task.examples(1), sum(losses) / sum(int(pack.loss_count) for pack in packs), gradients

    examples, loss, gradients = at_first_gradient(config, look)
    pipeline = load_pipeline(config.model.source)
    errors = [errors_in_diffusers(name, pipeline, config, *pair) for pair in zip(toy_rows(name), examples, strict=True)]
    if name.startswith("wan"):
        weights = [1 + 2.5 * example.timestep / 1000 for example in examples]
        expected = torch.cat([error.flatten() * weight for error, weight in zip(errors, weights, strict=True)]).mean()
    else:
        expected = torch.stack([error.mean() for error in errors]).mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)

    experts = {"": pipeline.transformer}
    if pipeline.config.get("boundary_ratio"):
        experts = {"high_noise.": pipeline.transformer, "low_noise.": pipeline.transformer_2}
    assert all(model.proj_out.weight.grad is not None for model in experts.values())
    if name == "wan2.2-5b":
        assert {example.clip.conditions.first_frame is None for example in examples} == {True, False}
    wanted = {
        prefix + key: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for prefix, model in experts.items()
        for key, parameter in model.named_parameters()
    }
    torch.testing.assert_close(gradients, wanted, atol=1e-5, rtol=1e-4)


def picture_files(name, folder):
    """What a sample is given: as many as the first row has."""
    count = REFERENCES[name][0] if name in REFERENCES else int("i2v" in name or "5b" in name)
    generator = np.random.default_rng(0)
    for number in range(count):
        Image.fromarray(generator.integers(256, size=(64, 64, 3), dtype=np.uint8)).save(folder / f"given-{number}.png")
    return [folder / f"given-{number}.png" for number in range(count)]


def sample_in(pipeline, name, config, files):
    if name == "wan2.2-5b":
        pipeline = with_image_input(pipeline)
    options = call_options(pipeline, config, [Image.open(file) for file in files], 64, 64, 5)
    options |= {"num_inference_steps": 4, "generator": torch.Generator().manual_seed(0), "output_type": "pil"}
    if name == "qwen-image":
        options["negative_prompt"] = ""
    if name == "wan2.2":
        options["guidance_scale_2"] = 2
    output = pipeline(prompt=PROMPT, **options)
    return np.concatenate(output.frames[0], axis=1) if name.startswith("wan") else np.asarray(output.images[0])


def sample_settings(name):
    settings = {"width": 64, "height": 64, "steps": 4, "frames": 5 if name.startswith("wan") else 1}
    return settings | ({"low_noise_guidance": 2} if name == "wan2.2" else {})


def load_adapter(pipeline, folder, stem="pytorch_lora_weights"):
    if not pipeline.config.get("boundary_ratio"):
        pipeline.load_lora_weights(folder, weight_name=f"{stem}.safetensors")
        return
    pipeline.load_lora_weights(folder, "high", weight_name=f"{stem}_high_noise.safetensors")
    pipeline.load_lora_weights(folder, "low", weight_name=f"{stem}_low_noise.safetensors", load_into_transformer_2=True)


@EVERY_MODEL
def test_exports_and_adapters_sample_in_the_pipeline(run, tmp_path, name):
    files = picture_files(name, tmp_path)
    config = toy_config(name, tmp_path / "run", {"lora.rank": 2, "optimizer.lr": 3e-2, "sample": sample_settings(name)})
    run(config)
    export(config.output, tmp_path / "merged")
    export(config.output, tmp_path / "adapter", adapter=True)
    (path,) = generate(tmp_path / "merged", [Request(PROMPT, tuple(files), out=tmp_path / "sample.png", seed=0)])
    own = np.asarray(Image.open(path))
    assert_same_picture(own, sample_in(load_pipeline(tmp_path / "merged"), name, config, files))

    pipeline = load_pipeline(config.model.source)
    assert np.abs(sample_in(pipeline, name, config, files).astype(int) - own).max() > 4
    load_adapter(pipeline, tmp_path / "adapter")
    assert_same_picture(own, sample_in(pipeline, name, config, files))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wan2.2-5b", "wan2.2", "kontext", "qwen-image"])
def test_verify_passes(run, tmp_path, name):
    results = list(verify(toy_config(name, tmp_path, {"model.layers": 1}), 2, launcher=run))
    assert [result.name for result in results if result.loss_difference is None or not result.holds] == []


@pytest.mark.parametrize("name", ["wan2.1-i2v", "flux2", slow("qwen-image"), slow("kontext"), slow("wan2.2-5b")])
def test_bf16_follows_fp32(run, tmp_path, name):
    short = {"train.steps": 1, "lora.rank": 2}
    wide, narrow = (run(toy_config(name, tmp_path / p, short | {"model.precision": p})) for p in ("fp32", "bf16"))
    assert column(narrow) == pytest.approx(column(wide), rel=2e-2)
    assert column(narrow, "grad_norm") == pytest.approx(column(wide, "grad_norm"), rel=5e-2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wan2.2-5b", "qwen-image", "kontext", "flux2"])
def test_compiled_blocks_change_nothing(run, tmp_path, name, capsys):
    changes = {"model.layers": 1, "lora.rank": 2}
    eager, compiled = (run(toy_config(name, tmp_path / str(c), changes | {"model.compile": c})) for c in (False, True))
    assert "cannot compile" not in capsys.readouterr().out
    assert_same_run(compiled, eager)


def test_keeping_attention_is_noted_to_be_whole_recomputation(tmp_path):
    kept, whole = (
        create_task(toy_config("qwen-image", tmp_path, {"model.recompute": way})) for way in ("keep_attention", True)
    )
    assert any("recomputes whole blocks" in notice for notice in kept.check_settings())
    assert kept.estimate_memory(1, 4096) == whole.estimate_memory(1, 4096)


def test_inspection_changes_nothing(run, tmp_path):
    plain = run(toy_config("wan2.2", tmp_path / "plain"))
    assert_same_run(run(toy_config("wan2.2", tmp_path / "seen", inspected(features()))), plain)
    layers = read_statistics(tmp_path / "seen")[1]
    assert any(
        "transformer_2.blocks.1.attn1.to_q" in layer and "activation" in roles for layer, roles in layers.items()
    )


def test_one_expert_is_trained_on_its_own_levels_and_the_other_is_kept(run, tmp_path):
    shown = {"train.preview": [PROMPT], "sample": sample_settings("wan2.2") | {"frames": 1}}
    config = toy_config("wan2.2", tmp_path / "run", shown | {"model.expert": "low_noise"})
    task = create_task(config)
    assert 0 < max(example.timestep for step in range(1, 9) for example in task.examples(step)) < 875
    assert task.summary().trainable.keys() == {"low_noise"}
    run(config)
    export(config.output, tmp_path / "export")
    for folder, is_kept in (("transformer", True), ("transformer_2", False)):
        before, after = (
            load_file(f"{model}/{folder}/diffusion_pytorch_model.safetensors")
            for model in (config.model.source, tmp_path / "export")
        )
        assert all(torch.equal(before[name], after[name]) for name in before) == is_kept
    (path,) = generate(tmp_path / "export", [Request(PROMPT, out=tmp_path / "sample.png", seed=0)])
    assert_same_picture(Image.open(path), Image.open(tmp_path / "run/previews/step-2-1.png"))


def test_a_preview_is_given_its_pictures_and_takes_their_shape(run, tmp_path):
    picture = toy_files("flux2") / "data/0-1.png"
    shown = {"train.preview": [PROMPT, "plain"], "train.preview_images": [picture, []], "sample.steps": 2}
    config = toy_config("flux2", tmp_path / "run", shown | {"train.steps": 1})
    run(config)
    previews = [Image.open(tmp_path / f"run/previews/step-1-{number}.png") for number in (1, 2)]
    assert [preview.size for preview in previews] == [(32, 48), (64, 32)]
    (path,) = generate(config.output, [Request(PROMPT, (picture,), out=tmp_path / "sample.png", seed=0)])
    assert_same_picture(Image.open(path), previews[0])


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("kontext", {"train.preview": ["a"]}, "gives a prompt 0 pictures, and FLUX.1 Kontext takes 1"),
        ("kontext", {"train.preview": ["a"], "train.preview_images": "absent.png"}, "absent.png"),
        ("qwen-image", {"model.expert": "low_noise"}, "has one transformer"),
        ("qwen-image", {"model.text_encoder": "t5"}, "replaces a T5, and Qwen-Image has none"),
        ("qwen-image", {"flow.first_frames": 0.5}, "for Wan 2.2 5B"),
        ("qwen-image", {"sample.low_noise_guidance": 2}, "two experts"),
        ("wan2.2", {"model.expert": "high_noise", "flow.sigma_max": 0.5}, "almost no noise level"),
        ("wan2.2", {"model.recompute": True, "model.keep_attention": True}, "is for Wan 2.1"),
        ("wan2.2", {"lora.adapter": "a_high_noise.safetensors", "model.expert": "low_noise"}, "the other expert"),
        ("wan2.2", {"lora.adapter": "one.safetensors"}, "Set model.expert"),
        ("wan2.1-i2v", {"model.text_length": 64}, "must be 512"),
    ],
)
def test_settings_that_do_not_fit_the_model(tmp_path, name, changes, message):
    with pytest.raises(UserError, match=message):
        create_task(toy_config(name, tmp_path, changes)).prepare()


@pytest.mark.parametrize(
    ("name", "prepared_for", "message"),
    [
        ("wan2.2", "wan2.2-i2v", "has 1 reference pictures, and Wan takes none"),
        ("wan2.2-i2v", "wan2.2", "has 0 reference pictures, and Wan image-to-video takes 1"),
        ("wan2.1-i2v", "wan2.2-i2v", "does not have the image features"),
    ],
)
def test_shards_with_other_conditions_are_refused(tmp_path, name, prepared_for, message):
    with pytest.raises(UserError, match=message):
        create_task(toy_config(name, tmp_path, {"data.train": toy_files(prepared_for) / "shards"})).prepare()


def test_the_manuals_new_model_trains_and_samples_as_its_pipeline(run, tmp_path, monkeypatch):
    (code,) = (block for block in blocks("docs/diffusion-reference.md", "python") if "(DiffusionFamily)" in block)
    names = {}
    exec(code, names)
    monkeypatch.setattr("bridge.diffusion.models.choosing.offered", lambda group: [names["AuraFlow"]])
    aura_flow_pipeline().save_pretrained(tmp_path / "model")
    model = {"model.source": str(tmp_path / "model"), "model.text_length": 32}
    write_shards(
        model | {"data.train": write_clips(tmp_path / "photos", [(32, 32, 1)])}, tmp_path / "shards", None, None
    )
    settings = {
        "data.train": tmp_path / "shards",
        "output": tmp_path / "run",
        "train.steps": 2,
        "model.precision": "fp32",
    }
    run(load_config("diffusion", model | settings | {"lora.rank": 2, "optimizer.lr": 3e-2}))
    export(tmp_path / "run", tmp_path / "merged")
    (path,) = generate(tmp_path / "merged", [Request(PROMPT, out=tmp_path / "a.png", seed=0, options={"steps": 3})])

    def sample(folder):
        options = {"width": 32, "height": 32, "num_inference_steps": 3, "guidance_scale": 4, "max_sequence_length": 32}
        return np.asarray(
            load_pipeline(folder)(PROMPT, generator=torch.Generator().manual_seed(0), **options).images[0]
        )

    assert_same_picture(Image.open(path), sample(tmp_path / "merged"))
    assert np.abs(sample(tmp_path / "model").astype(int) - sample(tmp_path / "merged")).max() > 4
