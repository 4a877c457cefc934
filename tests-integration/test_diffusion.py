"""Wan and FLUX against diffusers, and against themselves on other layouts."""

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bridge.diffusion.data.examples import Caption, Clip, NoisedExample
from bridge.diffusion.data.packing import as_sample, pack_samples
from bridge.diffusion.models.pack import ClipPack
from bridge.errors import CheckpointError, ConfigError
from bridge.training.checkpoint.reader import Checkpoint
from bridge.training.export import export, generate
from bridge.training.overrides import override
from bridge.training.runtime.hardware import device_type
from bridge.training.sampling import Request
from bridge.training.verify import verify
from harness.diffusion import FLUX_TEXT_LENGTH, assert_same_picture, at_first_gradient, tiny_config
from harness.inspection import features, inspected, read_statistics
from harness.runs import assert_same_run, column

PIPELINES = {"wan": diffusers.WanPipeline, "flux": diffusers.FluxPipeline}
PROMPT = "a red square moving up"
BOTH = pytest.mark.parametrize("name", PIPELINES)


def load_pipeline(name, folder):
    pipeline = PIPELINES[name].from_pretrained(folder).to(device_type())
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def by_diffusers(name, model, example, text_length=512):
    """One clip's velocity, with none of Bridge's patching, positions or padding."""
    caption, latents = example.clip.caption, example.clip.latents[None].to(model.device)
    text, timestep = caption.text[None].to(model.device), example.timestep.view(1).to(model.device)
    if name == "wan":
        return model(latents, timestep, F.pad(text, (0, 0, 0, text_length - text.shape[1]))).sample[0]
    flux, (channels, _, rows, columns) = diffusers.FluxPipeline, latents.shape[1:]
    output = model(
        flux._pack_latents(latents[:, :, 0], 1, channels, rows, columns),
        text,
        caption.pooled[None].to(model.device),
        timestep / 1000,
        img_ids=flux._prepare_latent_image_ids(1, rows // 2, columns // 2, model.device, torch.float32),
        txt_ids=torch.zeros(text.shape[1], 3, device=model.device),
        guidance=torch.full_like(timestep, 3.5),
    )
    return flux._unpack_latents(output.sample, rows, columns, 1)[0, :, None]


@torch.no_grad()
def by_bridge(state, examples, text_length, multiple=1):
    family = state.task.source.family
    samples = [as_sample(example, family, text_length, multiple) for example in examples]
    tokens = state.model[0].module(ClipPack.of(pack_samples(samples), 3.5).to(state.runtime.device))
    return [
        family.from_tokens(part[: sample.seq_len_q], sample.latent_shape.tolist())
        for part, sample in zip(tokens.split([sample + 0 for sample in samples]), samples, strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "model"),
    [("wan", {}), ("wan", {"recompute": True, "keep_attention": True}), ("flux", {"recompute": True})],
)
def test_outputs_and_gradients_match_diffusers(name, model, tmp_path):
    config = tiny_config(name, tmp_path, {"model": model})

    def look(state):
        examples = state.task.examples(1)
        gradients = {p.name: p.view(w.main_grad.view(-1)).clone() for w, pieces in state.layout.items() for p in pieces}
        return examples, by_bridge(state, examples, state.task.source.text_length), gradients

    examples, outputs, gradients = at_first_gradient(config, look)
    assert len({e.clip.latents.shape for e in examples}) > 1
    assert len({float(e.timestep) for e in examples}) == len(examples)
    model = load_pipeline(name, config.model.source).transformer
    expected = [by_diffusers(name, model, example) for example in examples]
    torch.testing.assert_close(outputs, expected, atol=1e-4, rtol=0)

    errors = [(output - e.target.to(output)).square() for output, e in zip(expected, examples, strict=True)]
    if name == "wan":
        weights = [1 + 2.5 * float(e.timestep) / 1000 for e in examples]
        torch.cat([error.flatten() * weight for error, weight in zip(errors, weights, strict=True)]).mean().backward()
    else:
        torch.stack([error.mean() for error in errors]).mean().backward()
    wanted = {key: parameter.grad for key, parameter in model.named_parameters()}
    torch.testing.assert_close(gradients, wanted, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("text_length", [8, 7], ids=["whole caption", "padded caption"])
@pytest.mark.parametrize("frames", [(2, 1, 3), (1, 2, 3)], ids=["whole video", "padded video"])
def test_a_pack_equals_its_clips_one_by_one(tmp_path, frames, text_length):
    generator, config = torch.Generator().manual_seed(0), tiny_config("wan", tmp_path)
    sides = [(4, 4), (4, 8), (8, 2)] if frames[0] == 2 else [(6, 6), (4, 4), (2, 6)]
    examples = []
    for count, side, rows, timestep in zip(frames, sides, (3, text_length, 0), (997.0, 10.5, 400.0), strict=True):
        latents, text = torch.randn(16, count, *side, generator=generator), torch.randn(rows, 32, generator=generator)
        examples.append(NoisedExample(Clip(latents, Caption(text)), torch.tensor(timestep), latents))
    assert any(e.clip.latents[0].numel() % 16 for e in examples) == (frames[0] == 1)

    packed = at_first_gradient(config, lambda state: by_bridge(state, examples, text_length, multiple=4))
    model = load_pipeline("wan", config.model.source).transformer
    torch.testing.assert_close(
        packed, [by_diffusers("wan", model, e, text_length) for e in examples], atol=1e-4, rtol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [("wan", {"parallel.tensor": 2}), ("flux", {"lora.rank": 2, "train.batch_size": 3, "model.layers": 1})],
)
def test_verify_passes(run, tmp_path, name, changes):
    results = list(verify(tiny_config(name, tmp_path, changes), 2, launcher=run))
    assert [result.name for result in results if result.loss_difference is None or not result.holds] == []


SHOWN = {"train.preview": [PROMPT], "sample": {"steps": 2, "width": 48, "height": 16, "frames": 1}}


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        ({"context": 2}, {"model.text_length": 31, "data.validation_share": 0.25}),
        ({"tensor": 2}, {"lora": {"rank": 2, "dora": True}, "model.recompute": True}),
        ({"overlap": True}, {"model.init": "random", "train.batch_size": 3, "data.pack": False}),
    ],
)
def test_wan_does_not_depend_on_the_layout(run, tmp_path, layout, changes):
    single = run(tiny_config("wan", tmp_path / "1", changes | SHOWN))
    sharded = run(tiny_config("wan", tmp_path / "2", changes | SHOWN | {"parallel": layout}), ranks=2)
    assert_same_run(sharded, single)
    assert sharded[-1].get("val_loss") == pytest.approx(single[-1].get("val_loss"), abs=1e-4)
    assert_same_picture(*(Image.open(tmp_path / ranks / "previews/step-3-1.png") for ranks in "12"))


def test_a_resumed_run_has_the_same_draws_and_average(run, tmp_path):
    changes = {"ema.decay": 0.5, "flow.caption_dropout": 0.5, "train.steps": 4, "data.validation_share": 0.25}
    whole, parts = (tiny_config("wan", tmp_path / name, changes) for name in ("whole", "parts"))
    expected = run(whole)
    run(override(parts, {"train.steps": 2, "sample": {"scheduler": "euler", "negative_prompt": "blur"}}))
    resumed = run(parts)
    export(parts.output, tmp_path / "export")
    assert "blur" not in (tmp_path / "export/bridge.json").read_text()
    assert "UniPC" in (tmp_path / "export/scheduler/scheduler_config.json").read_text()
    assert column(resumed) == pytest.approx(column(expected), abs=1e-6)
    assert resumed[-1]["val_loss"] == pytest.approx(expected[-1]["val_loss"], abs=1e-6)
    first, second = (Checkpoint(tmp_path / name / "checkpoints/step-4", ema=True) for name in ("whole", "parts"))
    torch.testing.assert_close(*({name: c.weight(name) for name in c.weights} for c in (first, second)))
    assert not torch.equal(first.weight("proj_out.bias"), Checkpoint(first.path).weight("proj_out.bias"))
    with pytest.raises(CheckpointError, match=r"model\.text_length has changed"):
        run(override(parts, {"train.steps": 5, "model.text_length": 64}))


def test_validation_is_at_fixed_noise(run, tmp_path):
    changes = {"optimizer.lr": 0, "train.validate_every": 1, "data.validation_share": 0.25, "train.steps": 2}
    runs = [run(tiny_config("wan", tmp_path / str(seed), changes | {"train.seed": seed})) for seed in (0, 1)]
    assert len({step["loss"] for steps in runs for step in steps}) == 4
    assert len({round(step["val_loss"], 5) for steps in runs for step in steps}) == 1


def sample_in(pipeline, **options):
    generator, size = torch.Generator().manual_seed(0), {"width": 48, "height": 32, "num_inference_steps": 3}
    if isinstance(pipeline, diffusers.WanPipeline):
        frames = pipeline(PROMPT, num_frames=5, generator=generator, output_type="pil", **size, **options).frames[0]
        return np.concatenate(frames, axis=1)
    return pipeline(PROMPT, generator=generator, max_sequence_length=FLUX_TEXT_LENGTH, **size, **options).images[0]


def sample_of(run_or_model, name, folder, **options):
    options = {"width": 48, "height": 32, "steps": 3, "frames": 5 if name == "wan" else 1} | options
    (path,) = generate(run_or_model, [Request(PROMPT, out=folder / "sample.png", seed=0, options=options)])
    return Image.open(path).copy()


@BOTH
def test_pipelines_reproduce_samples_and_previews(run, tmp_path, name):
    shown = {"train.preview": [PROMPT], "sample": {"width": 48, "height": 32, "steps": 3, "frames": 1}}
    logging = {"logging": {"tensorboard": True, "wandb_project": "previews" if name == "flux" else None}}
    run(tiny_config(name, folder := tmp_path / "run", shown | logging))
    export(folder, tmp_path / "export")
    pipeline = load_pipeline(name, tmp_path / "export")
    assert_same_picture(sample_of(folder, name, tmp_path), sample_in(pipeline))

    if name == "wan":
        options, theirs = {"guidance": 2, "negative_prompt": "blur"}, {"guidance_scale": 2, "negative_prompt": "blur"}
    else:
        options = {"guidance": 2, "negative_prompt": "blur", "embedded_guidance": 1.5}
        theirs = {"true_cfg_scale": 2, "negative_prompt": "blur", "guidance_scale": 1.5}
        assert list(folder.glob("wandb/*/files/media/images/preview/*.png"))
    assert_same_picture(sample_of(tmp_path / "export", name, tmp_path, **options), sample_in(pipeline, **theirs))

    preview = folder / "previews/step-3-1.png"
    assert_same_picture(Image.open(preview), sample_of(folder, name, tmp_path, frames=1))
    first, logged = EventAccumulator(str(folder / "tensorboard")).Reload().Images("preview/1")
    assert (first.step, first.encoded_image_string) == (0, (folder / "previews/step-0-1.png").read_bytes())
    assert (logged.step, logged.encoded_image_string) == (3, preview.read_bytes())


@pytest.mark.parametrize(
    ("name", "lora"), [("flux", {"rank": 2, "alpha": 6}), ("wan", {"rank": 2, "dora": True, "targets": "to_q,to_v"})]
)
def test_diffusers_loads_the_adapter(run, tmp_path, name, lora):
    config = tiny_config(name, tmp_path / "run", {"lora": lora, "optimizer.lr": 2e-2, "checkpoint.every": 2})
    steps = run(config)
    export(config.output, tmp_path / "adapter", adapter=True)
    pipeline = load_pipeline(name, config.model.source)
    before = np.asarray(sample_in(pipeline)).astype(int)
    pipeline.load_lora_weights(tmp_path / "adapter", weight_name="pytorch_lora_weights.safetensors")
    after = sample_in(pipeline)
    assert np.abs(before - np.asarray(after)).max() > 4
    assert_same_picture(sample_of(config.output, name, tmp_path), after)

    export(config.output, tmp_path / "earlier", adapter=True, step=2)
    frozen = {"lora.adapter": tmp_path / "earlier", "optimizer.lr": 0}
    assert run(tiny_config(name, tmp_path / "again", frozen))[2]["loss"] == pytest.approx(steps[2]["loss"], abs=1e-4)


def test_previews_run_from_the_start_until_patience_ends_and_keep_their_adapters(run, tmp_path):
    stopping = {"train.patience": 1, "train.validate_every": 1, "data.validation_share": 0.25, "train.steps": 9}
    learning = {"lora.rank": 2, "optimizer.lr": 1.0, "checkpoint.every": 1, "checkpoint.keep": None}
    config = tiny_config("wan", tmp_path / "run", SHOWN | stopping | learning | {"train.preview_every": 100})
    last = len(run(config))
    assert last < 9
    previews = tmp_path / "run/previews"
    assert {path.name for path in previews.iterdir()} == {"step-0-1.png", f"step-{last}-1.png"}
    untrained = sample_of(config.model.source, "wan", tmp_path, **SHOWN["sample"])
    assert_same_picture(Image.open(previews / "step-0-1.png"), untrained)
    assert [path.name for path in (tmp_path / "run/adapters").iterdir()] == [f"step-{last}"]


def test_each_previewed_adapter_is_that_steps_export_from_any_layout(run, tmp_path):
    changes = {"lora.rank": 2, "train.preview_every": 2, "parallel.tensor": 2, "checkpoint": {"every": 2, "keep": None}}
    config = tiny_config("wan", tmp_path / "run", SHOWN | changes)
    run(config, ranks=2)
    for step in (2, 3):
        export(config.output, tmp_path / str(step), adapter=True, step=step)
        for file in ("pytorch_lora_weights.safetensors", "comfyui_lora.safetensors"):
            kept = load_file(tmp_path / f"run/adapters/step-{step}" / file)
            torch.testing.assert_close(kept, load_file(tmp_path / str(step) / file), atol=0, rtol=0)


@BOTH
def test_bf16_follows_fp32(run, tmp_path, name):
    short = {"train.steps": 1, "train.batch_size": 2}
    wide, narrow = (run(tiny_config(name, tmp_path / p, short | {"model.precision": p})) for p in ("fp32", "bf16"))
    assert column(narrow) == pytest.approx(column(wide), rel=2e-2)
    assert column(narrow, "grad_norm") == pytest.approx(column(wide, "grad_norm"), rel=5e-2)
    export(tmp_path / "bf16", tmp_path / "export")
    stored = load_file(tmp_path / "export/transformer/diffusion_pytorch_model.safetensors")
    assert stored["proj_out.weight"].dtype == torch.bfloat16
    assert name == "flux" or stored["scale_shift_table"].dtype == torch.float32
    assert sample_of(tmp_path / "bf16", name, tmp_path, steps=1).height == 32


@BOTH
def test_inspection_changes_nothing(run, tmp_path, name):
    plain = run(tiny_config(name, tmp_path / "plain", {"train.steps": 1}))
    assert_same_run(run(tiny_config(name, tmp_path / "seen", {"train.steps": 1} | inspected(features()))), plain)
    (layers,) = read_statistics(tmp_path / "seen").values()
    assert any("linear_qkv" in layer and "activation" in roles for layer, roles in layers.items())


@pytest.mark.slow
def test_compiled_kernels_change_nothing(run, tmp_path):
    changes = {"model.layers": 1, "train.steps": 2}
    eager, compiled = (
        run(tiny_config("wan", tmp_path / str(c), changes | {"model.compile": c})) for c in (False, True)
    )
    assert_same_run(compiled, eager)


@pytest.mark.parametrize(
    ("name", "layout", "problem"),
    [("flux", {"tensor": 2}, "data parallelism only"), ("wan", {"context": 3}, "divide the model's 4 heads")],
)
def test_impossible_layouts_are_refused(tmp_path, name, layout, problem):
    with pytest.raises(ConfigError, match=problem):
        list(verify(tiny_config(name, tmp_path, {"parallel": layout})))
