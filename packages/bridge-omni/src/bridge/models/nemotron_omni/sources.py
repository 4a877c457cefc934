"""The models that an `omni` run starts from: one Nemotron Omni, or a decoder and towers from several places."""

import copy
from abc import ABC, abstractmethod
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import transformers

from bridge.errors import ConfigError, ModelError, some_of
from bridge.models.language.config_files import NEMOTRON_OMNI
from bridge.models.language.families import require
from bridge.models.language.source import ModelSource
from bridge.models.nemotron_omni.config import OmniModelConfig, Part
from bridge.models.nemotron_omni.names import PREFIXES, UNUSED, nemotron_names
from bridge.models.nemotron_omni.recognising import COMPOSITION_FILE, FORMAT
from bridge.models.nemotron_omni.towers import KINDS, RADIO, Sense, Tower
from bridge.models.vlm.options import options_for, shared_options
from bridge.models.vlm.processors import option_names, require_known_options
from bridge.models.vlm.recognising import TOWER_KEYS
from bridge.nn.weights import Renamed, StoredWeights, under
from bridge.settings import user_path
from bridge.training.config import ModelConfig
from bridge.training.versioned import read_versioned

SENSES: tuple[Sense, ...] = ("vision", "audio")
PROJECTORS_FILE = "projectors.safetensors"
FEATURE_TOKENS: dict[Sense, str] = {"vision": "<|image_feature|>", "audio": "<|audio_feature|>"}
_SET_BY_THE_MODEL = {"patch_size", "downsample_ratio", "temporal_patch_size"}
COMPOSING_KEYS = ("vision", "audio", "vision_merge", "audio_merge", "projector_width")


def folder_of(part: str) -> str:
    """Where a composed export keeps `language`, `vision` or `audio`."""
    return f"{part}_model"


class OmniSource(ABC):
    """The decoder and the towers that a run starts from."""

    decoder: ModelSource
    towers: dict[Sense, Tower]

    @abstractmethod
    def fingerprints(self) -> dict[str, Any]:
        """What must stay the same about the towers for a run to resume, by config key."""


class WholeNemotron(ModelSource):
    """A Nemotron Omni checkpoint as one model, as transformers loads it."""

    auto_class = "AutoModelForImageTextToText"

    @cached_property
    def _model_options(self) -> dict[str, Any]:
        """transformers' class is used, whatever code the checkpoint brings."""
        return self._options | {"trust_remote_code": False}

    def is_left_out(self, name: str) -> bool:
        return bool(UNUSED.search(name)) or (name.startswith(PREFIXES["language"]) and super().is_left_out(name))


class _NemotronDecoder(ModelSource):
    """The language model inside a Nemotron Omni checkpoint, as if it were a model of its own."""

    def __init__(self, whole: WholeNemotron) -> None:
        super().__init__(whole.settings)
        self._whole = whole
        self._model_options = whole._model_options

    @cached_property
    def config(self) -> Any:
        config = copy.deepcopy(self._whole.config.text_config)
        config.name_or_path = self.name
        config.num_nextn_predict_layers = 0  # transformers does not run them either
        return config

    @cached_property
    def weights(self) -> StoredWeights:
        return under(self._whole.weights, PREFIXES["language"])

    def is_left_out(self, name: str) -> bool:
        return name.startswith("mtp.") or super().is_left_out(name)


class NemotronSource(OmniSource):
    """A Nemotron Omni checkpoint, taken apart into its decoder and its towers."""

    def __init__(self, settings: OmniModelConfig) -> None:
        self.settings = settings
        self.whole = WholeNemotron(settings)
        self.decoder = _NemotronDecoder(self.whole)
        config = self.whole.config
        for key in COMPOSING_KEYS:
            if getattr(settings, key):
                raise ConfigError(f"model.{key} is for composing a model, and {self.whole.name} is a whole one.")
        if settings.init == "random" or settings.backend == "transformers":
            raise ConfigError("Nemotron Omni takes neither model.init=random nor model.backend=transformers.")
        require(config.vision_config, "use_swiglu_ffn", False)
        self.towers = {"vision": self._vision_tower()}
        if config.audio_config is not None:
            self.towers["audio"] = self._audio_tower()

    def _vision_tower(self) -> Tower:
        config = self.whole.config
        return Tower(
            config=config.vision_config,
            processor=self.processor.image_processor,
            token=self._token("image"),
            merge=round(1 / config.downsample_ratio),
            projector_width=config.projector_hidden_size,
            output_width=config.text_config.hidden_size,
            open_weights=partial(self._weights_of, "vision"),
            open_projector=partial(self._weights_of, "vision_projector"),
        )

    def _audio_tower(self) -> Tower:
        config = self.whole.config
        return Tower(
            config=config.audio_config,
            processor=self.processor.feature_extractor,
            token=self._token("audio"),
            merge=1,
            projector_width=config.audio_config.projection_hidden_size,
            output_width=config.text_config.hidden_size,
            open_weights=partial(self._weights_of, "audio"),
            open_projector=partial(self._weights_of, "audio_projector"),
            projector_bias=config.audio_config.projection_bias,
        )

    def _weights_of(self, part: Part) -> StoredWeights:
        return under(self.weights, PREFIXES[part])

    def _token(self, kind: str) -> int:
        """The id of the placeholder for `image` or `audio`, on which the config and the tokenizer must agree."""
        text = getattr(self.processor, f"{kind}_token")
        token = getattr(self.whole.config, f"{kind}_token_id")
        if token is None or self.decoder.tokenizer.get_added_vocab().get(text) != token:
            raise ModelError(f"{self.whole.name} has {kind}_token_id={token}, which is not its tokenizer's {text}.")
        return int(token)

    def _stored(self, name: str) -> dict[str, Any]:
        return self.whole.files.json(name) if self.whole.file(name) else {}

    def _processor_part(self, part: str, kind: Any, stored: dict[str, Any], **fixed: Any) -> Any:
        """The `image_processor` or the `video_processor`, from its stored settings and the run's options."""
        config = self.whole.config
        options = self.settings.processor_options
        settings = stored | options_for(part, options)
        require_known_options(options.get(part, {}), option_names(kind) - _SET_BY_THE_MODEL)
        known = option_names(kind) | {"norm_mean", "norm_std"}
        chosen = {key: value for key, value in settings.items() if key in known and value is not None}
        geometry = {"patch_size": config.vision_config.patch_size, "downsample_ratio": config.downsample_ratio}
        return kind(**chosen | geometry | fixed)

    @cached_property
    def processor(self) -> Any:
        """transformers' processor, made part by part. A checkpoint may describe only some, or name its own classes."""
        from transformers.models import nemotron_h_omni as omni

        config = self.whole.config
        nested = self._stored("processor_config.json")
        older = self._stored("preprocessor_config.json")
        image_class = omni.NemotronH_Omni_Reasoning_V3ImageProcessor
        video_class = omni.NemotronH_Omni_Reasoning_V3VideoProcessor
        known = option_names(image_class) | option_names(video_class) | {"max_frames"}
        require_known_options(shared_options(self.settings.processor_options), known - _SET_BY_THE_MODEL)

        images = self._processor_part("image_processor", image_class, nested.get("image_processor", older))
        frames = nested.get("video_processor") or self._stored("video_preprocessor_config.json") or older
        colours = {"norm_mean": list(images.image_mean), "norm_std": list(images.image_std)}
        videos = self._processor_part(
            "video_processor", video_class, colours | frames, temporal_patch_size=config.video_temporal_patch_size
        )
        mels = {"feature_size": getattr(config.audio_config, "num_mel_bins", 128)}
        sound = transformers.ParakeetFeatureExtractor.from_dict(nested.get("feature_extractor", {}) | mels)
        tokenizer = self.decoder.tokenizer
        tokenizer.chat_template = tokenizer.chat_template or self._stored("chat_template.json").get("chat_template")
        return omni.NemotronH_Omni_Reasoning_V3Processor(
            images,
            videos,
            tokenizer,
            sound,
            tokenizer.chat_template,
            video_temporal_patch_dim=videos.temporal_patch_size,
        )

    @cached_property
    def weights(self) -> StoredWeights:
        """All of the checkpoint's tensors, under a run's names."""
        weights = Renamed(self.whole.weights, nemotron_names)
        prefixes = [PREFIXES["language"]]
        for tower in self.towers.values():
            prefixes += [PREFIXES[part] for part in tower.parts]
        strays = [name for name in weights.shapes if not (name.startswith(tuple(prefixes)) or UNUSED.search(name))]
        if strays:
            raise ModelError(f"{self.whole.name} has weights that its config does not explain: {some_of(strays)}.")
        return weights

    def fingerprints(self) -> dict[str, Any]:
        return {}  # the decoder's covers the whole checkpoint


class _TowerSource(ModelSource):
    """The model that `model.vision` or `model.audio` names. The tower may be only a part of it."""

    def __init__(self, sense: Sense, place: str, trust_remote_code: bool) -> None:
        self.key = f"model.{sense}"
        self.sense = sense
        super().__init__(ModelConfig(source=place, trust_remote_code=trust_remote_code))

    @cached_property
    def tower_config(self) -> Any:
        inner_key = "vision_config" if self.sense == "vision" else "encoder_config"
        config = getattr(self.config, inner_key, self.config)
        kind = KINDS.get(config.model_type)
        if kind is None or kind.sense != self.sense or config.model_type == RADIO:
            wanted = "SigLIP or CLIP" if self.sense == "vision" else "Whisper or Parakeet"
            raise ModelError(f"{self.key} takes a {wanted} model, and {self.name} is a {self.config.model_type}.")
        return config

    def processor(self, options: dict[str, Any]) -> Any:
        kind: Any = transformers.AutoImageProcessor if self.sense == "vision" else transformers.AutoFeatureExtractor
        with self._loading("preprocessor"):
            return kind.from_pretrained(self.name, **self._options, **options)

    def tower_weights(self) -> StoredWeights:
        anchor = KINDS[self.tower_config.model_type].anchor
        found = [name for name in self.weights.shapes if name == anchor or name.endswith(f".{anchor}")]
        if not found:
            raise ModelError(f"{self.name} lacks weights that its config calls for: {anchor}.")
        prefix = min(found, key=len).removesuffix(anchor)
        return under(self.weights, prefix)


class ComposedSource(OmniSource):
    """A decoder joined to towers. `model.source` is the decoder, or an earlier export, which may gain a tower."""

    def __init__(self, settings: OmniModelConfig) -> None:
        self.settings = settings
        self._folder = user_path(str(settings.source))
        is_export = (self._folder / COMPOSITION_FILE).is_file()
        self._saved = read_versioned(self._folder / COMPOSITION_FILE, FORMAT, ModelError) if is_export else {}
        changes = {"source": str(self._folder / folder_of("language"))} if is_export else {}
        self.decoder = ModelSource(settings.model_copy(update=changes))
        self._sources: dict[Sense, _TowerSource] = {}
        if any(getattr(self.decoder.config, key, None) for key in TOWER_KEYS):
            raise ModelError(f"{self.decoder.name} has towers of its own. Use the vlm recipe.")
        self.decoder.tokenizer.add_tokens(list(FEATURE_TOKENS.values()), special_tokens=True)
        towers = {sense: self._tower(sense) for sense in SENSES}
        self.towers = {sense: tower for sense, tower in towers.items() if tower is not None}
        if not self.towers:
            raise ConfigError(
                f"{self.decoder.name} takes text alone. "
                "Add model.vision=SIGLIP_OR_CLIP or model.audio=WHISPER_OR_PARAKEET."
            )
        if settings.projector_width and all(tower.open_projector for tower in self.towers.values()):
            raise ConfigError(f"model.projector_width is for new projectors, and {self._folder} brings its own.")
        vision = self.towers.get("vision")
        image_processor = vision.processor if vision else None
        require_known_options(settings.processor_options, option_names(image_processor))

    def _tower(self, sense: Sense) -> Tower | None:
        """The tower that the export has, or else the one that the settings name, if any."""
        place = getattr(self.settings, sense)
        merge = getattr(self.settings, f"{sense}_merge")
        width = self.settings.projector_width
        hidden_size = self.decoder.config.hidden_size
        saved = self._saved.get(sense)
        if saved and (place or merge):
            raise ConfigError(f"{self._folder} has its {sense} tower already. Unset model.{sense} and its merge.")
        if saved:
            place = self._folder / folder_of(sense)
            merge = self._saved_size(saved, "merge")
            width = self._saved_size(saved, "projector_width")
        elif place is None and merge:
            raise ConfigError(f"model.{sense}_merge needs model.{sense}.")
        elif place is None:
            return None
        source = _TowerSource(sense, place, self.settings.trust_remote_code)
        self._sources[sense] = source

        def open_projector() -> StoredWeights:
            stored = StoredWeights(str(self._folder), [self._folder / PROJECTORS_FILE])
            return under(stored, PREFIXES["vision_projector" if sense == "vision" else "audio_projector"])

        return Tower(
            config=source.tower_config,
            processor=source.processor(self.settings.processor_options if sense == "vision" else {}),
            token=self.decoder.tokenizer.convert_tokens_to_ids(FEATURE_TOKENS[sense]),
            merge=merge or KINDS[source.tower_config.model_type].merge,
            projector_width=width or 2 * hidden_size,
            output_width=hidden_size,
            open_weights=source.tower_weights,
            open_projector=open_projector if saved else None,
        )

    def _saved_size(self, saved: Any, key: str) -> int:
        size = saved.get(key) if isinstance(saved, dict) else None
        if not isinstance(size, int) or size < 1:
            raise ModelError(f"{self._folder / COMPOSITION_FILE} is damaged. Export the run again.")
        return size

    def fingerprints(self) -> dict[str, Any]:
        described: dict[str, Any] = dict.fromkeys(f"model.{sense}" for sense in SENSES)
        for sense, tower in self.towers.items():
            projector = tower.open_projector().fingerprint if tower.open_projector else ""
            described[f"model.{sense}"] = self._sources[sense].fingerprint + projector
            described[f"model.{sense}_merge"] = tower.merge
        return described | {"model.projector_width": self.settings.projector_width}


def open_source(settings: OmniModelConfig) -> OmniSource:
    """The source that `model.source` calls for: a whole Nemotron Omni, or a composition."""
    is_export = settings.source and user_path(Path(settings.source, COMPOSITION_FILE)).is_file()
    is_nemotron = not is_export and ModelSource(settings).config.model_type == NEMOTRON_OMNI
    return NemotronSource(settings) if is_nemotron else ComposedSource(settings)
