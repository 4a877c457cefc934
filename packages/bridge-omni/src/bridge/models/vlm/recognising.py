"""Recognises an image-text model by its files, and stores the video settings of an export."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from bridge.errors import ModelError
from bridge.models.language.config_files import NEMOTRON_OMNI, native_type
from bridge.models.vlm.config import VIDEO_SETTINGS, MediaDataConfig
from bridge.settings import user_path
from bridge.training.config import ModelConfig
from bridge.training.versioned import read_versioned, write_versioned

FORMAT = 1
MEDIA_FILE = "bridge_media.json"
TOWER_KEYS = ("vision_config", "audio_config", "thinker_config")
"""A config with one of these is of a model that takes media."""


def save_video_settings(data: MediaDataConfig, folder: Path) -> None:
    """Records in an export how the run chose a video's frames."""
    write_versioned(folder / MEDIA_FILE, FORMAT, data.model_dump(include=VIDEO_SETTINGS))


def saved_video_settings(model: ModelConfig) -> dict[str, Any]:
    """The `data` settings for video that an export was trained with. Empty for any other model."""
    file = user_path(Path(str(model.source), MEDIA_FILE))
    if not file.is_file():
        return {}
    return {"video_sampler": "bridge"} | read_versioned(file, FORMAT, ModelError)  # earlier files do not name theirs


def _stored(model: ModelConfig, name: str) -> dict[str, Any]:
    from bridge.assembly.files import ModelFiles

    with suppress(ModelError):  # whoever loads the model says what is wrong with it
        return ModelFiles(str(model.source), revision=model.revision).json(name)
    return {}


def image_text_type(model: ModelConfig) -> str | None:
    """The model's type, if it takes media and has a processor for them. Otherwise None."""
    config = _stored(model, "config.json")
    if config.keys().isdisjoint(TOWER_KEYS):
        return None
    kind = native_type(config)
    if kind == NEMOTRON_OMNI:
        return NEMOTRON_OMNI
    from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES as KNOWN

    has_processor = _stored(model, "processor_config.json") or _stored(model, "preprocessor_config.json")
    return kind if has_processor and kind in KNOWN else None
