"""Tells which model folders are this package's, and keeps an export's video settings."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from bridge.errors import ModelError
from bridge.models.nemotron_omni.config import VIDEO_SETTINGS, MediaConfig, MediaDataConfig, OmniConfig, VlmConfig
from bridge.training.config import ModelConfig
from bridge.training.overrides import override
from bridge.training.versioned import read_versioned, write_versioned

FORMAT = 1
COMPOSITION_FILE, MEDIA_FILE = "omni.json", "bridge_media.json"
NEMOTRON_OMNI = "nemotron_h_omni"


def save_video_settings(data: MediaDataConfig, folder: Path) -> None:
    write_versioned(folder / MEDIA_FILE, FORMAT, data.model_dump(include=VIDEO_SETTINGS))


def _stored(model: ModelConfig, name: str) -> dict[str, Any]:
    from bridge.models.language.files import ModelFiles

    with suppress(ModelError):  # whoever loads the model says what is wrong with it
        return ModelFiles(str(model.source), revision=model.revision).json(name)
    return {}


def _kind(model: ModelConfig) -> type[MediaConfig] | None:
    if Path(str(model.source), COMPOSITION_FILE).expanduser().is_file():
        return OmniConfig
    if "vision_config" not in (config := _stored(model, "config.json")):
        return None
    if config.get("model_type") == NEMOTRON_OMNI:
        return OmniConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as KNOWN

    has_processor = _stored(model, "processor_config.json") or _stored(model, "preprocessor_config.json")
    return VlmConfig if has_processor and config.get("model_type") in KNOWN else None


def recognise(model: ModelConfig) -> MediaConfig | None:
    if (kind := _kind(model)) is None:
        return None
    file = Path(str(model.source), MEDIA_FILE).expanduser()
    data = read_versioned(file, FORMAT, ModelError) if file.is_file() else {}
    return override(kind(), {"model": model.model_dump(), "data": data})
