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
from bridge.diffusion.encoders import PipelineEncoder, open_t5
from bridge.diffusion.experts import NoiseExpert, experts_of
from bridge.diffusion.models.choosing import families, family_of
from bridge.diffusion.models.family import DiffusionFamily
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

SCHEDULER_FILE = "scheduler_config.json"
DEFAULTS_FILE = "bridge.json"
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
        stored = root.json(DEFAULTS_FILE)
        place = f"{root}/{DEFAULTS_FILE}"
        require_format(place, stored.get("format"), DEFAULTS_FORMAT, ModelError)
        return validated(cls, stored, f"{place}: ")

    def write(self, folder: Path) -> None:
        (folder / DEFAULTS_FILE).write_text(self.model_dump_json(indent=2, exclude_none=True))


def _require_channels(producer: str, given: int, needed: int) -> None:
    if given != needed:
        raise ModelError(
            f"{producer} with {given} channels, and the model takes {needed}. To train a new model for it, set "
            "model.init=random and leave the channels out of model.architecture."
        )


class PipelineSource:
    """A pipeline's transformers, autoencoder, encoders and scheduler. Each is read only when it is first asked for."""

    def __init__(self, settings: DiffusionModelConfig, usual_kind: type[DiffusionFamily] | None = None) -> None:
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
        """The pipeline's `model_index.json`, which lists its parts and options. Empty for a new model."""
        return self._root.json(INDEX_FILE) if self._root else {}

    @cached_property
    def kind(self) -> type[DiffusionFamily]:
        """The class of the model's family. Unlike `family`, it needs no transformer's config."""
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
        entry = self.index.get(part)  # [library, class], or [null, null] for a part that is left out
        return isinstance(entry, list) and any(entry)

    @cached_property
    def experts(self) -> list[NoiseExpert]:
        return experts_of(self.index, str(self._root))

    @cached_property
    def trained_experts(self) -> list[NoiseExpert]:
        """The expert that `model.expert` names, or all of them."""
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
    def _transformers(self) -> dict[NoiseExpert, Component]:
        return {expert: self._part(expert.folder) for expert in self.experts}

    @cached_property
    def _whole_family(self) -> DiffusionFamily:
        """The transformer as it is stored, before `model.layers` drops any."""
        first, *others = (self.kind(part.config, part.key) for part in self._transformers.values())
        if any(other.settings != first.settings for other in others):
            raise ModelError(f"{self._root}: the two experts have different configs.")
        return first

    @cached_property
    def single_file(self) -> SingleFile | None:
        """The weights of `model.source`, if that is one safetensors file."""
        source = self.settings.source
        if source is None or not is_single_file(source):
            return None
        return SingleFile(user_path(source), self._whole_family)

    def weights(self, expert: NoiseExpert) -> StoredWeights:
        """An expert's starting weights, under diffusers' names."""
        if self.single_file and expert in self.trained_experts:
            return self.single_file
        return self._transformers[expert].weights

    @cached_property
    def autoencoder(self) -> Autoencoder:
        replacement = self.settings.vae
        component = Component(replacement, key="model.vae") if replacement else self._part("vae")
        return open_autoencoder(component, hardware.device_type())

    @cached_property
    def text_encoders(self) -> list[PipelineEncoder]:
        """The main text encoder, then FLUX.1's CLIP if there is one."""
        kind = self.kind
        replacement = self.settings.text_encoder
        if kind.text_encoder_class is not None:
            if replacement:
                raise ConfigError(f"model.text_encoder replaces a T5, and {kind.name} has none. Unset it.")
            model = self._part("text_encoder")
            return [PipelineEncoder(model, self._part("tokenizer"), kind.text_encoder_class, kind.tokenizer_class)]
        suffix = kind.t5_suffix
        if replacement:
            model = Component(replacement, key="model.text_encoder")
            tokenizer = model
        else:
            model = self._part(f"text_encoder{suffix}")
            tokenizer = self._part(f"tokenizer{suffix}")
        encoders = [open_t5(model, tokenizer, suffix)]
        if suffix and self._has("text_encoder"):  # a new FLUX has no CLIP, and its pooled vector is zero
            encoders.append(PipelineEncoder(self._part("text_encoder"), self._part("tokenizer"), "CLIPTextModel"))
        return encoders

    @cached_property
    def image_encoder(self) -> PipelineEncoder | None:
        """The CLIP vision model of an image-to-video pipeline that has one."""
        takes_first_frame = self.kind.makes_video and max(self.kind.pictures) > 0
        if not (takes_first_frame and self._has("image_encoder")):
            return None
        return PipelineEncoder(
            model=self._part("image_encoder"),
            preprocessing=self._part("image_processor"),
            class_name="CLIPVisionModel",
            preprocessor_class="AutoImageProcessor",
            model_folder="image_encoder",
            preprocessor_folder="image_processor",
        )

    @property
    def encoders(self) -> list[PipelineEncoder]:
        if self.image_encoder is None:
            return list(self.text_encoders)
        return [*self.text_encoders, self.image_encoder]

    @cached_property
    def _image_model(self) -> Any:
        assert self.image_encoder is not None
        return self.image_encoder.load(torch.float32)

    @torch.no_grad()
    def image_features(self, picture: Tensor) -> Tensor:
        """Encodes [3, 1, height, width], and returns the hidden states before the image encoder's last layer."""
        assert self.image_encoder is not None
        pixels = self.image_encoder.preprocessor(images=to_image(picture[:, 0]), return_tensors="pt").pixel_values
        model = self._image_model
        output = model(pixel_values=pixels.to(model.device), output_hidden_states=True)
        return output.hidden_states[-2][0]

    def release_encoders(self) -> None:
        """Frees the encoders' weights, before the transformer needs the memory."""
        vars(self).pop("_image_model", None)
        self.captions.release()

    @property
    def dtype(self) -> torch.dtype:
        """The type of the text encoders, and of the transformer when it samples. bf16 is used only where it is fast."""
        default: Precision = "bf16" if torch.cuda.is_available() else "fp32"
        wanted = self.settings.precision or self.defaults.precision or default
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
    def family(self) -> DiffusionFamily:
        """The transformer that the run trains, after `model.init` and `model.layers`."""
        settings = self.settings
        family = self._new_family() if settings.init == "random" else self._whole_family
        layers = settings.layers
        if layers is not None:
            most = max(family.settings[key] for key in family.layer_keys)
            if layers > most:
                raise ConfigError(f"model.layers is {layers}, but the model has {most}.")
            depths = {key: min(layers, family.settings[key]) for key in family.layer_keys}
            family = self.kind(family.settings | depths)
        self._check_encoders(family)
        return family

    @property
    def _t5_width(self) -> int | None:
        if self.kind.text_encoder_class:
            return None
        t5 = self.text_encoders[0].model
        with t5.loading("the T5's d_model"):
            return int(t5.config["d_model"])

    def _new_family(self) -> DiffusionFamily:
        architecture = self.settings.architecture
        if not (self._root or architecture):
            raise ConfigError("A new model needs its sizes in model.architecture, or a model.source to take them from.")
        sizes = dict(self._part("transformer").config) if self._root else {}
        sizes |= self.kind.fitting(self.autoencoder.channels, self._t5_width or 0)
        place = "model.architecture" if architecture else "model.source"
        return self.kind(sizes | architecture, place)

    def _check_encoders(self, family: DiffusionFamily) -> None:
        vae = self.autoencoder
        text_width = self._t5_width or family.text_width
        _require_channels(f"{vae.component} makes latents", vae.channels, family.channels)
        _require_channels(f"{self.text_encoders[0].model} makes text", text_width, family.text_width)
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

    def check_weights(self, experts: list[NoiseExpert]) -> None:
        """Downloads these transformers, and compares them with their config."""
        for weights in map(self.weights, experts):
            may_be_unused = [
                name for name in weights.shapes if name in self._whole_family.shapes or ".norm_added_q." in name
            ]
            weights.require_exactly(self.family.shapes, may_be_unused)

    def frozen_identity(self) -> dict[str, Any]:
        """Fingerprints of the autoencoder and the encoders, which decide what is in prepared shards."""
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
        fingerprints = [self._transformers[expert].fingerprint for expert in self.trained_experts]
        if len(fingerprints) == 1:
            return fingerprints[0]
        return "sha256:" + hashlib.sha256("".join(fingerprints).encode()).hexdigest()

    def identity(self) -> dict[str, Any]:
        """What must stay the same about the transformer for a run to resume."""
        settings = self.settings
        return {
            "model.init": settings.init,
            "model.layers": settings.layers,
            "model.expert": settings.expert,
            "model.source": self._fingerprint if settings.init == "source" else "random",
            "model.architecture": json.loads(json.dumps(self.family.settings)) if settings.init == "random" else None,
        }
