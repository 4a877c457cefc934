"""Tells which model folders are this package's."""

from pathlib import Path

from bridge.models.language.config_files import NEMOTRON_OMNI
from bridge.models.nemotron_omni.config import OmniConfig
from bridge.models.vlm.config import MediaConfig, VlmConfig
from bridge.models.vlm.recognising import image_text_type, saved_video_settings
from bridge.settings import user_path
from bridge.training.config import ModelConfig
from bridge.training.overrides import override

FORMAT = 1
COMPOSITION_FILE = "omni.json"


def recognise(model: ModelConfig) -> MediaConfig | None:
    """The `omni` or `vlm` config for a model that takes media. None for any other model."""
    is_composed = user_path(Path(str(model.source), COMPOSITION_FILE)).is_file()
    kind = NEMOTRON_OMNI if is_composed else image_text_type(model)
    if kind is None:
        return None
    config = OmniConfig() if kind == NEMOTRON_OMNI else VlmConfig()
    return override(config, {"model": model.model_dump(), "data": saved_video_settings(model)})
