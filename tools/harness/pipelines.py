"""A toy of each pipeline that runs in diffusers' own modules, with its release's parts and keys, and data for it."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from bridge.diffusion import tiny
from bridge.diffusion.pictures import write_sample
from bridge.toys import byte_tokenizer, cached_folder, roughened, write_rows
from bridge.training.recipes import load_config
from bridge.training.task import create_task

TEXT_LENGTH = 256
_MISTRAL_TEMPLATE = (
    "<s>{% for message in messages %}{% if message.role == 'system' %}[SYSTEM_PROMPT]{{ message.content[0].text }}"
    "[/SYSTEM_PROMPT]{% else %}[INST]{{ message.content[0].text }}[/INST]{% endif %}{% endfor %}"
)
_QWEN3_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


def _wan_transformer(seed: int = 0, **settings: Any) -> Any:
    shape = {"num_attention_heads": 2, "attention_head_dim": 16, "text_dim": 32, "ffn_dim": 48, "num_layers": 2}
    return roughened(partial(diffusers.WanTransformer3DModel, **shape | settings), seed)


def _wan(kind: Any, **parts: Any) -> Any:
    usual = tiny.wan_pipeline().components
    return kind(**{name: usual[name] for name in ("tokenizer", "text_encoder", "vae", "scheduler")} | parts)


def _experts(kind: Any, boundary_ratio: float, **settings: Any) -> Any:
    high, low = (_wan_transformer(seed, **settings) for seed in (0, 1))
    return _wan(kind, transformer=high, transformer_2=low, boundary_ratio=boundary_ratio)


def _wan_5b() -> Any:
    sizes = {"base_dim": 4, "decoder_base_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
    layout = {"in_channels": 12, "out_channels": 12, "patch_size": 2, "is_residual": True, "scale_factor_spatial": 16}
    latents = {"z_dim": 6, "latents_mean": [0.1, -0.2] * 3, "latents_std": [0.5, 0.7, 1.2] * 2}
    vae = roughened(partial(diffusers.AutoencoderKLWan, **sizes, **layout, **latents))
    transformer = _wan_transformer(in_channels=6, out_channels=6)
    return _wan(diffusers.WanPipeline, vae=vae, transformer=transformer, expand_timesteps=True)


def _wan_with_clip() -> Any:
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    clip = transformers.CLIPVisionConfig(image_size=16, patch_size=8, projection_dim=4, **sizes)
    return _wan(
        diffusers.WanImageToVideoPipeline,
        transformer=_wan_transformer(in_channels=36, image_dim=8, added_kv_proj_dim=32),
        image_encoder=roughened(partial(transformers.CLIPVisionModelWithProjection, clip)),
        image_processor=transformers.CLIPImageProcessor(size={"height": 16, "width": 16}, do_center_crop=False),
    )


def _flux2(kind: Any, text_encoder: Any, tokenizer: Any, guidance_embeds: bool) -> Any:
    heads = {"num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 4, 4, 4)}
    shape = {"in_channels": 16, "num_layers": 1, "num_single_layers": 2, "joint_attention_dim": 24, **heads}
    vae = {"block_out_channels": [8] * 4, "norm_num_groups": 2, "latent_channels": 4, "layers_per_block": 1}
    return kind(
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        roughened(partial(diffusers.AutoencoderKLFlux2, **vae)),
        roughened(text_encoder),
        tokenizer,
        roughened(partial(diffusers.Flux2Transformer2DModel, **shape, guidance_embeds=guidance_embeds)),
    )


def _flux2_dev() -> Any:
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"model_type": "mistral", "head_dim": 4, **tiny.language_settings(31, 8)}
    config = transformers.Mistral3Config(vision_config={"model_type": "pixtral", **vision}, text_config=text)
    markers = ("<s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[IMG]", "[IMG_BREAK]", "[IMG_END]")
    tokenizer = byte_tokenizer((*markers, "<pad>"), chat_template=None)
    processor = transformers.PixtralProcessor(
        transformers.PixtralImageProcessor(), tokenizer, chat_template=_MISTRAL_TEMPLATE
    )
    encoder = partial(transformers.Mistral3ForConditionalGeneration, config)
    return _flux2(diffusers.Flux2Pipeline, encoder, processor, guidance_embeds=True)


def _flux2_klein() -> Any:
    config = transformers.Qwen3Config(head_dim=4, tie_word_embeddings=True, **tiny.language_settings(28, 8))
    encoder = partial(transformers.Qwen3ForCausalLM, config)
    tokenizer = byte_tokenizer(chat_template=_QWEN3_TEMPLATE)
    return _flux2(diffusers.Flux2KleinPipeline, encoder, tokenizer, guidance_embeds=False)


def aura_flow_pipeline() -> Any:
    """Of a family that only the manual describes."""
    layers = {"num_mmdit_layers": 1, "num_single_dit_layers": 1, "num_attention_heads": 2, "attention_head_dim": 8}
    shape = {"joint_attention_dim": 32, "caption_projection_dim": 16, "pos_embed_max_size": 16, "sample_size": 8}
    encoder, tokenizer = tiny.t5_parts(model_type="umt5")
    vae = tiny.image_autoencoder()
    vae.register_to_config(shift_factor=None)
    transformer = roughened(partial(diffusers.AuraFlowTransformer2DModel, **layers, **shape))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=1.73)
    return diffusers.AuraFlowPipeline(tokenizer, encoder, vae, transformer, scheduler)


TOYS = {
    "wan2.2": partial(_experts, diffusers.WanPipeline, 0.875),
    "wan2.2-i2v": partial(_experts, diffusers.WanImageToVideoPipeline, 0.9, in_channels=36),
    "wan2.2-5b": _wan_5b,
    "wan2.1-i2v": _wan_with_clip,
    "qwen-image": tiny.qwen_image_pipeline,
    "kontext": lambda: diffusers.FluxKontextPipeline(**tiny.flux_pipeline().components),
    "flux2": _flux2_dev,
    "flux2-klein": _flux2_klein,
}
REFERENCES = {"kontext": [1, 1, 1], "flux2": [2, 0, 1], "flux2-klein": [0, 1, 0]}
"""How many each row has."""


def _write_data(folder: Path, name: str) -> None:
    """Noise, at sizes that are buckets, so that no pipeline has to scale it."""
    generator = torch.Generator().manual_seed(0)

    def written(file: str, width: int, height: int, frames: int = 1) -> str:
        pixels = torch.randint(256, (frames, height, width, 3), generator=generator, dtype=torch.uint8)
        write_sample(pixels, folder / file)
        return file

    rows = []
    for number, (width, height, frames) in enumerate([(64, 32, 5), (32, 32, 9), (32, 64, 5)]):
        is_video = name.startswith("wan")
        file = written(f"{number}.mp4", width, height, frames) if is_video else written(f"{number}.png", width, height)
        rows.append({"file": file, "caption": f"noise{' again' * number}"})
        if name in REFERENCES:
            count = REFERENCES[name][number]
            rows[-1]["source"] = [written(f"{number}-{n}.png", 64, 64 + 32 * n) for n in range(count)]
    write_rows(folder / "rows.jsonl", rows)


def _text_length(name: str) -> dict[str, int]:
    return {} if name == "wan2.1-i2v" else {"model.text_length": TEXT_LENGTH}


def toy_files(name: str) -> Path:
    """A folder with the `model`, its `data` and their `shards`."""

    def write(folder: Path) -> None:
        TOYS[name]().save_pretrained(folder / "model")
        _write_data(folder / "data", name)
        data = {"data.train": folder / "data/rows.jsonl", "data.aspect_ratios": [1, 1.5, 2]}
        config = load_config("diffusion", {"model.source": folder / "model", **data, **_text_length(name)})
        create_task(config).write_shards(folder / "shards", None, ())

    return cached_folder(f"pipeline-{name}", write)


def toy_rows(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (toy_files(name) / "data/rows.jsonl").read_text().splitlines()]


def toy_config(name: str, output: Path, changes: dict[str, Any] | None = None) -> Any:
    """Two fp32 steps, each on all three rows."""
    files = toy_files(name)
    defaults = {
        "output": output,
        "model.source": files / "model",
        "model.precision": "fp32",
        "model.compile": False,
        **_text_length(name),
        "data.train": files / "shards",
        "data.shuffle": False,
        "train.steps": 2,
        "train.batch_size": 3,
        "optimizer.lr": 1e-3,
        "logging.tensorboard": False,
    }
    if name in ("wan2.2", "wan2.2-i2v"):
        defaults["flow.logit_mean"] = 1.0  # so that a step has clips for both experts
    if name == "wan2.2-5b":
        defaults["flow.first_frames"] = 0.4
    return load_config("diffusion", defaults | (changes or {}))
