"""Toy pipelines and clips of a moving shape, made on the spot, for the tiny recipes and for tests."""

import random
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bridge.diffusion.pictures import write_sample
from bridge.toys import byte_tokenizer, cached_folder, roughened

DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
COLOURS = {"red": (240, 70, 60), "green": (70, 220, 90), "blue": (90, 140, 255), "yellow": (245, 220, 70)}
_TEXT_WIDTH = 32
# Width, height and frames. Their token counts are odd, even and a multiple of four, so that layouts must pad.
_SIZES = (48, 48, 9), (32, 32, 5), (48, 32, 1), (32, 48, 9), (16, 16, 5), (48, 48, 1)


def moving_square(width: int, height: int, frames: int, direction: str, colour: str, seed: int) -> Tensor:
    """A clip as uint8 [frames, height, width, 3], in which a square crosses half the picture from a random start."""
    generator = random.Random(seed)
    side = min(width, height) // 3

    def path_along(size: int, sign: int) -> list[int]:
        travel = sign * size // 2
        start = generator.randint(max(-travel, 0), size - side - max(travel, 0))
        return [start + round(travel * number / max(frames - 1, 1)) for number in range(frames)]

    x_sign, y_sign = DIRECTIONS[direction]
    lefts = path_along(width, x_sign)
    tops = path_along(height, y_sign)
    clip = torch.full((frames, height, width, 3), 24, dtype=torch.uint8)
    for frame, x, y in zip(clip, lefts, tops, strict=True):
        frame[y : y + side, x : x + side] = torch.tensor(COLOURS[colour])
    return clip


def write_clips(folder: Path, sizes: list[tuple[int, int, int]], fps: float = 16) -> Path:
    """Writes a clip and its caption for each width, height and number of frames. A single frame is an image."""
    for number, (width, height, frames) in enumerate(sizes):
        direction = list(DIRECTIONS)[number % 4]
        colour = list(COLOURS)[number // 4 % 4]
        suffix = "mp4" if frames > 1 else "png"
        path = folder / f"{number:04d}.{suffix}"
        write_sample(moving_square(width, height, frames, direction, colour, seed=number), path, fps)
        path.with_suffix(".txt").write_text(f"a {colour} square moving {direction}\n")
    return folder


def _tokenizer(**settings: Any) -> Any:
    from tokenizers.processors import TemplateProcessing

    tokenizer = byte_tokenizer(("</s>",), chat_template=None, **settings)
    ending = [("</s>", tokenizer.eos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("$A </s>", special_tokens=ending)
    return tokenizer


def t5_parts(width: int = _TEXT_WIDTH, model_type: str = "t5") -> tuple[Any, Any]:
    """A text encoder and its tokenizer."""
    import transformers

    shape = {"vocab_size": 257, "d_model": width, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    kind = getattr(transformers, f"{model_type.upper()}EncoderModel")
    config = transformers.AutoConfig.for_model(model_type, **shape)
    return roughened(partial(kind, config)), _tokenizer()


def wan_pipeline() -> Any:
    """A toy Wan 2.1 pipeline."""
    import diffusers

    heads = {"num_attention_heads": 4, "attention_head_dim": 16}
    transformer = partial(diffusers.WanTransformer3DModel, **heads, text_dim=_TEXT_WIDTH, ffn_dim=96, num_layers=2)
    vae = partial(diffusers.AutoencoderKLWan, base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5)
    encoder, tokenizer = t5_parts(model_type="umt5")
    return diffusers.WanPipeline(tokenizer, encoder, roughened(vae), scheduler, roughened(transformer))


def image_autoencoder() -> Any:
    """A toy `AutoencoderKL` with a stride of 8."""
    import diffusers

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    shape = {"block_out_channels": [8] * 4, "norm_num_groups": 2, "scaling_factor": 0.36, "shift_factor": 0.12}
    return roughened(partial(diffusers.AutoencoderKL, **blocks, **shape))


def flux_pipeline() -> Any:
    """A toy FLUX.1-dev pipeline."""
    import diffusers
    import transformers

    shape = {
        "in_channels": 16,
        "num_layers": 2,
        "num_single_layers": 1,
        "num_attention_heads": 2,
        "attention_head_dim": 16,
        "axes_dims_rope": (4, 4, 8),
        "joint_attention_dim": _TEXT_WIDTH,
        "pooled_projection_dim": 16,
        "guidance_embeds": True,
    }
    sizes: dict[str, Any] = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    clip = transformers.CLIPTextConfig(vocab_size=257, bos_token_id=0, eos_token_id=256, **sizes)
    return diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        image_autoencoder(),
        roughened(partial(transformers.CLIPTextModel, clip)),
        _tokenizer(model_max_length=77),
        *t5_parts(),
        roughened(partial(diffusers.FluxTransformer2DModel, **shape)),
    )


def language_settings(layers: int, width: int) -> dict[str, Any]:
    """The config of a toy language model that encodes text, with room for the bytes and a few special tokens."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    tokens = {"vocab_size": 272, "bos_token_id": 256, "eos_token_id": 257}
    return {"hidden_size": width, "intermediate_size": 8, "num_hidden_layers": layers, **heads, **tokens}


def qwen_image_pipeline() -> Any:
    """A toy Qwen-Image pipeline."""
    import diffusers
    import transformers

    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e6}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": _TEXT_WIDTH}
    text = language_settings(1, _TEXT_WIDTH) | {"rope_parameters": rope}
    encoder = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    shape = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6)}
    shifts = {"max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}
    transformer = roughened(partial(diffusers.QwenImageTransformer2DModel, **shape, joint_attention_dim=_TEXT_WIDTH))
    transformer.register_to_config(pooled_projection_dim=768)  # the release has it, and diffusers ignores it
    return diffusers.QwenImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, **shifts),
        roughened(partial(diffusers.AutoencoderKLQwenImage, base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)),
        roughened(partial(transformers.Qwen2_5_VLForConditionalGeneration, encoder)),
        byte_tokenizer(),
        transformer,
    )


def tiny_files(name: str) -> Path:
    """A folder in the cache with a `model`, its `clips` and their `shards`."""

    def write(folder: Path) -> None:
        from bridge.diffusion.config import DiffusionConfig
        from bridge.training.task import create_task

        makers = {"wan": wan_pipeline, "flux": flux_pipeline, "qwen-image": qwen_image_pipeline}
        makers[name]().save_pretrained(folder / "model")
        sizes = [(width, height, frames if name == "wan" else 1) for width, height, frames in _SIZES]
        clips = write_clips(folder / "clips", sizes * 2)
        config = DiffusionConfig.model_validate({"model": {"source": folder / "model"}, "data": {"train": clips}})
        create_task(config).write_shards(folder / "shards", None, ())

    return cached_folder(f"{name}-tiny-1", write)
