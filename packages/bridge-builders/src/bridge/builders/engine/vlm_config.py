"""The config of the `oumi-vlm` task. Needs bridge-omni."""

from pydantic import Field

from bridge.builders.engine.config import OumiConfig, OumiDataConfig
from bridge.builders.errors import require_vision_extra

require_vision_extra("task=oumi-vlm")

from bridge.models.vlm.config import MediaDataConfig, VlmConfig, VlmModelConfig  # noqa: E402


class OumiMediaDataConfig(OumiDataConfig, MediaDataConfig):
    pass


class OumiVlmConfig(OumiConfig, VlmConfig):
    task: str = "oumi-vlm"
    model: VlmModelConfig = Field(default_factory=lambda: VlmModelConfig(freeze=[]))
    data: OumiMediaDataConfig = Field(default_factory=OumiMediaDataConfig)
