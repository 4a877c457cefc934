"""The diffusers pipeline that a run starts from, with any parts that its config replaces."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import Field

from bridge.diffusion.autoencoder import Autoencoder, open_autoencoder
from bridge.diffusion.components import INDEX_FILE, Component
from bridge.diffusion.config import MAX_TEXT_LENGTH, DiffusionModelConfig, SampleConfig
from bridge.diffusion.models.family import Family
from bridge.diffusion.text import CaptionEncoder, TextModel
from bridge.errors import ConfigError, ModelError
from bridge.settings import Section, user_path
from bridge.training.config import Precision
from bridge.training.overrides import validated
from bridge.training.runtime import hardware
from bridge.training.versioned import require_format

SCHEDULER_FILE, DEFAULTS_FILE = "scheduler_config.json", "bridge.json"
DEFAULTS_FORMAT = 1
TEXT_LENGTH = 512
_LATER_WAN = ("boundary_ratio", "expand_timesteps")


class Defaults(Section):
    """What an export remembers of its run, beyond what diffusers stores."""

    format: int = DEFAULTS_FORMAT
    text_length: int = Field(default=TEXT_LENGTH, ge=2, le=MAX_TEXT_LENGTH)
    precision: Precision | None = None
    sample: SampleConfig = SampleConfig()

    @classmethod
    def read(cls, root: Component) -> Self:
        stored, place = root.json(DEFAULTS_FILE), f"{root}/{DEFAULTS_FILE}"
        require_format(place, stored.get("format"), DEFAULTS_FORMAT, ModelError)
        return validated(cls, stored, f"{place}: ")

    def write(self, folder: Path) -> None:
        (folder / DEFAULTS_FILE).write_text(self.model_dump_json(indent=2, exclude_none=True))


class PipelineSource:
    """Creating one reads nothing."""

    def __init__(self, settings: DiffusionModelConfig, kind: type[Family]) -> None:
        self.settings, self.kind = settings, kind

    @cached_property
    def _index(self) -> dict[str, Any]:
        """The pipeline's parts; nothing for a new model."""
        settings = self.settings
        if settings.source is None:
            if settings.vae and settings.text_encoder:
                return {}
            raise ConfigError(
                f"model.source is not set. Add one such as model.source={self.kind.example_source}, or for a new "
                "model set model.vae and model.text_encoder."
            )
        if user_path(Path(settings.source, "run.json")).exists():
            raise ModelError(f"model.source: {settings.source} is a run. Export it first.")
        index = Component(settings.source, "", settings.revision).json(INDEX_FILE)
        if (found := index.get("_class_name")) != self.kind.pipeline_class:
            raise ModelError(f"model.source: {settings.source} holds a {found}, not a {self.kind.pipeline_class}.")
        if any(map(index.get, _LATER_WAN)):
            raise ModelError(f"model.source: {settings.source} is Wan 2.2, and Bridge trains Wan 2.1.")
        return index

    def _part(self, subfolder: str) -> Component:
        if not self._index or self.settings.source is None:
            raise ConfigError("model.source is not set. Set it, or describe a new model with model.init=random.")
        return Component(self.settings.source, subfolder, self.settings.revision)

    def _has(self, part: str) -> bool:
        return isinstance(entry := self._index.get(part), list) and any(entry)

    @cached_property
    def transformer(self) -> Component:
        return self._part("transformer")

    @cached_property
    def autoencoder(self) -> Autoencoder:
        own = self.settings.vae
        found = open_autoencoder(Component(own, key="model.vae") if own else self._part("vae"), hardware.device_type())
        if found.frame_stride > 1 and not self.kind.makes_video:
            raise ModelError(f"model.vae: {found.component} encodes video. FLUX needs an AutoencoderKL.")
        return found

    @cached_property
    def t5(self) -> TextModel:
        suffix = self.kind.t5_suffix
        if own := self.settings.text_encoder:
            component = Component(own, key="model.text_encoder")
            return TextModel(component, component, suffix)
        return TextModel(self._part(f"text_encoder{suffix}"), self._part(f"tokenizer{suffix}"), suffix)

    @cached_property
    def clip(self) -> TextModel | None:
        """FLUX's second text encoder. A new model has none, and its pooled vector is zero."""
        has_clip = self.kind.t5_suffix and self._has("text_encoder")
        return TextModel(self._part("text_encoder"), self._part("tokenizer"), "") if has_clip else None

    @property
    def dtype(self) -> torch.dtype:
        """Of the text encoders, and of the transformer when it samples. bf16 is used only where it is fast."""
        wanted = self.settings.precision or self.defaults.precision or ("bf16" if torch.cuda.is_available() else "fp32")
        return hardware.dtype_of(wanted if hardware.is_fast_at_bf16() else "fp32")

    @cached_property
    def captions(self) -> CaptionEncoder:
        return CaptionEncoder(self.t5, self.clip, self.text_length, self.kind.masks_text, self.dtype)

    @cached_property
    def defaults(self) -> Defaults:
        is_export = self._index and self._part("").file(DEFAULTS_FILE)
        return Defaults.read(self._part("")) if is_export else Defaults()

    @property
    def text_length(self) -> int:
        """One length for training and sampling: padding is attended to, so its amount changes the output."""
        return self.settings.text_length or self.defaults.text_length

    @cached_property
    def scheduler_settings(self) -> dict[str, Any]:
        stored = self._has("scheduler") and self._part("scheduler").json(SCHEDULER_FILE)
        return stored or self.kind.scheduler_defaults

    @cached_property
    def family(self) -> Family:
        settings, vae, t5 = self.settings, self.autoencoder, self.t5
        is_new = settings.init == "random"
        if is_new and not (self._index or settings.architecture):
            raise ConfigError("A new model needs its sizes in model.architecture, or a model.source to take them from.")
        shape = dict(self.transformer.config) if self._index or not is_new else {}
        if is_new:
            shape |= self.kind.fitting(vae.channels, t5.width) | settings.architecture
        family = self.kind(shape, "model.architecture" if settings.architecture else "model.source")
        if (layers := settings.layers) is not None:
            if layers > (most := max(family.settings[key] for key in family.layer_keys)):
                raise ConfigError(f"model.layers is {layers}, but the model has {most}.")
            family = self.kind(shape | {key: min(layers, family.settings[key]) for key in family.layer_keys})
        for what, given, needed in (
            (f"{vae.component} makes latents with", vae.channels, family.channels),
            (f"{t5.model} makes text with", t5.width, family.text_width),
        ):
            if given != needed:
                raise ModelError(
                    f"{what} {given} channels, and the model takes {needed}. To train a new model for it, set "
                    "model.init=random and leave the channels out of model.architecture."
                )
        return family

    @property
    def pixels_per_patch(self) -> int:
        """What a clip's width and height must be multiples of."""
        return self.autoencoder.stride * self.kind.patch[-1]

    def check_weights(self) -> None:
        """Downloads the transformer, and compares it with its config."""
        weights, whole = self.transformer.weights, self.kind(self.transformer.config).shapes
        unused = [name for name in weights.shapes if name in whole or ".norm_added_q." in name]
        weights.require_exactly(self.family.shapes, unused)

    def frozen_identity(self) -> dict[str, Any]:
        return {"model.vae": self.autoencoder.component.fingerprint, "model.text_encoder": self.captions.fingerprint}

    def identity(self) -> dict[str, Any]:
        settings = self.settings
        return {
            "model.init": settings.init,
            "model.layers": settings.layers,
            "model.source": self.transformer.fingerprint if settings.init == "source" else "random",
            "model.architecture": json.loads(json.dumps(self.family.settings)) if settings.init == "random" else None,
        }
