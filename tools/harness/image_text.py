"""Toy image-text models with their own processors."""

from pathlib import Path
from typing import Any

import transformers

from bridge.models.nemotron_omni.tiny import TEMPLATE
from bridge.toys import byte_tokenizer
from harness.model_types import write_toy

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


def write_image_text(folder: Path, model_type: str) -> Path:
    """The Qwens take video and number positions in three dimensions. In Gemma 3, an image sees itself whole."""
    processor = _write_gemma(folder) if model_type == "gemma3" else _write_qwen(folder, model_type)
    processor.save_pretrained(folder)
    return folder
