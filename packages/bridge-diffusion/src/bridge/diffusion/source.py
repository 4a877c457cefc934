"""The diffusers pipeline that a run starts from, with any parts that its config replaces."""

import hashlib
import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import Field
from torch import Tensor

from bridge.diffusion.autoencoder import Autoencoder, open_autoencoder
from bridge.diffusion.components import INDEX_FILE, Component
from bridge.diffusion.config import MAX_TEXT_LENGTH, DiffusionModelConfig, SampleConfig
from bridge.diffusion.encoders import Encoder, open_t5
from bridge.diffusion.experts import Expert, experts_of
from bridge.diffusion.models.choosing import families, family_of
from bridge.diffusion.models.family import Family
from bridge.diffusion.pictures import to_image
from bridge.diffusion.single_file import SingleFile, is_single_file
from bridge.diffusion.text import CaptionEncoder, PipelineCaptions, T5Captions
from bridge.errors import ConfigError, ModelError
from bridge.nn.weights import StoredWeights
from bridge.settings import Section, user_path
from bridge.training.config import Precision
from bridge.training.overrides import validated
from bridge.training.runtime import hardware
from bridge.training.versioned import require_format

SCHEDULER_FILE, DEFAULTS_FILE = "scheduler_config.json", "bridge.json"
DEFAULTS_FORMAT = 1
TEXT_LENGTH = 512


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

    def __init__(self, settings: DiffusionModelConfig, usual_kind: type[Family] | None = None) -> None:
        """`usual_kind` is the family of a new model, which has no pipeline to say so."""
        self.settings = settings
        self._usual_kind = usual_kind

    @property
    def _example(self) -> str:
        return (self._usual_kind or families()[0]).example_source

    @cached_property
    def _root(self) -> Component | None:
        """The pipeline's folder. A new model has none."""
        settings = self.settings
        if is_single_file(settings.source):
            if settings.pipeline is None:
                raise ConfigError(
                    f"model.source: {settings.source} holds weights, with no config. Name the diffusers pipeline "
                    f"that they belong in, as in model.pipeline={self._example}."
                )
            return Component(settings.pipeline, "", settings.revision, "model.pipeline")
        if settings.pipeline is not None:
            raise ConfigError("model.pipeline completes a model.source that is a .safetensors file. Unset it.")
        if settings.source is None:
            if settings.vae and settings.text_encoder and self._usual_kind:
                return None
            new_model = ", or for a new model set model.vae and model.text_encoder" if self._usual_kind else ""
            raise ConfigError(f"model.source is not set. Add one such as model.source={self._example}{new_model}.")
        if user_path(Path(settings.source, "run.json")).exists():
            raise ModelError(f"model.source: {settings.source} is a run. Export it first.")
        return Component(settings.source, "", settings.revision)

    @cached_property
    def index(self) -> dict[str, Any]:
        """The pipeline's parts and options; nothing for a new model."""
        return self._root.json(INDEX_FILE) if self._root else {}

    @cached_property
    def kind(self) -> type[Family]:
        if self._root is None:
            assert self._usual_kind is not None
            return self._usual_kind
        found = family_of(self.index)
        if found is None:
            known = ", ".join(dict.fromkeys(family.name for family in families()))
            pipeline = str(self.index.get("_class_name"))[:80]
            raise ModelError(f"{self._root.key}: {self._root} holds a {pipeline}. Bridge trains {known}.")
        return found

    def _part(self, subfolder: str) -> Component:
        if self._root is None:
            raise ConfigError("model.source is not set. Set it, or describe a new model with model.init=random.")
        return replace(self._root, subfolder=subfolder)

    def _has(self, part: str) -> bool:
        return isinstance(entry := self.index.get(part), list) and any(entry)

    @cached_property
    def experts(self) -> list[Expert]:
        return experts_of(self.index, str(self._root))

    @cached_property
    def trained_experts(self) -> list[Expert]:
        chosen = self.settings.expert
        if chosen is None:
            if len(self.experts) > 1 and is_single_file(self.settings.source):
                raise ConfigError("model.source holds one of two experts. Set model.expert to high_noise or low_noise.")
            return self.experts
        if len(self.experts) == 1:
            raise ConfigError(
                "model.expert is for Wan 2.2's two experts, and this model has one transformer. Unset it."
            )
        return [expert for expert in self.experts if expert.label == chosen]

    @cached_property
    def _transformers(self) -> dict[Expert, Component]:
        return {expert: self._part(expert.folder) for expert in self.experts}

    @cached_property
    def _whole_family(self) -> Family:
        """As it is stored, whatever `model.layers` keeps."""
        first, *others = (self.kind(part.config, part.key) for part in self._transformers.values())
        if any(other.settings != first.settings for other in others):
            raise ModelError(f"{self._root}: the two experts have different configs.")
        return first

    @cached_property
    def single_file(self) -> SingleFile | None:
        source = self.settings.source
        return SingleFile(user_path(source), self._whole_family) if source and is_single_file(source) else None

    def weights(self, expert: Expert) -> StoredWeights:
        """Under diffusers' names."""
        if self.single_file and expert in self.trained_experts:
            return self.single_file
        return self._transformers[expert].weights

    @cached_property
    def autoencoder(self) -> Autoencoder:
        own = self.settings.vae
        return open_autoencoder(Component(own, key="model.vae") if own else self._part("vae"), hardware.device_type())

    @cached_property
    def text_encoders(self) -> list[Encoder]:
        kind = self.kind
        own = self.settings.text_encoder
        if kind.text_encoder_class is not None:
            if own:
                raise ConfigError(f"model.text_encoder replaces a T5, and {kind.name} has none. Unset it.")
            parts = self._part("text_encoder"), self._part("tokenizer")
            return [Encoder(*parts, kind.text_encoder_class, kind.tokenizer_class)]
        suffix = kind.t5_suffix
        if own:
            component = Component(own, key="model.text_encoder")
            encoders = [open_t5(component, component, suffix)]
        else:
            encoders = [open_t5(self._part(f"text_encoder{suffix}"), self._part(f"tokenizer{suffix}"), suffix)]
        if suffix and self._has("text_encoder"):  # a new FLUX has no CLIP, and its pooled vector is zero
            encoders.append(Encoder(self._part("text_encoder"), self._part("tokenizer"), "CLIPTextModel"))
        return encoders

    @cached_property
    def image_encoder(self) -> Encoder | None:
        if not (self.kind.pictures[-1] and self.kind.makes_video and self._has("image_encoder")):
            return None
        folders = "image_encoder", "image_processor"
        return Encoder(
            self._part(folders[0]), self._part(folders[1]), "CLIPVisionModel", "AutoImageProcessor", *folders
        )

    @property
    def encoders(self) -> list[Encoder]:
        return [*self.text_encoders, *filter(None, [self.image_encoder])]

    @cached_property
    def _image_model(self) -> Any:
        assert self.image_encoder is not None
        return self.image_encoder.load(torch.float32)

    @torch.no_grad()
    def image_features(self, picture: Tensor) -> Tensor:
        """[3, 1, height, width] to the input of the image encoder's last layer."""
        assert self.image_encoder is not None
        pixels = self.image_encoder.preprocessor(images=to_image(picture[:, 0]), return_tensors="pt").pixel_values
        model = self._image_model
        return model(pixel_values=pixels.to(model.device), output_hidden_states=True).hidden_states[-2][0]

    def release_encoders(self) -> None:
        """Frees their weights, before the transformer needs the memory."""
        vars(self).pop("_image_model", None)
        self.captions.release()

    @property
    def dtype(self) -> torch.dtype:
        """Of the text encoders, and of the transformer when it samples. bf16 is used only where it is fast."""
        wanted = self.settings.precision or self.defaults.precision or ("bf16" if torch.cuda.is_available() else "fp32")
        return hardware.dtype_of(wanted if hardware.is_fast_at_bf16() else "fp32")

    @cached_property
    def captions(self) -> CaptionEncoder:
        encoder = PipelineCaptions if self.kind.text_encoder_class else T5Captions
        return encoder(self.text_encoders, self.kind, self.text_length, self.dtype)

    @cached_property
    def defaults(self) -> Defaults:
        is_export = self._root and self._part("").file(DEFAULTS_FILE)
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
        settings = self.settings
        family = self._new_family() if settings.init == "random" else self._whole_family
        layers = settings.layers
        if layers is not None:
            most = max(family.settings[key] for key in family.layer_keys)
            if layers > most:
                raise ConfigError(f"model.layers is {layers}, but the model has {most}.")
            family = self.kind(family.settings | {key: min(layers, family.settings[key]) for key in family.layer_keys})
        self._check_encoders(family)
        return family

    @property
    def _t5_width(self) -> int | None:
        if self.kind.text_encoder_class:
            return None
        t5 = self.text_encoders[0].model
        with t5.loading("the T5's d_model"):
            return int(t5.config["d_model"])

    def _new_family(self) -> Family:
        architecture = self.settings.architecture
        if not (self._root or architecture):
            raise ConfigError("A new model needs its sizes in model.architecture, or a model.source to take them from.")
        shape = dict(self._part("transformer").config) if self._root else {}
        shape |= self.kind.fitting(self.autoencoder.channels, self._t5_width or 0)
        return self.kind(shape | architecture, "model.architecture" if architecture else "model.source")

    def _check_encoders(self, family: Family) -> None:
        vae = self.autoencoder
        for what, given, needed in (
            (f"{vae.component} makes latents with", vae.channels, family.channels),
            (f"{self.text_encoders[0].model} makes text with", self._t5_width or family.text_width, family.text_width),
        ):
            if given != needed:
                raise ModelError(
                    f"{what} {given} channels, and the model takes {needed}. To train a new model for it, set "
                    "model.init=random and leave the channels out of model.architecture."
                )
        if family.image_width and self.image_encoder is None:
            raise ModelError(f"{self._root} lacks the image_encoder that its transformer needs.")
        if family.image_width and self.text_length != TEXT_LENGTH:
            raise ConfigError(
                f"model.text_length must be {TEXT_LENGTH}: diffusers takes all other rows for the image's."
            )

    @property
    def pixels_per_patch(self) -> int:
        """What a clip's width and height must be multiples of."""
        return self.autoencoder.stride * self.kind.patch[-1]

    def check_weights(self, experts: list[Expert]) -> None:
        """Downloads these transformers, and compares them with their config."""
        for weights in map(self.weights, experts):
            unused = [name for name in weights.shapes if name in self._whole_family.shapes or ".norm_added_q." in name]
            weights.require_exactly(self.family.shapes, unused)

    def frozen_identity(self) -> dict[str, Any]:
        identity = {
            "model.vae": self.autoencoder.component.fingerprint,
            "model.text_encoder": self.captions.fingerprint,
        }
        if self.image_encoder:
            identity["image_encoder"] = self.image_encoder.model.fingerprint
        return identity

    @property
    def _fingerprint(self) -> str:
        if self.single_file:
            return f"sha256:{self.single_file.fingerprint}"
        first, *others = (self._transformers[expert].fingerprint for expert in self.trained_experts)
        return "sha256:" + hashlib.sha256("".join([first, *others]).encode()).hexdigest() if others else first

    def identity(self) -> dict[str, Any]:
        settings = self.settings
        return {
            "model.init": settings.init,
            "model.layers": settings.layers,
            "model.expert": settings.expert,
            "model.source": self._fingerprint if settings.init == "source" else "random",
            "model.architecture": json.loads(json.dumps(self.family.settings)) if settings.init == "random" else None,
        }
