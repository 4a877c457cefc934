"""Toy models and media, made on the spot, for the tiny recipes and for tests."""

import importlib.util
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bridge.data.media_sound import as_wav
from bridge.toys import byte_tokenizer, cached_folder, roughened, write_rows

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else {'image': '<image>', 'video': '<video>', 'audio': '<so_embedding>'}"
    "[part.type] }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOWER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
PARAKEET = TOWER | {"intermediate_size": 48, "subsampling_conv_channels": 8, "num_mel_bins": 128}
_NEMOTRON_H = {
    "hybrid_override_pattern": "ME*-",
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "mamba_num_heads": 8,
    "mamba_head_dim": 8,
    "n_groups": 2,
    "ssm_state_size": 8,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 32,
}
_MEDIA_TOKENS = ("<img>", "</img>", "<image>", "<so_start>", "<so_end>", "<so_embedding>")
_COLOURS = {"red": (220, 40, 40), "green": (40, 180, 60), "blue": (50, 70, 220), "yellow": (230, 220, 50)}
_PITCHES = {"low": 220, "middle": 660, "high": 1980}


def toy_tokenizer() -> tuple[Any, dict[str, Any]]:
    """A byte tokenizer with the media tokens, and the ids that a model's config needs of it."""
    tokenizer = byte_tokenizer((*_MEDIA_TOKENS, "<|im_start|>", "<|im_end|>"), chat_template=TEMPLATE)
    return tokenizer, {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}


def save_toy(folder: Path, build: Callable[[], Any], processor: Any) -> Path:
    roughened(build).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def has_nemotron() -> bool:
    """Whether transformers has Nemotron Omni's config and processor. Older versions lack them."""
    return importlib.util.find_spec("transformers.models.nemotron_h_omni") is not None


def describe_nemotron(patches: tuple[int, int] = (8, 32), **changes: Any) -> tuple[Any, Any]:
    """A toy Nemotron Omni's config and processor.

    `patches` are an image's fewest and most. `changes` update the config, and the inner configs that they name.
    """
    from transformers import ParakeetFeatureExtractor
    from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
    from transformers.models import nemotron_h_omni as omni

    tokenizer, ids = toy_tokenizer()
    sound = {"convolution_bias": False, "projection_hidden_size": 48, "projection_bias": False}
    parts: dict[str, Any] = {
        "text_config": {"model_type": "nemotron_h", **_NEMOTRON_H, **ids},
        "vision_config": {"model_type": "radio", **TOWER, "max_img_size": 128, "video_temporal_patch_size": 2},
        "audio_config": PARAKEET | sound,
    }
    parts = {name: part | changes.pop(name, {}) for name, part in parts.items()}
    settings: dict[str, Any] = {
        "vision_hidden_size": parts["vision_config"]["hidden_size"],
        "projector_hidden_size": 48,
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "audio_token_id": tokenizer.convert_tokens_to_ids("<so_embedding>"),
    }
    fewest_patches, most_patches = patches
    config = omni.NemotronH_Omni_Reasoning_V3_Config(**parts | settings | changes)
    processor = omni.NemotronH_Omni_Reasoning_V3Processor(
        omni.NemotronH_Omni_Reasoning_V3ImageProcessor(min_num_patches=fewest_patches, max_num_patches=most_patches),
        omni.NemotronH_Omni_Reasoning_V3VideoProcessor(
            norm_mean=OPENAI_CLIP_MEAN, norm_std=OPENAI_CLIP_STD, video_target_num_patches=2 * fewest_patches
        ),
        tokenizer,
        ParakeetFeatureExtractor(feature_size=128),
        chat_template=TEMPLATE,
    )
    return config, processor


def _as_released(native: dict[str, Any]) -> dict[str, Any]:
    """A config in the keys of NVIDIA's checkpoint, which came before transformers had the model."""
    kind = "NemotronH_Nano_Omni_Reasoning_V3"
    renamed = {
        "text_config": "llm_config",
        "audio_config": "sound_config",
        "image_token_id": "img_context_token_id",
        "video_token_id": "video_context_token_id",
        "audio_token_id": "sound_context_token_id",
        "vision_hidden_size": "vit_hidden_size",
        "dtype": "torch_dtype",
    }
    released = {renamed.get(key, key): value for key, value in native.items()}
    released["model_type"] = kind
    released["architectures"] = [kind]
    released["auto_map"] = {"AutoConfig": f"configuration.{kind}_Config", "AutoModelForCausalLM": f"modeling.{kind}"}
    released["sound_config"]["model_type"] = "parakeet"
    for key in ("attention_bias", "scale_input"):
        del released["sound_config"][key]
    del released["vision_config"]["model_type"]
    for key in ("layer_types", "layers_block_type", "mtp_layers_block_type", "time_step_limit"):
        released["llm_config"].pop(key, None)
    return released


def write_nemotron(folder: Path, **changes: Any) -> Path:
    """Writes a toy with the released config's keys. The code that its `auto_map` names raises, as it must not run."""
    from transformers import AutoModelForImageTextToText

    config, processor = describe_nemotron(**changes)
    save_toy(folder, lambda: AutoModelForImageTextToText.from_config(config), processor)
    released = _as_released(json.loads((folder / "config.json").read_bytes()))
    released["llm_config"]["hybrid_override_pattern"] = config.text_config.hybrid_override_pattern
    (folder / "config.json").write_text(json.dumps(released, indent=2))
    (folder / "modeling.py").write_text("from .configuration import *\n")
    (folder / "configuration.py").write_text("raise RuntimeError('This toy has no code of its own.')\n")
    return folder


def write_llava(folder: Path) -> Path:
    import transformers

    tokenizer, ids = toy_tokenizer()
    text = {"model_type": "llama", **TOWER, "intermediate_size": 48, "vocab_size": 320, **ids}
    vision = {"model_type": "clip_vision_model", **TOWER, "intermediate_size": 48, "image_size": 32, "patch_size": 8}
    image_token = tokenizer.convert_tokens_to_ids("<image>")
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=image_token)
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE,
    )
    return save_toy(folder, lambda: transformers.LlavaForConditionalGeneration(config), processor)


def picture(colour: str, width: int, height: int, shift: int = 0) -> Image.Image:
    """One colour, shaded so that no two patches are alike."""
    rows, columns = np.mgrid[:height, :width]
    shade = 0.75 + 0.25 * np.sin((columns + 4 * shift) / 7 + rows / 11)
    return Image.fromarray((shade[..., None] * _COLOURS[colour]).astype(np.uint8))


def write_video(path: Path, colour: str, frames: int, size: tuple[int, int] = (64, 48), fps: int = 4) -> None:
    import av

    codec = "libvpx" if path.suffix == ".webm" else "mpeg4"
    width, height = size
    with av.open(str(path), "w") as video:
        stream: Any = video.add_stream(codec, rate=fps, width=width, height=height)
        for number in range(frames):
            frame = av.VideoFrame.from_image(picture(colour, width, height, shift=number))
            video.mux(stream.encode(frame))
        video.mux(stream.encode())


def write_tone(path: Path, pitch: str, seconds: float, rate: int = 16_000) -> None:
    time = np.arange(round(seconds * rate)) / rate
    hiss = 0.02 * np.random.default_rng(len(time)).standard_normal(len(time))
    tone = 0.4 * np.sin(2 * np.pi * _PITCHES[pitch] * time) * np.sin(7 * time)
    Path(path).write_bytes(as_wav(tone + hiss, rate))


def _write_item(folder: Path, kind: str, row: int, place: int) -> tuple[str, str]:
    """Writes one file of a row. Returns its path within `folder`, and the colour or pitch that names it."""
    suffix = {"image": "png", "video": "mp4", "audio": "wav"}[kind]
    file = f"media/{row}-{place}.{suffix}"
    if kind == "audio":
        pitch = list(_PITCHES)[row // 2 % 3]
        write_tone(folder / file, pitch, seconds=0.2 + 0.1 * (row % 7))
        return file, pitch
    colour = list(_COLOURS)[(row + place) % 4]
    if kind == "video":
        write_video(folder / file, colour, frames=2 + row % 7)
    else:
        width = 40 + 24 * (row % 4)
        height = 90 - 16 * ((row + place) % 5)
        picture(colour, width, height).save(folder / file)
    return file, colour


def write_media_rows(folder: Path, count: int = 24) -> None:
    """Writes `mixed.jsonl`, with every mixture of media in turn, and `pictures.jsonl`, without video or sound."""
    mixtures = ["", "image audio", "image video audio", "video", "image image", "audio"]
    (folder / "media").mkdir(parents=True)
    mixed_rows = []
    picture_rows = []
    for row in range(count):
        kinds = mixtures[row % len(mixtures)].split()
        content = []
        names = []
        for place, kind in enumerate(kinds):
            file, name = _write_item(folder, kind, row, place)
            content.append({"type": kind, "path": file})
            names.append(name)
        question = {"role": "user", "content": [*content, {"type": "text", "text": "What is there?"}]}
        answer = {"role": "assistant", "content": ", ".join(names) or "Nothing."}
        chat = {"messages": [question, answer]}
        mixed_rows.append(chat)
        if all(kind == "image" for kind in kinds):
            picture_rows.append(chat)
    write_rows(folder / "mixed.jsonl", mixed_rows)
    write_rows(folder / "pictures.jsonl", picture_rows)


def tiny_files() -> Path:
    """A folder in the cache with `nemotron`, `llava`, `mixed.jsonl` and `pictures.jsonl`."""

    def write(folder: Path) -> None:
        if has_nemotron():
            write_nemotron(folder / "nemotron")
        write_llava(folder / "llava")
        write_media_rows(folder)

    return cached_folder("tiny-omni-2" if has_nemotron() else "tiny-vlm-1", write)
