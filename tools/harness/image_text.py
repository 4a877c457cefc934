"""Toy image-text, audio and omni models with their own processors."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from bridge.models.nemotron_omni.tiny import TEMPLATE
from bridge.toys import byte_tokenizer, roughened
from harness.model_types import small_settings, write_toy

_TURN = ("<|im_start|>", "<|im_end|>")
_QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_ROWS = {"max_position_embeddings": 1024}


def _sections(*sizes: int, **further: Any) -> dict[str, Any]:
    """How many of a head's rotary frequencies follow time, row and column."""
    return _ROWS | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sizes, **further}}


_QWEN = {
    "qwen2_vl": {"text_config": _sections(4, 2, 2), "vision_config": {"embed_dim": 32}},
    "qwen2_5_vl": {
        "text_config": _sections(4, 2, 2),
        "vision_config": {"fullatt_block_indexes": [1], "window_size": 56},
    },
    "qwen3_vl": {
        "text_config": _sections(4, 2, 2, mrope_interleaved=True),
        "vision_config": {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
    },
    "qwen3_5": {
        "text_config": _sections(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.5),
        "vision_config": {"num_position_embeddings": 16},
    },
}


def _write_qwen(folder: Path, model_type: str) -> Any:
    template = TEMPLATE
    for kind in ("image", "video"):
        template = template.replace(f"<{kind}>", f"<|vision_start|><|{kind}_pad|><|vision_end|>")
    tokenizer = byte_tokenizer((*_QWEN_TOKENS.values(), *_TURN), chat_template=template)
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in _QWEN_TOKENS.items()}
    write_toy(folder, model_type, tokenizer, **_QWEN[model_type], **ids)

    is_third = model_type.startswith("qwen3")
    patches = {"size": {"shortest_edge": 64 * 64, "longest_edge": 96 * 96}, "patch_size": 16 if is_third else 14}
    videos = transformers.Qwen3VLVideoProcessor if is_third else transformers.Qwen2VLVideoProcessor
    own = {"qwen2_vl": transformers.Qwen2VLProcessor, "qwen2_5_vl": transformers.Qwen2_5_VLProcessor}
    processor = own.get(model_type, transformers.Qwen3VLProcessor)
    return processor(
        transformers.Qwen2VLImageProcessor(**patches), tokenizer, videos(**patches), chat_template=template
    )


def _write_gemma(folder: Path) -> Any:
    template = TEMPLATE.replace("<image>", _GEMMA_TOKENS["boi_token"])
    specials = (*_GEMMA_TOKENS.values(), *_TURN)
    tokenizer = byte_tokenizer(specials, chat_template=template, extra_special_tokens=_GEMMA_TOKENS)
    ids = {f"{key}_index": tokenizer.convert_tokens_to_ids(token) for key, token in _GEMMA_TOKENS.items()}
    tower = {"image_size": 32, "patch_size": 8}
    write_toy(folder, "gemma3", tokenizer, text_config=_ROWS, vision_config=tower, mm_tokens_per_image=4, **ids)
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    return transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=4)


def _small(model_type: str, tokenizer: Any, **changes: Any) -> dict[str, Any]:
    settings = small_settings(transformers.AutoConfig.for_model(model_type), tokenizer)
    for key, value in changes.items():
        is_inner_config = key in settings and isinstance(value, dict)
        settings[key] = settings[key] | value if is_inner_config else value
    return settings


def _write_qwen_audio(folder: Path) -> Any:
    """With the release's template. It hears two seconds at a time."""
    tokenizer = byte_tokenizer(("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>", *_TURN))
    token = tokenizer.convert_tokens_to_ids("<|AUDIO|>")
    tower = {"max_source_positions": 100, "d_model": 32, "encoder_layers": 2}
    settings = _small("qwen2_audio", tokenizer, text_config=_ROWS, audio_config=tower, audio_token_index=token)
    config = transformers.Qwen2AudioConfig(**settings)
    roughened(lambda: transformers.Qwen2AudioForConditionalGeneration(config)).save_pretrained(folder)
    return transformers.Qwen2AudioProcessor(transformers.WhisperFeatureExtractor(128, chunk_length=2), tokenizer)


def _write_qwen_omni(folder: Path) -> Any:
    """Stored as released: the thinker under a prefix, beside the models that speak, of which here is a tensor each."""
    names = {f"{kind}_token": f"<|{kind.upper()}|>" for kind in ("image", "video", "audio")}
    names |= {
        f"{sense}_{side}_token": f"<|{sense}_{side}|>" for sense in ("vision", "audio") for side in ("bos", "eos")
    }
    template = TEMPLATE.replace("<so_embedding>", "<|audio_bos|><|AUDIO|><|audio_eos|>")
    for kind in ("image", "video"):
        template = template.replace(f"<{kind}>", f"<|vision_bos|><|{kind.upper()}|><|vision_eos|>")
    tokenizer = byte_tokenizer((*names.values(), *_TURN), chat_template=template, extra_special_tokens=names)
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in names.items()}
    thinker = _small(
        "qwen2_5_omni_thinker",
        tokenizer,
        **_QWEN["qwen2_5_vl"],
        audio_config={"output_dim": 64, "d_model": 32, "encoder_layers": 2, "n_window": 20},
        **{f"{kind}_token_index": ids[f"{kind}_token"] for kind in ("image", "video", "audio")},
        **{f"{sense}_start_token_id": ids[f"{sense}_bos_token"] for sense in ("vision", "audio")},
        **{f"{sense}_end_token_id": ids[f"{sense}_eos_token"] for sense in ("vision", "audio")},
    )
    config = transformers.Qwen2_5OmniConfig(thinker_config=thinker, architectures=["Qwen2_5OmniModel"])
    model = roughened(lambda: transformers.Qwen2_5OmniThinkerForConditionalGeneration(config.thinker_config))
    tensors = {
        "thinker." + re.sub(r"^model\.(visual|audio_tower)", r"\1", name).replace(".language_model", ""): tensor
        for name, tensor in model.state_dict().items()
    }
    tensors |= {
        "talker.codec_head.weight": torch.ones(2, 3),
        "token2wav.code2wav_dit_model.proj_out.bias": torch.ones(3),
    }
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "spk_dict.pt").write_bytes(b"voices")
    patches = {"size": {"shortest_edge": 64 * 64, "longest_edge": 96 * 96}}
    parts = transformers.Qwen2VLImageProcessor(**patches), transformers.Qwen2VLVideoProcessor(**patches)
    sound = transformers.WhisperFeatureExtractor(128, chunk_length=4)
    return transformers.Qwen2_5OmniProcessor(*parts, sound, tokenizer, template)


def write_image_text(folder: Path, model_type: str) -> Path:
    """The Qwens take video and number positions in three dimensions. In Gemma 3, an image sees itself whole."""
    own = {"gemma3": _write_gemma, "qwen2_audio": _write_qwen_audio, "qwen2_5_omni": _write_qwen_omni}
    processor = own[model_type](folder) if model_type in own else _write_qwen(folder, model_type)
    processor.save_pretrained(folder)
    return folder
